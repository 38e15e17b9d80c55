//! The virtual queues against a model of a push consumer, whose steps interleave at random.

use std::cell::Cell;

use tokio::sync::{mpsc, oneshot};

use super::*;
use crate::message::{Content, Message, Outcome};

const NUMBERS: usize = 3;

/// One queue inside a client, as `ProcessQueue` and the offset store have it.
struct ClientQueue {
    next: i64,
    commit: i64,
    is_pulling: bool,
    running: BTreeSet<i64>,
    highest: i64,
    /// A listener has returned, and the offset store has not yet heard of it.
    unstored: Option<i64>,
}

struct Job {
    offsets: Vec<i64>,
    ending: oneshot::Receiver<Ending>,
}

struct World {
    random: fastrand::Rng,
    now: Instant,
    queues: Queues,
    peer: (Peer, mpsc::UnboundedReceiver<Command>),
    client: Vec<ClientQueue>,
    /// The queue that each open request is about.
    asked: BTreeMap<i32, usize>,
    jobs: Vec<Job>,
    succeeded: BTreeSet<i64>,
    /// How many messages were acked, how many failed, and how many jobs were missed.
    counts: [usize; 3],
}

impl World {
    fn new(seed: u64) -> Self {
        let mut queues = Queues::new(1);
        let begin = |_| {
            let next = queues.fresh_offset();
            ClientQueue {
                next,
                commit: next,
                is_pulling: false,
                running: BTreeSet::new(),
                highest: 0,
                unstored: None,
            }
        };
        Self {
            client: (0..NUMBERS).map(begin).collect(),
            random: fastrand::Rng::with_seed(seed),
            now: Instant::now(),
            queues,
            peer: Peer::new(),
            asked: BTreeMap::new(),
            jobs: Vec::new(),
            succeeded: BTreeSet::new(),
            counts: [0; 3],
        }
    }

    fn pull(&mut self, number: usize) {
        let queue = &mut self.client[number];
        if std::mem::replace(&mut queue.is_pulling, true) {
            return;
        }
        let request = Command::new(11);
        self.asked.insert(request.opaque(), number);
        let pull = Pull {
            subscription: 0,
            number,
            offset: queue.next,
            commit: queue.commit,
            hold: Duration::from_secs(15),
            client: Some("client".into()),
            reply: self.peer.0.reply_to(&request),
        };
        self.queues.pull(pull, self.now).unwrap();
    }

    fn deliver(&mut self) {
        let Some((free, _)) = self.queues.find_free(0, |_| true) else { return };
        let message =
            |_| Message::new(Content::new("id".into(), "t".into(), "".into(), SystemTime::UNIX_EPOCH), 1);
        let (delivery, ending) =
            Delivery::new((0..self.random.u8(1..4)).map(message).collect(), false, self.now);
        let offsets = Cell::new(Vec::new());
        self.queues.deliver(free, delivery, |given| {
            offsets.set(given.to_vec());
            serde_json::to_vec(given).unwrap()
        });
        self.jobs.push(Job { offsets: offsets.take(), ending });
    }

    fn receive(&mut self) {
        let Ok(answer) = self.peer.1.try_recv() else { return };
        let queue = &mut self.client[self.asked.remove(&answer.opaque()).unwrap()];
        queue.is_pulling = false;
        queue.next = answer.field("nextBeginOffset").unwrap();
        if answer.code() == status::SUCCESS {
            let mut offsets: Vec<i64> = answer.json().unwrap();
            // As a filter hook does.
            offsets.truncate(self.random.usize(..12));
            queue.highest = offsets.last().copied().unwrap_or(queue.highest);
            queue.running.extend(offsets);
        } else if queue.running.is_empty() {
            queue.commit = queue.commit.max(queue.next);
        }
    }

    fn finish(&mut self, number: usize) {
        let queue = &mut self.client[number];
        if let Some(offset) = queue.unstored.take() {
            queue.commit = queue.commit.max(offset);
        } else if let Some(offset) = self.random.choice(queue.running.iter().copied()) {
            if self.random.u8(..4) > 0 {
                self.succeeded.insert(offset);
            } else if !self.queues.send_back(
                offset,
                |_| true,
                SendBack::Asked { level: 0, max_retries: None },
            ) {
                // It runs the message again by itself.
                return;
            }
            queue.running.remove(&offset);
            queue.unstored = Some(queue.running.first().copied().unwrap_or(queue.highest + 1));
        }
    }

    fn reconnect(&mut self) {
        self.peer = Peer::new();
        self.client.iter_mut().for_each(|queue| queue.is_pulling = false);
    }

    fn step(&mut self, has_faults: bool) {
        let number = self.random.usize(..NUMBERS);
        match self.random.u32(..1000) {
            0..250 => self.pull(number),
            250..500 => self.receive(),
            500..700 => self.finish(number),
            700..720 => self.queues.commit(0, number, self.client[number].commit, self.now),
            720..850 if has_faults => self.deliver(),
            850..855 if has_faults => self.reconnect(),
            855 if has_faults => {
                // mqrun restarts, and the program does not.
                self.queues = Queues { next_offset: self.queues.next_offset + 100, ..Queues::new(1) };
                self.jobs.clear();
                self.reconnect();
            }
            _ => {
                self.now += Duration::from_millis(self.random.u64(..if has_faults { 40 } else { 1000 }));
                self.queues.answer_due_pulls(self.now, self.now);
                self.queues.sweep(self.now);
            }
        }
        self.judge();
    }

    fn judge(&mut self) {
        self.jobs.retain_mut(|job| {
            match job.ending.try_recv() {
                Err(_) => return true,
                Ok(Ending::Outcomes(outcomes)) => {
                    for (outcome, offset) in outcomes.iter().zip(&job.offsets) {
                        assert!(*outcome != Outcome::Ack || self.succeeded.contains(offset), "a false ack");
                        self.counts[usize::from(*outcome != Outcome::Ack)] += 1;
                    }
                }
                Ok(Ending::Missed) => self.counts[2] += 1,
                Ok(Ending::Lost(why)) => panic!("{why}"),
            }
            let is_running = |offset| self.client.iter().any(|queue| queue.running.contains(offset));
            assert!(!job.offsets.iter().any(is_running), "a job ended while the listener had it");
            false
        });
    }
}

#[test]
fn only_what_a_listener_has_finished_is_acked_and_every_job_ends() {
    let mut counts = [0; 3];
    for seed in 0..100 {
        let mut world = World::new(seed);
        (0..3000).for_each(|_| world.step(true));
        (0..3000).for_each(|_| world.step(false));
        assert!(world.jobs.is_empty(), "seed {seed}: a job has not ended");
        assert_eq!(world.queues.running(0, &"client".into()), 0, "seed {seed}");
        assert!(world.queues.of(0).all(|queue| matches!(queue.work, Work::Idle)), "seed {seed}");
        assert_eq!(world.queues.of(0).count(), NUMBERS, "seed {seed}");
        (0..3).for_each(|index| counts[index] += world.counts[index]);
    }
    assert!(counts.iter().all(|count| *count > 50), "{counts:?}");
}

#[test]
fn a_job_is_lost_once_its_client_stays_away() {
    let mut world = World::new(0);
    world.pull(0);
    world.deliver();
    world.reconnect();
    world.queues.sweep(world.now + RECONNECT_WAIT / 2);
    assert!(world.jobs[0].ending.try_recv().is_err());
    world.queues.sweep(world.now + RECONNECT_WAIT);
    assert!(matches!(world.jobs[0].ending.try_recv(), Ok(Ending::Lost(_))));
}

#[test]
fn a_send_back_that_matches_no_message_is_not_confirmed() {
    let mut world = World::new(0);
    world.pull(0);
    world.deliver();
    let offsets = world.jobs[0].offsets.clone();
    let mut send_back =
        |offset, is_of_group| world.queues.send_back(offset, |_| is_of_group, SendBack::Resent);
    for stray in [i64::MIN, 0, offsets[0] - 1, offsets[0] + 1, offsets.last().unwrap() + 2, i64::MAX] {
        assert!(!send_back(stray, true), "{stray}");
    }
    assert!(!send_back(offsets[0], false) && send_back(offsets[0], true));
}

#[test]
fn a_second_send_back_is_confirmed_after_the_job_has_ended() {
    let mut world = World::new(0);
    world.pull(0);
    world.deliver();
    let offsets = world.jobs[0].offsets.clone();
    assert!(world.queues.send_back(offsets[0], |_| true, SendBack::Resent));
    world.queues.commit(0, 0, offsets.last().unwrap() + 1, world.now);
    assert!(world.jobs[0].ending.try_recv().is_ok());
    assert!(world.queues.send_back(offsets[0], |_| true, SendBack::Resent));
}

#[test]
fn another_clients_commit_ends_no_job() {
    let mut world = World::new(0);
    world.pull(0);
    world.deliver();
    let next_start = world.queues.fresh_offset();
    world.queues.commit(0, 0, next_start + 2, world.now);
    assert!(world.jobs[0].ending.try_recv().is_err());
}
