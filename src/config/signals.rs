//! The `signals` section.

use nix::sys::signal::Signal::{self, *};
use serde::Deserialize;

use super::values::SignalName;
use crate::error::{Error, Result};

/// The signals for each action. A signal named here leaves the action that it has by default.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default)]
pub(crate) struct Signals {
    /// Drain, tear down and exit. Default: SIGUSR2, SIGTERM, SIGINT.
    stop: Option<Vec<SignalName>>,
    /// End the grace period now. Default: SIGQUIT, unless a resource has a `gateway`; that signal then goes to its program.
    force: Option<Vec<SignalName>>,
    /// Drain and leave the groups. Default: SIGTTOU.
    pause: Option<Vec<SignalName>>,
    /// Lift a pause. Default: SIGTTIN.
    resume: Option<Vec<SignalName>>,
    /// Apply the changed file and replace the workers. Default: SIGHUP.
    reload: Option<Vec<SignalName>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Stop,
    Force,
    Pause,
    Resume,
    Reload,
    /// To the programs that have a gateway.
    PassOn,
}

impl Signals {
    pub fn actions(&self, has_gateway: bool) -> Result<Vec<(Signal, Action)>> {
        let table: [(_, _, _, &[Signal]); 5] = [
            ("stop", Action::Stop, &self.stop, &[SIGUSR2, SIGTERM, SIGINT]),
            ("force", Action::Force, &self.force, &[SIGQUIT]),
            ("pause", Action::Pause, &self.pause, &[SIGTTOU]),
            ("resume", Action::Resume, &self.resume, &[SIGTTIN]),
            ("reload", Action::Reload, &self.reload, &[SIGHUP]),
        ];
        let mut actions: Vec<(Signal, Action)> = Vec::new();
        for (key, action, given, _) in table {
            for &SignalName(signal) in given.iter().flatten() {
                let refuse = |why: &str| {
                    Err(Error::invalid(format!("{signal} {why}")).at(format_args!("signals.{key}")))
                };
                match (signal, actions.iter().find(|(taken, _)| *taken == signal)) {
                    (SIGKILL | SIGSTOP, _) => return refuse("cannot be caught"),
                    (SIGSEGV | SIGILL | SIGFPE | SIGBUS | SIGCHLD | SIGPIPE, _) => {
                        return refuse("cannot be caught for this, as the system raises it by itself");
                    }
                    (_, Some((_, other))) if *other != action => return refuse("already has another action"),
                    (_, Some(_)) => {}
                    (_, None) => actions.push((signal, action)),
                }
            }
        }
        // A JVM answers it with a thread dump.
        if has_gateway && actions.iter().all(|(taken, _)| *taken != SIGQUIT) {
            actions.push((SIGQUIT, Action::PassOn));
        }
        for (_, action, _, defaults) in table.into_iter().filter(|(_, _, given, _)| given.is_none()) {
            for &signal in defaults {
                if actions.iter().all(|(taken, _)| *taken != signal) {
                    actions.push((signal, action));
                }
            }
        }
        if actions.iter().all(|(_, action)| *action != Action::Stop) {
            return super::wrong("signals.stop", "at least one signal must stop mqrun");
        }
        Ok(actions)
    }
}
