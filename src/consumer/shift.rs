//! One stay in the group: join, dispatch, drain, leave.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, info, warn};

use super::floor::Floor;
use super::gate::Gate;
use super::slot::Slot;
use super::{Setup, Shared};
use crate::broker::{CloseResult, Subscription};
use crate::config::KILL_WAIT;
use crate::error::Error;
use crate::identity::Identity;
use crate::sync::lock;

pub(super) async fn work(shared: &Arc<Shared>, setups: &mut watch::Receiver<Arc<Setup>>) {
    let setup = setups.borrow_and_update().clone();
    let mut identity = Identity::new(&shared.state_dir, shared.unit.name());
    let noted =
        identity.note().inspect_err(|error| warn!("a crash would stall its queues for a minute: {error}"));
    let source = setup.broker.clone().subscribe(Subscription {
        config: setup.config.clone(),
        member: identity.member.clone(),
        previous: identity.previous.clone(),
    });
    info!(member = identity.member, "consuming {} from {}", setup.config.topic, setup.config.broker);
    *lock(&shared.source) = Some(source.clone());
    let floor = Arc::new(Floor {
        shared: shared.clone(),
        source,
        gate: Gate::new(shared, &setup, &identity),
        end: CancellationToken::new(),
        cut: CancellationToken::new(),
        trial: Mutex::default(),
        slots: TaskTracker::new(),
    });

    floor.dispatch(setup, setups).await;
    floor.drain().await;
    let (farewell, is_flushed) = tokio::join!(floor.source.close(), floor.flush());
    match farewell {
        CloseResult::Clean if !is_flushed => {
            warn!("left without a word from the store, whose claims will expire")
        }
        CloseResult::Clean => {
            info!("settled and left");
            if let Some(Err(error)) = noted.is_ok().then(|| identity.forget()) {
                warn!("{error}");
            }
        }
        CloseResult::Claimed(why) => {
            warn!("left without a word from the broker, whose claims will expire: {why}")
        }
        CloseResult::Unsettled(why) => {
            floor.mark_unclean(format_args!("some handled messages will run again: {why}"))
        }
    }
    *lock(&shared.source) = None;
    shared.tally.handovers.fetch_add(floor.source.takeovers(), Relaxed);
}

impl Floor {
    /// Keeps slots at work on the newest set-up, until the consumer may not run or must subscribe anew.
    async fn dispatch(self: &Arc<Self>, mut setup: Arc<Setup>, setups: &mut watch::Receiver<Arc<Setup>>) {
        loop {
            let retire = self.end.child_token();
            for (number, seat) in self.shared.board.seats(setup.config.concurrency).into_iter().enumerate() {
                let slot =
                    Slot { number, seat, floor: self.clone(), setup: setup.clone(), retire: retire.clone() };
                self.slots.spawn_on(slot.work().in_current_span(), &setup.handler.runtime());
            }
            let _retire = retire.drop_guard();
            tokio::select! {
                () = self.end.cancelled() => return,
                () = self.shared.lifecycle.until(|machine| !machine.may_run(&self.shared.unit)) => return,
                Ok(()) = setups.changed() => {}
            }
            let new = setups.borrow_and_update().clone();
            if !setup.config.can_become(&new.config, new.kind) {
                return;
            }
            setup = new;
        }
    }

    async fn drain(&self) {
        let (began, tally) = (Instant::now(), &self.shared.tally);
        self.end.cancel();
        self.source.leave();
        self.slots.close();
        if self.shared.lifecycle.flag.stopped.load(Relaxed) {
            // A slot can see the flag before the signal is logged, and the log should read in order.
            self.shared.lifecycle.until(crate::lifecycle::Machine::is_stopping).await;
        }
        info!("draining: {} running", tally.running.load(Relaxed));
        tokio::select! {
            biased;
            () = self.slots.wait() => return info!("drained in {} ms", began.elapsed().as_millis()),
            () = self.shared.lifecycle.grace_period() => {}
        }
        let before = tally.cut_off.load(Relaxed);
        self.cut.cancel();
        let ended = tokio::time::timeout(KILL_WAIT, self.slots.wait()).await.is_ok();
        let stuck = if ended { 0 } else { tally.running.load(Relaxed) };
        if let overran @ 1.. = tally.cut_off.load(Relaxed) - before + stuck {
            self.mark_unclean(format_args!(
                "the grace period ended with {overran} still running, which will run again"
            ));
        }
    }

    /// Says whether the stores have all that they should.
    async fn flush(&self) -> bool {
        let Some(gate) = &self.gate else { return true };
        tokio::time::timeout(KILL_WAIT, gate.flush()).await.is_ok()
    }

    fn mark_unclean(&self, text: std::fmt::Arguments<'_>) {
        self.shared
            .lifecycle
            .mark_unclean(Error::failed(text).within(format_args!("consumer {}", self.shared.unit.name())));
    }
}
