//! The rules that need exact times. The simulation has those that need a broker and a group.

use std::time::{Duration, SystemTime};

use super::*;
use crate::broker::Ticket;
use crate::config::{Batch, HumanDuration, KeyForm, Order, SerialBy};
use crate::handler::Attempt;
use crate::message::{Content, Outcome};

struct Rig {
    dispatcher: Dispatcher,
    now: Instant,
    sent: i64,
}

impl Rig {
    fn new(config: config::Consumer) -> Self {
        let (mut dispatcher, now) = (Dispatcher::new(config, Stats::quiet()), Instant::now());
        dispatcher.run();
        dispatcher.receive(Event::Opened { queue: 0, until: None }, now);
        Self { dispatcher, now, sent: 0 }
    }

    /// Each word is an id, and its first letter a key.
    fn send(&mut self, ids: &str) {
        for id in ids.split(' ') {
            let mut content = Content::new(id.into(), "t".into(), "x".into(), SystemTime::UNIX_EPOCH);
            content.set_keys(&id[..1]);
            let ticket = Ticket { queue: 0, offset: self.sent };
            self.sent += 1;
            let fetched = Fetched { ticket, message: Message::new(content, 1), history: History::Unknown };
            self.dispatcher.receive(Event::Fetched(fetched), self.now);
        }
    }

    fn pass(&mut self, millis: u64) {
        self.now += Duration::from_millis(millis);
        self.dispatcher.advance(self.now);
    }

    #[track_caller]
    fn starts(&mut self, ids: &str) -> usize {
        let job = self.dispatcher.start(self.now).expect("a job");
        assert_eq!(job.messages.iter().map(Message::id).collect::<Vec<_>>().join(" "), ids);
        job.slot
    }

    #[track_caller]
    fn starts_nothing(&mut self) {
        assert_eq!(self.dispatcher.start(self.now).map(|job| job.messages[0].id().to_owned()), None);
    }

    fn finish(&mut self, slot: usize, attempt: Attempt) {
        self.dispatcher.finish(slot, Report { attempt, in_outage: false }, self.now);
    }

    #[track_caller]
    fn runs(&mut self, ids: &str, attempt: Attempt) {
        let slot = self.starts(ids);
        self.finish(slot, attempt);
    }
}

const ACK: Attempt = Attempt::Done(Outcome::Ack);

fn batches(size: usize) -> config::Consumer {
    let batch = Some(Batch { size, wait: HumanDuration(Duration::from_millis(200)) });
    config::Consumer { batch, ..Default::default() }
}

#[test]
fn a_batch_starts_when_it_is_full_or_its_oldest_message_has_waited() {
    let mut rig = Rig::new(batches(3));
    rig.send("a b");
    rig.starts_nothing();
    rig.pass(150);
    rig.send("c d");
    rig.starts("a b c");
    rig.pass(199);
    rig.starts_nothing();
    assert_eq!(rig.dispatcher.wake_at(), Some(rig.now + Duration::from_millis(1)));
    rig.pass(1);
    rig.starts("d");
}

#[test]
fn a_failure_in_a_batch_costs_the_later_messages_of_its_queue_nothing() {
    let mut rig = Rig::new(config::Consumer { order: Order::Queue, ..batches(4) });
    rig.send("a1 b1 a2 a3");
    let retry = || Outcome::retry("no");
    rig.runs("a1 b1 a2 a3", Attempt::Each(vec![Outcome::Ack, Outcome::Ack, retry(), retry()]));
    rig.pass(999);
    rig.starts_nothing();
    rig.pass(1);
    let job = rig.dispatcher.start(rig.now).unwrap();
    assert_eq!(
        job.messages.iter().map(|message| (message.id(), message.attempt())).collect::<Vec<_>>(),
        [("a2", 2), ("a3", 1)]
    );
}

#[test]
fn a_batch_that_fails_as_a_whole_or_miscounts_runs_one_by_one() {
    for attempt in
        [Attempt::Done(Outcome::dead("no")), Attempt::Interrupted, Attempt::Each(vec![Outcome::Ack])]
    {
        let mut rig = Rig::new(batches(2));
        rig.send("a b c d");
        rig.runs("a b", attempt);
        assert_eq!((rig.dispatcher.counts().dead, rig.dispatcher.counts().acked), (0, 0));
        rig.runs("a", Attempt::Done(Outcome::dead("no")));
        rig.runs("b", ACK);
        rig.runs("c d", ACK);
        assert_eq!((rig.dispatcher.counts().dead, rig.dispatcher.counts().retried), (1, 0));
    }
}

#[test]
fn a_rate_is_kept_with_late_timers_and_bursts_only_a_little() {
    for (rate, size, expected) in
        [("10/s", 1, 300), ("200/s", 1, 6000), ("600/m", 1, 300), ("1000/s", 100, 30_000)]
    {
        let mut rig = Rig::new(config::Consumer { rate: Some(rate.parse().unwrap()), ..batches(size) });
        rig.send(&vec!["a"; 2 * expected].join(" "));
        let (end, mut started) = (rig.now + Duration::from_secs(30), Vec::new());
        while rig.now < end {
            while let Some(job) = rig.dispatcher.start(rig.now) {
                started.extend(job.messages.iter().map(|_| rig.now));
                rig.finish(job.slot, ACK);
            }
            rig.now = rig.dispatcher.wake_at().unwrap();
            rig.pass(3);
        }
        let burst = size.max(expected / 300);
        assert!(started.len().abs_diff(expected) <= burst, "{rate}: {}", started.len());
        assert_eq!(started.iter().filter(|at| **at == started[0]).count(), burst, "{rate}");
        assert!(rig.dispatcher.activity(rig.now).rate_wait_seconds > 29.0);
        rig.dispatcher.drain(rig.now + Duration::from_secs(20), rig.now);
        assert!(rig.dispatcher.is_drained());
    }
}

#[test]
fn a_hot_serial_key_takes_one_slot_and_starts_nothing_in_a_drain() {
    let serial_by = Some(SerialBy { key: KeyForm::Keys, store: None });
    let mut rig = Rig::new(config::Consumer { serial_by, concurrency: 2, ..Default::default() });
    rig.send("a1 a2 a3 a4 b1");
    let first = rig.starts("a1");
    rig.runs("b1", ACK);
    rig.starts_nothing();
    rig.finish(first, ACK);
    let second = rig.starts("a2");
    rig.dispatcher.drain(rig.now + Duration::from_secs(20), rig.now);
    rig.finish(second, ACK);
    rig.starts_nothing();
    assert!(rig.dispatcher.is_drained());
}

#[test]
fn nothing_starts_under_a_lock_that_is_too_old() {
    let mut rig = Rig::new(Default::default());
    rig.dispatcher
        .receive(Event::Opened { queue: 0, until: Some(rig.now + Duration::from_secs(1)) }, rig.now);
    rig.send("a b");
    rig.starts("a");
    rig.pass(1000);
    rig.starts_nothing();
}

#[test]
fn a_key_that_another_member_has_claimed_holds_up_only_what_is_behind_it() {
    let dedup = Some(Default::default());
    let mut rig = Rig::new(config::Consumer { order: Order::Key(KeyForm::Keys), dedup, ..batches(4) });
    rig.send("a1 a2 b1 c1 d1");
    let slot = rig.starts("a1 b1 c1 d1");
    let clearances = [Clearance::Busy, Clearance::Done, Clearance::Granted, Clearance::Busy];
    assert_eq!(rig.dispatcher.admit(slot, &clearances, rig.now), [false, false, true, false]);
    rig.finish(slot, Attempt::Each(vec![Outcome::Ack]));
    rig.pass(200);
    rig.starts("a1 d1");
    rig.starts_nothing();
    assert_eq!((rig.dispatcher.counts().acked, rig.dispatcher.counts().duplicates), (1, 1));
}
