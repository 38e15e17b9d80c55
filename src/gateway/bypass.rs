//! Notices a program that connects to the real servers, and so goes round its gateway.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use nix::unistd::Pid;

use super::Gateway;
use crate::error::{Context, Result};
use crate::process::connections_of;
use crate::sync::lock;

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// Clients start with their program, so after this long it is looked at only as often as this.
const SETTLED: (Duration, Duration) = (Duration::from_secs(180), Duration::from_secs(20));
const RESOLVE_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Watch {
    /// The program's process group, and when it began.
    program: Mutex<Option<(Pid, Instant)>>,
    finding: Mutex<Option<String>>,
}

impl Watch {
    pub fn follow(&self, process_group: Option<Pid>) {
        *lock(&self.program) = process_group.map(|group| (group, Instant::now()));
        *lock(&self.finding) = None;
    }

    pub fn process_group(&self) -> Option<Pid> {
        lock(&self.program).map(|(group, _)| group)
    }

    pub fn finding(&self) -> Option<String> {
        lock(&self.finding).clone()
    }
}

impl Gateway {
    pub(super) async fn watch_for_bypass(self: Arc<Self>) {
        const SUBJECT: &str = "looking at the program's connections";
        loop {
            let is_settled = lock(&self.bypass.program).is_some_and(|(_, began)| began.elapsed() > SETTLED.0);
            tokio::time::sleep(if is_settled { SETTLED.1 } else { LOOK_EVERY }).await;
            match self.look_for_bypass().await {
                Ok(()) => self.problems.clear(SUBJECT),
                Err(error) => self.problems.report(SUBJECT, error),
            }
        }
    }

    pub(super) async fn look_for_bypass(&self) -> Result<()> {
        let Some(program) = self.bypass.process_group() else { return Ok(()) };
        let mut remotes =
            tokio::task::spawn_blocking(move || connections_of(program)).await.context("/proc")??;
        remotes.retain(|remote| !(remote.ip().is_loopback() && self.is_own_port(remote.port())));
        let servers = if remotes.is_empty() { BTreeSet::new() } else { self.real_servers().await };
        let finding = remotes.intersection(&servers).next().map(|server| {
            format!(
                "the program has connected to {server} by itself, so what it consumes there is not supervised; where it \
                 sets its name server (`rocketmq.name-server` in Nacos or on its command line, `nameServer` in an \
                 annotation, or `setNamesrvAddr`), write `${{MQRUN_GATEWAY:{}}}`, or read the variable MQRUN_GATEWAY",
                self.broker.name_servers.join(";")
            )
        });
        let mut known = lock(&self.bypass.finding);
        if let (None, Some(finding)) = (&*known, &finding) {
            tracing::error!("{finding}");
        }
        *known = finding;
        Ok(())
    }

    /// A name that cannot be resolved is left out. Whoever needs that server reports it.
    async fn real_servers(&self) -> BTreeSet<SocketAddr> {
        let brokers = self.broker_addresses().await;
        let resolve = |address| tokio::time::timeout(RESOLVE_WAIT, tokio::net::lookup_host(address));
        let resolved = join_all(self.broker.name_servers.iter().cloned().chain(brokers).map(resolve)).await;
        resolved.into_iter().flatten().flatten().flatten().collect()
    }
}
