//! Rolls from one subscription to another, with restarts, holds and roll backs on the way.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::broker::{TOPICS, tag_of, topic_of};
use super::node::{Node, unit};
use super::world::{NODES, Step, World};
use crate::broker::rocketmq::member::call::QueueId;
use crate::config;
use crate::hold::{Cause, Hold, Scope};
use crate::lifecycle::Event;

/// By then every member has heard of a new one, however late the replies are.
const HEARD_WITHIN: Duration = Duration::from_secs(2);

/// A version of the program. Its filter, if it has one, is a list of tags that only the broker understands.
#[derive(Clone, Copy, Debug)]
pub(super) struct Release {
    topics: &'static [&'static str],
    pub tags: &'static str,
    is_filter: bool,
}

const fn tags(tags: &'static str) -> Release {
    Release { topics: &[TOPICS[0]], tags, is_filter: false }
}

const BOTH: &[&str] = &[TOPICS[0], TOPICS[2]];
pub(super) const EVERYTHING: Release = tags("");
/// Each is also rolled the other way.
const CHANGES: [[Release; 2]; 7] = [
    [tags("a"), tags("ab")],
    [tags("b"), EVERYTHING],
    [tags("ab"), tags("bc")],
    [Release { is_filter: true, ..tags("a") }, Release { is_filter: true, ..tags("ab") }],
    [Release { is_filter: true, ..tags("c") }, EVERYTHING],
    [EVERYTHING, Release { topics: BOTH, ..EVERYTHING }],
    [tags("ab"), Release { topics: BOTH, ..tags("c") }],
];

impl Release {
    pub fn applied_to(self, config: &config::Consumer) -> config::Consumer {
        let tags = self.tags.chars().filter(|_| !self.is_filter).map(String::from).collect();
        config::Consumer {
            topics: self.topics.iter().map(|topic| (*topic).into()).collect(),
            tags: config::Tags(tags),
            filter: self.is_filter.then(|| self.tags.into()),
            ..config.clone()
        }
    }

    pub fn takes_tag(self, id: u64) -> bool {
        self.tags.is_empty() || self.tags.contains(tag_of(id))
    }

    fn takes(self, id: u64) -> bool {
        self.topics.contains(&topic_of(id)) && self.takes_tag(id)
    }

    /// As far as a member can tell.
    fn covers(self, other: Self, topic: &str) -> bool {
        let has_tags = !self.is_filter && !other.is_filter && !other.tags.is_empty();
        let is_wider =
            self.tags.is_empty() || (has_tags && other.tags.chars().all(|tag| self.tags.contains(tag)));
        !other.topics.contains(&topic) || (self.topics.contains(&topic) && is_wider)
    }
}

pub(super) struct Roll {
    pub releases: [Release; 2],
    /// The one that the operator is rolling to, and since when.
    target: usize,
    aimed_at: Instant,
    /// For each release, since when it has had a listed member. The last is for those that the operator's roll has started.
    listed_since: [Option<Instant>; 3],
    /// For each of those, the messages that it must get.
    owed: [BTreeSet<u64>; 3],
}

const ARRIVING: usize = 2;

impl Roll {
    pub fn new(seed: u64, now: Instant) -> Self {
        let mut releases = CHANGES[seed as usize % CHANGES.len()];
        releases.rotate_left(seed as usize / CHANGES.len() % 2);
        Self { releases, target: 1, aimed_at: now, listed_since: [None; 3], owed: Default::default() }
    }

    pub fn note_sent(&mut self, id: u64, now: Instant) {
        for kind in 0..3 {
            let own = if kind == ARRIVING { self.target } else { kind };
            let (release, other) = (self.releases[own], self.releases[1 - own]);
            let is_heard_of = self.listed_since[kind].is_some_and(|since| since + HEARD_WITHIN < now);
            if is_heard_of && release.takes(id) && (kind == ARRIVING || release.covers(other, topic_of(id))) {
                self.owed[kind].insert(id);
            }
        }
    }
}

impl World {
    pub fn release_of(&self, node: usize) -> Release {
        self.roll.as_ref().map_or(EVERYTHING, |roll| roll.releases[self.nodes[node].release])
    }

    pub fn watch_roll(&mut self) {
        let Some(roll) = &mut self.roll else { return };
        let is_listed = |node: &&Node| {
            let session = node.session.as_ref().filter(|session| !session.is_leaving);
            session
                .is_some_and(|session| self.brokers.iter().all(|broker| broker.members.contains(&session.id)))
        };
        for kind in 0..3 {
            let is_of_kind = |node: &Node| match kind {
                ARRIVING => node.release == roll.target && node.started > roll.aimed_at,
                release => node.release == release,
            };
            if self.nodes.iter().filter(is_listed).any(is_of_kind) {
                roll.listed_since[kind].get_or_insert(self.now);
            } else {
                roll.listed_since[kind] = None;
                roll.owed[kind].clear();
            }
        }
    }

    /// A commit may pass what its member does not take, unless another must get that.
    pub fn pass_over(&mut self, release: Release, broker: usize, queue: &QueueId, offset: i64) {
        let Some(roll) = self.roll.as_ref().filter(|_| *queue.topic != *TOPICS[1]) else { return };
        for copy in self.brokers[broker].queues[queue].log.iter().take(offset as usize) {
            if !release.takes(copy.id) && self.audit.settled.insert(copy.position) {
                let is_owed = roll.owed.iter().any(|owed| owed.contains(&copy.id));
                self.audit.require(!is_owed, || {
                    format!("message {} is skipped, although a member takes it", copy.id)
                });
                self.audit.concluded.insert(copy.position);
                self.audit.open.remove(&copy.id);
            }
        }
    }

    pub fn roll_on(&mut self) {
        let node = self.random.usize(..NODES);
        let Some(roll) = &mut self.roll else { return };
        let (target, own) = (roll.target, self.nodes[node].release);
        match self.random.u8(..12) {
            0..=5 => self.start_release(node, target),
            6..=7 if own != target => self.signal(node, Event::Stop),
            8 if own != target && self.nodes[node].machine.may_run(&unit()) => {
                self.signal(node, Event::Stop);
                let downtime = self.millis(6000);
                self.plan(downtime, Step::Start(node, own));
            }
            9 => {
                roll.target = 1 - target;
                roll.aimed_at = self.now;
            }
            10 => self.signal(node, Event::Hold(Hold::new(Scope::Everything, Cause::Operator, ""))),
            _ => self.signal(node, Event::Lift(Scope::Everything, Cause::Operator)),
        }
    }

    pub fn start_release(&mut self, node: usize, release: usize) {
        if !self.nodes[node].is_alive() {
            self.nodes[node].release = release;
            self.restart(node);
        }
    }

    /// Only the target stays. Nobody then reads a topic that it has dropped.
    pub fn finish_roll(&mut self) {
        let Some(Roll { target, releases, .. }) = self.roll else { return };
        self.audit.open.retain(|id| releases[target].topics.contains(&topic_of(*id)));
        for node in 0..NODES {
            self.start_release(node, target);
            if self.nodes[node].release != target {
                self.signal(node, Event::Stop);
            }
        }
    }
}
