//! Catches signals and turns them into what they stand for.

use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::mpsc;
use tracing::{error, info};

use super::operator::Operator;
use crate::config::Action;
use crate::error::{Context, Result};
use crate::hold::{Cause, Hold, RunFlag, Scope};
use crate::lifecycle::Event;

/// The kernel keeps no order between different signals that are pending together.
const TOGETHER: Duration = Duration::from_millis(10);

pub(super) struct Caught(Vec<(Signal, Action, unix::Signal)>);

pub(super) fn catch(actions: &[(Signal, Action)], flag: &RunFlag) -> Result<Caught> {
    let catch_one = |&(signal, action): &(Signal, Action)| {
        let stream = unix::signal(SignalKind::from_raw(signal as i32))?;
        if matches!(action, Action::Stop | Action::Force) {
            signal_hook::flag::register(signal as i32, flag.stopped.clone())?;
            signal_hook::flag::register_usize(signal as i32, flag.run.clone(), 0)?;
        }
        // Whoever started mqrun may have left it blocked.
        SigSet::from(signal).thread_unblock()?;
        Ok((signal, action, stream))
    };
    actions.iter().map(catch_one).collect::<std::io::Result<_>>().map(Caught).context("cannot catch signals")
}

impl Caught {
    pub fn forward(self, operator: &Arc<Operator>) {
        let (switch, switches) = mpsc::unbounded_channel();
        crate::tasks::spawn(pause_and_resume(operator.clone(), switches));
        for (signal, action, mut stream) in self.0 {
            let (operator, switch) = (operator.clone(), switch.clone());
            crate::tasks::spawn(async move {
                while stream.recv().await.is_some() {
                    info!("got {signal}");
                    match action {
                        // Its task lasts as long as this one.
                        Action::Pause | Action::Resume => drop(switch.send((signal, action))),
                        _ => act(&operator, signal, action),
                    }
                }
            });
        }
    }
}

/// A pause and a resume that come together cancel out: whichever changes the state is taken as the first.
async fn pause_and_resume(operator: Arc<Operator>, mut switches: mpsc::UnboundedReceiver<(Signal, Action)>) {
    while let Some((signal, action)) = switches.recv().await {
        tokio::time::sleep(TOGETHER).await;
        let others: Vec<_> = std::iter::from_fn(|| switches.try_recv().ok()).collect();
        if others.iter().all(|(_, other)| *other == action) {
            act(&operator, signal, action);
        } else {
            info!("a pause and a resume came together, so nothing changes");
        }
    }
}

fn act(operator: &Operator, signal: Signal, action: Action) {
    let lifecycle = &operator.lifecycle;
    let report = |error| error!("{signal}: {error}");
    match action {
        Action::Stop if signal == Signal::SIGINT => lifecycle.apply(Event::Interrupt),
        Action::Stop => lifecycle.apply(Event::Stop),
        Action::Force => lifecycle.apply(Event::Force),
        Action::Pause => {
            lifecycle.hold(Hold::new(Scope::Everything, Cause::Operator, format!("paused by {signal}")))
        }
        Action::Resume => {
            lifecycle.lift(Scope::Everything, Cause::Operator);
            operator.save_pauses().unwrap_or_else(report);
        }
        Action::PassOn => operator.resources.signal_programs(signal).unwrap_or_else(report),
        Action::Reload => operator.ask_for_reload().unwrap_or_else(report),
    }
}
