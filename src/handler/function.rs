//! A Rust function as a handler.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use tokio_util::sync::CancellationToken;

use super::{Attempt, Handler, unless};
use crate::message::{Message, Outcome};

pub(crate) type FunctionBody = Arc<dyn Fn(&[Message]) -> BoxFuture<'static, Attempt> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Function {
    pub body: FunctionBody,
    /// Apart from the supervisor's, so that a function that blocks cannot starve it.
    pub runtime: tokio::runtime::Handle,
}

impl Handler for Function {
    fn attempt<'a>(
        &'a self,
        _: usize,
        messages: &'a [Message],
        interrupt: &'a CancellationToken,
    ) -> BoxFuture<'a, Attempt> {
        let call = AssertUnwindSafe(async { (self.body)(messages).await }).catch_unwind().map(|called| {
            called.unwrap_or_else(|panic| {
                Attempt::Done(Outcome::retry(format_args!("panicked: {}", crate::tasks::text_of(&*panic))))
            })
        });
        unless(interrupt, call).boxed()
    }

    fn runtime(&self) -> tokio::runtime::Handle {
        self.runtime.clone()
    }
}
