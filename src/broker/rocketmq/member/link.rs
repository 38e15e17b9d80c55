//! Membership of the group on one broker.

use std::time::{Duration, Instant};

use super::call::{Clock, Master, Request};
use super::heart::Heart;
use super::watch::Watch;
use crate::pace::backoff;

/// The broker drops a member after 120 s without one. Lock renewals notice a dead connection sooner.
const HEARTBEAT_EVERY: Duration = Duration::from_secs(30);

pub(super) struct Link {
    pub master: Master,
    /// Counts lost connections, so that the many requests that fail with one count once.
    pub session: u64,
    pub joined: bool,
    pub was_lost: bool,
    pub freeing: bool,
    pub free_at: Instant,
    /// None while the request is in flight.
    pub remember_at: Option<Instant>,
    pub heart: Heart,
    pub watch: Watch,
    /// A heartbeat or the leave is in flight.
    speaking: bool,
    next_at: Instant,
    failures: u32,
}

impl Link {
    pub fn new(master: Master, session_timeout: Duration, now: Instant) -> Self {
        Self {
            master,
            session: 0,
            joined: false,
            was_lost: false,
            freeing: false,
            free_at: now,
            remember_at: Some(now),
            heart: Heart::new(now),
            watch: Watch::new(session_timeout, now),
            speaking: false,
            next_at: now,
            failures: 0,
        }
    }

    pub fn poll(&mut self, stay: bool, clock: &mut Clock) -> Option<Request> {
        let request = match stay {
            _ if self.speaking => None,
            true => clock.is_due(self.next_at).then_some(Request::Join { first: !self.joined }),
            false => self.joined.then_some(Request::Leave),
        };
        self.speaking |= request.is_some();
        request
    }

    /// One that is leaving sends no heartbeat, and yet must lock again to commit.
    pub fn may_lock(&self, stay: bool, clock: &mut Clock) -> bool {
        self.joined || (!stay && (self.failures == 0 || clock.is_due(self.next_at)))
    }

    pub fn is_reachable(&self) -> bool {
        self.failures == 0
    }

    pub fn wait_until(&mut self, at: Instant) {
        self.next_at = at;
    }

    pub fn spoke(&mut self) {
        self.speaking = false;
    }

    pub fn heard(&mut self, now: Instant) {
        (self.joined, self.failures, self.next_at) = (true, 0, now + HEARTBEAT_EVERY);
    }

    pub fn beat_by(&mut self, at: Instant) {
        self.next_at = self.next_at.min(at);
    }

    pub fn lose(&mut self, now: Instant) {
        // It is taken for dead 3 s after its last beat, so at first it tries often.
        let longest = Duration::from_millis(if self.failures < 12 { 200 } else { 1000 });
        self.next_at = now + backoff(self.failures, Duration::from_millis(50), longest);
        self.was_lost |= self.joined;
        self.watch.begin_anew();
        self.heart.doubt(now);
        (self.joined, self.session, self.failures) = (false, self.session + 1, self.failures + 1);
    }
}
