//! One resource's life: start after what it needs, watch, restart, and stop after its users.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;
use tracing::{error, info};

use super::instance::{Exit, Instance};
use super::{Node, Resources, State, probe};
use crate::config::{HumanDuration, When};
use crate::error::Error;
use crate::hold::{Cause, Hold, Scope};
use crate::lifecycle::{Event, Machine};
use crate::pace::backoff;
use crate::sync::lock;

/// The least time between probes that failing handlers ask for.
const CHECKUP_GAP: Duration = Duration::from_millis(20);
/// After this long up, a failure starts a new run of restarts.
const HEALTHY: Duration = Duration::from_secs(10);

pub(super) struct ResourceTask {
    pub all: Arc<Resources>,
    pub node: Arc<Node>,
}

/// Also after a panic, since what it needs waits for this.
impl Drop for ResourceTask {
    fn drop(&mut self) {
        self.node.view.send_modify(|view| (view.state, view.pid) = (State::Stopped, None));
    }
}

impl ResourceTask {
    pub async fn run(self) {
        let mut instance = Instance::default();
        self.all.teardown.run_until_cancelled(self.serve(&mut instance)).await;
        self.all.teardown.cancelled().await;
        for user in self.all.nodes.values().filter(|user| user.needs.contains(&self.node.name)) {
            user.until(|view| view.state == State::Stopped).await;
        }
        if self.node.value.is_some() && self.all.is_spared(&self.node.name) {
            self.mark_unclean("left open, as a handler that uses it is still running");
        } else if instance.has_begun() {
            let began = Instant::now();
            self.node.view.send_modify(|view| view.state = State::Stopping);
            info!("stopping");
            match instance.stop(&self.node).await {
                Ok(()) => info!("stopped in {} ms", began.elapsed().as_millis()),
                Err(error) => self.mark_unclean(error),
            }
        }
    }

    async fn serve(&self, instance: &mut Instance) {
        match self.unless_stopping(self.start(instance)).await {
            Some(Ok(())) => {}
            Some(Err(error)) => return self.fail(error),
            None => return,
        }
        let mut restarts = 0;
        loop {
            let up = Instant::now();
            let exit = tokio::select! {
                biased;
                exit = instance.exit(&self.node) => Exit { text: format!("it ended ({})", exit.text), ..exit },
                text = self.watch() => Exit { status: None, text },
            };
            self.node.view.send_modify(|view| (view.incarnation, view.pid) = (None, None));
            if !(self.node.config.is_main && exit.status == Some(0)) {
                self.down(&exit.text);
            }
            if up.elapsed() > HEALTHY {
                restarts = 0;
            }
            if self.unless_stopping(self.restart(instance, exit, &mut restarts)).await != Some(true) {
                return;
            }
        }
    }

    async fn start(&self, instance: &mut Instance) -> Result<(), Error> {
        for need in &self.node.needs {
            self.all.nodes[need].until(|view| view.state == State::Up).await;
        }
        let began = Instant::now();
        self.node.view.send_modify(|view| view.state = State::Starting);
        info!("starting");
        instance.start(&self.node).await?;
        info!("ready in {} ms", began.elapsed().as_millis());
        self.node.view.send_modify(|view| {
            view.starts += 1;
            (view.incarnation, view.pid) = (Some(view.starts), instance.pid(&self.node));
        });
        self.up();
        Ok(())
    }

    /// Probes at intervals and on request. Ends, with the reason, when only a restart can help.
    async fn watch(&self) -> String {
        let node = &self.node;
        let (mut failures, mut counted_at) = (0, None::<Instant>);
        let Some(ready) = &node.config.ready else {
            loop {
                node.checkup.notified().await;
                let asked = Instant::now();
                // Time for a death to be reported.
                sleep(CHECKUP_GAP).await;
                node.view.send_modify(|view| view.checked = asked);
            }
        };
        loop {
            let asked_for = tokio::time::timeout(ready.interval(), node.checkup.notified()).await.is_ok();
            let asked = Instant::now();
            match probe::probe(&node.name, ready, &node.place).await {
                Ok(()) => {
                    failures = 0;
                    counted_at = None;
                    self.up();
                }
                Err(error) => {
                    self.down(&format!("its probe failed: {error}"));
                    // While something below it is down, a restart would not help.
                    let needs_are_up =
                        node.needs.iter().all(|need| self.all.nodes[need].view.borrow().state == State::Up);
                    // Probes that failing handlers ask for must not hurry a restart.
                    if needs_are_up && counted_at.is_none_or(|at| asked - at >= ready.interval()) {
                        failures += 1;
                        counted_at = Some(asked);
                    }
                    if node.config.is_ours() && failures >= ready.failures() {
                        return format!("{failures} probes in a row failed, the last: {error}");
                    }
                }
            }
            node.view.send_modify(|view| view.checked = asked);
            if asked_for {
                sleep(CHECKUP_GAP).await;
            }
        }
    }

    /// False if the policy rules it out, in which case mqrun stops.
    async fn restart(&self, instance: &mut Instance, mut exit: Exit, restarts: &mut u32) -> bool {
        let policy = &self.node.config.restart;
        loop {
            if let (true, Some(status @ 1..)) = (self.node.config.is_main, exit.status) {
                self.fail(Error::failed(&exit.text).with_status(Some(status)));
                return false;
            }
            if exit.status == Some(0) && (policy.when == When::OnFailure || self.node.config.is_main) {
                info!("it ended cleanly and is not to be restarted, so mqrun stops");
                self.all.lifecycle.apply(Event::Stop);
                return false;
            }
            if policy.when == When::Never || policy.max.is_some_and(|max| !max.allows(*restarts + 1)) {
                self.fail(Error::failed(format!(
                    "{}, and its `restart` policy allows no more restarts",
                    exit.text
                )));
                return false;
            }
            tokio::select! {
                () = self.all.lifecycle.until(|machine| machine.is_drained(&self.users())) => {}
                // It is gone already, and a handler may be waiting for it to come back.
                () = self.all.lifecycle.grace_period(), if instance.has_ended(&self.node) => {}
            }
            if instance.has_begun()
                && let Err(error) = instance.stop(&self.node).await
            {
                error!("{error}");
            }
            let given = policy.backoff.get(*restarts as usize).or(policy.backoff.last());
            let wait = given
                .map_or(backoff(*restarts, Duration::from_millis(100), Duration::from_secs(30)), |wait| {
                    wait.0
                });
            *restarts += 1;
            info!("restarting in {}", HumanDuration(wait));
            sleep(wait).await;
            let Err(error) = self.start(instance).await else { return true };
            error!("{error}");
            exit = Exit { status: None, text: error.to_string() };
            self.down(&exit.text);
        }
    }

    fn users(&self) -> Scope {
        Scope::UsersOf(self.node.name.clone())
    }

    fn up(&self) {
        if self.all.lifecycle.read(|machine| machine.has_hold(&self.users(), Cause::Resource)) {
            lock(&self.node.recoveries).iter().for_each(|counter| counter.send_modify(|count| *count += 1));
        }
        self.node.view.send_if_modified(|view| std::mem::replace(&mut view.state, State::Up) != State::Up);
        self.all.lifecycle.lift(self.users(), Cause::Resource);
    }

    fn down(&self, why: &str) {
        self.all.lifecycle.hold(Hold::new(
            self.users(),
            Cause::Resource,
            format!("{} is down: {why}", self.node.name),
        ));
        self.node.view.send_modify(|view| view.state = State::Down);
    }

    async fn unless_stopping<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.all.lifecycle.until(Machine::is_stopping) => None,
            done = work => Some(done),
        }
    }

    fn fail(&self, error: Error) {
        self.all.lifecycle.fail(error.within(format_args!("resource {}", self.node.name)));
    }

    fn mark_unclean(&self, what: impl std::fmt::Display) {
        self.all.lifecycle.mark_unclean(format_args!("resource {}: {what}", self.node.name));
    }
}
