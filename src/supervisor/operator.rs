//! What an operator can ask of a running instance, by signal or by command.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot};
use tracing::warn;

use super::consumers::Consumers;
use super::pauses::{self, Pause};
use crate::config::suggest;
use crate::error::{Error, Result};
use crate::hold::{Cause, Hold, Scope, Unit};
use crate::lifecycle::{Lifecycle, Machine};

use crate::resource::Resources;

/// A request to reload, with where to send its result.
pub(super) type Reload = Option<oneshot::Sender<Result<()>>>;

pub(super) struct Operator {
    pub lifecycle: Lifecycle,
    pub consumers: Arc<Consumers>,
    pub resources: Arc<Resources>,
    pub has_passed_gate: AtomicBool,

    reload: mpsc::UnboundedSender<Reload>,
    pauses_file: PathBuf,
}

impl Operator {
    /// Puts back the pauses that earlier runs were given by command.
    pub fn new(
        lifecycle: &Lifecycle,
        consumers: &Arc<Consumers>,
        resources: &Arc<Resources>,
        reload: mpsc::UnboundedSender<Reload>,
    ) -> Result<Self> {
        let pauses_file = consumers.plan().file.state_dir.join("pauses.json");
        let operator = Self {
            lifecycle: lifecycle.clone(),
            consumers: consumers.clone(),
            resources: resources.clone(),
            has_passed_gate: AtomicBool::new(false),

            reload,
            pauses_file,
        };
        for pause in pauses::load(&operator.pauses_file)
            .map_err(|error| error.within(operator.pauses_file.display()))?
        {
            // A listener's consumer comes later.
            let later = pause.name.clone().filter(|_| consumers.plan().file.has_gateway());
            let later = later.map(|name| Scope::One(Unit::Consumer(name)));
            match operator.scope(pause.name.as_deref()).or_else(|error| later.ok_or(error)) {
                Ok(scope) => {
                    warn!("{scope} is still paused from before the restart; `mqrun resume` lifts that");
                    lifecycle.hold(Hold { lasting: true, ..Hold::new(scope, Cause::Operator, pause.reason) });
                }
                Err(error) => warn!("a pause from before the restart no longer applies: {error}"),
            }
        }
        Ok(operator)
    }

    pub fn save_pauses(&self) -> Result<()> {
        self.save_pauses_with(None)
    }

    /// `new` takes the place of a pause of the same scope.
    fn save_pauses_with(&self, new: Option<&Hold>) -> Result<()> {
        let stays = |hold: &&Hold| hold.lasting && new.is_none_or(|new| new.scope != hold.scope);
        let saved = |hold: &Hold| Pause {
            name: if let Scope::One(unit) = &hold.scope { Some(unit.name().into()) } else { None },
            reason: hold.reason.clone(),
        };
        let pauses: Vec<_> =
            self.lifecycle.read(|machine| machine.holds().filter(stays).chain(new).map(saved).collect());
        pauses::save(&self.pauses_file, pauses)
    }

    pub fn scope(&self, name: Option<&str>) -> Result<Scope> {
        let Some(name) = name else { return Ok(Scope::Everything) };
        let later = Scope::One(Unit::Consumer(name.into()));
        let is_entry = self.consumers.plan().entries.contains_key(name);
        self.lifecycle.read(|machine| match machine.units().find(|unit| unit.name() == name) {
            Some(unit) => Ok(Scope::One(unit.clone())),
            // A listener that the program does not have now.
            None if is_entry || machine.has_hold(&later, Cause::Operator) => Ok(later),
            None => Err(Error::invalid(format!(
                "there is no consumer {name:?}; {}",
                suggest(name, machine.units().map(Unit::name))
            ))),
        })
    }

    fn refuse_if_stopping(&self) -> Result<()> {
        if self.lifecycle.read(Machine::is_stopping) { Err(stopping()) } else { Ok(()) }
    }

    /// Ends when all that it covers has drained.
    pub async fn pause(&self, name: Option<&str>, reason: Option<String>) -> Result<()> {
        self.refuse_if_stopping()?;
        let (scope, reason) = (self.scope(name)?, reason.unwrap_or_else(|| "paused by command".into()));
        let (began, hold) = (Instant::now(), Hold::new(scope.clone(), Cause::Operator, reason));
        self.lifecycle.hold(hold.clone());
        let saved = self
            .save_pauses_with(Some(&hold))
            .map_err(|error| error.within("paused, but only until a restart"));
        self.lifecycle.hold(Hold { lasting: saved.is_ok(), ..hold });
        let is_held = |machine: &Machine| machine.has_hold(&scope, Cause::Operator);
        self.lifecycle.until(|machine| machine.is_drained(&scope) || !is_held(machine)).await;
        if !self.lifecycle.read(|machine| machine.is_drained(&scope)) && !self.lifecycle.read(is_held) {
            return Err(Error::failed("it was resumed before it had drained"));
        }
        let drained = self
            .lifecycle
            .drains_since(began, &scope)
            .map_err(|error| error.within("paused, but not cleanly"));
        saved.and(self.program_problems(&scope)).and(drained)
    }

    /// With no name, lifts every pause. Ends when all that may run again does.
    pub async fn resume(&self, name: Option<&str>) -> Result<()> {
        self.refuse_if_stopping()?;
        let scope = self.scope(name)?;
        let paused = |machine: &Machine| -> Vec<Scope> {
            machine
                .holds()
                .filter(|hold| hold.cause == Cause::Operator)
                .map(|hold| hold.scope.clone())
                .collect()
        };
        let paused = self.lifecycle.read(paused);
        if name.is_some() && !paused.contains(&scope) && paused.contains(&Scope::Everything) {
            return Err(Error::failed("everything is paused, so resume everything: leave the name out"));
        }
        for lifted in paused.into_iter().filter(|paused| name.is_none() || *paused == scope) {
            self.lifecycle.lift(lifted, Cause::Operator);
        }
        self.save_pauses()?;
        let is_back = |machine: &Machine, unit: &Unit| match unit {
            Unit::Consumer(_) => machine.is_active(unit),
            Unit::Program(name) => self.resources.has_resumed(name),
        };
        let waits = |machine: &Machine| {
            machine
                .units()
                .any(|unit| machine.covers(&scope, unit) && machine.may_run(unit) && !is_back(machine, unit))
        };
        while self.lifecycle.read(waits) {
            tokio::time::sleep(Duration::from_millis(2)).await;
            self.program_problems(&scope)?;
        }
        Ok(())
    }

    fn program_problems(&self, scope: &Scope) -> Result<()> {
        for resource in self.resources.status() {
            let unit = Unit::Program(resource.name.clone());
            let covered =
                self.lifecycle.read(|machine| machine.has_unit(&unit) && machine.covers(scope, &unit));
            if covered && let Some(problem) = resource.problems.first() {
                return Err(Error::failed(format!("resource {}: {problem}", resource.name)));
            }
        }
        Ok(())
    }

    /// Says whether this instance has the message.
    pub fn skip(&self, name: &str, id: &str, is_dry: bool) -> Result<bool> {
        self.scope(Some(name))?;
        let Some(consumer) = self.consumers.consumer(name) else { return Ok(false) };
        consumer.skip(id, is_dry)
    }

    pub async fn reload(&self) -> Result<()> {
        let (reply, result) = oneshot::channel();
        self.reload.send(Some(reply)).map_err(|_| stopping())?;
        result.await.map_err(|_| stopping())?
    }

    pub fn ask_for_reload(&self) -> Result<()> {
        self.reload.send(None).map_err(|_| stopping())
    }
}

fn stopping() -> Error {
    Error::failed("the instance is stopping")
}
