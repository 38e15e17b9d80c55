//! Moves messages from a broker to a handler and outcomes back, while the life cycle allows it.
//! Knows no broker by name.

mod board;
mod floor;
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
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::Instrument;

use crate::broker::admin::{Admin, SKIPPED};
use crate::broker::{Broker, Delivery, Settlement, Source, SourceStatus};
use crate::config;
use crate::handler::Handler;
use crate::hold::{Cause, Scope, Unit};
use crate::lifecycle::{Event, Lifecycle};
use crate::message::{Content, Message};
use crate::pace::backoff;
use crate::problems::Warnings;
use crate::sync::lock;
pub(crate) use gate::Stores;
pub(crate) use tally::{Activity, Counts, Incident};

const PROBE_INTERVAL: Duration = Duration::from_millis(200);

/// How long a status waits for the broker.
const STATUS_WAIT: Duration = Duration::from_secs(2);

/// All that a reload can replace.
pub(crate) struct Setup {
    pub config: config::Consumer,
    pub broker: Arc<dyn Broker>,
    pub admin: Arc<tokio::sync::Mutex<Box<dyn Admin>>>,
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
    board: board::Board,
    /// Those about its stores.
    warnings: Warnings,
    source: Mutex<Option<Arc<dyn Source>>>,
}

impl Consumer {
    /// Returns the consumer and its task, which ends once it has drained for a stop or been retired.
    pub fn new(
        unit: Unit,
        setup: Setup,
        lifecycle: Lifecycle,
        file: &config::File,
    ) -> (Self, impl Future<Output = ()> + use<>) {
        let span = tracing::info_span!("consumer", name = %unit.name());
        let shared = Arc::new(Shared {
            unit,
            lifecycle,
            state_dir: file.state_dir.clone(),
            tally: tally::Tally::new(file.metrics.is_some()),
            board: Default::default(),
            warnings: Warnings::default(),
            source: Mutex::default(),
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
        let (counts, source) = (self.shared.tally.counts(), self.source());
        Counts { handovers: counts.handovers + source.map_or(0, |source| source.takeovers()), ..counts }
    }

    pub fn activity(&self) -> Activity {
        self.shared.tally.activity(self.shared.board.slowest())
    }

    /// To be called every second, for the rate.
    pub fn sample(&self) {
        self.shared.tally.sample();
    }

    fn source(&self) -> Option<Arc<dyn Source>> {
        lock(&self.shared.source).clone()
    }

    /// Whether it has joined and its broker has not shown it the topic.
    pub fn lacks_topic(&self) -> bool {
        self.source().is_some_and(|source| !source.has_topic())
    }

    /// Counts a message that `skip` dead-lettered while no member had it.
    pub fn note_skipped(&self, id: &str) {
        self.shared.tally.note_dead(&Message::new(Content::unreadable(id, SKIPPED), 1), SKIPPED);
    }

    /// This member's queues, and with `of_group` the others too.
    pub async fn queues(&self, of_group: bool) -> SourceStatus {
        let (mut status, admin) = (SourceStatus::default(), self.setup.borrow().admin.clone());
        let has_several = self.setup.borrow().kind.has_many_queues();
        let ask = async {
            if let Some(source) = self.source() {
                status = source.status().await;
            }
            if of_group && (has_several || status.queues.is_empty()) {
                let mut all = admin.lock().await.survey().await?;
                for mut own in std::mem::take(&mut status.queues) {
                    match all.iter_mut().find(|queue| queue.name == own.name) {
                        Some(queue) => {
                            (own.owner, own.lag) = (queue.owner.take(), queue.lag);
                            *queue = own;
                        }
                        None => all.push(own),
                    }
                }
                status.queues = all;
            }
            Ok::<_, crate::error::Error>(())
        };
        match timeout(STATUS_WAIT, ask).await {
            Ok(Ok(())) => {}
            // The source's own problems say why.
            _ if !status.problems.is_empty() => {}
            Ok(Err(error)) => status.problems.push(format!("asking for the lag: {error}")),
            Err(_) => status.problems.push("asking for the lag: no answer in time".into()),
        }
        status.warnings.extend(self.shared.warnings.list());
        status
    }

    /// Dead-letters a message that is running here, or holds an ordered queue. False if none has this id.
    pub async fn skip(&self, id: &str, is_dry: bool) -> bool {
        // It may be on its way from the one place to the other.
        for _ in 0..5 {
            let Some(source) = self.source() else { return false };
            if is_dry {
                let blocks = |queue: &crate::broker::QueueStatus| {
                    queue.head.as_ref().is_some_and(|head| head.id == id)
                };
                return self.shared.board.skip(id, true) || source.status().await.queues.iter().any(blocks);
            }
            if let Some(delivery) = source.take_blocker(id).map(|taken| Delivery::new(&*source, taken)) {
                self.shared.tally.note_dead(&delivery.message, SKIPPED);
                delivery.settle(Settlement::Dead { error: SKIPPED.into() });
                return true;
            }
            if self.shared.board.skip(id, false) {
                return true;
            }
            sleep(Duration::from_millis(3)).await;
        }
        false
    }
}

async fn run(shared: Arc<Shared>, setups: watch::Receiver<Arc<Setup>>) {
    tokio::select! {
        () = work_shifts(&shared, setups.clone()) => {}
        () = check_stores(&shared, setups.clone()) => {}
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

async fn check_stores(shared: &Shared, mut setups: watch::Receiver<Arc<Setup>>) {
    loop {
        let stores = setups.borrow_and_update().stores.clone();
        stores.warnings().await.iter().for_each(|warning| shared.warnings.report(warning));
        tokio::select! {
            Ok(()) = setups.changed() => {}
            () = sleep(Warnings::RECHECK) => {}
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
            sleep(backoff(holds, PROBE_INTERVAL, Duration::from_secs(60))).await;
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
