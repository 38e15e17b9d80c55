//! The settings that a seed chooses, and what may be expected under them.

use std::time::Duration;

use crate::config::{self, Batch, Breaker, Handler, HumanDuration, KeyForm, Limit, Order, Rate};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Weather {
    /// Only joins, stops, pauses and new queues, and freezes and cuts that are too short to be taken for a death.
    Calm,
    /// Also resets of the offsets.
    Rewinds,
    /// Members are killed, frozen and cut off, while the brokers work well.
    Deaths,
    /// Crashes, freezes, lost requests, torn notes and cut logs.
    Storm,
    /// Members with two subscriptions join, stop and pause.
    Rolls,
}

pub(super) struct Scenario {
    pub weather: Weather,
    pub config: config::Consumer,
    pub keeps_records: bool,
    /// Whether a stock client and a member that reads no notes take part.
    pub is_mixed: bool,
    /// Whether some messages crash or hang their worker, and one key fails for a long time.
    pub has_poison: bool,
}

fn millis(count: u64) -> HumanDuration {
    HumanDuration(Duration::from_millis(count))
}

impl Scenario {
    pub fn new(seed: u64, random: &mut fastrand::Rng) -> Self {
        let weather = [Weather::Calm, Weather::Storm, Weather::Rewinds, Weather::Storm, Weather::Deaths]
            [seed as usize % 5];
        let concurrency = random.usize(1..=6);
        let command =
            config::Command { words: config::CommandLine(Vec::new()), cwd: None, env: Default::default() };
        let processes = random.usize(1..=concurrency);
        let mut config = config::Consumer {
            concurrency,
            order: [Order::None, Order::Queue, Order::Key(KeyForm::Keys)][random.usize(..3)].clone(),
            batch: (random.u8(..3) == 0)
                .then(|| Batch { size: random.usize(1..=8), wait: millis(random.u64(..500)) }),
            rate: (random.u8(..6) == 0).then(|| Rate(Duration::from_millis(random.u64(1..200)))),
            breaker: (random.u8(..6) == 0)
                .then(|| Breaker { failures: random.u32(2..6), cooldown: millis(500) }),
            serial_by: (random.u8(..5) == 0)
                .then(|| config::SerialBy { key: KeyForm::Property("user".into()), store: None }),
            timeout: HumanDuration::secs(if weather == Weather::Storm { 40 } else { 10 }),
            retry: config::Retry {
                max: Some(Limit(Some(random.u32(..12)))),
                backoff: vec![millis(300), millis(1500)],
            },
            handler: Handler::Worker(config::Worker {
                recycle: Default::default(),
                command,
                processes,
                start_timeout: millis(0),
                stop_timeout: millis(0),
            }),
            session_timeout: Duration::from_secs(random.u64(5..=15)),
            ..Default::default()
        };
        config.prefetch.messages = random.usize(config.batch_size()..=64);
        Self {
            weather,
            config,
            keeps_records: random.u8(..5) > 0,
            is_mixed: weather != Weather::Calm && random.bool(),
            has_poison: random.u8(..3) > 0,
        }
    }

    /// A note is for one subscription, so this leaves out what needs one.
    pub fn calm_down_for_rolls(&mut self) {
        self.weather = Weather::Rolls;
        self.is_mixed = false;
        self.has_poison = false;
        self.config.batch = None;
        self.config.serial_by = None;
        self.config.order = Order::None;
    }

    /// Whether every member beats, and obeys the group's pause.
    pub fn is_bound(&self) -> bool {
        self.keeps_records && !self.is_mixed
    }

    /// Whether no message may run again once it is done.
    pub fn is_exact(&self) -> bool {
        matches!(self.weather, Weather::Calm | Weather::Rolls)
            && (self.keeps_records || !matches!(self.config.order, Order::Key(_)))
    }

    /// Whether only a message's own failures may count as its attempts. Without notes, a hole costs one.
    pub fn is_fair(&self) -> bool {
        let leaves_holes = self.has_poison || self.config.serial_by.is_some() || self.config.batch.is_some();
        self.weather == Weather::Calm && (self.keeps_records || self.config.keeps_order() || !leaves_holes)
    }
}
