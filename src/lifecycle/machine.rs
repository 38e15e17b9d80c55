//! The phase and the holds as a state machine: events go in, and no I/O happens here.

use std::collections::{BTreeMap, BTreeSet};

use crate::hold::{Cause, Hold, Scope, Unit};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Phase {
    #[default]
    Starting,
    Running,
    Paused,
    Draining,
    #[serde(rename = "tearing down")]
    TearingDown,
    /// No instance is running.
    Stopped,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Draining => "draining",
            Self::TearingDown => "tearing down",
            Self::Stopped => "stopped",
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Event {
    /// Resources and handlers are ready.
    Started,
    Stop,
    /// SIGINT: the first stops, and the second forces.
    Interrupt,
    Force,
    Hold(Hold),
    Lift(Scope, Cause),
    /// A unit exists, and needs these resources, directly or not.
    Enrol(Unit, BTreeSet<String>),
    Retire(Unit),
    /// These units are one member of a group, and so a hold on one holds them all.
    Bind(Vec<Unit>),
    /// A unit begins to consume, if it may.
    Enter(Unit),
    /// A unit has drained.
    Leave(Unit),
    /// Ends the drain, if every unit has left.
    TearDown,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Machine {
    /// Never `Paused`, which follows from the holds.
    stage: Phase,
    interrupted: bool,
    forced: bool,
    holds: BTreeMap<(Scope, Cause), Hold>,
    needs: BTreeMap<Unit, BTreeSet<String>>,
    /// For each unit, those that it is bound to.
    bound: BTreeMap<Unit, Vec<Unit>>,
    active: BTreeSet<Unit>,
}

impl Machine {
    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Started => self.advance(Phase::Running),
            Event::Stop => self.advance(Phase::Draining),
            Event::Interrupt => {
                self.forced |= self.interrupted;
                self.interrupted = true;
                self.advance(Phase::Draining);
            }
            Event::Force => {
                self.forced = true;
                self.advance(Phase::Draining);
            }
            Event::Hold(hold) => {
                let key = (hold.scope.clone(), hold.cause);
                // A pause by signal must not shorten the life of a pause by command.
                if hold.lasting || !self.holds.get(&key).is_some_and(|known| known.lasting) {
                    self.holds.insert(key, hold);
                }
            }
            Event::Lift(scope, cause) => drop(self.holds.remove(&(scope, cause))),
            Event::Enrol(unit, needs) => drop(self.needs.insert(unit, needs)),
            Event::Retire(unit) => {
                self.needs.remove(&unit);
                self.bound.remove(&unit);
                let gone = Scope::One(unit);
                self.holds.retain(|(scope, _), _| *scope != gone);
            }
            Event::Bind(units) => self.bound.extend(units.iter().map(|unit| (unit.clone(), units.clone()))),
            Event::Enter(unit) => {
                if self.may_run(&unit) {
                    self.active.insert(unit);
                }
            }
            Event::Leave(unit) => drop(self.active.remove(&unit)),
            Event::TearDown => {
                if self.stage == Phase::Draining && self.active.is_empty() {
                    self.advance(Phase::TearingDown);
                }
            }
        }
    }

    fn advance(&mut self, stage: Phase) {
        self.stage = self.stage.max(stage);
    }

    pub fn phase(&self) -> Phase {
        match self.stage {
            Phase::Running if self.holds().any(|hold| hold.scope == Scope::Everything) => Phase::Paused,
            stage => stage,
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.stage >= Phase::Draining
    }

    pub fn is_forced(&self) -> bool {
        self.forced
    }

    pub fn holds(&self) -> impl Iterator<Item = &Hold> {
        self.holds.values()
    }

    pub fn has_hold(&self, scope: &Scope, cause: Cause) -> bool {
        self.holds.contains_key(&(scope.clone(), cause))
    }

    pub fn holds_on<'a>(&'a self, unit: &'a Unit) -> impl Iterator<Item = &'a Hold> {
        self.holds().filter(|hold| self.covers(&hold.scope, unit))
    }

    pub fn covers(&self, scope: &Scope, unit: &Unit) -> bool {
        let bound = self.bound.get(unit).map_or(std::slice::from_ref(unit), Vec::as_slice);
        bound.iter().any(|unit| self.names(scope, unit))
    }

    fn names(&self, scope: &Scope, unit: &Unit) -> bool {
        match scope {
            Scope::Everything => true,
            Scope::One(one) => one == unit,
            Scope::UsersOf(resource) => self.needs.get(unit).is_some_and(|needs| needs.contains(resource)),
        }
    }

    pub fn units(&self) -> impl Iterator<Item = &Unit> {
        self.needs.keys()
    }

    pub fn has_unit(&self, unit: &Unit) -> bool {
        self.needs.contains_key(unit)
    }

    pub fn may_run(&self, unit: &Unit) -> bool {
        self.stage == Phase::Running && self.has_unit(unit) && self.holds_on(unit).next().is_none()
    }

    pub fn is_active(&self, unit: &Unit) -> bool {
        self.active.contains(unit)
    }

    /// Whether nothing in `scope` is consuming or still draining.
    pub fn is_drained(&self, scope: &Scope) -> bool {
        !self.active.iter().any(|unit| self.covers(scope, unit))
    }

    pub fn in_outage(&self, unit: &Unit) -> bool {
        self.holds_on(unit).any(|hold| hold.cause.is_outage())
    }
}

#[cfg(test)]
mod tests;
