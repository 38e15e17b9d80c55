//! A group of members under load.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mqrun::{Outgoing, Producer};

use super::{Process, Site, example, program, until};

/// Sends `kKEY-NUMBER` at a steady rate, and sends again whatever was not confirmed.
pub struct Load {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<usize>>,
}

impl Load {
    pub fn start(site: &Site, per_second: usize) -> Self {
        Self::with_bodies(site, per_second, |number| format!("k{}-{number}", number % 31))
    }

    pub fn with_bodies(site: &Site, per_second: usize, body: fn(usize) -> String) -> Self {
        Self::with_keys(site, per_second, 31, body)
    }

    pub fn with_keys(site: &Site, per_second: usize, keys: usize, body: fn(usize) -> String) -> Self {
        let (stop, topic) = (Arc::new(AtomicBool::new(false)), site.topic.clone());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let producer = runtime
            .block_on(Producer::from_file(site.path("mqrun.yaml"), site.broker.as_ref().map(|_| "main")))
            .unwrap();
        let stopped = stop.clone();
        let send = async move {
            let (began, mut sent) = (Instant::now(), 0);
            while !stopped.load(Relaxed) {
                let due = (began.elapsed().as_millis() as usize * per_second / 1000).min(sent + per_second);
                let message = |number| Outgoing::new(&topic, body(number)).key(format!("k{}", number % keys));
                let (batch, tried): (Vec<Outgoing>, _) = ((sent..due).map(message).collect(), Instant::now());
                while let Err(error) = producer.send_all(&batch).await {
                    assert!(tried.elapsed() < super::PATIENCE, "{error}");
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
                sent = due;
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            producer.close().await;
            sent
        };
        Self { stop, thread: Some(std::thread::spawn(move || runtime.block_on(send))) }
    }

    /// How many it sent.
    pub fn finish(mut self) -> usize {
        self.stop.store(true, Relaxed);
        self.thread.take().unwrap().join().unwrap()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Member {
    /// Apache's client, straight on the file's broker. It has no status, and no exit status to speak of.
    Java,
    Worker,
    Rust,
}

/// Members that share a file and a ledger. Each message takes 20 ms.
pub struct Group<'a> {
    site: &'a Site,
    /// Of those that join next.
    pub kind: Member,
    pub env: Vec<(&'static str, &'static str)>,
    started: usize,
    /// The oldest first, each with its state folder.
    pub members: VecDeque<(Process, String)>,
}

impl<'a> Group<'a> {
    pub fn new(site: &'a Site, kind: Member, size: usize) -> Self {
        let mut group = Self { site, kind, env: Vec::new(), started: 0, members: VecDeque::new() };
        (0..size).for_each(|_| group.join());
        group
    }

    pub fn spawn(&self, state_dir: &str) -> Process {
        let (program, argument) = match self.kind {
            Member::Java => return self.spawn_java(),
            Member::Worker => (program().into(), "run"),
            Member::Rust => (example("member"), "mqrun.yaml"),
        };
        let env =
            [("MQRUN_STATE_DIR", state_dir), ("WORK_MS", "20")].into_iter().chain(self.env.iter().copied());
        Process::spawn(self.site.command(program).arg(argument).envs(env))
    }

    fn spawn_java(&self) -> Process {
        let is_orderly = self.env.iter().any(|(name, _)| *name == "ORDERLY");
        let app = super::App::new(
            self.site,
            super::Client::Java5,
            if is_orderly { "quiet,orderly" } else { "quiet" },
        );
        let file = self.site.read("mqrun.yaml");
        let name_server = file.split('\'').nth(1).expect("the file begins with its broker");
        Process::spawn(
            app.command(self.site, name_server).env("WORK_MS", "20").envs(self.env.iter().copied()),
        )
    }

    /// Waits until the new member has a queue.
    pub fn join(&mut self) {
        self.started += 1;
        let state_dir = format!("member{}", self.started);
        self.members.push_back((self.spawn(&state_dir), state_dir.clone()));
        if self.kind == Member::Java {
            self.members.back_mut().unwrap().0.logs("the listener has started");
            return;
        }
        until("the new member to take a queue", || self.site.queues_of(&state_dir) > 0);
    }

    pub fn leave(&mut self) {
        let (mut member, _) = self.members.pop_front().unwrap();
        if self.kind == Member::Java {
            member.end(super::SIGTERM);
        } else {
            member.stop();
        }
    }

    pub fn roll(&mut self, times: usize) {
        for _ in 0..times {
            self.join();
            self.leave();
        }
    }

    /// Ends the load, waits for all of it and stops the members. Returns how many were sent.
    #[track_caller]
    pub fn finish(mut self, load: Load) -> usize {
        let sent = load.finish();
        self.site.done(sent);
        while !self.members.is_empty() {
            self.leave();
        }
        sent
    }
}

/// Rolls a group with `order_by`, while attempts fail at random and the key `k0` is stuck throughout. Checks that
/// nothing is missing, twice or out of order. Gives how many were sent, and how long each stop took.
pub fn roll_with_a_stuck_key(version: super::Version, rolls: usize) -> (usize, Vec<Duration>) {
    const KEYS: usize = 1000;
    let settings = "concurrency: 32, order_by: keys, retry: {max: forever, backoff: 100ms}";
    let site = Site::on(&super::Cluster::shared(version), 4).with("", settings);
    site.send("stuck", &["--key", "k0"]);
    let load = Load::with_keys(&site, 300, KEYS, |number| format!("k{}-{number}", number % KEYS));
    let mut group = Group::new(&site, Member::Rust, 0);
    group.env.push(("FAIL_ONE_IN", "20"));
    (0..2).for_each(|_| group.join());
    let roll = |_| {
        group.join();
        let began = Instant::now();
        group.leave();
        began.elapsed()
    };
    let stops = (0..rolls).map(roll).collect();
    let sent = load.finish();
    site.done(sent - sent.div_ceil(KEYS));
    assert!(!site.ledger().begins.iter().any(|(body, _)| body.starts_with("k0-")));
    site.write("unstuck", "");
    site.done(sent + 1);
    (0..2).for_each(|_| group.leave());
    site.assert_exactly_once(sent + 1);
    assert_eq!(site.ledger().out_of_order(), 0);
    (sent + 1, stops)
}
