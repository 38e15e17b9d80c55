//! Moves messages from a broker to a handler and outcomes back, while the life cycle allows it.
//! Knows no broker by name.

mod gate;
mod shift;
mod slot;
mod tally;

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::Instrument;

use crate::broker::{Broker, Feed, FeedStatus};
use crate::config;
use crate::handler::Handler;
use crate::hold::{Cause, Scope, Unit};
use crate::lifecycle::{Event, Lifecycle};
use crate::pace::{backoff, lock};
pub(crate) use gate::Stores;
pub(crate) use tally::Counts;

const PROBE_INTERVAL: Duration = Duration::from_millis(200);

/// All that a reload can replace.
pub(crate) struct Setup {
    pub config: config::Consumer,
    pub broker: Arc<dyn Broker>,
    pub kind: config::Kind,
    pub stores: Stores,
    pub handler: Arc<Handler>,
    /// Ends once the resources that the consumer needs have been looked at afresh.
    pub checkup: Box<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>,
    /// Dropped with the last slot that uses this set-up, after which its handler is closed.
    pub _in_use: DropGuard,
    /// Cancelled once that has happened.
    pub closed: CancellationToken,
}

#[derive(Clone)]
pub(crate) struct Consumer {
    shared: Arc<Shared>,
    setup: watch::Sender<Arc<Setup>>,
}

struct Shared {
    unit: Unit,
    lifecycle: Lifecycle,
    state_dir: PathBuf,
    tally: tally::Tally,
    feed: Mutex<Option<Arc<dyn Feed>>>,
}

impl Consumer {
    /// Returns the consumer and its task, which ends once it has drained for a stop or been retired.
    pub fn new(
        unit: Unit,
        setup: Setup,
        lifecycle: Lifecycle,
        state_dir: PathBuf,
    ) -> (Self, impl Future<Output = ()>) {
        let span = tracing::info_span!("consumer", name = %unit.name());
        let shared = Arc::new(Shared {
            unit,
            lifecycle,
            state_dir,
            tally: Default::default(),
            feed: Mutex::default(),
        });
        let (setup, setups) = watch::channel(Arc::new(setup));
        (Self { shared: shared.clone(), setup }, run(shared, setups).instrument(span))
    }

    pub fn replace(&self, setup: Setup) {
        self.setup.send_replace(Arc::new(setup));
    }

    /// Cancelled once the handler that it has now is closed.
    pub fn closed(&self) -> CancellationToken {
        self.setup.borrow().closed.clone()
    }

    pub fn counts(&self) -> Counts {
        self.shared.tally.counts()
    }

    pub async fn feed_status(&self) -> FeedStatus {
        let feed = lock(&self.shared.feed).clone();
        match feed {
            Some(feed) => feed.status().await,
            None => FeedStatus::default(),
        }
    }
}

async fn run(shared: Arc<Shared>, setups: watch::Receiver<Arc<Setup>>) {
    tokio::select! {
        () = work_shifts(&shared, setups.clone()) => {}
        () = lift_own_holds(&shared, Cause::Breaker, &setups) => {}
        () = lift_own_holds(&shared, Cause::Handler, &setups) => {}
        () = lift_own_holds(&shared, Cause::Store, &setups) => {}
    }
}

async fn work_shifts(shared: &Arc<Shared>, mut setups: watch::Receiver<Arc<Setup>>) {
    let (lifecycle, unit) = (&shared.lifecycle, &shared.unit);
    let is_over = |machine: &crate::lifecycle::Machine| machine.is_stopping() || !machine.has_unit(unit);
    loop {
        lifecycle
            .until(|machine| is_over(machine) || (machine.may_run(unit) && lifecycle.flag.is_on()))
            .await;
        if lifecycle.read(is_over) {
            return;
        }
        lifecycle.apply(Event::Enter(unit.clone()));
        if lifecycle.read(|machine| machine.is_active(unit)) {
            shift::work(shared, &mut setups).await;
            lifecycle.apply(Event::Leave(unit.clone()));
        }
    }
}

async fn lift_own_holds(shared: &Shared, cause: Cause, setups: &watch::Receiver<Arc<Setup>>) {
    let scope = Scope::One(shared.unit.clone());
    loop {
        shared.lifecycle.until(|machine| machine.has_hold(&scope, cause)).await;
        if cause == Cause::Breaker {
            let cooldown = setups.borrow().config.breaker.map(|breaker| breaker.cooldown.0);
            sleep(cooldown.unwrap_or_default()).await;
        } else {
            // A probe can pass while messages still cannot, as with a bad certificate.
            let holds = shared.tally.unreachable.fetch_add(1, Relaxed);
            sleep(backoff(holds, PROBE_INTERVAL, Duration::from_secs(10))).await;
            while probe(cause, setups).await.is_err() {
                sleep(PROBE_INTERVAL).await;
            }
        }
        shared.lifecycle.lift(scope.clone(), cause);
    }
}

async fn probe(cause: Cause, setups: &watch::Receiver<Arc<Setup>>) -> crate::error::Result<()> {
    let (handler, stores) = {
        let setup = setups.borrow();
        (setup.handler.clone(), setup.stores.clone())
    };
    if cause == Cause::Store { stores.probe().await } else { handler.probe().await }
}
