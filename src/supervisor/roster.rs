//! The running consumers, and how a plan, first or reloaded, becomes them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use futures_util::future::{join_all, try_join_all};
use indexmap::IndexMap;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::life::Parts;
use crate::broker::{self, Broker};
use crate::config::{Place, Plan};
use crate::consumer::{Consumer, Setup};
use crate::error::{Error, Result};
use crate::handler::{Function, Handler};
use crate::hold::{Cause, Hold, Scope, Unit};
use crate::lifecycle::{Event, Lifecycle};
use crate::pace::lock;
use crate::resource::Resources;

pub(super) struct Roster {
    plan: Mutex<Arc<Plan>>,
    consumers: Mutex<IndexMap<String, Consumer>>,
    brokers: Mutex<BTreeMap<String, Arc<dyn Broker>>>,
    functions: BTreeMap<String, Function>,
    place: Place,
    lifecycle: Lifecycle,
    resources: Arc<Resources>,
    drains: TaskTracker,
    /// A task for each handler, which closes it once it is unused or the teardown begins.
    closers: TaskTracker,
    teardown: CancellationToken,
}

struct Prepared {
    name: String,
    setup: Setup,
    reachable: Result<()>,
}

impl Roster {
    pub fn new(
        plan: Plan,
        parts: &Parts,
        place: Place,
        lifecycle: &Lifecycle,
        resources: &Arc<Resources>,
        drains: &TaskTracker,
    ) -> Self {
        enrol(&plan, lifecycle);
        Self {
            plan: Arc::new(plan).into(),
            consumers: Mutex::default(),
            brokers: Mutex::default(),
            functions: parts.functions.clone(),
            place,
            lifecycle: lifecycle.clone(),
            resources: resources.clone(),
            drains: drains.clone(),
            closers: TaskTracker::new(),
            teardown: CancellationToken::new(),
        }
    }

    pub fn plan(&self) -> Arc<Plan> {
        lock(&self.plan).clone()
    }

    pub fn consumer(&self, name: &str) -> Option<Consumer> {
        lock(&self.consumers).get(name).cloned()
    }

    pub async fn start(&self) -> Result<()> {
        let prepared = self.prepare(&self.plan()).await?;
        prepared.into_iter().for_each(|prepared| self.install(prepared));
        Ok(())
    }

    /// Changes nothing unless every new handler is ready.
    pub async fn reload(&self, plan: Plan) -> Result<()> {
        let old = self.plan();
        for (key, same) in [
            ("brokers", plan.file.brokers == old.file.brokers),
            ("resources", plan.file.resources == old.file.resources && plan.order == old.order),
            ("signals", plan.signals == old.signals),
            ("state_dir", plan.file.state_dir == old.file.state_dir),
        ] {
            if !same {
                return Err(Error::failed(format!("a change to `{key}` needs a restart")));
            }
        }
        let prepared = self.prepare(&plan).await?;
        for Prepared { name, setup, reachable } in &prepared {
            let was = old.file.consumers.get(name).and_then(|was| was.handler.as_ref());
            if was
                .is_some_and(|was| was.http != setup.config.handler.as_ref().and_then(|new| new.http.clone()))
            {
                reachable.clone().map_err(|error| error.within(format_args!("consumer {name}")))?;
            }
        }

        self.lifecycle.set_grace(plan.file.grace.0);
        enrol(&plan, &self.lifecycle);
        let before: Vec<(Unit, CancellationToken)> = lock(&self.consumers)
            .iter()
            .map(|(name, consumer)| (Unit::Consumer(name.clone()), consumer.closed()))
            .collect();
        for (unit, _) in before.iter().filter(|(unit, _)| !plan.needs.contains_key(unit.name())) {
            self.lifecycle.apply(Event::Retire(unit.clone()));
        }
        let plan = Arc::new(plan);
        *lock(&self.plan) = plan.clone();
        prepared.into_iter().for_each(|prepared| self.install(prepared));

        for (unit, _) in before.iter().filter(|(unit, _)| !plan.needs.contains_key(unit.name())) {
            self.lifecycle.until(|machine| !machine.is_active(unit)).await;
            lock(&self.consumers).shift_remove(unit.name());
        }
        // An old worker that is still busy after the grace period may finish in its own time.
        tokio::select! {
            _ = join_all(before.iter().map(|(_, closed)| closed.cancelled())) => {}
            () = self.lifecycle.grace_period() => tracing::warn!("some old workers are still busy, and will exit when done"),
        }
        Ok(())
    }

    /// Safe to cancel: a set-up that is dropped closes its handler.
    async fn prepare(&self, plan: &Plan) -> Result<Vec<Prepared>> {
        for name in plan.file.consumers.values().map(|consumer| &consumer.broker) {
            if !lock(&self.brokers).contains_key(name) {
                let opened = broker::open(&plan.file, name).await?;
                lock(&self.brokers).insert(name.clone(), opened);
            }
        }
        let one = async |name: &String| {
            let setup = self.set_up(plan, name)?;
            setup.handler.ready().await?;
            Ok(Prepared { name: name.clone(), reachable: setup.handler.probe().await, setup })
        };
        let named = async |name| {
            one(name).await.map_err(|error: Error| error.within(format_args!("consumer {name}")))
        };
        try_join_all(plan.file.consumers.keys().map(named)).await
    }

    fn set_up(&self, plan: &Plan, name: &str) -> Result<Setup> {
        let config = plan.file.consumers[name].clone();
        let handler = Arc::new(match &config.handler {
            Some(handler) => Handler::new(name, handler, config.concurrency, &self.place)?,
            None => Handler::Function(self.functions[name].clone()),
        });
        let (unused, closed) = (self.teardown.child_token(), CancellationToken::new());
        self.closers.spawn({
            let (unused, handler, lifecycle) = (unused.clone(), handler.clone(), self.lifecycle.clone());
            let done = closed.clone().drop_guard();
            async move {
                unused.cancelled().await;
                handler.close().await.unwrap_or_else(|error| lifecycle.blemish(error));
                drop(done);
            }
        });
        let (resources, needs) = (self.resources.clone(), Arc::new(plan.needs[name].clone()));
        let checkup = move || {
            let (resources, needs) = (resources.clone(), needs.clone());
            async move { resources.checkup(&needs).await }.boxed()
        };
        let broker = lock(&self.brokers)[&config.broker].clone();
        Ok(Setup {
            config,
            broker,
            handler,
            checkup: Box::new(checkup),
            closed,
            _in_use: unused.drop_guard(),
        })
    }

    fn install(&self, Prepared { name, setup, reachable }: Prepared) {
        let unit = Unit::Consumer(name.clone());
        if let Err(error) = reachable {
            self.lifecycle.hold(Hold::new(Scope::One(unit.clone()), Cause::Handler, error));
        }
        match lock(&self.consumers).entry(name) {
            indexmap::map::Entry::Occupied(running) => running.get().replace(setup),
            indexmap::map::Entry::Vacant(place) => {
                let (consumer, task) =
                    Consumer::new(unit, setup, self.lifecycle.clone(), self.plan().file.state_dir.clone());
                self.drains.spawn(task);
                place.insert(consumer);
            }
        }
    }

    /// Stops the workers and closes the brokers. If a handler still runs, returns what it may be using.
    pub async fn close(&self) -> Option<BTreeSet<String>> {
        self.teardown.cancel();
        self.closers.close();
        let brokers = std::mem::take(&mut *lock(&self.brokers));
        tokio::join!(self.closers.wait(), join_all(brokers.values().map(|broker| broker.close())));

        let (plan, mut used) = (self.plan(), None);
        for (name, _) in lock(&self.consumers).iter().filter(|(_, consumer)| consumer.counts().running > 0) {
            self.lifecycle.blemish(format_args!(
                "consumer {name}: a handler is blocking its thread and cannot be cut off"
            ));
            let needs = plan.needs.get(name).into_iter().flatten().cloned();
            used.get_or_insert_with(BTreeSet::new).extend(needs);
        }
        used
    }
}

fn enrol(plan: &Plan, lifecycle: &Lifecycle) {
    for (name, needs) in &plan.needs {
        lifecycle.apply(Event::Enrol(Unit::Consumer(name.clone()), needs.clone()));
    }
}
