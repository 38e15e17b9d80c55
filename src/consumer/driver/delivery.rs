//! One job from its start to its report: the claims, the handler, its follow-ups and its spans.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{Driver, QUICK, Wiring};
use crate::config::Order;
use crate::consumer::claims::KeyClaims;
use crate::consumer::dispatcher::{Job, Report};
use crate::consumer::follow_ups::FollowUpSender;
use crate::handler::Attempt;
use crate::message::{Message, Outcome};
use crate::sync::lock;
use crate::trace::Tracer;

/// For a worker that acks in answer to a `cancel`. With the wait for that answer, it is less than `KILL_WAIT`.
const LAST_SEND_WAIT: Duration = Duration::from_millis(300);

/// A job that is out with a handler. Dropping it unfinished gives its messages back.
#[must_use]
pub(super) struct Delivery<'a> {
    pub driver: &'a Arc<Driver>,
    pub wiring: Arc<Wiring>,
    pub interrupt: CancellationToken,
    pub job: Job,
    pub began: Instant,
    pub is_in_haste: bool,
    pub is_finished: bool,
}

impl<'a> Delivery<'a> {
    pub async fn run(&mut self) -> Report {
        match &self.wiring.claims {
            None => self.attempt(&self.job.messages).await,
            // Boxed so that its large future does not weigh on consumers without a store.
            Some(claims) => Box::pin(self.attempt_claimed(claims)).await,
        }
    }

    async fn attempt(&self, messages: &[Message]) -> Report {
        let attempt = match &self.wiring.tracer {
            None if messages.iter().all(|message| message.content.follow_ups.claim()) => {
                self.handle(messages).await
            }
            None => Box::pin(self.handle_copies(messages)).await,
            Some(tracer) => Box::pin(self.handle_traced(&**tracer, messages)).await,
        };
        // Asked now: by the resources' next probe, an outage would have cost many retries.
        let in_outage = attempt.has_failure()
            && self.wiring.cut.run_until_cancelled((self.wiring.find_outage)()).await.unwrap_or(false);
        Report { attempt, in_outage }
    }

    async fn handle(&self, messages: &[Message]) -> Attempt {
        let attempt = self.wiring.handler.attempt(self.job.worker, messages, &self.interrupt).await;
        let attempt = self.keep_order(attempt, messages);
        match &self.wiring.follow_ups {
            Some(sender) if messages.iter().any(|message| !message.content.follow_ups.is_empty()) => {
                Box::pin(self.follow_up(sender, messages, attempt)).await
            }
            _ => attempt,
        }
    }

    /// What must run again may neither send its follow-ups nor be recorded as done.
    fn keep_order(&self, attempt: Attempt, messages: &[Message]) -> Attempt {
        if self.wiring.config.order == Order::Queue { attempt.in_order(messages) } else { attempt }
    }

    async fn handle_copies(&self, messages: &[Message]) -> Attempt {
        let copy =
            |message: &Message| Message { content: (*message.content).clone().into(), ..message.clone() };
        self.handle(&messages.iter().map(copy).collect::<Vec<_>>()).await
    }

    async fn handle_traced(&self, tracer: &dyn Tracer, messages: &[Message]) -> Attempt {
        let start = |message| tracer.start(&self.wiring.config, message, messages.len());
        let (spans, traced): (Vec<_>, Vec<_>) = messages.iter().map(start).unzip();
        let attempt = self.handle(&traced).await;
        for (index, span) in spans.into_iter().enumerate() {
            span.end(attempt.failure(index, messages.len()));
        }
        attempt
    }

    /// The handler's timeout does not end this, or the handler would be repeated. The end of a drain and `skip` do.
    async fn follow_up(
        &self,
        sender: &Arc<FollowUpSender>,
        messages: &[Message],
        attempt: Attempt,
    ) -> Attempt {
        let stop = CancellationToken::new();
        let skipped = async {
            self.interrupt.cancelled().await;
            while !self.driver.read(|dispatcher| dispatcher.is_skipped(self.job.slot)) {
                sleep(Duration::from_millis(100)).await;
            }
        };
        let stop_when_cut = async {
            self.wiring.cut.cancelled().await;
            sleep(LAST_SEND_WAIT).await;
            stop.cancel();
            std::future::pending().await
        };
        let keeper = self.wiring.claims.as_ref().and_then(|claims| claims.keeper.as_ref());
        let send = async {
            if let Some(keeper) = keeper {
                stop.run_until_cancelled(keeper.keep(messages, &attempt)).await;
            }
            let attempt = self.keep_order(sender.send(messages, attempt, stop.clone()).await, messages);
            if let Some(keeper) = keeper {
                stop.run_until_cancelled(keeper.forget(messages, &attempt)).await;
            }
            attempt
        };
        tokio::select! {
            attempt = send => attempt,
            () = skipped => Attempt::Missed,
            never = stop_when_cut => never,
        }
    }

    async fn attempt_claimed(&self, claims: &KeyClaims) -> Report {
        let missed = |in_outage| Report { attempt: Attempt::Missed, in_outage };
        let claimed = match self.interrupt.run_until_cancelled(claims.claim(&self.job.messages)).await {
            Some(Ok(claimed)) => claimed,
            // The claims have asked for the hold.
            Some(Err(_)) => return missed(true),
            None => return missed(false),
        };
        let admitted = {
            let mut state = lock(&self.driver.state);
            if self.interrupt.is_cancelled() || !self.driver.flag.is_on() {
                return missed(false);
            }
            let admitted = state.dispatcher.admit(self.job.slot, &claimed.clearances, Instant::now());
            self.driver.wake_if_needed(&mut state);
            admitted
        };
        let (messages, running) = claimed.admit(&self.job.messages, &admitted);
        if messages.is_empty() {
            return missed(false);
        }
        if let Some(sender) = self.wiring.follow_ups.as_ref().filter(|_| running.is_only_sending()) {
            let attempt = self.follow_up(sender, &messages, Attempt::Done(Outcome::Ack)).await;
            return Report { attempt, in_outage: false };
        }
        let report = self.attempt(&messages).await;
        if self.wiring.cut.run_until_cancelled(running.record(&report.attempt)).await.is_none() {
            tracing::warn!(id = %crate::text::printable(messages[0].id()), "done, but the store has no record of it, so a copy would run");
        }
        report
    }

    pub fn finish(mut self, report: Report) -> Option<Delivery<'a>> {
        self.is_finished = true;
        self.driver.take_job(|state, now| {
            state.quick_at = (now < self.began + QUICK).then_some(now);
            state.finish(self.job.slot, report, now);
        })
    }
}

impl Drop for Delivery<'_> {
    fn drop(&mut self) {
        if !self.is_finished {
            let report = Report { attempt: Attempt::Missed, in_outage: false };
            lock(&self.driver.state).finish(self.job.slot, report, Instant::now());
            self.driver.wake.notify_one();
        }
    }
}
