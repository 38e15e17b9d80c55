//! Sending, with one result for each message.

use futures_util::future::BoxFuture;

use crate::error::{Error, Result};
use crate::message::Outgoing;

pub(crate) trait Sink: Send + Sync {
    /// Refuses a message that this broker could never take. Each must pass it before it is sent.
    fn check(&self, message: &Outgoing) -> Result<()>;

    /// Gives one result for each message, in their order.
    fn send<'a>(&'a self, messages: &'a [Outgoing], patience: Patience) -> BoxFuture<'a, Vec<Sent>>;

    /// Asks the broker whether it would take a message to the same destination now. It stores nothing.
    fn probe<'a>(&'a self, like: &'a Outgoing) -> BoxFuture<'a, Result<()>>;
}

/// How long to wait for a broker that is connected and holds its confirms back, as under a memory alarm.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Patience {
    /// A few seconds, since a person or a program waits for the answer.
    Brief,
    /// Until it answers, since sending again would make a second copy.
    Endless,
}

#[derive(Clone, Debug)]
pub(crate) enum Sent {
    Confirmed,
    /// Not stored, and it never will be.
    Rejected(Error),
    /// Not stored. It may be later.
    Deferred(Error),
    /// It may be stored, so sending it again may repeat it.
    Unknown(Error),
}

impl Sent {
    /// For a message that is certainly not stored.
    pub fn refused(error: Error) -> Self {
        if error.is_permanent() { Self::Rejected(error) } else { Self::Deferred(error) }
    }

    pub fn error(&self) -> Option<&Error> {
        match self {
            Self::Confirmed => None,
            Self::Rejected(error) | Self::Deferred(error) | Self::Unknown(error) => Some(error),
        }
    }

    /// The first error, unless all are confirmed.
    pub fn all(results: &[Self]) -> Result<()> {
        results.iter().find_map(Self::error).cloned().map_or(Ok(()), Err)
    }
}
