//! Which queues are whose.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use tracing::info;

use super::beat::Token;
use super::call::{Answer, QueueId, Reply};
use super::{AFTER_FAULT, Member};
use crate::config::{self, Prefetch};

impl Member {
    /// `is_chosen` gets each queue, with the member in whose share it lies.
    pub(super) fn queues_where(&self, is_chosen: impl Fn(&str, &QueueId) -> bool) -> BTreeSet<QueueId> {
        let mut chosen = BTreeSet::new();
        for topic in &self.topics {
            let all: Vec<QueueId> = topic.shares.iter().flat_map(|share| share.queues(&topic.name)).collect();
            for (place, member) in self.members.iter().enumerate() {
                let share = &all[block(all.len(), self.members.len(), place)];
                chosen.extend(share.iter().filter(|queue| is_chosen(member, queue)).cloned());
            }
        }
        chosen
    }

    pub(super) fn share_out(&mut self) {
        let Some(index) = self.members.iter().position(|member| *member == self.id) else { return };
        let mine =
            self.queues_where(|member, queue| member == self.id || self.is_silent(member, &queue.broker));
        if self.queues.iter().any(|queue| queue.is_wanted() != mine.contains(&queue.id)) {
            let retry_topic = &self.subscriptions.retry_topic;
            let topics = self.topics.iter().filter(|topic| topic.name != *retry_topic);
            let of_topic = mine.iter().filter(|id| id.topic != *retry_topic).count();
            let all: i32 = topics.flat_map(|topic| &topic.shares).map(|share| share.readable).sum();
            info!("member {} of {}: its share is {of_topic} of {all} queues", index + 1, self.members.len());
        }
        let may_note = self.older_peer().is_none();
        for queue in &mut self.queues {
            queue.may_note = may_note;
            queue.want(mine.contains(&queue.id));
            queue.left_unsettled = None;
        }
        self.share_prefetch();
    }

    /// Gives each queue its part of its consumer's prefetch.
    fn share_prefetch(&mut self) {
        let mut counts = vec![0; self.subscriptions.consumers.len()];
        for queue in self.queues.iter().filter(|queue| queue.is_wanted()) {
            self.subscriptions.readers(&queue.id.topic).for_each(|(consumer, _)| counts[consumer] += 1);
        }
        for queue in &mut self.queues {
            let readers = self.subscriptions.readers(&queue.id.topic);
            let parts = readers.map(|(consumer, config)| part_of_prefetch(config, counts[consumer]));
            queue.room = parts.max_by_key(|part| part.messages).unwrap_or_default();
        }
    }

    pub(super) fn listed(&mut self, broker: &str, answer: Answer, now: Instant) {
        self.listing = false;
        let wait = match answer {
            Ok(Reply::Members(mut members)) if members.contains(&self.id) => {
                members.sort();
                members.dedup();
                if members != self.members {
                    let departed =
                        self.members.iter().filter(|member| members.binary_search(member).is_err());
                    for token in departed.filter_map(|member| Token::of(member)) {
                        self.links.values_mut().for_each(|link| link.watch.note_departure(token));
                    }
                    let (before, after) =
                        members.split_at(members.partition_point(|member| *member < self.id));
                    self.ring =
                        after[1..].iter().chain(before).filter_map(|member| Token::of(member)).collect();
                    (self.members, self.share_at) = (members, Some(now));
                }
                // The proxy sends no notices.
                Duration::from_secs(if self.gets_notices { 20 } else { 1 })
            }
            _ => {
                self.links.get_mut(broker).into_iter().for_each(|link| link.beat_by(now + AFTER_FAULT / 2));
                AFTER_FAULT
            }
        };
        self.members_at.get_or_insert(now + wait);
    }
}

fn part_of_prefetch(config: &config::Consumer, queues: usize) -> Prefetch {
    let part = |whole: usize| (whole / queues.max(1)).max(1);
    // A queue is refilled only once a pull's worth is free, and must fill a batch before that.
    let for_batch = config.batch.map_or(1, |batch| batch.size + batch.size.min(32));
    let mut room = config.prefetch;
    room.bytes.0 = part(room.bytes.0);
    room.messages = part(room.messages).max(for_batch);
    room
}

/// The Java client's default, so that a group can migrate one instance at a time: members in order
/// take contiguous blocks, and the first ones take one more.
pub(crate) fn block(queues: usize, members: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (queues / members) + index.min(queues % members);
    start(index)..start(index + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_those_of_the_java_client() {
        let all =
            |queues, members| (0..members).map(|index| block(queues, members, index)).collect::<Vec<_>>();
        assert_eq!(all(8, 3), [0..3, 3..6, 6..8]);
        assert_eq!(all(4, 2), [0..2, 2..4]);
        assert_eq!(all(2, 3), [0..1, 1..2, 2..2]);
    }
}
