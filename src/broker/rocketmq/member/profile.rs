//! What a member takes, and since when. It is written into the member's id, so that the broker's list of members is all
//! that is needed to share the queues out.
//!
//! The text is `s` and the start in milliseconds. For each topic there follows `_` and its hash, and then `.` and a hash
//! for each tag, or `x` and the filter's hash. All numbers are hexadecimal. Another form needs another first letter.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::broker::rocketmq::wire::heartbeat::Selector;
use crate::dedup::key::digest;

const BEFORE: &str = "#mqrun-";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Profile {
    /// When its process took up this subscription, in milliseconds since 1970.
    pub started: i64,
    pub takes: Takes,
}

/// By the topic's hash.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Takes(BTreeMap<u32, Choice>);

/// The messages that a member takes from one topic.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Choice {
    All,
    Tags(BTreeSet<u32>),
    Filter(u32),
}

fn hash(text: &str) -> u32 {
    let [a, b, c, d, ..] = digest(&[text.as_bytes()]);
    u32::from_be_bytes([a, b, c, d])
}

impl Choice {
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::All, _) => true,
            (Self::Tags(own), Self::Tags(other)) => own.is_superset(other),
            _ => self == other,
        }
    }
}

impl Takes {
    pub fn new<'a>(topics: impl Iterator<Item = (&'a str, Selector)>) -> Self {
        let choice = |selector| match selector {
            Selector::Tags(tags) if tags.is_empty() => Choice::All,
            Selector::Tags(tags) => Choice::Tags(tags.iter().map(|tag| hash(tag)).collect()),
            Selector::Sql(filter) => Choice::Filter(hash(&filter)),
        };
        Self(topics.map(|(topic, selector)| (hash(topic), choice(selector))).collect())
    }

    pub fn of_topic(&self, topic: &str) -> Option<&Choice> {
        self.0.get(&hash(topic))
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|(topic, other)| self.0.get(topic).is_some_and(|own| own.covers(other)))
    }

    pub fn fingerprint(&self) -> u64 {
        digest(&[self.to_string().as_bytes()])[..8].iter().fold(0, |bits, byte| bits << 8 | u64::from(*byte))
    }
}

impl fmt::Display for Takes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (topic, choice) in &self.0 {
            write!(f, "_{topic:x}")?;
            match choice {
                Choice::All => {}
                Choice::Tags(tags) => tags.iter().try_for_each(|tag| write!(f, ".{tag:x}"))?,
                Choice::Filter(filter) => write!(f, "x{filter:x}")?,
            }
        }
        Ok(())
    }
}

impl Profile {
    /// The id's start and its random end stay as they are.
    pub fn written_into(&self, member: &str) -> String {
        member.replacen(BEFORE, &format!("{BEFORE}s{:x}{}-", self.started, self.takes), 1)
    }

    /// None for another client.
    pub fn of(member: &str) -> Option<Self> {
        let (text, _) = member.split_once(BEFORE)?.1.strip_prefix('s')?.split_once('-')?;
        let mut parts = text.split('_');
        let started = i64::from_str_radix(parts.next()?, 16).ok()?;
        let number = |text: &str| u32::from_str_radix(text, 16).ok();
        let topic = |part: &str| match (part.split_once('x'), part.split_once('.')) {
            (Some((topic, filter)), _) => Some((number(topic)?, Choice::Filter(number(filter)?))),
            (_, Some((topic, tags))) => {
                Some((number(topic)?, Choice::Tags(tags.split('.').map(number).collect::<Option<_>>()?)))
            }
            _ => Some((number(part)?, Choice::All)),
        };
        Some(Self { started, takes: Takes(parts.map(topic).collect::<Option<_>>()?) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Profile {
        let tags = |tags: &[&str]| Selector::Tags(tags.iter().map(|tag| (*tag).into()).collect());
        let topics = [
            ("orders", tags(&["paid", "退款"])),
            ("mails", tags(&[])),
            ("big", Selector::Sql("a > 1".into())),
        ];
        Profile { started: 0x1A2B, takes: Takes::new(topics.into_iter()) }
    }

    #[test]
    fn an_id_keeps_its_format() {
        let id = sample().written_into("host@7#mqrun-0123456789abcdef-notes");
        assert_eq!(
            id,
            "host@7#mqrun-s1a2b_11f7539xcc950613_3758a0a1_ee074f4d.5c62b687.a263c604-0123456789abcdef-notes"
        );
        assert_eq!(Profile::of(&id), Some(sample()));
        assert_eq!(Profile::of("host@7#mqrun-0123456789abcdef-notes"), None);
    }

    #[test]
    fn fuzz_profiles() {
        crate::fuzz::run(&[sample().written_into("h#mqrun-1").into()], |bytes| {
            let Some(profile) = Profile::of(&String::from_utf8_lossy(bytes)) else { return false };
            assert_eq!(Profile::of(&profile.written_into("h#mqrun-1")), Some(profile));
            true
        });
    }
}
