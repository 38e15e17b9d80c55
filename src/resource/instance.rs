//! Starts and stops one resource once, whatever its kind.

use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::{Node, leftovers, probe};
use crate::config::KILL_WAIT;
use crate::error::{Context, Error, Result};
use crate::process::{Child, Pipes};

/// A Rust value, seen without its type. Both steps run on the handlers' runtime.
pub(crate) trait Value: Send + Sync {
    fn open(self: Arc<Self>) -> BoxFuture<'static, Result<()>>;

    /// Does nothing unless `open` succeeded.
    fn close(self: Arc<Self>) -> BoxFuture<'static, Result<()>>;
}

/// What has been started so far. It stays true when a start or a stop is cancelled halfway.
#[derive(Default)]
pub(super) struct Instance {
    begun: bool,
    /// The `command`, or the `start` command with what it left running.
    child: Option<Child>,
    /// The processes that a script has left running, once that is known. Only a program with a gateway is followed so.
    leftovers: Option<Vec<nix::unistd::Pid>>,
    has_exited: bool,
    opening: Option<JoinHandle<Result<()>>>,
}

impl Instance {
    pub fn has_begun(&self) -> bool {
        self.begun
    }

    /// Whether its program has ended by itself.
    pub fn has_ended(&self, node: &Node) -> bool {
        self.has_exited || (node.config.command.is_some() && self.child.is_none())
    }

    /// The leader of its program's process group.
    pub fn pid(&self, node: &Node) -> Option<nix::unistd::Pid> {
        self.child
            .as_ref()
            .filter(|_| node.config.command.is_some() || node.gateway.is_some())
            .map(Child::pid)
    }

    /// Ends when the resource is ready.
    pub async fn start(&mut self, node: &Node) -> Result<()> {
        let (limit, mut last_probe) = (node.config.start_timeout(), None);
        let start = async {
            self.launch(node).await?;
            let Some(ready) = &node.config.ready else { return Ok(()) };
            tokio::select! {
                biased;
                exit = self.exit(node) => {
                    let error = Error::failed(format!("it ended before it was ready ({})", exit.text));
                    Err(error.with_status(exit.status.filter(|status| node.config.is_main && *status != 0)))
                }
                () = probe::until_ready(&node.name, ready, &node.place, &mut last_probe) => Ok(()),
            }
        };
        timeout(limit.0, start).await.unwrap_or_else(|_| {
            let probe = last_probe.map(|error| format!("; the last probe said: {error}")).unwrap_or_default();
            Err(Error::failed(format!("not ready within its `start_timeout` of {limit}{probe}")))
        })
    }

    async fn launch(&mut self, node: &Node) -> Result<()> {
        let config = &node.config;
        if let Some(words) = config.command.as_ref().or(config.start.as_ref()) {
            let pipes = if config.inherits_streams() { Pipes::Inherited } else { Pipes::None };
            let child = Child::spawn(&node.name, words, &node.place, pipes, config.stop_signal()).map_err(
                |error| {
                    // As a shell has them.
                    let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
                    Error::failed(error).with_status(config.is_main.then_some(status))
                },
            )?;
            if let Some(gateway) = &node.gateway {
                gateway.program_started(child.pid());
            }
            self.child = Some(child);
        }
        self.begun = true;
        if let (Some(_), Some(child)) = (&config.start, &mut self.child) {
            let status = child.wait().await?;
            if !status.success() {
                child.kill().await?;
                // A start that failed has nothing for the stop command to undo.
                self.begun = false;
                return Err(Error::failed(format!(
                    "its `start` command failed ({})",
                    child.describe(status)
                )));
            }
        }
        if let Some((value, runtime)) = &node.value {
            let opened = self.opening.insert(runtime.spawn(value.clone().open())).await;
            self.opening = None;
            opened.context("opening it")??;
        }
        Ok(())
    }

    /// Ends when its program does, and never if mqrun runs none.
    pub async fn exit(&mut self, node: &Node) -> Exit {
        let ended = loop {
            let frozen =
                node.gateway.as_deref().map_or(std::future::pending().boxed(), |gateway| gateway.frozen());
            tokio::select! {
            ended = self.until_ended(node) => break ended,
            () = frozen => if let Err(error) = self.kill_frozen().await { break Err(error) },
            }
        };
        self.has_exited = true;
        node.gateway.iter().for_each(|gateway| gateway.program_ended());
        ended.unwrap_or_else(|error| Exit { status: None, text: error.to_string() })
    }

    async fn kill_frozen(&mut self) -> Result<()> {
        let Some(child) = &mut self.child else { return Ok(()) };
        if !child.members()?.is_empty() {
            tracing::error!(
                "it is frozen with an ordered message, and is killed so that others can go on in order; a longer \
                 `session_timeout` allows longer pauses"
            );
            child.kill().await?;
        }
        Ok(())
    }

    async fn until_ended(&mut self, node: &Node) -> Result<Exit> {
        let Some(child) = &mut self.child else { return std::future::pending().await };
        let status = child.wait().await?;
        if let Some(gateway) = node.gateway.as_deref().filter(|_| status.success()) {
            if self.leftovers.is_none() {
                self.leftovers = Some(leftovers::find(child, gateway).await?);
            }
            if let Some(processes @ [_, ..]) = self.leftovers.as_deref() {
                leftovers::until_ended(processes, gateway).await;
                // Only its parent could learn its status.
                return Ok(Exit {
                    status: Some(1),
                    text: "the process that its script left behind is gone".into(),
                });
            }
        }
        if node.config.command.is_none() {
            return std::future::pending().await;
        }
        let code = status.code().or(status.signal().map(|signal| 128 + signal));
        Ok(Exit { status: code.map(|code| code as u8), text: status.to_string() })
    }

    /// Asks it to stop, and kills it when its time is up. Afterwards its process group is gone.
    pub async fn stop(&mut self, node: &Node) -> Result<()> {
        let limit = node.config.stop_timeout();
        let asked = timeout(limit.0, self.ask_to_stop(node)).await;
        let killed = match &mut self.child {
            Some(child) => child.kill().await,
            None => Ok(()),
        };
        if node.config.command.is_some() || matches!(asked, Ok(Ok(()))) && node.config.stop.command.is_some()
        {
            node.gateway.iter().for_each(|gateway| gateway.program_ended());
        }
        let flushed = match &node.gateway {
            Some(gateway) => gateway.flush().await,
            None => Ok(()),
        };
        let fate = if self.child.is_some() { ", and was killed" } else { "" };
        *self = Self::default();
        asked
            .unwrap_or_else(|_| Err(Error::failed(format!("it did not stop within {limit}{fate}"))))
            .and(killed)
            .and(flushed)
    }

    async fn ask_to_stop(&mut self, node: &Node) -> Result<()> {
        let config = &node.config;
        if let Some(opening) = self.opening.take() {
            opening.abort();
            // It either finished, and is closed below, or is gone.
            drop(timeout(KILL_WAIT, opening).await);
        }
        if let Some((value, runtime)) = &node.value {
            return runtime.spawn(value.clone().close()).await.context("closing it")?;
        }
        let mut asked = Ok(());
        if let Some(words) = &config.stop.command {
            asked = probe::run(&node.name, words, &node.place, Pipes::None).await;
        }
        if let Some(child) = &mut self.child {
            if config.command.is_some() && config.stop.command.is_some() && asked.is_ok() {
                child.wait().await?;
            }
            child.end_in_turn(config.stop_signal()).await?;
        }
        if let (Some(gateway), None, Some(_), Ok(())) =
            (&node.gateway, &config.command, &config.stop.command, &asked)
        {
            // It is no child of mqrun's, and may send through the gateway until it has gone.
            while !gateway.has_disconnected() {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
        asked.map_err(|error| error.within("its stop command failed"))
    }
}

pub(super) struct Exit {
    /// As a shell gives it. None unless its process has ended by itself.
    pub status: Option<u8>,
    pub text: String,
}
