//! The way back to a program's connection.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::mpsc;

use crate::broker::rocketmq::wire::Command;

#[derive(Clone)]
pub(super) struct Peer {
    pub id: u64,
    /// The connection reads no request while it writes, so what waits here is bounded by what it has asked.
    outgoing: mpsc::UnboundedSender<Command>,
}

/// Answers one request.
pub(super) struct Reply {
    pub peer: Peer,
    /// None if it wants no answer.
    opaque: Option<i32>,
}

impl Peer {
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Command>) {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let (outgoing, receiver) = mpsc::unbounded_channel();
        (Self { id: COUNT.fetch_add(1, Relaxed), outgoing }, receiver)
    }

    pub fn is_connected(&self) -> bool {
        !self.outgoing.is_closed()
    }

    pub fn send(&self, command: Command) {
        // A client whose connection has closed asks again.
        drop(self.outgoing.send(command.sent_by_server()));
    }

    pub fn reply_to(&self, request: &Command) -> Reply {
        Reply { peer: self.clone(), opaque: (!request.is_oneway()).then(|| request.opaque()) }
    }
}

impl Reply {
    pub fn send(self, response: Command) {
        if let Some(opaque) = self.opaque {
            self.peer.send(response.responding_to(opaque));
        }
    }
}
