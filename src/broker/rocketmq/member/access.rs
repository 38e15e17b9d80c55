//! What the dispatcher has been told of one queue, and what it has said of it.

use std::time::Instant;

use crate::broker::{Event, Fetched, History, Load, Ticket};
use crate::message::Message;

pub(super) struct Access {
    queue: usize,
    /// None while it is closed.
    open_until: Option<Instant>,
    is_drained: bool,
    /// Messages from before a restart are still running, and new ones could have the same offsets.
    has_orphans: bool,
    /// Whether any has been delivered since they were last taken back.
    has_messages: bool,
    pub running: Load,
    pub events: Vec<Event>,
}

impl Access {
    pub fn new(queue: usize) -> Self {
        Self {
            queue,
            open_until: None,
            is_drained: true,
            has_orphans: false,
            has_messages: false,
            running: Load::default(),
            events: Vec::new(),
        }
    }

    pub fn deliver(&mut self, offset: i64, message: Message, history: History) {
        self.has_messages = true;
        self.events.push(Event::Fetched(Fetched {
            ticket: Ticket { queue: self.queue, offset },
            message,
            history,
        }));
    }

    /// None closes it.
    pub fn allow(&mut self, until: Option<Instant>) {
        if until != self.open_until && !self.has_orphans {
            self.open_until = until;
            self.is_drained = false;
            self.events.push(
                until.map_or(Event::Paused(self.queue), |_| Event::Opened { queue: self.queue, until }),
            );
        }
    }

    pub fn take_back(&mut self) {
        // Each event is answered, and each answer brings a poll.
        if std::mem::take(&mut self.has_messages) || self.open_until.is_some() {
            self.open_until = None;
            self.has_orphans = !self.is_drained;
            self.events.push(Event::Lost(self.queue));
        }
    }

    pub fn drained(&mut self) {
        if self.open_until.is_none() {
            self.is_drained = true;
            self.has_orphans = false;
        }
    }

    pub fn is_drained(&self) -> bool {
        self.is_drained
    }

    pub fn has_orphans(&self) -> bool {
        self.has_orphans
    }
}
