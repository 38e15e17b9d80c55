//! One unit of concurrency: take a message, attempt it, settle it, and again.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use super::Setup;
use super::board::Seat;
use super::floor::Floor;
use super::gate::Gate;
use crate::broker::admin::SKIPPED;
use crate::broker::{Delivery, Settlement};
use crate::handler::Attempt;
use crate::hold::Cause;
use crate::message::{Message, Outcome};
use crate::text::printable;

pub(super) struct Slot {
    pub number: usize,
    pub seat: Arc<Seat>,
    pub floor: Arc<Floor>,
    pub setup: Arc<Setup>,
    /// Cancelled by a drain, or by a reload that brings a new set-up.
    pub retire: CancellationToken,
}

impl Slot {
    pub async fn work(self) {
        let Some(_seat) = self.retire.run_until_cancelled(self.seat.taken.lock()).await else { return };
        let tally = &self.floor.shared.tally;
        loop {
            let next = async { (self.trial().await, self.next().await) };
            let (_trial, delivery) = tokio::select! {
                biased;
                next = next => next,
                () = self.retire.cancelled() => return,
            };
            let Some(delivery) = delivery else { return };
            tally.running.fetch_add(1, Relaxed);
            let settlement = self.handle(&delivery.message).await;
            delivery.settle(settlement);
            tally.running.fetch_sub(1, Relaxed);
            tokio::task::consume_budget().await;
        }
    }

    /// After a breaker's cooldown, one message at a time finds out whether the outage is over.
    async fn trial(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        let is_tripped = || self.floor.shared.tally.is_tripped(self.setup.config.breaker);
        if !is_tripped() {
            return None;
        }
        Some(self.floor.trial.lock().await).filter(|_| is_tripped())
    }

    async fn next(&self) -> Option<Delivery<'_>> {
        let source = &*self.floor.source;
        loop {
            self.setup.handler.free(self.number).await;
            if !self.floor.shared.lifecycle.flag.is_on() {
                self.floor.end.cancel();
            }
            let delivery = if self.retire.is_cancelled() { None } else { Delivery::take(source) };
            if delivery.is_some() || self.retire.is_cancelled() {
                source.arrivals().notify_one();
                return delivery;
            }
            source.arrivals().notified().await;
            // This slot's worker may have died meanwhile, and must not keep the notice from the rest.
            if !self.setup.handler.is_free(self.number) {
                source.arrivals().notify_one();
            }
        }
    }

    async fn handle(&self, message: &Message) -> Settlement {
        match (&message.content.defect, &self.floor.gate) {
            (Some(defect), _) => self.dead(message, format!("it cannot be decoded: {defect}")),
            (None, None) => self.attempt(message).await,
            // Boxed so that its large future does not weigh on consumers without one.
            (None, Some(gate)) => Box::pin(self.attempt_once(gate, message)).await,
        }
    }

    /// A message that waits at the gate counts as running, so that a drain leaves no hole.
    async fn attempt_once(&self, gate: &Gate, message: &Message) -> Settlement {
        let cut = &self.floor.cut;
        let pass = match cut.run_until_cancelled(gate.enter(message)).await {
            Some(Ok(Some(pass))) => pass,
            Some(Ok(None)) => {
                self.floor.shared.tally.duplicates.fetch_add(1, Relaxed);
                debug!(id = %printable(message.id()), "skipped, as it is done");
                return Settlement::Ack;
            }
            Some(Err(error)) => {
                self.floor.hold(Cause::Store, error.to_string());
                return Settlement::GiveBack;
            }
            None => return Settlement::GiveBack,
        };
        let settlement = self.attempt(&pass.message).await;
        if settlement == Settlement::Ack && cut.run_until_cancelled(pass.finish()).await.is_none() {
            warn!(id = %printable(message.id()), "done, but the store has no record of it, so a copy would run");
        }
        settlement
    }

    async fn attempt(&self, message: &Message) -> Settlement {
        let (shared, cut) = (&self.floor.shared, &self.floor.cut);
        let limit = self.setup.config.timeout;
        let interrupt = pin!(async {
            drop(tokio::time::timeout(limit.0, cut.run_until_cancelled(self.seat.skipped())).await);
        });
        self.seat.begin(message);
        let attempt = self.setup.handler.attempt(self.number, message, interrupt).await;
        let (began, is_skipped) = self.seat.end().unzip();
        if let (Some(times), Some(began)) = (&shared.tally.times, began) {
            times.observe(began.elapsed().as_secs_f64());
        }
        let outcome = match attempt {
            Attempt::Done(Outcome::Ack) => Outcome::Ack,
            _ if is_skipped == Some(true) => Outcome::dead(SKIPPED),
            Attempt::Done(outcome) => outcome,
            Attempt::Interrupted => Outcome::retry(format_args!("timed out after {limit}")),
            Attempt::Missed => return Settlement::GiveBack,
            Attempt::Unreachable(why) => {
                self.floor.hold(Cause::Handler, why);
                return Settlement::GiveBack;
            }
        };
        shared.tally.unreachable.store(0, Relaxed);
        match outcome {
            Outcome::Ack => {
                shared.tally.acked.fetch_add(1, Relaxed);
                shared.tally.failures.store(0, Relaxed);
                Settlement::Ack
            }
            Outcome::Dead { error } => self.dead(message, error),
            Outcome::Retry { .. } if cut.is_cancelled() => {
                shared.tally.cut_off.fetch_add(1, Relaxed);
                warn!(id = %printable(message.id()), "cut off; it will run again");
                Settlement::GiveBack
            }
            Outcome::Retry { error, delay } => self.failed(message, error, delay).await,
        }
    }

    async fn failed(
        &self,
        message: &Message,
        error: String,
        delay: Option<std::time::Duration>,
    ) -> Settlement {
        let (shared, config, attempt) = (&self.floor.shared, &self.setup.config, message.attempt());
        // Ask the resources now: by their next probe, an outage would have cost many retries.
        self.floor.cut.run_until_cancelled((self.setup.checkup)()).await;
        if shared.lifecycle.read(|machine| machine.in_outage(&shared.unit)) {
            self.floor.end.cancel();
            warn!(id = %printable(message.id()), "failed in an outage, which spends no retry: {:.500}", printable(&error));
            return Settlement::GiveBack;
        }
        let failures = shared.tally.failures.fetch_add(1, Relaxed).saturating_add(1);
        if shared.tally.is_tripped(config.breaker) {
            self.floor.hold(Cause::Breaker, format!("{failures} failures in a row, the last: {error:.200}"));
        }
        if !config.retry.max.allows(attempt) {
            return self.dead(message, error);
        }
        if let Some(why) = message.content.no_retry.filter(|_| !config.ordered) {
            return self.dead(message, format!("{why}; it failed with: {error}"));
        }
        let delay =
            delay.unwrap_or_else(|| config.backoff(attempt)).min(crate::config::HumanDuration::LONGEST);
        shared.tally.note_retry(message, &error);
        let wait = humantime::format_duration(delay);
        warn!(id = %printable(message.id()), attempt, "failed, to be retried in {wait}: {:.500}", printable(&error));
        Settlement::Retry { delay, error }
    }

    fn dead(&self, message: &Message, error: String) -> Settlement {
        self.floor.shared.tally.note_dead(message, &error);
        Settlement::Dead { error }
    }
}
