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
                let message = |number| Outgoing::new(&topic, body(number)).key(format!("k{}", number % 31));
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

#[derive(Clone, Copy)]
pub enum Member {
    Worker,
    Rust,
    /// The first release, with the file's worker.
    Released,
}

/// Members that share a file and a ledger. Each message takes 20 ms.
pub struct Group<'a> {
    site: &'a Site,
    /// Of those that join next.
    pub kind: Member,
    started: usize,
    /// The oldest first, each with its state folder.
    pub members: VecDeque<(Process, String)>,
}

impl<'a> Group<'a> {
    pub fn new(site: &'a Site, kind: Member, size: usize) -> Self {
        let mut group = Self { site, kind, started: 0, members: VecDeque::new() };
        (0..size).for_each(|_| group.join());
        group
    }

    pub fn spawn(&self, state_dir: &str) -> Process {
        let (program, argument) = match self.kind {
            Member::Worker => (program().into(), "run"),
            Member::Released => (super::released_program(), "run"),
            Member::Rust => (example("member"), "mqrun.yaml"),
        };
        Process::spawn(
            self.site.command(program).arg(argument).env("MQRUN_STATE_DIR", state_dir).env("WORK_MS", "20"),
        )
    }

    /// Waits until the new member has a queue.
    pub fn join(&mut self) {
        self.started += 1;
        let state_dir = format!("member{}", self.started);
        self.members.push_back((self.spawn(&state_dir), state_dir.clone()));
        until("the new member to take a queue", || self.site.queues_of(&state_dir) > 0);
    }

    pub fn leave(&mut self) {
        self.members.pop_front().unwrap().0.stop();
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
