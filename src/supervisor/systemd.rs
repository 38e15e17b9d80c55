//! Keeps systemd told. Without `NOTIFY_SOCKET`, all of it does nothing.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;

use crate::lifecycle::{Lifecycle, Machine, Phase};
use crate::problems::Problems;
use crate::text::printable;

/// While starting or stopping, each report buys this much more time. mqrun bounds both by itself,
/// so systemd's own timeout need only catch an mqrun that hangs.
const EXTENSION_MICROS: u32 = 5_000_000;
const REPORT_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(super) struct Systemd(Option<Arc<(std::ffi::OsString, Problems)>>);

impl Systemd {
    pub fn new(owns_process: bool, lifecycle: &Lifecycle) -> Self {
        let socket = std::env::var_os("NOTIFY_SOCKET").filter(|_| owns_process);
        let systemd = Self(socket.map(|socket| Arc::new((socket, Problems::default()))));
        if systemd.0.is_some() {
            crate::tasks::spawn(systemd.clone().report_phases(lifecycle.clone()));
            crate::tasks::spawn(systemd.clone().feed_watchdog());
        }
        systemd
    }

    pub fn ready(&self) {
        self.notify(&[NotifyState::Ready]);
    }

    pub fn reloading(&self) {
        let now = NotifyState::monotonic_usec_now().into_iter();
        self.notify(&[NotifyState::Reloading].into_iter().chain(now).collect::<Vec<_>>());
    }

    async fn report_phases(self, lifecycle: Lifecycle) {
        let (mut changes, mut was) = (lifecycle.watch(), Phase::Starting);
        loop {
            let (phase, status) = {
                let machine = changes.borrow_and_update();
                (machine.phase(), describe(&machine))
            };
            let is_steady = matches!(phase, Phase::Running | Phase::Paused);
            let mut states = vec![NotifyState::Status(&status)];
            states.extend((is_steady && was == Phase::Starting).then_some(NotifyState::Ready));
            states
                .extend((phase >= Phase::Draining && was < Phase::Draining).then_some(NotifyState::Stopping));
            states.extend((!is_steady).then_some(NotifyState::ExtendTimeoutUsec(EXTENSION_MICROS)));
            self.notify(&states);
            was = phase;
            tokio::select! {
                _ = changes.changed() => {}
                () = tokio::time::sleep(REPORT_INTERVAL), if !is_steady => {}
            }
        }
    }

    async fn feed_watchdog(self) {
        let mut micros = 0;
        while sd_notify::watchdog_enabled(false, &mut micros) {
            self.notify(&[NotifyState::Watchdog]);
            tokio::time::sleep(Duration::from_micros(micros) / 3).await;
        }
    }

    /// `sd_notify::notify` can block, and cannot reach an abstract socket.
    fn notify(&self, states: &[NotifyState]) {
        let Some((socket, problems)) = self.0.as_deref() else { return };
        let send = || {
            let address = match socket.as_bytes().strip_prefix(b"@") {
                Some(name) => SocketAddr::from_abstract_name(name)?,
                None => SocketAddr::from_pathname(socket)?,
            };
            let sender = UnixDatagram::unbound()?;
            sender.set_write_timeout(Some(REPORT_INTERVAL))?;
            sender.send_to_addr(
                states.iter().map(|state| format!("{state}\n")).collect::<String>().as_bytes(),
                &address,
            )
        };
        match send() {
            Ok(_) => problems.clear("telling systemd"),
            Err(error) => problems.report("telling systemd", error),
        }
    }
}

fn describe(machine: &Machine) -> String {
    let holds = machine
        .holds()
        .take(5)
        .map(|hold| format!("; holding {}: {:.200}", hold.scope, printable(&hold.reason)));
    machine.phase().name().to_owned() + &holds.collect::<String>()
}
