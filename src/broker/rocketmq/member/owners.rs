//! Among which members a topic's queues are shared. Each queue is filtered by its owner alone, so what that one does not
//! take is skipped for good.

use std::collections::BTreeSet;
use std::ops::Range;

use super::profile::{Choice, Profile, Takes};

#[derive(Debug, PartialEq)]
pub(crate) struct Owners {
    /// Places in the sorted list of members. There are none if it cannot be told who is arriving.
    pub members: Vec<usize>,
    /// Set if the others take messages that these do not. These are then arriving, unless their subscription was in
    /// the group before this time already.
    pub rivals_started: Option<i64>,
}

impl Owners {
    /// `topic` is None for the retry topic. Another client knows only the stock allocation, so beside one all share.
    pub fn new(profiles: &[Option<Profile>], topic: Option<&str>) -> Self {
        let Some(profiles) = profiles.iter().map(Option::as_ref).collect::<Option<Vec<&Profile>>>() else {
            return Self { members: (0..profiles.len()).collect(), rivals_started: None };
        };
        let started = |place: &usize| profiles[*place].started;
        let Some(topic) = topic else {
            // A retry is never skipped, so nobody need wait.
            let takes: Vec<_> = profiles.iter().map(|profile| Some(&profile.takes)).collect();
            return Self { members: widest(&takes, Takes::covers, started).0, rivals_started: None };
        };
        let choices: Vec<_> = profiles.iter().map(|profile| profile.takes.of_topic(topic)).collect();
        let (mut members, rivals) = widest(&choices, Choice::covers, started);
        let rivals_started = rivals.iter().map(started).max();
        if members.iter().map(started).min() <= rivals_started {
            members.clear();
        }
        Self { members, rivals_started }
    }

    /// Each member's place, with its part of this many queues.
    pub fn shares(&self, queues: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.members
            .iter()
            .enumerate()
            .map(move |(index, member)| (*member, block(queues, self.members.len(), index)))
    }
}

/// The members whose subscriptions no other covers: those that have the youngest one's, and the rest.
fn widest<T: Ord>(
    all: &[Option<&T>],
    covers: fn(&T, &T) -> bool,
    started: impl Fn(&usize) -> i64,
) -> (Vec<usize>, Vec<usize>) {
    let distinct: BTreeSet<&T> = all.iter().flatten().copied().collect();
    let is_widest = |own: &T| distinct.iter().all(|other| *other == own || !covers(other, own));
    let widest: Vec<usize> = (0..all.len()).filter(|place| all[*place].is_some_and(is_widest)).collect();
    let youngest = widest.iter().copied().max_by_key(&started).and_then(|place| all[place]);
    widest.into_iter().partition(|place| all[*place] == youngest)
}

/// The Java client's default, so that a group can migrate one instance at a time: members in order
/// take contiguous blocks, and the first ones take one more.
fn block(queues: usize, members: usize, index: usize) -> Range<usize> {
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
