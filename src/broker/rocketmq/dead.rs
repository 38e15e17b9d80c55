//! Reads and replays a group's dead letters.
//!
//! Only a send-back reaches one group alone, and it adds one to the attempts of what it copies. So a
//! replay writes a marker, which is a copy with -1 retries, to the dead-letter topic and sends that
//! back. Markers also record which letters were replayed, and the tools' group's offset on that
//! topic which markers were sent back. Users keep both across releases.

use std::collections::{BTreeMap, HashSet};

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::browse::{Placed, found, page, queues};
use super::group::Group;
use super::member::call::Entry;
use super::wire::frames::{self, REPLAY_OF};
use crate::broker::admin::Found;
use crate::config::{Order, StartFrom};
use crate::dedup::key;
use crate::error::{Error, Result};
use crate::text::from_epoch_millis;

/// A broker fails requests that wait for longer than 200 ms.
const AT_ONCE: usize = 16;

/// The consumer's group, and the tools'.
type Groups<'a> = [&'a Group; 2];

#[derive(Default)]
pub(super) struct DeadLetters {
    /// Those not yet begun. None before the first call.
    queues: Option<Vec<Placed>>,
    open: Option<Plot>,
}

/// One broker's dead letters.
struct Plot {
    placed: Placed,
    replayed: HashSet<i64>,
    cursor: i64,
    end: i64,
}

impl DeadLetters {
    /// For a replay, it adds to `locked` what it locks.
    pub async fn next(
        &mut self,
        groups: Groups<'_>,
        mut locked: Option<&mut Vec<Placed>>,
    ) -> Result<Vec<Found>> {
        let [group, reader] = groups;
        if self.queues.is_none() {
            self.queues =
                Some(queues(group, &format!("%DLQ%{}", group.name).into()).await?.unwrap_or_default());
        }
        loop {
            let Some(plot) = self.open.as_mut().filter(|plot| plot.cursor < plot.end) else {
                let Some(placed) = self.queues.as_mut().and_then(Vec::pop) else { return Ok(Vec::new()) };
                locked.iter_mut().for_each(|locked| locked.push(placed.clone()));
                self.open = Some(Plot::open(groups, placed, locked.is_some()).await?);
                continue;
            };
            let (entries, next) = page(reader, &plot.placed, plot.cursor).await?;
            plot.cursor = if entries.is_empty() { plot.end } else { next };
            // The group may have other topics.
            let is_open = |entry: &&Entry| {
                (entry.offset < plot.end
                    && entry.replay_of.is_none()
                    && !plot.replayed.contains(&entry.offset))
                    && group.subscriptions.origin_of(&entry.message).is_some()
            };
            let letter = |entry: &Entry| {
                let error = frames::last_error(&entry.message.content);
                Found {
                    died_at: Some(from_epoch_millis(entry.stored_at)),
                    error,
                    ..found(&plot.placed.1, entry)
                }
                .into_dead()
            };
            let letters: Vec<Found> = entries.iter().filter(is_open).map(letter).collect();
            if !letters.is_empty() {
                return Ok(letters);
            }
        }
    }

    pub async fn replay(&self, [group, reader]: Groups<'_>, letters: &[Found]) -> Result<()> {
        let Some(Plot { placed: placed @ (to, queue), .. }) = &self.open else { return Ok(()) };
        lock(group, placed).await?;
        let replays: Vec<_> =
            lanes(group, letters).map(|lane| replay_in_order(group, placed, lane)).collect();
        let ends: Vec<i64> = stream::iter(replays).buffer_unordered(AT_ONCE).try_collect().await?;
        Ok(reader.commit(to, queue, ends.into_iter().max().unwrap_or(0)).await?)
    }
}

/// Letters with one key are replayed in their order, and so are those without one where the consumer keeps an order.
fn lanes<'a>(group: &Group, letters: &'a [Found]) -> impl Iterator<Item = Vec<&'a Found>> {
    let mut lanes: BTreeMap<Result<Vec<u8>, i64>, Vec<&Found>> = BTreeMap::new();
    for letter in letters {
        let (order, content) = (&group.subscriptions.consumers[0].order, &letter.message.content);
        let own_key = match order {
            Order::Key(form) => key::find(form, content).map(Into::into),
            _ => content.keys.first().map(|key| key.as_bytes().into()),
        };
        let keyless = if *order == Order::None { letter.place } else { -1 };
        lanes.entry(own_key.ok_or(keyless)).or_default().push(letter);
    }
    lanes.into_values()
}

/// Gives the offset after its last marker.
async fn replay_in_order(group: &Group, (to, queue): &Placed, letters: Vec<&Found>) -> Result<i64> {
    let mut end = 0;
    for Found { message, place, .. } in letters {
        let marker = group.copy(message, queue, &[(REPLAY_OF, place.to_string())])?.with("j", -1);
        let stored = group.insist(to, marker).await?;
        let position = frames::position(&stored.field::<String>("msgId")?)
            .ok_or_else(|| Error::failed("the broker did not say where it stored the copy"))?;
        let offset = stored.field("queueOffset")?;
        let entry = Entry { offset, position, stored_at: 0, replay_of: None, message: message.clone() };
        group.send_back(to, &entry, 1).await?;
        end = offset + 1;
    }
    Ok(end)
}

async fn lock(group: &Group, (to, queue): &Placed) -> Result<()> {
    match group.lock(to, std::slice::from_ref(queue)).await?.is_empty() {
        true => Err(Error::failed("another replay is running; if that one was killed, wait a minute")),
        false => Ok(()),
    }
}

impl Plot {
    /// Reads the markers. A replay first finishes one that was killed.
    async fn open([group, reader]: Groups<'_>, placed: Placed, will_replay: bool) -> Result<Self> {
        let (to, queue) = &placed;
        if will_replay {
            lock(group, &placed).await?;
        }
        let (sent_to, end) =
            (reader.read(to, queue).await?.unwrap_or(0), reader.locate(to, queue, StartFrom::Last).await?);
        let (mut replayed, mut offset) = (HashSet::new(), 0);
        // The broker indexes a message a moment after it has confirmed it.
        while offset < end.max(sent_to) {
            let (entries, next) = page(reader, &placed, offset).await?;
            let markers = || {
                entries
                    .iter()
                    .filter(|entry| entry.replay_of.is_some() && (will_replay || entry.offset < sent_to))
            };
            replayed.extend(markers().filter_map(|marker| marker.replay_of));
            let unsent: Vec<_> = markers()
                .filter(|marker| marker.offset >= sent_to)
                .map(|marker| group.send_back(to, marker, 1))
                .collect();
            if !try_join_all(unsent).await?.is_empty() {
                reader.commit(to, queue, next).await?;
            }
            offset = if entries.is_empty() { i64::MAX } else { next };
        }
        Ok(Self { placed, replayed, cursor: 0, end })
    }
}
