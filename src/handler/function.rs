//! A Rust function as a handler.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::Attempt;
use crate::message::{Message, Outcome};

pub(crate) type FunctionBody = Arc<dyn Fn(&[Message]) -> BoxFuture<'static, Attempt> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Function {
    pub body: FunctionBody,
    /// Apart from the supervisor's, so that a function that blocks cannot starve it.
    pub runtime: tokio::runtime::Handle,
}

impl Function {
    pub(super) async fn call(&self, messages: &[Message]) -> Attempt {
        let call = async { (self.body)(messages).await };
        AssertUnwindSafe(call).catch_unwind().await.unwrap_or_else(|panic| {
            let text =
                panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
            Attempt::Done(Outcome::retry(format_args!("panicked: {}", text.unwrap_or("(no text)"))))
        })
    }
}
