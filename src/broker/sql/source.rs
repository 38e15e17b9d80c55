//! One member of the work queue: it leases rows ahead of its handlers, and writes outcomes in groups.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::Notify;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::Sql;
use super::clock::ClockWatch;
use super::store::{self, Batch, LEASE, Room};
use crate::broker::{CloseResult, QueueStatus, Settlement, Source, SourceStatus, Subscription, Ticket};
use crate::error::Result;
use crate::message::Message;
use crate::pace::backoff;
use crate::problems::Problems;
use crate::sync::lock;

const SUBJECT: &str = "the queue";
/// Rows leased ahead for each handler. More would keep work from other members.
const AHEAD: usize = 8;
pub(super) const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A replayed row, or one that commits after a later one, is not the newest, and waits up to this long.
const REST: Duration = Duration::from_secs(3);
const ROUNDS_BEFORE_REST: u32 = 16;
/// Leases run out while the database is down. Their holders get this long to store their outcomes.
const TRUCE: Duration = Duration::from_secs(10);

pub(super) struct SqlSource {
    broker: Arc<Sql>,
    subscription: Subscription,
    state: Mutex<State>,
    arrivals: Notify,
    work: Notify,
    problems: Problems,
    done: CancellationToken,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<(i64, Message)>,
    waiting_bytes: usize,
    running: HashMap<i64, Message>,
    /// Outcomes that the table does not have yet.
    unwritten: Vec<(i64, Settlement)>,
    /// Every row above, so that one whose lease ran out is not taken twice.
    held: HashSet<i64>,
    /// When the oldest lease was taken or renewed.
    leased_at: Option<Instant>,
    failed_at: Option<Instant>,
    leaving: bool,
    closing: bool,
}

impl State {
    /// Drops those of these rows that have not started.
    fn forget(&mut self, lost: &HashSet<i64>) {
        self.waiting.retain(|(seq, message)| {
            if lost.contains(seq) {
                self.waiting_bytes -= message.body().len();
                self.held.remove(seq);
            }
            !lost.contains(seq)
        });
    }
}

impl SqlSource {
    pub fn start(broker: Arc<Sql>, subscription: Subscription) -> Arc<Self> {
        let (arrivals, work, problems, done) = Default::default();
        let source =
            Arc::new(Self { broker, subscription, state: Mutex::default(), arrivals, work, problems, done });
        let task = source.clone();
        tokio::spawn(async move { task.done.run_until_cancelled(task.drive()).await }.in_current_span());
        source
    }

    async fn drive(&self) {
        let (mut previous, mut idle_rounds) = (self.subscription.previous.as_slice(), 0);
        let mut clock = ClockWatch::default();
        loop {
            let (sent, closing) = (self.broker.sent.notified(), lock(&self.state).closing);
            let round = async {
                let claimed = self.round(previous, closing).await?;
                if !closing {
                    clock.look(&self.broker.database, &self.subscription.config.topic).await?;
                }
                Ok::<_, crate::error::Error>(claimed)
            };
            match round.await {
                Ok(_) if closing => return self.done.cancel(),
                Ok(claimed) => {
                    self.problems.clear(SUBJECT);
                    previous = &[];
                    idle_rounds = if claimed { 0 } else { ROUNDS_BEFORE_REST.min(idle_rounds + 1) };
                }
                Err(error) => {
                    self.note_failure(&error);
                    sleep(Duration::from_millis(200)).await;
                    continue;
                }
            }
            // Other processes send too, and retries fall due, with nobody to say so.
            tokio::select! {
                () = self.work.notified() => {}
                () = sent => {}
                () = sleep(backoff(idle_rounds, Duration::from_millis(2), LOOK_EVERY)) => {}
            }
            if idle_rounds >= ROUNDS_BEFORE_REST && !self.has_business() {
                self.rest().await;
            }
        }
    }

    fn note_failure(&self, error: &crate::error::Error) {
        self.problems.report(SUBJECT, error);
        let mut state = lock(&self.state);
        state.failed_at = Some(Instant::now());
        // The database's encoding may lack a character of a handler's error.
        for (_, settlement) in state.unwritten.iter_mut().filter(|_| error.is_permanent()) {
            if let Settlement::Retry { error, .. } | Settlement::Dead { error } = settlement {
                *error = crate::text::ascii(error);
            }
        }
    }

    fn has_business(&self) -> bool {
        let state = lock(&self.state);
        state.closing || !state.held.is_empty()
    }

    /// Waits for as long as the queue is empty, so that many idle consumers cost little more than one.
    async fn rest(&self) {
        loop {
            let sent = self.broker.sent.notified();
            // The next round meets any error again, and reports it.
            if !store::is_empty(&self.broker.database, &self.subscription.config).await.unwrap_or(false) {
                return;
            }
            tokio::select! {
                () = self.work.notified() => return,
                () = sent => {}
                () = sleep(REST) => {}
                () = self.broker.keep_watch() => {}
            }
        }
    }

    /// At most one transaction. Says whether it claimed anything.
    async fn round(&self, previous: &[String], closing: bool) -> Result<bool> {
        let (database, config, member) =
            (&self.broker.database, &self.subscription.config, &self.subscription.member);
        let (began, settlements, room, to_renew) = {
            let state = lock(&self.state);
            let is_due = state.leased_at.is_some_and(|at| at.elapsed() > LEASE / 3);
            let to_renew: Option<Vec<i64>> = is_due.then(|| state.held.iter().copied().collect());
            (Instant::now(), state.unwritten.clone(), self.room(&state), to_renew)
        };
        let renew = to_renew.is_some();
        let must_write = closing || renew || !settlements.is_empty() || !previous.is_empty();
        match room {
            _ if must_write => {}
            Some(room) if store::has_work(database, config, room).await? => {}
            _ => return Ok(false),
        }
        let mut batch = Batch::begin(database, config, member).await?;
        batch.settle(&settlements).await?;
        for member in previous.iter().chain(closing.then_some(member)) {
            batch.release(member).await?;
        }
        let lost = batch.renew(&to_renew.unwrap_or_default()).await?;
        let claimed = match room {
            Some(room) => batch.claim(room).await?,
            None => Vec::new(),
        };
        batch.commit().await?;

        let state = &mut *lock(&self.state);
        for (seq, _) in state.unwritten.drain(..settlements.len()) {
            state.held.remove(&seq);
        }
        if !lost.is_empty() {
            state.forget(&lost);
        }
        state.leased_at = state.leased_at.filter(|_| !renew && !state.held.is_empty());
        let any = !claimed.is_empty();
        for (seq, message) in claimed {
            if state.held.insert(seq) {
                state.waiting_bytes += message.body().len();
                state.waiting.push_back((seq, message));
            }
        }
        if !state.held.is_empty() {
            state.leased_at.get_or_insert(began);
            self.arrivals.notify_one();
        }
        Ok(any)
    }

    /// None until half of the prefetch is used up, so that claims come in groups.
    fn room(&self, state: &State) -> Option<Room> {
        let mut prefetch = self.subscription.config.prefetch;
        prefetch.messages = prefetch.messages.min(AHEAD * self.subscription.config.concurrency);
        let wanted = !state.leaving
            && state.waiting.len() <= prefetch.messages / 2
            && state.waiting_bytes <= prefetch.bytes.0 / 2;
        wanted.then(|| Room {
            messages: prefetch.messages - state.waiting.len(),
            bytes: prefetch.bytes.0 - state.waiting_bytes,
            is_empty: state.waiting.is_empty(),
            spares_lapsed: state.failed_at.is_some_and(|at| at.elapsed() < TRUCE),
        })
    }
}

impl Source for SqlSource {
    fn take(&self) -> Option<(Ticket, Message)> {
        let mut state = lock(&self.state);
        // Another member may soon have the rows whose leases could not be renewed.
        if state.leaving || state.leased_at.is_some_and(|at| at.elapsed() > LEASE * 2 / 3) {
            return None;
        }
        let (seq, message) = state.waiting.pop_front()?;
        state.waiting_bytes -= message.body().len();
        state.running.insert(seq, message.clone());
        if state.waiting.is_empty() {
            self.work.notify_one();
        }
        Some((Ticket { queue: 0, offset: seq }, message))
    }

    fn arrivals(&self) -> &Notify {
        &self.arrivals
    }

    fn settle(&self, ticket: Ticket, settlement: Settlement) {
        let mut state = lock(&self.state);
        let Some(message) = state.running.remove(&ticket.offset) else { return };
        if settlement == Settlement::GiveBack {
            state.waiting_bytes += message.body().len();
            state.waiting.push_front((ticket.offset, message));
            self.arrivals.notify_one();
        } else {
            state.unwritten.push((ticket.offset, settlement));
            self.work.notify_one();
        }
    }

    fn leave(&self) {
        lock(&self.state).leaving = true;
    }

    fn close(&self) -> BoxFuture<'_, CloseResult> {
        async {
            self.leave();
            lock(&self.state).closing = true;
            self.work.notify_one();
            let unsettled =
                || (!lock(&self.state).unwritten.is_empty()).then(|| "their outcomes are not stored".into());
            CloseResult::after(&self.done, &self.problems, unsettled).await
        }
        .boxed()
    }

    fn status(&self) -> BoxFuture<'_, SourceStatus> {
        async {
            let (config, mut problems) = (&self.subscription.config, self.problems.list());
            let queue = super::admin::status(&self.broker.database, config)
                .await
                .map_err(|error| problems.push(format!("counting: {error}")));
            let (name, state) = (config.topic.clone(), "consuming".into());
            let queue = QueueStatus { name, state, is_ours: true, ..queue.unwrap_or_default() };
            SourceStatus { queues: vec![queue], problems, warnings: Vec::new() }
        }
        .boxed()
    }
}
