//! One stay in the group: join, dispatch, drain, leave.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span, info, warn};

use super::claims::KeyClaims;
use super::dispatcher::Dispatcher;
use super::driver::{Step, Wiring};
use super::{Consumer, Setup, Shared};
use crate::broker::{CloseResult, Source, Subscription};
use crate::config::{self, KILL_WAIT};
use crate::hold::Cause;
use crate::identity::Identity;
use crate::lifecycle::Machine;
use crate::sync::lock;
use crate::tasks::Tasks;

struct Session {
    parts: Vec<Part>,
    /// False once it is known that a handler was cut off.
    is_whole: bool,
}

/// One consumer's part in it.
struct Part {
    shared: Arc<Shared>,
    setups: watch::Receiver<Arc<Setup>>,
    subscribed: config::Consumer,
    source: Arc<dyn Source>,
    claims: Option<Arc<KeyClaims>>,
    cut: CancellationToken,
    identity: Identity,
    cut_off_before: u64,
}

pub(super) async fn run(consumers: &[Consumer], dissolved: &CancellationToken, late_leaves: &Tasks) {
    let span = match consumers {
        [only] => only.shared.span.clone(),
        _ => {
            let names: Vec<&str> = consumers.iter().map(|consumer| consumer.shared.unit.name()).collect();
            tracing::info_span!("consumer", name = %names.join("+"))
        }
    };
    let mut session = span.in_scope(|| Session::join(consumers));
    let took = session.dispatch(dissolved, &span).await;
    for part in &session.parts {
        session.is_whole &= part.detach(took);
    }
    let shares: Vec<Arc<Shared>> = session.parts.iter().map(|part| part.shared.clone()).collect();
    if session.parts.iter().any(Part::must_stay) {
        session.parts.iter().for_each(|part| lock(&part.shared.staying).push(part.identity.member.clone()));
        late_leaves.spawn(session.leave_late().instrument(span));
    } else {
        session.leave().instrument(span).await;
    }
    shares.iter().for_each(|shared| *lock(&shared.source) = None);
}

impl Session {
    fn join(consumers: &[Consumer]) -> Self {
        let (mut identities, mut subscriptions) = (Vec::new(), Vec::new());
        for Consumer { shared, setup } in consumers {
            let setup = setup.borrow();
            let mut identity =
                Identity::new(&shared.state_dir, shared.unit.name(), setup.broker.member_suffix());
            identity.note().unwrap_or_else(|error| {
                warn!("after a crash, its queues would wait for `session_timeout`: {error}")
            });
            identity.previous.retain(|id| !lock(&shared.staying).contains(id));
            let own = Arc::downgrade(shared);
            let work = Arc::new(move || own.upgrade().map(|shared| shared.work()).unwrap_or_default());
            let tap = setup.handler.tap();
            subscriptions.push(Subscription {
                work,
                tap,
                ..Subscription::new(setup.config.clone(), &identity)
            });
            identities.push(identity);
        }
        let topics: Vec<&str> =
            subscriptions.iter().flat_map(|one| &one.config.topics).map(String::as_str).collect();
        let Subscription { config, member, .. } = &subscriptions[0];
        info!(member, "consuming {} from {}", topics.join(", "), config.broker);

        let sources = consumers[0].setup.borrow().broker.clone().subscribe_together(subscriptions);
        let parts = consumers.iter().zip(sources).zip(identities);
        Self {
            parts: parts
                .map(|((consumer, source), identity)| Part::new(consumer, source, identity))
                .collect(),
            is_whole: true,
        }
    }

    /// Leaving or closing one source does so for the whole member.
    fn source(&self) -> &dyn Source {
        &*self.parts[0].source
    }

    /// Ends once every consumer has drained, as one may not run or must subscribe anew. Says how long that took.
    async fn dispatch(&mut self, dissolved: &CancellationToken, span: &Span) -> Duration {
        let (mut phases, mut draining_since) = (self.parts[0].shared.lifecycle.watch(), None);
        loop {
            phases.mark_unchanged();
            let must_drain = dissolved.is_cancelled() || self.parts.iter().any(Part::must_drain);
            let steps: Vec<Step> = self.parts.iter().map(|part| part.step(must_drain)).collect();

            let is_running = steps.iter().all(|step| step.is_running);
            if is_running == draining_since.is_some() {
                self.source().set_leaving(!is_running);
                draining_since = (!is_running).then(Instant::now);
                let running =
                    self.parts.iter().map(|part| part.shared.driver.read(Dispatcher::counts).running);
                span.in_scope(|| match draining_since {
                    Some(_) => info!("draining: {} running", running.sum::<u64>()),
                    None => info!("the drain is called off"),
                });
            }
            if steps.iter().all(|step| step.is_drained) {
                return draining_since.map_or(Duration::ZERO, |since| since.elapsed());
            }
            let goes_alone = is_running && !must_drain;
            let mut parts: FuturesUnordered<_> =
                self.parts.iter_mut().map(|part| part.go_on(goes_alone)).collect();
            tokio::select! {
                _ = parts.next() => {}
                Ok(()) = phases.changed() => {}
                () = dissolved.cancelled(), if !dissolved.is_cancelled() => {}
            }
        }
    }

    /// Keeps the queues whose messages are still in a listener, so that no later message can overtake those.
    async fn leave_late(self) {
        warn!(
            "a queue whose message is still in the listener stays locked until that ends, or the program does"
        );
        while self.parts.iter().any(Part::must_stay) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        self.leave().await;
    }

    async fn leave(self) {
        let handlers: Vec<_> = self.parts.iter().map(|part| part.setups.borrow().handler.clone()).collect();
        let (is_free, _) =
            tokio::join!(self.close(), join_all(handlers.iter().map(|handler| handler.confirm())));
        for Part { shared, source, identity, .. } in self.parts {
            let (takeovers, leaves_repeats) = (source.takeovers(), source.leaves_repeats());
            shared.driver.stats(|stats| {
                stats.counts.handovers += takeovers;
                stats.repeats_at = leaves_repeats.then(Instant::now).or(stats.repeats_at);
            });
            lock(&shared.staying).retain(|id| *id != identity.member);
            if is_free {
                identity.forget().unwrap_or_else(|error| warn!("{error}"));
            }
        }
    }

    /// Says whether the broker and the stores have let go of all that this member claimed.
    async fn close(&self) -> bool {
        let claims = self.parts.iter().filter_map(|part| part.claims.as_ref());
        let flush = tokio::time::timeout(KILL_WAIT, join_all(claims.map(|claims| claims.flush())));
        match tokio::join!(self.source().close(self.is_whole), flush) {
            (CloseResult::Clean, Ok(_)) => {
                info!("committed its work and left the group");
                return true;
            }
            (CloseResult::Clean, Err(_)) => {
                warn!("the store did not confirm the release; its claims expire after `session_timeout`")
            }
            (CloseResult::Claimed(why), _) => {
                warn!(
                    "the broker did not confirm the leave, so what this member holds must expire first: {why}"
                )
            }
            (CloseResult::Unsettled(why), _) => {
                self.parts[0].mark_unclean(format_args!("some handled messages will run again: {why}"))
            }
        }
        false
    }
}

impl Part {
    fn new(Consumer { shared, setup }: &Consumer, source: Arc<dyn Source>, identity: Identity) -> Self {
        let _span = shared.span.enter();
        let (setups, setup) = (setup.subscribe(), setup.borrow().clone());
        *lock(&shared.source) = Some(source.clone());
        let claims = setup.config.uses_store().then(|| {
            let held = shared.clone();
            let hold = move |error: &_| held.hold(Cause::Store, error);
            Arc::new(KeyClaims::new(shared.unit.name(), &setup.config, &setup.stores, &identity, hold))
        });
        let part = Self {
            shared: shared.clone(),
            setups,
            subscribed: setup.config.clone(),
            source,
            claims,
            cut: CancellationToken::new(),
            identity,
            cut_off_before: shared.driver.stats(|stats| stats.counts.cut_off),
        };
        part.attach(&setup);
        part
    }

    fn attach(&self, setup: &Arc<Setup>) {
        // The jobs hold the set-up, so that its handler is closed only after the last of them.
        let (shared, in_use) = (self.shared.clone(), setup.clone());
        let find_outage = Arc::new(move || {
            let shared = shared.clone();
            (in_use.checkup)()
                .map(move |()| shared.lifecycle.read(|machine| machine.in_outage(&shared.unit)))
                .boxed()
        });
        setup.handler.set_records(self.claims.as_ref().and_then(|claims| claims.records()));
        self.shared.driver.attach(Wiring {
            config: setup.config.clone(),
            source: self.source.clone(),
            handler: setup.handler.clone(),
            claims: self.claims.clone(),
            follow_ups: Some(setup.follow_ups.clone()),
            tracer: setup.tracer.clone(),
            find_outage,
            cut: self.cut.clone(),
        });
    }

    /// How long its running handlers get. Only a stop is in a hurry: otherwise each has its own timeout.
    fn patience(&self) -> Duration {
        let Shared { lifecycle, driver, .. } = &*self.shared;
        match lifecycle.read(|machine| (machine.is_forced(), machine.is_stopping())) {
            (true, _) => Duration::ZERO,
            // Those get their own grace period. The next step after they have started brings the end forward.
            (_, true) if self.setups.borrow().handler.may_have_queued() => 2 * lifecycle.grace(),
            (_, true) => lifecycle.grace(),
            _ => driver.read(|dispatcher| dispatcher.config().timeout.0) + KILL_WAIT,
        }
    }

    fn must_drain(&self) -> bool {
        let shared = &self.shared;
        !shared.lifecycle.read(|machine| machine.may_run(&shared.unit))
            || *shared.must_rejoin.borrow()
            || shared.driver.read(Dispatcher::has_cut_off)
    }

    /// Ends when all the parts must take a step. While all run, one's messages are nothing to the others.
    async fn go_on(&mut self, goes_alone: bool) {
        loop {
            self.changed().await;
            if !goes_alone || self.must_drain() || !self.step(false).is_running || self.must_drain() {
                return;
            }
            // Its next step may be due at once, again and again.
            tokio::task::consume_budget().await;
        }
    }

    fn step(&self, must_drain: bool) -> Step {
        let _span = self.shared.span.enter();
        let mut step = self.shared.driver.step(must_drain.then(|| self.patience()));
        step.holds.drain(..).for_each(|(cause, reason)| self.shared.hold(cause, reason));
        step
    }

    /// Ends when the next step is due. Takes up a reload meanwhile.
    async fn changed(&mut self) {
        tokio::select! {
            () = self.shared.driver.changed() => {}
            Ok(()) = self.setups.changed() => {
                let setup = self.setups.borrow_and_update().clone();
                let can_stay = self.subscribed.can_become(&setup.config);
                if can_stay {
                    self.attach(&setup);
                }
                self.shared.must_rejoin.send_replace(!can_stay);
            }
        }
    }

    /// Says whether every handler has ended by itself.
    fn detach(&self, took: Duration) -> bool {
        let (driver, _span) = (&self.shared.driver, self.shared.span.enter());
        let stuck = driver.detach() as u64;
        let cut_off = driver.stats(|stats| stats.counts.cut_off) - self.cut_off_before;
        self.shared.lifecycle.note_cut_off(cut_off);
        let limit =
            if self.shared.lifecycle.read(Machine::is_stopping) { "grace period" } else { "`timeout`" };
        match stuck + cut_off {
            0 => info!("drained in {} ms", took.as_millis()),
            overran => self.mark_unclean(format_args!(
                "the {limit} ended with {overran} still running, which will run again"
            )),
        }
        stuck + cut_off == 0 && !driver.stats(|stats| stats.has_repeats_within(took, Instant::now()))
    }

    fn must_stay(&self) -> bool {
        let has_overrun = self.shared.driver.stats(|stats| stats.counts.cut_off) > self.cut_off_before;
        let goes_on = !self.setups.borrow().handler.can_be_interrupted();
        self.subscribed.keeps_order()
            && goes_on
            && has_overrun
            && self.shared.driver.read(Dispatcher::has_abandoned)
    }

    fn mark_unclean(&self, text: std::fmt::Arguments<'_>) {
        let unit = &self.shared.unit;
        self.shared.lifecycle.mark_drain_unclean(unit, format_args!("consumer {}: {text}", unit.name()));
    }
}
