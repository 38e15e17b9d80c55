//! A program's own listener as a handler. The gateway provides it.

use futures_util::future::BoxFuture;

use super::{Attempt, Interrupt};
use crate::config::StartFrom;
use crate::error::Result;
use crate::message::Message;
use crate::text::printable;

pub(crate) trait Listener: Send + Sync {
    fn deliver<'a>(&'a self, messages: &'a [Message]) -> BoxFuture<'a, Attempt>;

    /// How many jobs it can run at once. The error says why it must get none.
    fn capacity(&self) -> Result<usize>;

    /// Ends when that may have changed.
    fn changed(&self) -> BoxFuture<'_, ()>;

    /// Where it would start a new group, if the file leaves that to it.
    fn start_from(&self) -> Option<StartFrom>;

    /// Names what it has had for longer than the `timeout`.
    fn overdue(&self) -> Option<String>;
}

/// A listener's thread cannot be cut off, so the attempt goes on after an interrupt.
pub(super) async fn attempt(
    listener: &dyn Listener,
    messages: &[Message],
    interrupt: Interrupt<'_>,
) -> Attempt {
    let mut delivery = listener.deliver(messages);
    tokio::select! {
        biased;
        attempt = &mut delivery => return attempt,
        () = interrupt => {}
    }
    tracing::warn!(id = %printable(messages[0].id()), "its time is up, but a listener cannot be cut off");
    delivery.await
}
