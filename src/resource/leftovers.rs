//! Follows a program that its start script has left behind, as `nohup java … &` does.

use std::time::Duration;

use nix::unistd::Pid;
use tokio::time::sleep;

use super::GatewayLink;
use crate::error::Result;
use crate::process::{Child, is_alive};

/// Time for a daemon to leave the process group, and for the gateway to see connections close.
const SETTLE: Duration = Duration::from_millis(200);

/// For a command that has just succeeded. None if it was the program itself, whatever helpers that has left.
pub(super) async fn find(script: &Child, gateway: &dyn GatewayLink) -> Result<Vec<Pid>> {
    if !script.members()?.is_empty() {
        sleep(SETTLE).await;
    }
    if gateway.has_come_and_gone() { Ok(Vec::new()) } else { script.members() }
}

/// A helper, such as `tail -f`, may outlive the program.
pub(super) async fn until_ended(processes: &[Pid], gateway: &dyn GatewayLink) {
    loop {
        let alive = processes.iter().filter(|pid| is_alive(**pid)).count();
        if alive == 0 || (alive < processes.len() && gateway.has_come_and_gone()) {
            return;
        }
        sleep(SETTLE / 2).await;
    }
}
