//! Shows an instance to the outside: its status, metrics and alerts. It only ever reads.

pub(crate) mod alert;
mod metrics;
pub(crate) mod server;
pub(crate) mod status;

use futures_util::future::BoxFuture;

use status::Status;

/// How much to find out for a status.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Depth {
    /// Only what is in memory, without queues or outboxes.
    Counts,
    /// Also this instance's queues and outboxes.
    Own,
    /// Also the queues that others have, or nobody.
    Group,
}

pub(crate) trait Observed: Send + Sync {
    fn status(&self, depth: Depth) -> BoxFuture<'_, Status>;

    /// The deploy gate. The error says what is missing.
    fn gate(&self) -> BoxFuture<'_, crate::error::Result<()>>;
}
