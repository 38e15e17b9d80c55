//! Other members' beats on one broker: who has gone silent, and whose locks to end.
//!
//! A frozen member stays in the broker's list for two minutes. So each member watches the next one in that list, and
//! takes its share while it is silent. It also watches whoever holds a queue that it waits for.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::beat::{Beat, Token};
use super::call::{Clock, QueueId, Request};

const LOOK_EVERY: Duration = Duration::from_millis(1250);
const CLOSE_LOOK_EVERY: Duration = Duration::from_millis(200);
/// A beat comes each second, so this much silence is worth a closer look.
const SUSPICIOUS: Duration = Duration::from_secs(2);
/// The most that one look can prove. A longer gap may be this member's own, or the broker's.
const MOST_PER_LOOK: Duration = Duration::from_millis(1500);
const RECHECK: Duration = Duration::from_secs(5);

/// For how long a member's beat has stood still. It counts only the time between answered reads, so that a frozen
/// broker condemns nobody.
#[derive(Default)]
pub(crate) struct Silence {
    /// None if it has none.
    pub beat: Option<Beat>,
    length: Duration,
    answered_at: Option<Instant>,
}

impl Silence {
    pub fn observe(&mut self, beat: Option<Beat>, sent: Instant, now: Instant) {
        self.length = match self.answered_at {
            Some(last) if beat == self.beat => {
                self.length + sent.saturating_duration_since(last).min(MOST_PER_LOOK)
            }
            _ => Duration::ZERO,
        };
        self.beat = beat;
        self.answered_at = Some(now);
    }

    /// Its last beat, once it has been silent for longer than that allows.
    pub fn last_beat(&self, is_listed: bool) -> Option<Beat> {
        self.beat.filter(|beat| self.length >= beat.terms.silence_allowed(is_listed))
    }
}

struct Peer {
    silence: Silence,
    /// None while a look is in flight.
    look_at: Option<Instant>,
    evict_at: Instant,
}

pub(super) struct Watch {
    /// For a member that froze before its first beat.
    session_timeout: Duration,
    peers: BTreeMap<Token, Peer>,
    /// The last holders of the queues that this member waits for.
    holders: BTreeMap<QueueId, Option<Token>>,
    /// None while the request is in flight.
    holders_at: Option<Instant>,
    pub is_evicting: bool,
    /// The members whose shares this one takes.
    pub silent: BTreeSet<Token>,
}

impl Watch {
    pub fn new(session_timeout: Duration, now: Instant) -> Self {
        Self {
            session_timeout,
            peers: BTreeMap::new(),
            holders: BTreeMap::new(),
            holders_at: Some(now),
            is_evicting: false,
            silent: BTreeSet::new(),
        }
    }

    /// After a lost connection. The others may have lost theirs too, and need time to come back.
    pub fn begin_anew(&mut self) {
        self.peers.values_mut().for_each(|peer| peer.silence = Silence::default());
    }

    /// `ring` has the other listed members, from the next one on. `denied` has the queues that it waits for.
    pub fn poll(
        &mut self,
        ring: &[Token],
        denied: &[QueueId],
        clock: &mut Clock,
        requests: &mut Vec<Request>,
    ) {
        let denied: BTreeSet<&QueueId> = denied.iter().collect();
        self.holders.retain(|queue, _| denied.contains(queue));
        let is_wanted =
            |at: &mut Instant| !denied.is_empty() && (self.holders.len() < denied.len() || clock.is_due(*at));
        if self.holders_at.take_if(is_wanted).is_some() {
            requests.push(Request::Holders(denied.into_iter().cloned().collect()));
        }
        let holders: BTreeSet<Token> = self.holders.values().flatten().copied().collect();
        // What has frozen the next member, such as its machine, may have frozen those behind it too.
        let is_suspect =
            |token| self.peers.get(token).is_some_and(|peer: &Peer| peer.silence.length >= SUSPICIOUS);
        let watched = if ring.first().is_some_and(is_suspect) { ring } else { &ring[..ring.len().min(1)] };
        self.peers.retain(|token, peer| {
            watched.contains(token) || holders.contains(token) || peer.look_at.is_none()
        });
        for token in watched.iter().chain(&holders) {
            let new = || Peer { silence: Silence::default(), look_at: Some(clock.now), evict_at: clock.now };
            let peer = self.peers.entry(*token).or_insert_with(new);
            if peer.look_at.take_if(|at| clock.is_due(*at)).is_some() {
                requests.push(Request::Look { token: *token, seat: peer.silence.beat.map(|beat| beat.seat) });
            }
        }
        self.silent = watched.iter().copied().take_while(|token| self.is_frozen(token)).collect();
        requests
            .extend(holders.into_iter().find_map(|holder| self.evict(holder, ring.contains(&holder), clock)));
    }

    fn is_frozen(&self, token: &Token) -> bool {
        self.peers.get(token).is_some_and(|Peer { silence, .. }| {
            silence.length >= silence.beat.map_or(self.session_timeout, |beat| beat.terms.session_timeout)
        })
    }

    fn evict(&mut self, holder: Token, is_listed: bool, clock: &mut Clock) -> Option<Request> {
        let peer = self.peers.get_mut(&holder).filter(|_| !self.is_evicting)?;
        let last = peer.silence.last_beat(is_listed).filter(|_| clock.is_due(peer.evict_at))?;
        // The record may be an old one, and the lock a stock client's.
        peer.evict_at = clock.now + RECHECK;
        self.is_evicting = true;
        let queues = self.holders.iter().filter(|(_, token)| **token == Some(holder));
        Some(Request::Evict { last, queues: queues.map(|(queue, _)| queue.clone()).collect() })
    }

    /// A request that failed gives none.
    pub fn learn_holders(&mut self, queues: Vec<QueueId>, holders: Vec<Option<Token>>, now: Instant) {
        let is_answered = holders.len() == queues.len();
        self.holders_at = Some(now + if is_answered { RECHECK } else { LOOK_EVERY });
        for (queue, holder) in queues.into_iter().zip(holders.into_iter().chain(std::iter::repeat(None))) {
            // A queue that is new to the list must not wait for the last eviction's pause to end.
            if self.holders.insert(queue, holder) != Some(holder)
                && let Some(peer) = holder.and_then(|token| self.peers.get_mut(&token))
            {
                peer.evict_at = now;
            }
        }
    }

    /// `beat` is None if the request failed.
    pub fn looked(&mut self, token: Token, beat: Option<Option<Beat>>, sent: Instant, now: Instant) {
        let is_holder = self.holders.values().any(|holder| *holder == Some(token));
        let Some(Peer { silence, look_at, .. }) = self.peers.get_mut(&token) else { return };
        if let Some(beat) = beat {
            silence.observe(beat, sent, now);
        }
        let is_open = silence.beat.is_some() && silence.last_beat(true).is_none();
        let is_close = is_open && (is_holder || silence.length >= SUSPICIOUS);
        *look_at = Some(now + if is_close { CLOSE_LOOK_EVERY } else { LOOK_EVERY });
    }
}
