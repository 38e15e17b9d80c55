//! The running consumers, and how a plan, first or reloaded, becomes them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, OnceLock};

use futures_util::FutureExt;
use futures_util::future::{join_all, try_join_all};
use indexmap::IndexMap;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::gateways::{self, Gateways};
use crate::backends::Backends;
use crate::broker::Sink;
use crate::config::{self, LATE_LEAVE_WAIT, Place, Plan};
use crate::consumer::{Consumer, FollowUpSender, Membership, Setup, Stores};
use crate::error::{Error, Result};
use crate::handler::{Destination, Exec, Forward, Function, Handler, Http, Pool};
use crate::hold::{Cause, Hold, Scope, Unit};
use crate::lifecycle::{Event, Lifecycle};
use crate::outbox::Outbox;
use crate::problems::Problems;
use crate::resource::Resources;
use crate::sync::lock;
use crate::trace::{self, Tracer};

pub(super) struct Consumers {
    plan: Mutex<Arc<Plan>>,
    consumers: Mutex<IndexMap<String, Consumer>>,
    /// Consumers as they were before a reload, each with what it needed then, while a handler of theirs may still run.
    earlier: Mutex<Vec<(String, Consumer, BTreeSet<String>)>>,
    /// By the names of their consumers.
    memberships: Mutex<BTreeMap<Vec<String>, Membership>>,
    /// A follow-up can open another broker at any time.
    backends: Arc<tokio::sync::Mutex<Backends>>,
    outboxes: OnceLock<Vec<Arc<Outbox>>>,
    tracer: Option<Arc<dyn Tracer>>,
    /// Those that are no one consumer's: of the traces, of Nacos and of the alerts.
    pub problems: Arc<Problems>,
    functions: BTreeMap<String, Function>,
    gateways: Gateways,
    place: Place,
    lifecycle: Lifecycle,
    resources: Arc<Resources>,
    drains: TaskTracker,
    /// A task for each handler, which closes it once it is unused or the teardown begins.
    closers: TaskTracker,
    /// Members that wait for a listener before they leave.
    late_leaves: TaskTracker,
    teardown: CancellationToken,
}

struct Prepared {
    name: String,
    setup: Setup,
    reachable: Result<()>,
}

impl Consumers {
    pub fn new(
        plan: Plan,
        functions: BTreeMap<String, Function>,
        gateways: Gateways,
        place: Place,
        lifecycle: &Lifecycle,
        resources: &Arc<Resources>,
        drains: &TaskTracker,
    ) -> Self {
        enrol(&plan, lifecycle);
        let problems = Arc::default();
        Self {
            plan: Arc::new(plan).into(),
            consumers: Mutex::default(),
            earlier: Mutex::default(),
            memberships: Mutex::default(),
            backends: Arc::default(),
            outboxes: OnceLock::new(),
            tracer: trace::from_environment(&problems),
            problems,
            functions,
            gateways,
            place,
            lifecycle: lifecycle.clone(),
            resources: resources.clone(),
            drains: drains.clone(),
            closers: TaskTracker::new(),
            late_leaves: TaskTracker::new(),
            teardown: CancellationToken::new(),
        }
    }

    pub fn plan(&self) -> Arc<Plan> {
        lock(&self.plan).clone()
    }

    pub fn consumer(&self, name: &str) -> Option<Consumer> {
        lock(&self.consumers).get(name).cloned()
    }

    pub fn sample(&self) {
        lock(&self.consumers).values().for_each(Consumer::sample);
    }

    pub fn outboxes(&self) -> Vec<Arc<Outbox>> {
        self.outboxes.get().cloned().unwrap_or_default()
    }

    pub async fn start(&self) -> Result<()> {
        let plan = self.plan();
        let prepared = self.prepare(&plan).await?;
        let outboxes = self.backends.lock().await.outboxes.clone();
        self.outboxes.get_or_init(|| outboxes.values().cloned().collect());
        prepared.into_iter().for_each(|prepared| self.install(prepared));
        self.add_memberships(&plan);
        for (name, outbox) in &outboxes {
            let replay = outbox.clone().replay(
                plan.file.state_dir.clone(),
                plan.file.session_timeout.0,
                self.lifecycle.clone(),
            );
            self.drains.spawn(replay.instrument(tracing::info_span!("outbox", %name)));
        }
        Ok(())
    }

    /// Changes nothing unless every new handler is ready.
    pub async fn reload(&self, plan: Plan) -> Result<()> {
        let old = self.plan();
        for (key, same) in [
            ("brokers", plan.file.brokers == old.file.brokers),
            ("resources", plan.file.resources == old.file.resources && plan.dependencies == old.dependencies),
            ("nacos", plan.file.nacos == old.file.nacos),
            ("alerts", plan.file.alerts == old.file.alerts),
            ("metrics", plan.file.metrics == old.file.metrics),
            ("signals", plan.signals == old.signals),
            ("state_dir", plan.file.state_dir == old.file.state_dir),
        ] {
            if !same {
                return Err(Error::failed(format!("a change to `{key}` needs a restart")));
            }
        }
        if gateways::supervised(&plan) != gateways::supervised(&old) {
            return Err(Error::failed(
                "a change to the programs, groups or topics of listeners needs a restart",
            ));
        }
        let prepared = self.prepare(&plan).await?;
        for Prepared { name, setup, reachable } in &prepared {
            let url = |config: &config::Consumer| match &config.handler {
                config::Handler::Http(http) => Some(http.url.clone()),
                _ => None,
            };
            if old.consumers.get(name).is_some_and(|was| url(was) != url(&setup.config)) {
                reachable.clone().map_err(|error| error.within(format_args!("consumer {name}")))?;
            }
        }

        let mut earlier = self.with_needs();
        earlier.retain(|(name, consumer, needs)| {
            plan.needs.get(name) != Some(needs)
                && (old.needs.contains_key(name) || consumer.counts().running > 0)
        });
        *lock(&self.earlier) = earlier;
        self.lifecycle.set_grace(plan.file.grace.0);
        enrol(&plan, &self.lifecycle);
        let before: Vec<(Unit, CancellationToken)> = lock(&self.consumers)
            .iter()
            .map(|(name, consumer)| (Unit::Consumer(name.clone()), consumer.closed()))
            .collect();
        for (unit, _) in before.iter().filter(|(unit, _)| !plan.needs.contains_key(unit.name())) {
            self.lifecycle.apply(Event::Retire(unit.clone()));
        }
        let dissolved: Vec<_> = lock(&self.memberships)
            .extract_if(.., |names, _| !plan.members.contains(names))
            .map(|(_, membership)| membership.dissolve())
            .collect();
        let plan = Arc::new(plan);
        *lock(&self.plan) = plan.clone();
        prepared.into_iter().for_each(|prepared| self.install(prepared));
        self.add_memberships(&plan);
        join_all(dissolved).await;

        for (unit, _) in before.iter().filter(|(unit, _)| !plan.needs.contains_key(unit.name())) {
            lock(&self.consumers).shift_remove(unit.name());
        }
        let running: Vec<Consumer> = lock(&self.consumers).values().cloned().collect();
        let old_workers = async {
            // An old worker that is still busy after the grace period may finish in its own time.
            tokio::select! {
                _ = join_all(before.iter().map(|(_, closed)| closed.cancelled())) => {}
                () = self.lifecycle.grace_period() => tracing::warn!("some handlers of the old set-up are still busy, and are left to finish"),
            }
        };
        tokio::join!(old_workers, join_all(running.iter().map(Consumer::rejoined)));
        Ok(())
    }

    /// Every consumer that may have a running handler, with what that handler needs.
    fn with_needs(&self) -> Vec<(String, Consumer, BTreeSet<String>)> {
        let (plan, mut all) = (self.plan(), lock(&self.earlier).clone());
        for (name, consumer) in lock(&self.consumers).iter() {
            all.extend(plan.needs.get(name).map(|needs| (name.clone(), consumer.clone(), needs.clone())));
        }
        all
    }

    /// Safe to cancel: a set-up that is dropped closes its handler.
    async fn prepare(&self, plan: &Plan) -> Result<Vec<Prepared>> {
        let (mut backends, mut setups) = (self.backends.lock().await, Vec::new());
        backends.open_outboxes(&plan.file).await?;
        let of = |name: &str, error: Error| error.within(format_args!("consumer {name}"));
        for name in plan.file.consumers.keys() {
            setups.push((
                name.clone(),
                self.set_up(plan, name, &mut backends).await.map_err(|error| of(name, error))?,
            ));
        }
        drop(backends);
        let ready = async |(name, setup): (String, Setup)| {
            setup.handler.ready().await.map_err(|error| of(&name, error))?;
            Ok(Prepared { reachable: setup.handler.probe().await, name, setup })
        };
        try_join_all(setups.into_iter().map(ready)).await
    }

    async fn set_up(&self, plan: &Plan, name: &str, backends: &mut Backends) -> Result<Setup> {
        let (file, config) = (&plan.file, plan.consumers[name].clone());
        let (broker, mut stores) = (backends.broker(file, &config.broker).await?, Stores::default());
        if let Some(store) = config.dedup_store() {
            stores.dedup = Some(backends.store(file, store).await?);
        }
        if let Some(store) = config.serial_store() {
            stores.serial = Some(backends.store(file, store).await?);
        }
        let is_batched = config.batch.is_some();
        let handler = Arc::new(match &config.handler {
            config::Handler::Function => Handler::Function(self.functions[name].clone()),
            config::Handler::Worker(worker) => {
                let recoveries = self.resources.recoveries(&plan.needs[name]);
                Handler::Worker(Pool::start(name, worker, &self.place, is_batched, recoveries))
            }
            config::Handler::Exec(command) => {
                Handler::Exec(Exec::new(name, command, &self.place, is_batched)?)
            }
            config::Handler::Http(http) => Handler::Http(Http::new(http, is_batched)?.into()),
            config::Handler::Listener(_) => Handler::Listener(self.gateways.listener(name, &config)?),
            config::Handler::Forward(forward) => {
                let sink = backends.lasting_sink(file, &forward.broker).await?;
                Handler::Forward(Forward::new(sink, Destination::Fixed(forward.clone())))
            }
        });
        let (unused, closed) = (self.teardown.child_token(), CancellationToken::new());
        self.closers.spawn({
            let (unused, handler, lifecycle) = (unused.clone(), handler.clone(), self.lifecycle.clone());
            let done = closed.clone().drop_guard();
            async move {
                unused.cancelled().await;
                handler.close().await.unwrap_or_else(|error| lifecycle.mark_unclean(error));
                drop(done);
            }
        });
        let (resources, needs) = (self.resources.clone(), Arc::new(plan.needs[name].clone()));
        let checkup = Box::new(move || {
            let (resources, needs) = (resources.clone(), needs.clone());
            async move { resources.checkup(&needs).await }.boxed()
        });
        let admin = Arc::new(broker.clone().admin(config.clone()).into());
        let follow_ups = self.follow_up_sender(&config, backends.lasting_sink(file, &config.broker).await?);
        let tracer = self.tracer.clone();
        let _in_use = unused.drop_guard();
        Ok(Setup { config, broker, admin, stores, handler, follow_ups, tracer, checkup, closed, _in_use })
    }

    fn follow_up_sender(&self, config: &config::Consumer, own: Arc<dyn Sink>) -> Arc<FollowUpSender> {
        // A reload cannot change the brokers, so any plan will do.
        let (plan, backends) = (self.plan(), self.backends.clone());
        let open = move |name: &str| {
            let (plan, backends, name) = (plan.clone(), backends.clone(), name.to_owned());
            async move {
                plan.file.choose_broker(Some(&name))?;
                backends.lock().await.lasting_sink(&plan.file, &name).await
            }
            .boxed()
        };
        Arc::new(FollowUpSender::new(config, own, Box::new(open)))
    }

    pub async fn finish_tracing(&self) {
        if let Some(tracer) = self.tracer.clone()
            && let Err(error) = tokio::task::spawn_blocking(move || tracer.finish()).await
        {
            tracing::warn!("the last spans were not exported: {error}");
        }
    }

    fn install(&self, Prepared { name, setup, reachable }: Prepared) {
        let unit = Unit::Consumer(name.clone());
        if let Err(error) = reachable {
            self.lifecycle.hold(Hold::new(Scope::One(unit.clone()), Cause::Handler, error));
        }
        match lock(&self.consumers).entry(name) {
            indexmap::map::Entry::Occupied(running) => running.get().replace(setup),
            indexmap::map::Entry::Vacant(place) => {
                let (consumer, task) = Consumer::new(unit, setup, self.lifecycle.clone(), &self.plan().file);
                self.drains.spawn(task);
                place.insert(consumer);
            }
        }
    }

    fn add_memberships(&self, plan: &Plan) {
        let (mut memberships, consumers) = (lock(&self.memberships), lock(&self.consumers));
        for names in &plan.members {
            memberships.entry(names.clone()).or_insert_with(|| {
                let consumers = names.iter().map(|name| consumers[name].clone()).collect();
                let (membership, task) = Membership::new(consumers, self.late_leaves.clone());
                self.drains.spawn(task);
                membership
            });
        }
    }

    /// Once the programs have stopped, hands over the queues that were kept for their listeners.
    pub async fn finish_leaving(&self) {
        self.late_leaves.close();
        if tokio::time::timeout(LATE_LEAVE_WAIT, self.late_leaves.wait()).await.is_err() {
            tracing::warn!("a listener may still be running, so its queue stays locked, for at most 60 s");
        }
    }

    /// Stops the workers and closes the brokers. If a handler still runs, returns what it may be using.
    pub async fn close(&self) -> Option<BTreeSet<String>> {
        self.teardown.cancel();
        self.closers.close();
        self.remark_on_outboxes().await;
        let backends = std::mem::take(&mut *self.backends.lock().await);
        tokio::join!(self.closers.wait(), backends.close());

        let (mut used, mut blocked) = (None, BTreeSet::new());
        for (name, consumer, needs) in self.with_needs() {
            // A listener ends with its program.
            if consumer.counts().running > 0 && !consumer.has_listener() {
                blocked.insert(name);
                used.get_or_insert_with(BTreeSet::new).extend(needs);
            }
        }
        for name in blocked {
            self.lifecycle.mark_unclean(format_args!(
                "consumer {name}: a handler is blocking its thread and cannot be cut off"
            ));
        }
        used
    }

    async fn remark_on_outboxes(&self) {
        let plan = self.plan();
        for outbox in self.outboxes().iter().filter(|outbox| plan.file.sends_locally(&outbox.name)) {
            let status = outbox.status().await;
            let count = match status.waiting.zip(status.set_aside) {
                Some((0, 0)) => continue,
                Some((waiting, set_aside)) => (waiting + set_aside).to_string(),
                None => "an unknown number of".into(),
            };
            self.lifecycle.remark(format!(
                "{count} sends to broker {} are only in the `local` outbox; keep the state folder {}, and run on it again \
                 to send them",
                outbox.name,
                plan.file.state_dir.display()
            ));
        }
    }
}

fn enrol(plan: &Plan, lifecycle: &Lifecycle) {
    for (name, needs) in &plan.needs {
        lifecycle.apply(Event::Enrol(Unit::Consumer(name.clone()), needs.clone()));
    }
    for names in &plan.members {
        lifecycle.apply(Event::Bind(names.iter().cloned().map(Unit::Consumer).collect()));
    }
}
