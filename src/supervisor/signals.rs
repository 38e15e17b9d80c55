//! Catches signals and turns them into what they stand for. None is passed on to a child.

use std::sync::Arc;

use nix::sys::signal::{SigSet, Signal};
use tokio::signal::unix::{self, SignalKind};
use tracing::{error, info};

use super::operator::Operator;
use crate::config::Action;
use crate::error::{Context, Result};
use crate::hold::{Cause, Hold, RunFlag, Scope};
use crate::lifecycle::Event;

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
        for (signal, action, mut stream) in self.0 {
            let operator = operator.clone();
            tokio::spawn(async move {
                while stream.recv().await.is_some() {
                    info!("got {signal}");
                    act(&operator, signal, action).unwrap_or_else(|error| error!("{signal}: {error}"));
                }
            });
        }
    }
}

fn act(operator: &Operator, signal: Signal, action: Action) -> Result<()> {
    let lifecycle = &operator.lifecycle;
    match action {
        Action::Stop if signal == Signal::SIGINT => lifecycle.apply(Event::Interrupt),
        Action::Stop => lifecycle.apply(Event::Stop),
        Action::Force => lifecycle.apply(Event::Force),
        Action::Pause => {
            lifecycle.hold(Hold::new(Scope::Everything, Cause::Operator, format!("paused by {signal}")))
        }
        Action::Resume => {
            lifecycle.lift(Scope::Everything, Cause::Operator);
            operator.save_pauses()?;
        }
        Action::Reload => operator.ask_for_reload()?,
    }
    Ok(())
}
