//! Child processes, with their output kept in a file.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use super::until;

/// Killed when dropped. A failing test shows the end of its log, as any does with `SHOW_LOGS=1`.
pub struct Process {
    child: Child,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let log = tempfile::Builder::new().append(true).tempfile().unwrap();
        let file = || log.as_file().try_clone().unwrap();
        let child = command.stdin(Stdio::null()).stdout(file()).stderr(file()).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")), log }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn peak_memory_kib(&self) -> u64 {
        self.memory_kib("VmHWM")
    }

    /// 0 once it has ended.
    pub fn memory_kib(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status
            .split_once(field)
            .map_or(0, |(_, rest)| rest.split_whitespace().nth(1).unwrap().parse().unwrap())
    }

    pub fn cpu_seconds(&self) -> f64 {
        cpu_seconds(self.pid())
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn logs(&mut self, text: &str) -> &mut Self {
        self.logs_times(text, 1)
    }

    #[track_caller]
    pub fn logs_times(&mut self, text: &str, times: usize) -> &mut Self {
        until(text, || {
            let (has_ended, found) = (!self.is_running(), self.log().matches(text).count() >= times);
            assert!(found || !has_ended, "it ended without logging {text:?}");
            found
        });
        self
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn signal(&self, which: Signal) {
        signal(self.pid(), which);
    }

    /// The exit status, or 128 plus the signal that ended it.
    #[track_caller]
    pub fn wait(&mut self) -> i32 {
        until("the process to exit", || !self.is_running());
        let status = self.child.wait().unwrap();
        status.code().unwrap_or_else(|| 128 + status.signal().unwrap())
    }

    /// Sends SIGUSR2, and expects a clean exit.
    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::SIGUSR2);
        assert_eq!(self.wait(), 0);
    }

    pub fn end(&mut self, which: Signal) -> i32 {
        self.signal(which);
        self.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_running() {
            self.child.kill().unwrap();
            self.child.wait().unwrap();
        }
        if std::thread::panicking() || std::env::var_os("SHOW_LOGS").is_some() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("--- the log of process {}", self.pid());
            lines[lines.len().saturating_sub(40)..].iter().for_each(|line| eprintln!("{line:.400}"));
        }
    }
}

pub fn signal(pid: u32, which: Signal) {
    kill(Pid::from_raw(pid as i32), which).unwrap();
}

/// Without its children's.
pub fn cpu_seconds(pid: u32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(2);
    ticks.map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
}

pub fn is_alive(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| !status.contains("State:\tZ"))
}

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    /// Its stdout, then its stderr.
    pub text: String,
}

impl Output {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Self {
            code: output.status.code().unwrap_or(-1),
            text: String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
        }
    }

    #[track_caller]
    pub fn ok(self) -> String {
        self.exits(0, "")
    }

    #[track_caller]
    pub fn exits(self, code: i32, saying: &str) -> String {
        assert!(
            self.code == code && self.text.contains(saying),
            "expected {code} and {saying:?}, but got {}:\n{}",
            self.code,
            self.text
        );
        self.text
    }
}
