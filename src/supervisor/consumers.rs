//! The running consumers, from their start to their end. `reconcile` changes them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tracing::Instrument;

use super::learnt;
use super::reconcile::Settled;
use super::setup::Factory;
use crate::config::{LATE_LEAVE_WAIT, Plan};
use crate::consumer::{Consumer, Membership};
use crate::error::{Error, Result};
use crate::hold::Unit;
use crate::lifecycle::{Event, Lifecycle};
use crate::outbox::Outbox;
use crate::problems::Problems;
use crate::sync::lock;
use crate::tasks::Tasks;

pub(super) struct Consumers {
    pub plan: Mutex<Arc<Plan>>,
    /// Held while the plan is being changed.
    pub changing: tokio::sync::Mutex<()>,
    pub learnt: learnt::Writer,
    pub consumers: Mutex<BTreeMap<String, Consumer>>,
    /// Consumers as they were before a change, each with what it needed then, while a handler of theirs may still run.
    pub earlier: Mutex<Vec<(Consumer, BTreeSet<String>)>>,
    /// By the names of their consumers.
    pub memberships: Mutex<BTreeMap<Vec<String>, Membership>>,
    outboxes: OnceLock<Vec<Arc<Outbox>>>,
    /// Those that are no one consumer's: of the traces, of Nacos and of the alerts.
    pub problems: Arc<Problems>,
    pub factory: Factory,
    pub lifecycle: Lifecycle,
    pub drains: Tasks,
    /// Members that wait for a listener before they leave.
    pub late_leaves: Tasks,
}

impl Consumers {
    pub fn new(plan: Plan, factory: Factory, problems: Arc<Problems>, drains: &Tasks) -> Self {
        enrol(&plan, &factory.lifecycle);
        Self {
            learnt: learnt::Writer::new(&plan),
            plan: Arc::new(plan).into(),
            changing: Default::default(),
            consumers: Mutex::default(),
            earlier: Mutex::default(),
            memberships: Mutex::default(),
            outboxes: OnceLock::new(),
            problems,
            lifecycle: factory.lifecycle.clone(),
            factory,
            drains: drains.clone(),
            late_leaves: Tasks::default(),
        }
    }

    pub fn plan(&self) -> Arc<Plan> {
        lock(&self.plan).clone()
    }

    pub fn consumer(&self, name: &str) -> Option<Consumer> {
        lock(&self.consumers).get(name).cloned()
    }

    pub fn sample(&self) {
        for consumer in lock(&self.consumers).values() {
            consumer.sample();
        }
    }

    pub fn outboxes(&self) -> Vec<Arc<Outbox>> {
        self.outboxes.get().cloned().unwrap_or_default()
    }

    pub async fn start(&self) -> Result<()> {
        let plan = self.plan();
        let outboxes = {
            let mut backends = self.factory.backends.lock().await;
            backends.open_outboxes(&plan.file).await?;
            backends.outboxes.clone()
        };
        drop(self.reconcile(Some((*plan).clone())).await?);
        self.outboxes.get_or_init(|| outboxes.values().cloned().collect());
        for (name, outbox) in outboxes {
            let file = &plan.file;
            let replay =
                outbox.replay(file.state_dir.clone(), file.session_timeout.0, self.lifecycle.clone());
            self.drains.spawn(replay.instrument(tracing::info_span!("outbox", %name)));
        }
        Ok(())
    }

    pub async fn reload(&self, plan: Plan) -> Result<Settled> {
        match plan.fixed_difference(&self.plan()) {
            Some(key) => Err(Error::failed(format!("a change to `{key}` needs a restart"))),
            None => self.reconcile(Some(plan)).await,
        }
    }

    /// Never ends.
    pub async fn follow_listeners(&self) {
        const SUBJECT: &str = "making consumers for the listeners";
        loop {
            self.factory.gateways.discoveries.notified().await;
            while let Err(error) = self.reconcile(None).await {
                self.problems.report(SUBJECT, error);
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            self.problems.clear(SUBJECT);
        }
    }

    /// Every consumer that may have a running handler, with what that handler needs.
    pub fn with_needs(&self) -> Vec<(Consumer, BTreeSet<String>)> {
        let plan = self.plan();
        let mut all = lock(&self.earlier).clone();
        for (name, consumer) in lock(&self.consumers).iter() {
            all.push((consumer.clone(), plan.needs[name].clone()));
        }
        all
    }

    /// Once the programs have stopped, hands over the queues that were kept for their listeners.
    pub async fn finish_leaving(&self) {
        if tokio::time::timeout(LATE_LEAVE_WAIT, self.late_leaves.wait()).await.is_err() {
            tracing::warn!("a listener may still be running, so its queue stays locked, for at most 60 s");
        }
    }

    /// Stops the workers and closes the brokers. If a handler still runs, returns what it may be using.
    pub async fn close(&self) -> Option<BTreeSet<String>> {
        self.remark_on_outboxes().await;
        self.factory.close().await;

        let mut used = None;
        let mut blocked = BTreeSet::new();
        for (consumer, needs) in self.with_needs() {
            // Any other ends with its program.
            if consumer.counts().running > 0 && consumer.can_be_interrupted() {
                blocked.insert(consumer.name().to_owned());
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

pub(super) fn enrol(plan: &Plan, lifecycle: &Lifecycle) {
    for (name, needs) in &plan.needs {
        lifecycle.apply(Event::Enrol(Unit::Consumer(name.clone()), needs.clone()));
    }
    for names in &plan.members {
        lifecycle.apply(Event::Bind(names.iter().cloned().map(Unit::Consumer).collect()));
    }
}
