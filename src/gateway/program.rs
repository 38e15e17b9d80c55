//! What a program's clients add up to: the listeners to supervise, and the groups that pass through. No I/O happens here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime};

use super::ONLY_PRODUCERS_AFTER;
use super::clients::{Clients, Make, Registration, Role};
use crate::broker::rocketmq::wire::frames::USUAL_PULL;
use crate::broker::rocketmq::wire::heartbeat::Selector;
use crate::broker::rocketmq::{DEAD_PREFIX, full_name};
use crate::config::{Guidance, Listeners, Listening, StartFrom, Tags};

const MAX_GROUPS: usize = 256;
/// A listener that has left still counts for this long, so that its tags are not skipped while its program restarts.
const LEFT_FOR: Duration = Duration::from_secs(5);
/// The bounds of the wait for a further listener. Within them it follows how long the last one took to start.
const QUIET: [Duration; 2] = [Duration::from_millis(700), Duration::from_secs(5)];
/// How long a client may take from asking for its queues to announcing itself.
const EXPECTED_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Program {
    pub clients: Clients,
    pub news: News,
    /// The broker's `namespace%`, or nothing.
    prefix: String,
    pass_through: BTreeSet<String>,
    guidance: Guidance,
    listeners: Listeners,
    /// With the reason for each.
    passing: BTreeMap<String, String>,
    /// Groups whose clients have shown that they cannot be supervised.
    unfit: BTreeMap<String, &'static str>,
    /// Those that count towards the limit, each with when it was first heard of.
    admitted: BTreeMap<String, Instant>,
    /// When this run of the program first connected.
    reached_at: Option<Instant>,
    /// Until when a further listener is expected.
    arriving_until: Option<Instant>,
}

#[derive(Default)]
pub(super) struct News {
    pub has_other_listeners: bool,
    pub has_other_clients: bool,
    /// Groups that have begun to pass through, with the reason.
    pub passing: Vec<(String, String)>,
}

/// What these listeners take from a topic together. None if no one subscription says that, or they do not read it.
pub(super) fn union<'a>(listeners: impl Iterator<Item = &'a Registration>, topic: &str) -> Option<Selector> {
    let mut selectors = listeners.filter_map(|one| one.subscription.topics.get(topic));
    let first = selectors.next()?.clone();
    selectors.try_fold(first, |all, next| match (all, next) {
        (Selector::Tags(all), Selector::Tags(next)) if all.is_empty() || next.is_empty() => {
            Some(Selector::Tags(BTreeSet::new()))
        }
        (Selector::Tags(all), Selector::Tags(next)) => Some(Selector::Tags(&all | next)),
        (all, next) => (all == *next).then_some(all),
    })
}

impl Program {
    pub fn new(prefix: String, pass_through: &[String]) -> Self {
        let pass_through =
            pass_through.iter().flat_map(|group| [group.clone(), full_name(&prefix, group)]).collect();
        Self { prefix, pass_through, ..Self::default() }
    }

    pub fn listeners(&self) -> &Listeners {
        &self.listeners
    }

    pub fn full_name(&self, name: &str) -> String {
        full_name(&self.prefix, name)
    }

    fn bare<'a>(&self, name: &'a str) -> &'a str {
        name.strip_prefix(&self.prefix).unwrap_or(name)
    }

    pub fn passing(&self) -> BTreeMap<String, String> {
        self.passing.iter().map(|(group, why)| (self.bare(group).into(), why.clone())).collect()
    }

    pub fn listeners_of(&self, group: &str) -> impl Iterator<Item = &Registration> + Clone + use<'_> {
        self.clients.members(group).map(|(_, one)| one).filter(|one| one.is_listener())
    }

    /// If so, its clients are kept from the real brokers' queues.
    pub fn supervises(&self, group: &str) -> bool {
        self.listeners_of(group).next().is_some() && !self.passing.contains_key(group)
    }

    pub fn passes(&self, group: &str) -> bool {
        self.passing.contains_key(group)
    }

    /// Whether a client that is about to announce itself as a listener of this group would be supervised.
    pub fn expects(&mut self, group: &str, now: Instant) -> bool {
        if !self.admitted.contains_key(group) && self.admit(group, now) {
            self.note_arrival(group, now);
        }
        self.obstacle(group).or(self.refusal(group)).is_none()
    }

    pub fn is_admitted(&self, group: &str) -> bool {
        self.admitted.contains_key(group)
    }

    fn admit(&mut self, group: &str, now: Instant) -> bool {
        if self.admitted.len() < MAX_GROUPS && !self.pass_through.contains(group) {
            self.admitted.entry(group.into()).or_insert(now);
        }
        self.admitted.contains_key(group)
    }

    /// The file's `concurrency`, for a client that does not tell its threads.
    pub fn concurrency(&self, group: &str) -> Option<usize> {
        self.guidance.concurrency.get(self.bare(group)).copied()
    }

    pub fn guide(&mut self, guidance: Guidance) {
        self.guidance = guidance;
    }

    pub fn give_up(&mut self, group: &str, why: &'static str) {
        self.unfit.insert(group.into(), why);
    }

    pub fn note_connection(&mut self, now: Instant) {
        self.reached_at.get_or_insert(now);
    }

    pub fn has_come_and_gone(&self) -> bool {
        self.reached_at.is_some() && !self.clients.has_connections()
    }

    /// A listener of this group has appeared, or has told more of itself.
    pub fn note_arrival(&mut self, group: &str, now: Instant) {
        let took = self.admitted.get(group).map_or(Duration::ZERO, |since| now - *since);
        let newest = self.listeners_of(group).map(|one| now - one.since).min().unwrap_or_default();
        // A group that has been here for long says nothing of the machine's speed.
        let took = if took < EXPECTED_FOR { took } else { newest };
        self.arriving_until = self.arriving_until.max(Some(now + (3 * took).clamp(QUIET[0], QUIET[1])));
    }

    pub fn is_arriving(&self, now: Instant) -> bool {
        self.arriving_until.is_some_and(|until| now < until)
    }

    pub fn end(&mut self, now: Instant) {
        self.clients.unregister_all(now);
        self.unfit.clear();
        self.reached_at = None;
    }

    /// What is missing before all its listeners can be taken as known. A probe that has passed says that it has started.
    pub fn absence(&self, has_probe: bool, now: Instant) -> Option<&'static str> {
        let Some(reached_at) = self.reached_at else { return Some("it has not connected to the gateway") };
        let mut groups = self.clients.groups();
        let lacks_namespace =
            |group: &String| !group.starts_with(&self.prefix) && !self.pass_through.contains(group);
        if self.clients.groups().any(lacks_namespace) {
            // As a client does that took its namespace from the real address.
            Some(
                "a group of it lacks the `namespace` of mqrun's broker; set that in the program, or name the group in `pass_through`",
            )
        } else if self.clients.groups().next().is_none()
            && !has_probe
            && now < reached_at + ONLY_PRODUCERS_AFTER
        {
            Some("none of its listeners has subscribed yet")
        } else if self.is_arriving(now)
            || groups.any(|group| self.supervises(group) && !self.is_known(group, now))
        {
            Some("its listeners are still starting")
        } else {
            None
        }
    }

    fn is_known(&self, group: &str, now: Instant) -> bool {
        self.listeners_of(group).all(|one| one.is_known(now) || !one.is_connected())
    }

    /// Why mqrun cannot stand in for this group's listeners.
    fn obstacle(&self, group: &str) -> Option<String> {
        let listeners = self.listeners_of(group);
        let mut topics = listeners.clone().flat_map(|one| one.subscription.topics.keys());
        Some(if self.pass_through.contains(group) {
            "`pass_through` names it".into()
        } else if !group.starts_with(&self.prefix) {
            "the program does not put it in the `namespace` of mqrun's broker".into()
        } else if self.clients.members(group).any(|(_, one)| one.subscription.role == Role::Broadcast) {
            "it has a broadcast listener".into()
        } else if let Some(why) = self.unfit.get(group) {
            (*why).into()
        } else if topics.clone().any(|topic| topic.starts_with(DEAD_PREFIX)) {
            // Each of those names the topic that it was first sent to, so its retry could not find this listener.
            "it reads dead letters".into()
        } else if let Some(topic) = topics.find(|topic| union(listeners.clone(), topic).is_none()) {
            format!(
                "its listeners take different messages from {topic:.200}, one of them by an SQL filter; give each a group"
            )
        } else if !self.admitted.contains_key(group) {
            format!("the program is past the limit of {MAX_GROUPS} supervised groups")
        } else {
            return None;
        })
    }

    fn refusal(&self, group: &str) -> Option<String> {
        self.guidance.refused.get(self.bare(group)).cloned()
    }

    /// Brings the listeners and the passing groups up to date with the clients and the time.
    pub fn review(&mut self, now: Instant) {
        let is_arriving = self.is_arriving(now);
        let back_at = self.reached_at.filter(|_| !is_arriving);
        self.clients.forget(|left_at| back_at.is_some_and(|back| left_at.max(back) + LEFT_FOR <= now), now);
        let groups: BTreeSet<String> = self.clients.groups().cloned().collect();
        self.admitted.retain(|group, since| groups.contains(group) || now < *since + EXPECTED_FOR);
        self.unfit.retain(|group, _| groups.contains(group));

        let mut passing = BTreeMap::new();
        let mut listeners = Listeners::new();
        for group in groups {
            let obstacle = if self.listeners_of(&group).next().is_some() {
                self.admit(&group, now);
                self.obstacle(&group)
            } else if self.clients.members(&group).any(|(_, one)| one.subscription.role == Role::Broadcast) {
                Some("it has a broadcast listener".into())
            } else {
                Some("it has only a pull consumer".into())
            };
            if obstacle.is_none() {
                let name = self.bare(&group).to_owned();
                let learnt = self.describe(&group, now);
                // A further listener may want what this filter would skip for good.
                let must_wait = is_arriving && learnt.iter().any(Listening::skips_some);
                let learnt = match self.is_known(&group, now) && !must_wait {
                    true => Some(learnt).filter(|learnt| !learnt.is_empty()),
                    false => self.listeners.get(&name).cloned(),
                };
                listeners.extend(learnt.map(|learnt| (name, learnt)));
            }
            passing.extend(obstacle.or(self.refusal(&group)).map(|why| (group, why)));
        }
        let new = passing.iter().filter(|(group, why)| self.passing.get(*group) != Some(why));
        self.news.passing.extend(new.map(|(group, why)| (group.clone(), why.clone())));
        self.news.has_other_listeners |= listeners != self.listeners;
        self.news.has_other_clients = true;
        self.passing = passing;
        self.listeners = listeners;
    }

    /// Topics are one item if the same listeners take the same from each.
    fn describe(&self, group: &str, now: Instant) -> Vec<Listening> {
        let known = self.listeners_of(group).filter(|one| one.is_known(now));
        let topics: BTreeSet<&String> =
            known.clone().flat_map(|one| one.subscription.topics.keys()).collect();
        let mut parts: Vec<(_, Selector, Vec<&String>)> = Vec::new();
        for topic in topics {
            let readers = known.clone().filter(|one| one.subscription.topics.contains_key(topic));
            let shapes: BTreeSet<Vec<&String>> =
                readers.map(|one| one.subscription.topics.keys().collect()).collect();
            let Some(selector) = union(known.clone(), topic) else { continue };
            match parts.iter_mut().find(|part| (&part.0, &part.1) == (&shapes, &selector)) {
                Some((.., topics)) => topics.push(topic),
                None => parts.push((shapes, selector, vec![topic])),
            }
        }
        let listening = |(_, selector, topics): (_, Selector, Vec<&String>)| {
            let mut readers: Vec<&Registration> =
                known.clone().filter(|one| one.subscription.topics.contains_key(topics[0])).collect();
            // After a restart, the old ones are still remembered beside the new.
            if readers.iter().any(|one| !one.has_left()) {
                readers.retain(|one| !one.has_left());
            }
            sum_up(topics.iter().map(|topic| self.bare(topic).into()).collect(), selector, &readers)
        };
        parts.into_iter().map(listening).collect()
    }
}

fn sum_up(topics: Vec<String>, selector: Selector, readers: &[&Registration]) -> Listening {
    let settings = || readers.iter().filter_map(|one| one.settings.as_ref());
    let (tags, filter) = match selector {
        Selector::Tags(tags) => (Tags(tags), None),
        Selector::Sql(filter) => (Tags::default(), Some(filter)),
    };
    let starts =
        readers.iter().map(|one| one.subscription.start.or(one.seen_start).unwrap_or(StartFrom::First));
    let earliest = starts.min_by_key(|start| match start {
        StartFrom::First => (0, SystemTime::UNIX_EPOCH),
        StartFrom::Time(time) => (1, *time),
        StartFrom::Last | StartFrom::LastUnlessRecent => (2, SystemTime::UNIX_EPOCH),
    });
    let minutes = settings().filter_map(|settings| settings.timeout_minutes).max();
    Listening {
        topics,
        tags,
        filter,
        is_orderly: readers.iter().any(|one| one.is_orderly()),
        threads: readers.iter().map(|one| one.threads()).sum(),
        batch_size: readers.iter().filter_map(|one| one.batch_size()).min(),
        max_retries: settings().filter_map(|settings| settings.max_retries).max(),
        timeout: minutes
            .filter(|minutes| *minutes > 0)
            .map(|minutes| Duration::from_secs(60 * minutes.min(1 << 20))),
        interval: settings()
            .filter_map(|settings| {
                settings.pull_interval.checked_div(settings.pull_size?.min(USUAL_PULL) as u32)
            })
            .min()
            .filter(|interval| !interval.is_zero()),
        start: earliest.unwrap_or(StartFrom::First),
        backoff: settings().map(|settings| settings.backoff.clone()).max().unwrap_or_default(),
        stands_for_pop: readers.iter().any(|one| one.subscription.make == Make::Grpc),
    }
}
