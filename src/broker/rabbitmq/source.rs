//! What handlers take from and settle into. `session` does the talking.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::RabbitMq;
use super::envelope::Held;
use crate::broker::{
    Blocker, CloseResult, QueueStatus, Settlement, Source, SourceStatus, Subscription, Ticket,
};
use crate::message::Message;
use crate::problems::{Problems, Warnings};
use crate::sync::lock;

pub(super) struct RabbitSource {
    pub broker: Arc<RabbitMq>,
    pub subscription: Subscription,
    pub state: Mutex<State>,
    pub arrivals: Notify,
    pub work: Notify,
    pub problems: Problems,
    pub warnings: Warnings,
    pub closing: CancellationToken,
    pub done: CancellationToken,
}

#[derive(Default)]
pub(super) struct State {
    /// Counts connections. A delivery can be settled only on the one that it came by.
    pub session: usize,
    pub channel: Option<lapin::Channel>,
    pub waiting: VecDeque<Held>,
    pub running: HashMap<u64, Held>,
    /// Handlers from an earlier connection.
    pub orphans: usize,
    pub settled: Vec<(Held, Settlement)>,
    /// Outcomes that the broker may not have, those in `settled` included.
    pub unconfirmed: usize,
    /// When an ordered queue's message may run again.
    pub retry_at: Option<Instant>,
    pub blocker: Option<Blocker>,
    pub leaving: bool,
    pub is_standing_by: bool,
    pub has_queue: bool,
}

impl State {
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty() && self.unconfirmed == 0
    }
    fn take(&mut self) -> Option<(Ticket, Message)> {
        let held = self.waiting.pop_front()?;
        let taken = (Ticket { queue: self.session, offset: held.tag as i64 }, held.message.clone());
        self.running.insert(held.tag, held);
        self.retry_at = None;
        Some(taken)
    }
}

impl Source for RabbitSource {
    fn take(&self) -> Option<(Ticket, Message)> {
        let mut state = lock(&self.state);
        let is_blocked = state.orphans > 0 || state.retry_at.is_some_and(|at| at > Instant::now());
        if state.leaving || (self.subscription.config.ordered && is_blocked) {
            return None;
        }
        state.take()
    }

    fn take_blocker(&self, id: &str) -> Option<(Ticket, Message)> {
        let mut state = lock(&self.state);
        state.waiting.front().filter(|held| state.blocker.is_some() && held.message.id() == id)?;
        state.take()
    }

    fn has_topic(&self) -> bool {
        lock(&self.state).has_queue
    }

    fn arrivals(&self) -> &Notify {
        &self.arrivals
    }

    fn settle(&self, ticket: Ticket, settlement: Settlement) {
        let mut state = lock(&self.state);
        let is_current = ticket.queue == state.session;
        let Some(mut held) = is_current.then(|| state.running.remove(&(ticket.offset as u64))).flatten()
        else {
            state.orphans = state.orphans.saturating_sub(1);
            state.unconfirmed += usize::from(settlement != Settlement::GiveBack && state.leaving);
            return self.arrivals.notify_one();
        };
        match settlement {
            Settlement::GiveBack => {
                state.waiting.push_front(held);
                self.arrivals.notify_one();
            }
            Settlement::Retry { delay, error } if self.subscription.config.ordered => {
                let blocker =
                    state.blocker.insert(Blocker::new(&mut held.message, &error, Instant::now() + delay));
                state.retry_at = Some(blocker.retry_at);
                state.waiting.push_front(held);
            }
            _ => {
                state.settled.push((held, settlement));
                (state.unconfirmed, state.blocker) = (state.unconfirmed + 1, None);
            }
        }
        self.work.notify_one();
    }

    fn leave(&self) {
        lock(&self.state).leaving = true;
        self.work.notify_one();
    }

    fn close(&self) -> BoxFuture<'_, CloseResult> {
        async {
            self.leave();
            self.closing.cancel();
            let unsettled = || (lock(&self.state).unconfirmed > 0).then(|| "their acks are not sent".into());
            CloseResult::after(&self.done, &self.problems, unsettled).await
        }
        .boxed()
    }

    fn status(&self) -> BoxFuture<'_, SourceStatus> {
        async {
            let name = self.subscription.config.topic.clone();
            let (channel, held, queue) = {
                let state = lock(&self.state);
                let words = match state.channel {
                    _ if state.leaving => "handing over",
                    None => "connecting",
                    Some(_) => "consuming",
                };
                let (head, is_ours) = (
                    state.blocker.as_ref().map(|blocker| blocker.head(Instant::now())),
                    !state.is_standing_by,
                );
                let owner = state.is_standing_by.then(|| "another member".into());
                let queue =
                    QueueStatus { name: name.clone(), state: words.into(), is_ours, owner, head, lag: None };
                (state.channel.clone(), state.waiting.len() + state.running.len(), queue)
            };
            let lag = match channel {
                Some(channel) => super::link::look(&channel, &name).await.ok(),
                None => None,
            };
            let lag = lag.map(|queue| u64::from(queue.message_count()) + held as u64);
            SourceStatus {
                queues: vec![QueueStatus { lag, ..queue }],
                problems: self.problems.list(),
                warnings: self.warnings.list(),
            }
        }
        .boxed()
    }
}
