//! Reads and replays a group's dead letters.
//!
//! Only a send-back reaches one group alone, and it adds one to the attempts of what it copies. So a
//! replay writes a marker, which is a copy with -1 retries, to the dead-letter topic and sends that
//! back. Markers also record which letters were replayed, and the tools' group's offset on that
//! topic which markers were sent back. Users keep both across releases.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};

use super::DEAD_PREFIX;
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
/// The broker indexes a message a moment after it has confirmed it.
const INDEX_WAIT: Duration = Duration::from_secs(10);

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
    /// Every marker below this has been sent back.
    sent_to: i64,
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
            self.queues = Some(
                queues(group, &format!("{DEAD_PREFIX}{}", group.name).into()).await?.unwrap_or_default(),
            );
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

    pub async fn replay(&mut self, groups @ [group, reader]: Groups<'_>, letters: &[Found]) -> Result<()> {
        let Some(plot) = &mut self.open else { return Ok(()) };
        lock(group, &plot.placed).await?;
        let replays: Vec<_> =
            lanes(group, letters).map(|lane| replay_in_order(group, &plot.placed, lane)).collect();
        // Each lane runs to its end, so that what it has replayed is recorded even if another fails.
        let lanes: Vec<(Vec<i64>, Result<()>)> =
            stream::iter(replays).buffer_unordered(AT_ONCE).collect().await;
        let sent = lanes.iter().flat_map(|(markers, _)| markers).copied().collect();
        let advanced = plot.advance(groups, &sent).await;
        reader.commit(&plot.placed.0, &plot.placed.1, plot.sent_to).await?;
        lanes.into_iter().try_for_each(|(_, ended)| ended).and(advanced)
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

/// Gives the offsets of the markers that it has sent back, and how it ended.
async fn replay_in_order(group: &Group, placed: &Placed, letters: Vec<&Found>) -> (Vec<i64>, Result<()>) {
    let mut markers = Vec::new();
    for letter in letters {
        match replay_one(group, placed, letter).await {
            Ok(offset) => markers.push(offset),
            Err(error) => return (markers, Err(error)),
        }
    }
    (markers, Ok(()))
}

async fn replay_one(
    group: &Group,
    (to, queue): &Placed,
    Found { message, place, .. }: &Found,
) -> Result<i64> {
    let marker = group.copy(message, queue, &[(REPLAY_OF, place.to_string())])?.with("j", -1);
    let stored = group.insist(to, marker).await?;
    let position = frames::position(&stored.field::<String>("msgId")?)
        .ok_or_else(|| Error::failed("the broker did not say where it stored the copy"))?;
    let offset = stored.field("queueOffset")?;
    let entry = Entry { offset, position, stored_at: 0, replay_of: None, message: message.clone() };
    group.send_back(to, &entry, 1).await?;
    Ok(offset)
}

async fn lock(group: &Group, (to, queue): &Placed) -> Result<()> {
    match group.lock(to, std::slice::from_ref(queue)).await?.is_empty() {
        true => Err(Error::failed("another replay is running; if that one was killed, wait a minute")),
        false => Ok(()),
    }
}

impl Plot {
    /// Moves `sent_to` past these markers. What lies between them may be a marker that a failed replay has left.
    async fn advance(
        &mut self,
        [group, reader]: Groups<'_>,
        sent: &std::collections::BTreeSet<i64>,
    ) -> Result<()> {
        let began = Instant::now();
        while sent.last().is_some_and(|last| self.sent_to <= *last) {
            if sent.contains(&self.sent_to) {
                self.sent_to += 1;
                continue;
            }
            let (entries, _) = page(reader, &self.placed, self.sent_to).await?;
            if entries.is_empty() && began.elapsed() > INDEX_WAIT {
                return Err(Error::failed("the broker does not show what it has stored; run this again"));
            } else if entries.is_empty() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            for entry in entries {
                if let Some(letter) = entry.replay_of.filter(|_| !sent.contains(&entry.offset)) {
                    group.send_back(&self.placed.0, &entry, 1).await?;
                    self.replayed.insert(letter);
                }
                self.sent_to = entry.offset + 1;
            }
        }
        Ok(())
    }

    /// Reads the markers. A replay first finishes one that was killed.
    async fn open([group, reader]: Groups<'_>, placed: Placed, will_replay: bool) -> Result<Self> {
        let (to, queue) = &placed;
        if will_replay {
            lock(group, &placed).await?;
            group.check_group(to, true).await?;
        }
        let (sent_to, end) =
            (reader.read(to, queue).await?.unwrap_or(0), reader.locate(to, queue, StartFrom::Last).await?);
        let (mut replayed, mut offset, mut read_to) = (HashSet::new(), 0, sent_to);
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
            read_to = read_to.max(entries.last().map_or(0, |last| last.offset + 1));
            offset = if entries.is_empty() { i64::MAX } else { next };
        }
        Ok(Self { placed, replayed, cursor: 0, end, sent_to: read_to })
    }
}
