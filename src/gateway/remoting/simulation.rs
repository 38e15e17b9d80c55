//! The front end against a model of a stock push consumer, whose steps interleave at random. It prefetches, runs a pool
//! of threads, commits, sends back, reconnects and shuts down. They exchange real requests.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant, SystemTime};

use bytes::{Buf, BufMut};
use serde_json::{Value, json};

use super::queues::RECONNECT_WAIT;
use super::requests::Next;
use super::{Outgoing, Remoting};
use crate::broker::rocketmq::wire::{Command, Stored, code, status};
use crate::gateway::listener::{Job, RetryLimit};
use crate::gateway::program::Program;
use crate::gateway::{Ending, JobId};
use crate::message::{Content, Message, Outcome};

const THREADS: usize = 3;
const GROUP: &str = "g";
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY_TOPIC: &str = "%RETRY%g";

/// Each is planted between the two, and makes the gateway ack what no listener has finished.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Bug {
    /// A send-back is confirmed and forgotten.
    ForgetSendBacks,
    /// The client is to pull next from behind the messages, as a real broker has it.
    NoGap,
    /// A commit that names a running message is taken for its end.
    RoundCommitsUp,
}

/// One queue inside the client, as `ProcessQueue` and the offset store have it.
#[derive(Default)]
struct ClientQueue {
    next: i64,
    commit: i64,
    is_pulling: bool,
    /// What waits for a thread, or is running.
    held: BTreeSet<i64>,
    highest: i64,
    /// A listener has returned, and the offset store has not yet heard of it.
    unstored: Option<i64>,
}

struct World {
    bug: Option<Bug>,
    random: fastrand::Rng,
    now: Instant,
    program: Program,
    remoting: Remoting,
    connection: u64,
    /// The client's id changes with each start of its program.
    starts: u32,
    inbox: VecDeque<Command>,
    queues: Vec<ClientQueue>,
    /// The queue that each open pull is about.
    pulls: BTreeMap<i32, usize>,
    /// What each message is called in a send-back, by its offset.
    handles: BTreeMap<i64, i64>,
    /// How many send-backs were for the real broker.
    passed_on: usize,
    /// The offsets of each job that is out.
    jobs: BTreeMap<JobId, Vec<i64>>,
    succeeded: BTreeSet<i64>,
    false_acks: usize,
    /// How many messages were acked and how many failed, and how many jobs were missed and how many lost.
    counts: [usize; 4],
}

fn stored_frame(position: usize) -> Vec<u8> {
    let mut frame = Vec::new();
    frame.put_u32(92);
    frame.put_u32(0xDAA3_20A7);
    frame.put_bytes(0, 20);
    frame.put_u64(position as u64);
    frame.put_bytes(0, 52);
    frame.extend([1, b't', 0, 0]);
    frame
}

fn offsets_in(body: &[u8]) -> Vec<i64> {
    numbers_in(body, 20)
}

/// The one at this place of each frame.
fn numbers_in(mut body: &[u8], at: usize) -> Vec<i64> {
    let mut offsets = Vec::new();
    while !body.is_empty() {
        offsets.push((&body[at..]).get_i64());
        body = &body[(&body[..]).get_u32() as usize..];
    }
    offsets
}

fn about(code: i32, queue: usize) -> Command {
    Command::new(code).with("consumerGroup", GROUP).with("topic", RETRY_TOPIC).with("queueId", queue)
}

impl World {
    fn new(seed: u64, bug: Option<Bug>) -> Self {
        let mut world = Self {
            bug,
            random: fastrand::Rng::with_seed(seed),
            now: Instant::now(),
            program: Program::default(),
            remoting: Remoting::new(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 1)),
            connection: 0,
            starts: 0,
            inbox: VecDeque::new(),
            queues: Vec::new(),
            pulls: BTreeMap::new(),
            handles: BTreeMap::new(),
            passed_on: 0,
            jobs: BTreeMap::new(),
            succeeded: BTreeSet::new(),
            false_acks: 0,
            counts: [0; 4],
        };
        world.start_client();
        world
    }

    fn id(&self) -> String {
        format!("client{}", self.starts)
    }

    /// Gives the answer, if that comes at once.
    fn request(&mut self, request: Command) -> Option<Command> {
        let next =
            self.remoting.answer_at_home(&mut self.program, &request, self.connection, self.now).unwrap();
        self.passed_on += usize::from(matches!(next, Next::SendBack));
        self.carry_out();
        let is_answer = |command: &Command| command.is_response() && command.opaque() == request.opaque();
        let place = self.inbox.iter().position(is_answer).filter(|_| request.code() != code::PULL)?;
        self.inbox.remove(place)
    }

    fn carry_out(&mut self) {
        let effects = std::mem::take(&mut self.remoting.effects);
        for (connection, outgoing) in effects.sends {
            match outgoing {
                Outgoing::ToProgram(question)
                    if !question.is_response() && question.code() == code::RUNNING_INFO =>
                {
                    let info = json!({"properties": {"PROP_THREADPOOL_CORE_SIZE": THREADS.to_string()}});
                    let answer = Command::new(status::SUCCESS).with_body(info.to_string());
                    self.request(answer.responding_to(question.opaque()));
                }
                Outgoing::ToProgram(command) if connection == self.connection => {
                    self.inbox.push_back(command)
                }
                _ => {}
            }
        }
        for (job, ending) in effects.endings {
            self.judge(job, ending);
        }
    }

    fn judge(&mut self, job: JobId, ending: Ending) {
        let offsets = self.jobs.remove(&job).unwrap();
        match ending {
            Ending::Outcomes(outcomes) | Ending::Unanswered(outcomes) => {
                for (outcome, offset) in outcomes.iter().zip(&offsets) {
                    self.false_acks +=
                        usize::from(*outcome == Outcome::Ack && !self.succeeded.contains(offset));
                    self.counts[usize::from(*outcome != Outcome::Ack)] += 1;
                }
            }
            Ending::Missed => self.counts[2] += 1,
            Ending::Lost(_) => self.counts[3] += 1,
        }
        let is_held = |offset| self.queues.iter().any(|queue| queue.held.contains(offset));
        assert!(self.bug.is_some() || !offsets.iter().any(is_held), "a job ended while the client had it");
    }

    fn reconnect(&mut self) {
        self.remoting.disconnect(&mut self.program, self.connection, self.now);
        self.connection += 1;
        self.remoting.connect(&mut self.program, self.connection, self.now);
        self.inbox.clear();
        for queue in &mut self.queues {
            queue.is_pulling = false;
        }
    }

    fn beat(&mut self) {
        let consumer = json!({"groupName": GROUP, "subscriptionDataSet": [{"topic": "t"}]});
        let heartbeat = json!({"clientID": self.id(), "consumerDataSet": [consumer]});
        self.request(Command::new(code::HEARTBEAT).with_body(heartbeat.to_string()));
    }

    fn start_client(&mut self) {
        self.starts += 1;
        self.queues.clear();
        self.reconnect();
        let route: Value =
            self.request(Command::new(code::ROUTE).with("topic", RETRY_TOPIC)).unwrap().json().unwrap();
        assert_eq!(route["queueDatas"][0]["readQueueNums"], THREADS);
        self.beat();
        for number in 0..THREADS {
            let next = self.request(about(code::READ_OFFSET, number)).unwrap().field("offset").unwrap();
            self.queues.push(ClientQueue { next, commit: next, ..ClientQueue::default() });
        }
    }

    /// It does not wait for its listeners, and its program then starts again.
    fn shut_down(&mut self) {
        for number in 0..THREADS {
            self.commit(number);
        }
        self.request(Command::new(code::UNREGISTER).with("consumerGroup", GROUP).with("clientID", self.id()));
        self.start_client();
    }

    fn commit_of(&self, number: usize) -> i64 {
        let queue = &self.queues[number];
        queue.commit + i64::from(self.bug == Some(Bug::RoundCommitsUp) && queue.held.contains(&queue.commit))
    }

    fn commit(&mut self, number: usize) {
        self.request(about(code::COMMIT, number).with("commitOffset", self.commit_of(number)));
    }

    /// It pulls whether or not a thread is free.
    fn pull(&mut self, number: usize) {
        if !std::mem::replace(&mut self.queues[number].is_pulling, true) {
            let pull =
                about(code::PULL, number).with("queueOffset", self.queues[number].next).with("sysFlag", 1);
            self.pulls.insert(pull.opaque(), number);
            self.request(
                pull.with("commitOffset", self.commit_of(number)).with("suspendTimeoutMillis", 15_000),
            );
        }
    }

    fn deliver(&mut self) {
        let frames: Vec<_> =
            (0..self.random.usize(1..4)).map(|index| stored_frame(self.handles.len() + index)).collect();
        let message =
            Message::new(Content::new("id".into(), "t".into(), "".into(), SystemTime::UNIX_EPOCH), 1);
        let messages = frames.iter().map(|frame| (&message, Stored::read(frame).unwrap())).collect();
        let job = Job {
            group: GROUP,
            topic: "t",
            messages,
            retries: RetryLimit::Ignored,
            keeps_order: false,
            is_run: true,
            patience: PATIENCE,
        };
        let Some(id) = self.remoting.deliver(&self.program, &job, |_, running| running < THREADS, self.now)
        else {
            return;
        };
        let Some((_, Outgoing::ToProgram(answer))) = self.remoting.effects.sends.last() else {
            panic!("nothing went out")
        };
        self.jobs.insert(id, offsets_in(&answer.body()));
        self.handles.extend(self.jobs[&id].iter().copied().zip(numbers_in(&answer.body(), 28)));
        self.carry_out();
    }

    fn receive(&mut self) {
        let Some(answer) = self.inbox.pop_front().filter(Command::is_response) else { return };
        let queue = &mut self.queues[self.pulls.remove(&answer.opaque()).unwrap()];
        queue.is_pulling = false;
        queue.next = answer.field("nextBeginOffset").unwrap();
        if answer.code() == status::SUCCESS {
            let mut offsets = offsets_in(&answer.body());
            let behind = offsets.last().unwrap() + 1;
            // As a filter hook does.
            offsets.truncate(self.random.usize(..12));
            if offsets.is_empty() && self.bug == Some(Bug::NoGap) {
                queue.commit = behind;
            }
            queue.highest = offsets.last().copied().unwrap_or(queue.highest);
            queue.held.extend(offsets);
        } else if queue.held.is_empty() {
            queue.commit = queue.commit.max(queue.next);
        }
    }

    fn send_back(&mut self, offset: i64) -> bool {
        let request = Command::new(code::SEND_BACK)
            .with("group", GROUP)
            .with("offset", self.handles[&offset])
            .with("delayLevel", 0);
        self.bug == Some(Bug::ForgetSendBacks) || self.request(request).is_some()
    }

    /// The pool runs the oldest, and the rest wait.
    fn finish(&mut self) {
        let mut held: Vec<(i64, usize)> = Vec::new();
        for (number, queue) in self.queues.iter().enumerate() {
            held.extend(queue.held.iter().map(|offset| (*offset, number)));
        }
        held.sort_unstable();
        held.truncate(THREADS);
        let Some((offset, number)) = self.random.choice(held) else { return };
        if self.random.u8(..4) > 0 {
            self.succeeded.insert(offset);
        } else if !self.send_back(offset) {
            // It runs the message again by itself.
            return;
        }
        let queue = &mut self.queues[number];
        queue.held.remove(&offset);
        queue.unstored = queue.unstored.max(Some(queue.held.first().copied().unwrap_or(queue.highest + 1)));
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.remoting.answer_due(&self.program, self.now);
        self.remoting.sweep(&mut self.program, self.now);
        self.carry_out();
    }

    fn step(&mut self, has_faults: bool) {
        let number = self.random.usize(..THREADS);
        match self.random.u32(..1000) {
            0..250 => self.pull(number),
            250..500 => self.receive(),
            500..600 => self.finish(),
            600..700 => {
                let queue = &mut self.queues[number];
                queue.commit = queue.commit.max(queue.unstored.take().unwrap_or(0));
            }
            700..715 => self.commit(number),
            715..720 => self.beat(),
            720..850 if has_faults => self.deliver(),
            850..855 if has_faults => self.reconnect(),
            855 if has_faults => self.shut_down(),
            856 if has_faults => {
                // mqrun restarts, and the program does not.
                self.remoting = Remoting::new(self.remoting.address);
                self.program = Program::default();
                self.jobs.clear();
                self.reconnect();
            }
            _ => {
                let millis = self.random.u64(..if has_faults { 40 } else { 1000 });
                self.pass(Duration::from_millis(millis));
            }
        }
    }

    fn run(seed: u64, bug: Option<Bug>) -> Self {
        let mut world = Self::new(seed, bug);
        for step in 0..5000 {
            world.step(step < 3000);
        }
        world
    }

    /// With one job out, whose offsets it gives.
    fn with_a_job() -> (Self, Vec<i64>) {
        let mut world = Self::new(0, None);
        world.pull(0);
        world.deliver();
        let offsets = world.jobs[&1].clone();
        (world, offsets)
    }
}

#[test]
fn only_what_a_listener_has_finished_is_acked_and_every_job_ends() {
    let mut counts = [0; 4];
    for seed in 0..40 {
        let world = World::run(seed, None);
        assert_eq!((world.false_acks, world.jobs.len()), (0, 0), "seed {seed}");
        let credit = world.remoting.credit(GROUP, &world.id().into(), world.now);
        assert_eq!(credit.foreign, 0, "seed {seed}");
        for (sum, count) in counts.iter_mut().zip(world.counts) {
            *sum += count;
        }
    }
    assert!(counts.iter().all(|count| *count > 20), "{counts:?}");
}

#[test]
fn planted_false_acks_are_caught() {
    for bug in [Bug::ForgetSendBacks, Bug::NoGap, Bug::RoundCommitsUp] {
        assert!((0..10).any(|seed| World::run(seed, Some(bug)).false_acks > 0), "{bug:?}");
    }
}

#[test]
fn a_job_is_lost_once_its_client_stays_away() {
    let (mut world, _) = World::with_a_job();
    world.reconnect();
    world.pass(RECONNECT_WAIT / 2);
    assert_eq!(world.jobs.len(), 1);
    world.pass(RECONNECT_WAIT / 2);
    assert_eq!(world.counts, [0, 0, 0, 1]);
}

#[test]
fn a_send_back_that_matches_no_message_is_left_to_the_real_broker() {
    let (mut world, offsets) = World::with_a_job();
    let of_another_group =
        Command::new(code::SEND_BACK).with("group", "other").with("offset", world.handles[&offsets[0]]);
    assert!(world.request(of_another_group.with("delayLevel", 0)).is_none());
    assert!(world.send_back(offsets[0]));
    world.request(about(code::COMMIT, 0).with("commitOffset", offsets.last().unwrap() + 1));
    assert!(world.jobs.is_empty() && !world.send_back(offsets[0]));
    assert_eq!(world.passed_on, 2);
}

#[test]
fn an_idle_client_counts_as_pulling_from_when_its_long_poll_is_answered() {
    let mut world = World::new(0, None);
    world.pull(0);
    let places = |world: &World| world.remoting.credit(GROUP, &world.id().into(), world.now).places;
    for (seconds, expected) in [(14, 1), (1, 1), (4, 1), (2, 0)] {
        world.pass(Duration::from_secs(seconds));
        assert_eq!(places(&world), expected);
    }
}

#[test]
fn another_clients_commit_ends_no_job() {
    let (mut world, _) = World::with_a_job();
    let next_start: i64 = world.request(about(code::READ_OFFSET, 0)).unwrap().field("offset").unwrap();
    world.request(about(code::COMMIT, 0).with("commitOffset", next_start + 2));
    assert_eq!(world.jobs.len(), 1);
}
