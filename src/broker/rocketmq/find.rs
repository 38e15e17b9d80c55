//! Finds a message and its copies through the broker's index of keys and ids, and says where it stands.
//!
//! A retry is stored twice: in the broker's own topic for delays, and then in the group's retry topic. So a message
//! stands where its newest copy does.

use std::collections::BTreeMap;
use std::sync::Arc;

use tracing::warn;

use super::DEAD_PREFIX;
use super::admin::RocketAdmin;
use super::browse::{Placed, found};
use super::member::call::{Entry, Master, QueueId};
use super::wire::{Command, Stored, code, frames, status};
use crate::broker::admin::{Found, Located, Standing, Wanted};
use crate::error::{Error, Result};
use crate::text::from_epoch_millis;

/// The most that a broker gives, unless it is set up for more.
const MOST: usize = 64;
/// Of 4 MiB each, which is a broker's usual limit.
const MOST_LARGE: usize = 3;
/// For delay levels, and on 5.x for timers.
const DELAY_TOPICS: [&str; 2] = [frames::SCHEDULE_TOPIC, "rmq_sys_wheel_timer"];

struct StoredCopy {
    placed: Placed,
    entry: Entry,
    /// For one in a topic for delays, where it will go.
    bound_for: Option<String>,
}

impl RocketAdmin {
    pub async fn find_copies(&self, wanted: &Wanted) -> Result<Vec<Located>> {
        let subscriptions = &self.group.subscriptions;
        let mut masters: Vec<Master> = self.queues().await?.concat().into_iter().map(|(to, _)| to).collect();
        masters.sort_by(|one, other| one.name.cmp(&other.name));
        masters.dedup();
        let dead_topic: Arc<str> = format!("{DEAD_PREFIX}{}", self.group.name).into();
        let own: Vec<Arc<str>> = subscriptions.topics.iter().map(|topic| topic.name.clone()).collect();
        let own = [own, vec![subscriptions.retry_topic.clone(), dead_topic]].concat();

        let mut newest: BTreeMap<(Arc<str>, String), StoredCopy> = BTreeMap::new();
        for to in &masters {
            let mut copies = Vec::new();
            for topic in &own {
                copies.extend(self.query(to, topic, wanted).await?);
            }
            for topic in DELAY_TOPICS {
                match self.query(to, &topic.into(), wanted).await {
                    Ok(delayed) => copies.extend(delayed),
                    Err(error) => {
                        warn!("a message that waits for its time may be missed, or shown as passed: {error}")
                    }
                }
            }
            copies.retain(|copy| {
                copy.bound_for.as_deref().is_none_or(|topic| own.iter().any(|own| **own == *topic))
            });
            // A replay's marker that has been sent back has a newer copy, and one that has not will not run.
            copies.retain(|copy| copy.entry.replay_of.is_none());
            copies.retain(|copy| {
                frames::system_property(&copy.entry.message.content, "TIMER_DEL_UNIQKEY").is_none()
            });
            copies.sort_by_key(|copy| copy.entry.position);
            newest.extend(
                copies.into_iter().map(|copy| ((to.name.clone(), copy.entry.message.id().into()), copy)),
            );
        }
        let mut all = Vec::new();
        for copy in newest.into_values() {
            all.extend(self.locate(copy).await?);
        }
        Ok(all)
    }

    async fn query(&self, to: &Master, topic: &Arc<str>, wanted: &Wanted) -> Result<Vec<StoredCopy>> {
        let (Wanted::Id(text) | Wanted::Key(text)) = wanted;
        let query = Command::new(code::QUERY).with("topic", topic).with("key", text);
        let query = query.with("beginTimestamp", 0).with("endTimestamp", i64::MAX);
        // A RocksDB index keeps ids apart from keys.
        let query = query.with("indexType", if matches!(wanted, Wanted::Id(_)) { "U" } else { "K" });
        let (most, response) = match self.group.pulls.ask(to, query.clone().with("maxNum", MOST)).await {
            Ok(response) => (MOST, response),
            // The answer may have been too large for a frame.
            Err(_) => (MOST_LARGE, self.group.pulls.ask(to, query.with("maxNum", MOST_LARGE)).await?),
        };
        if response.code() == status::NOT_SUPPORTED {
            return Err(Error::failed(
                "the proxy cannot search; give this command a file that names the name servers",
            ));
        } else if response.code() == status::NO_OFFSET {
            return Ok(Vec::new());
        }
        let within = |fault| Error::from(fault).within(format_args!("searching {topic} on {}", to.name));
        let mut copies = Vec::new();
        for frame in frames::split(response.success().map_err(within)?.body()) {
            let Ok(stored) = Stored::read(&frame) else { continue };
            let queue =
                QueueId { topic: stored.topic.into(), broker: to.name.clone(), number: stored.queue() };
            let (mut entries, _) =
                frames::decode(frame, 0, 0, &self.group.broker.prefix, &queue.to_string().into())?;
            self.group.complete(to, &mut entries).await?;
            copies.extend(entries.pop().map(|entry| {
                let real_topic = frames::system_property(&entry.message.content, "REAL_TOPIC");
                let bound_for = real_topic.filter(|_| DELAY_TOPICS.contains(&&*queue.topic));
                StoredCopy { placed: (to.clone(), queue), entry, bound_for }
            }));
        }
        if copies.len() >= most {
            warn!("broker {} gives only the newest {most} of {topic}, so older ones may be missed", to.name);
        }
        // The index holds only hashes.
        copies.retain(|copy| copy.placed.1.topic == *topic && wanted.is(&copy.entry.message));
        Ok(copies)
    }

    /// None for a copy of another topic's message, which a group may also have.
    async fn locate(&self, StoredCopy { placed, entry, bound_for }: StoredCopy) -> Result<Option<Located>> {
        let (subscriptions, mut found) = (&self.group.subscriptions, found(&placed.1, &entry));
        let topic = bound_for.as_deref().unwrap_or(&placed.1.topic);
        if bound_for.is_some() && *topic != *subscriptions.retry_topic {
            let bare = topic.strip_prefix(&self.group.broker.prefix).unwrap_or(topic);
            Arc::make_mut(&mut found.message.content).topic = bare.into();
        }
        if subscriptions.origin_of(&found.message).is_none() {
            return Ok(None);
        }
        if topic.starts_with(DEAD_PREFIX) {
            let died_at = Some(from_epoch_millis(entry.stored_at));
            let found =
                Found { died_at, error: frames::last_error(&entry.message.content), ..found }.into_dead();
            return Ok(Some(Located { standing: Standing::Dead, found }));
        }

        let standing =
            if subscriptions.config_of(topic).is_some_and(|config| !config.tags.admit(found.message.tag())) {
                Standing::Filtered
            } else if bound_for.is_none() {
                let (stored, note) = self.progress(&placed).await?;
                let in_place = note.as_ref().and_then(|note| *note.undone.get(&entry.offset)?);
                found.message.attempt = in_place.map_or(found.message.attempt, |retry| retry.attempt);
                let is_passed =
                    entry.offset < stored || note.is_some_and(|note| note.is_finished(entry.offset));
                if is_passed { Standing::Passed } else { Standing::of_unfinished(&found) }
            } else {
                Standing::of_unfinished(&found)
            };
        Ok(Some(Located { standing, found }))
    }
}
