//! One stay in the group: join, dispatch, drain, leave.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::claims::KeyClaims;
use super::driver::Wiring;
use super::{Setup, Shared};
use crate::broker::{CloseResult, Source, Subscription};
use crate::config::KILL_WAIT;
use crate::hold::Cause;
use crate::identity::Identity;
use crate::sync::lock;

struct Session<'a> {
    shared: &'a Arc<Shared>,
    source: Arc<dyn Source>,
    claims: Option<Arc<KeyClaims>>,
    cut: CancellationToken,
}

pub(super) async fn run(shared: &Arc<Shared>, setups: &mut watch::Receiver<Arc<Setup>>) {
    let setup = setups.borrow_and_update().clone();
    let mut identity = Identity::new(&shared.state_dir, shared.unit.name(), setup.broker.member_suffix());
    let noted =
        identity.note().inspect_err(|error| warn!("a crash would stall its queues for a minute: {error}"));
    let source = setup.broker.clone().subscribe(Subscription::new(setup.config.clone(), &identity));
    info!(member = identity.member, "consuming {} from {}", setup.config.topic, setup.config.broker);
    *lock(&shared.source) = Some(source.clone());
    let claims = setup.config.uses_store().then(|| {
        let held = shared.clone();
        let hold = move |error: &_| held.hold(Cause::Store, error);
        Arc::new(KeyClaims::new(shared.unit.name(), &setup.config, &setup.stores, &identity, hold))
    });
    let session = Session { shared, source, claims, cut: CancellationToken::new() };

    let cut_off_before = shared.driver.stats(|stats| stats.counts.cut_off);
    let took = session.dispatch(setup, setups).await;
    match shared.driver.detach() as u64 + shared.driver.stats(|stats| stats.counts.cut_off) - cut_off_before {
        0 => info!("drained in {} ms", took.as_millis()),
        overran => session.mark_unclean(format_args!(
            "the grace period ended with {overran} still running, which will run again"
        )),
    }
    if session.close().await && noted.is_ok() {
        identity.forget().unwrap_or_else(|error| warn!("{error}"));
    }
    *lock(&shared.source) = None;
    shared.driver.stats(|stats| stats.counts.handovers += session.source.takeovers());
}

impl Session<'_> {
    fn attach(&self, setup: &Arc<Setup>) {
        // The jobs hold the set-up, so that its handler is closed only after the last of them.
        let (shared, in_use) = (self.shared.clone(), setup.clone());
        let find_outage = Arc::new(move || {
            let shared = shared.clone();
            (in_use.checkup)()
                .map(move |()| shared.lifecycle.read(|machine| machine.in_outage(&shared.unit)))
                .boxed()
        });
        let (source, handler) = (self.source.clone(), setup.handler.clone());
        let wiring =
            Wiring { source, handler, claims: self.claims.clone(), find_outage, cut: self.cut.clone() };
        self.shared.driver.attach(setup.config.clone(), wiring);
    }

    /// Ends once the consumer has drained, as it may not run or must subscribe anew. Says how long that took.
    async fn dispatch(&self, setup: Arc<Setup>, setups: &mut watch::Receiver<Arc<Setup>>) -> Duration {
        let Shared { lifecycle, unit, driver, must_rejoin, .. } = &**self.shared;
        self.attach(&setup);
        let subscribed = setup.config.clone();
        drop(setup);
        let (mut phases, mut draining_since) = (lifecycle.watch(), None);
        loop {
            let grace = match &*phases.borrow_and_update() {
                machine if machine.is_forced() => Some(Duration::ZERO),
                machine if machine.may_run(unit) && !*must_rejoin.borrow() => None,
                _ => Some(lifecycle.grace()),
            };
            let step = driver.step(grace);
            step.holds.into_iter().for_each(|(cause, reason)| self.shared.hold(cause, reason));
            if step.is_running == draining_since.is_some() {
                self.source.set_leaving(!step.is_running);
                draining_since = (!step.is_running).then(Instant::now);
                match draining_since {
                    Some(_) => {
                        info!("draining: {} running", driver.read(|dispatcher| dispatcher.counts().running))
                    }
                    None => info!("the drain is called off"),
                }
            }
            if step.is_drained {
                return draining_since.map_or(Duration::ZERO, |since| since.elapsed());
            }
            tokio::select! {
                () = driver.changed() => {}
                Ok(()) = phases.changed() => {}
                Ok(()) = setups.changed() => {
                    let setup = setups.borrow_and_update().clone();
                    if subscribed.can_become(&setup.config) {
                        self.attach(&setup);
                    }
                    must_rejoin.send_replace(!subscribed.can_become(&setup.config));
                }
            }
        }
    }

    /// Says whether the broker and the stores have let go of all that this member claimed.
    async fn close(&self) -> bool {
        let flush = async {
            let Some(claims) = &self.claims else { return true };
            tokio::time::timeout(KILL_WAIT, claims.flush()).await.is_ok()
        };
        match tokio::join!(self.source.close(), flush) {
            (CloseResult::Clean, true) => {
                info!("settled and left");
                return true;
            }
            (CloseResult::Clean, false) => {
                warn!("the store did not confirm the release; its claims expire within 30 s")
            }
            (CloseResult::Claimed(why), _) => {
                warn!("the broker did not confirm the leave; its locks expire within 60 s: {why}")
            }
            (CloseResult::Unsettled(why), _) => {
                self.mark_unclean(format_args!("some handled messages will run again: {why}"))
            }
        }
        false
    }

    fn mark_unclean(&self, text: std::fmt::Arguments<'_>) {
        let unit = &self.shared.unit;
        self.shared.lifecycle.mark_drain_unclean(unit, format_args!("consumer {}: {text}", unit.name()));
    }
}
