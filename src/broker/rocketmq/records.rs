//! Group records: values that a group keeps in the broker's table of offsets, under queue numbers that no topic has.
//!
//! A record has 63 bits. The top 15 are a sequence number, since the broker logs a warning when a value falls.
//! A queue's note has a head and two areas. Its bytes go to the area that the head does not name, and then
//! the head is written, so a torn note leaves the last one whole.

use futures_util::{StreamExt, TryStreamExt, stream};

use super::group::Group;
use super::member::call::{Answer, Master, Noted, QueueId};
use super::member::{MOST_NOTE_BYTES, Note};
use super::wire::{Command, code, status};
use crate::dedup::key::digest;
use crate::sync::lock;
use crate::text::epoch_millis;

const VERSION: i64 = 1;
/// Holds a constant, to find out whether the server keeps records.
const TEST_RECORD: (i32, i64) = ((1 << 30) - 1, 0x006D_7172_756E_0001);
const FIRST_NOTE: i32 = 1 << 30;
const RECORD_BYTES: usize = 6;
const AREA: i32 = (MOST_NOTE_BYTES / RECORD_BYTES) as i32;
const AT_ONCE: usize = 64;

/// The offsets of one group in one topic on one broker.
pub(crate) trait Table: Sync {
    /// 0 if it has never been written.
    fn get(&self, number: i32) -> impl Future<Output = Answer<i64>> + Send;
    fn set(&self, number: i32, value: i64) -> impl Future<Output = Answer<()>> + Send;
}

/// Where a queue's note is kept.
pub(crate) struct NotePlace<T> {
    pub table: T,
    pub queue: i32,
    /// The group, the queue and the filter. A note that was written for others is not believed.
    pub scope: String,
    /// In milliseconds since 1970.
    pub now: i64,
}

/// From the top: the sequence, 3 bits of version, 9 of the number of records, and 36 of checksum.
#[derive(Clone, Copy)]
struct Head(i64);

impl Head {
    fn new(sequence: i64, count: usize, checksum: i64) -> Self {
        Self(sequence << 48 | VERSION << 45 | (count as i64) << 36 | checksum)
    }

    fn sequence(self) -> i64 {
        self.0 >> 48
    }

    fn count(self) -> usize {
        (self.0 >> 36 & 0x1FF) as usize
    }
}

impl<T: Table> NotePlace<T> {
    fn head(&self) -> i32 {
        FIRST_NOTE + self.queue * (2 * AREA + 2)
    }

    fn area(&self, sequence: i64) -> std::ops::RangeFrom<i32> {
        self.head() + 1 + (sequence & 1) as i32 * AREA..
    }

    fn checksum(&self, bytes: &[u8]) -> i64 {
        digest(&[self.scope.as_bytes(), bytes])[..5].iter().fold(0, |sum, byte| sum << 8 | i64::from(*byte))
            >> 4
    }

    pub async fn read(&self) -> Answer<Noted> {
        Ok(match self.read_bytes().await? {
            Some(bytes) if bytes.is_empty() => Noted::Absent,
            bytes => {
                bytes.and_then(|bytes| Note::decode(&bytes, self.now)).map_or(Noted::Doubtful, Noted::Found)
            }
        })
    }

    /// They are padded with zeros. None if they are torn, or of another scope.
    pub async fn read_bytes(&self) -> Answer<Option<Vec<u8>>> {
        let head = Head(self.table.get(self.head()).await?);
        let reads = self.area(head.sequence()).take(head.count()).map(|number| self.table.get(number));
        let records: Vec<i64> =
            stream::iter(reads.collect::<Vec<_>>()).buffered(AT_ONCE).try_collect().await?;
        let bytes: Vec<u8> =
            records.iter().flat_map(|record| record.to_be_bytes().into_iter().skip(2)).collect();
        let is_whole = head.0 == Head::new(head.sequence(), head.count(), self.checksum(&bytes)).0;
        Ok((is_whole || bytes.is_empty()).then_some(bytes))
    }

    /// None erases it.
    pub async fn write(&self, note: Option<&Note>) -> Answer<()> {
        self.write_bytes(note.map(|note| note.encode(self.now)).unwrap_or_default()).await
    }

    /// Up to [`MOST_NOTE_BYTES`].
    pub async fn write_bytes(&self, mut bytes: Vec<u8>) -> Answer<()> {
        let old = Head(self.table.get(self.head()).await?);
        if bytes.is_empty() && old.count() == 0 {
            return Ok(());
        }
        let sequence = (old.sequence() + 1) & 0x7FFF;
        bytes.resize(bytes.len().next_multiple_of(RECORD_BYTES), 0);
        let records = bytes
            .chunks(RECORD_BYTES)
            .map(|six| six.iter().fold(sequence, |value, byte| value << 8 | i64::from(*byte)));
        let writes: Vec<_> =
            self.area(sequence).zip(records).map(|(number, value)| self.table.set(number, value)).collect();
        stream::iter(writes).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        self.table
            .set(self.head(), Head::new(sequence, bytes.len() / RECORD_BYTES, self.checksum(&bytes)).0)
            .await
    }
}

pub(super) struct BrokerTable<'a> {
    group: &'a Group,
    to: &'a Master,
    topic: &'a str,
}

impl BrokerTable<'_> {
    async fn ask(&self, command: Command, number: i32) -> Answer<Command> {
        self.group.control.ask(self.to, command.with("topic", self.topic).with("queueId", number)).await
    }

    async fn ask_to_get(&self, number: i32) -> Answer<Command> {
        self.ask(self.group.command(code::READ_OFFSET).with("setZeroIfNotFound", false), number).await
    }

    async fn ask_to_set(&self, number: i32, value: i64) -> Answer<Command> {
        self.ask(self.group.command(code::COMMIT).with("commitOffset", value), number).await
    }

    /// Says why the server keeps no records, if it does not.
    async fn test(&self) -> Answer<Option<String>> {
        let (number, value) = TEST_RECORD;
        let mut response = self.ask_to_set(number, value).await?;
        if response.code() == status::SUCCESS {
            response = self.ask_to_get(number).await?;
        }
        match response.code() {
            status::SUCCESS if response.field::<i64>("offset").is_ok_and(|read| read == value) => Ok(None),
            status::SUCCESS | status::NO_OFFSET => Ok(Some("it did not keep one".into())),
            status::BUSY | status::UNAVAILABLE | status::NO_TOPIC | status::NO_GROUP => {
                Err(response.refusal())
            }
            _ => Ok(Some(response.refusal().text)),
        }
    }
}

impl Table for BrokerTable<'_> {
    async fn get(&self, number: i32) -> Answer<i64> {
        let response = self.ask_to_get(number).await?;
        if response.code() == status::NO_OFFSET { Ok(0) } else { response.success()?.field("offset") }
    }

    async fn set(&self, number: i32, value: i64) -> Answer<()> {
        self.ask_to_set(number, value).await?.success().map(drop)
    }
}

/// A queue's notes lie beside its offset.
pub(super) struct NoteTable<'a> {
    broker: BrokerTable<'a>,
    queue: &'a QueueId,
}

impl Table for NoteTable<'_> {
    async fn get(&self, number: i32) -> Answer<i64> {
        match &self.broker.group.own_offsets {
            Some(own) => Ok(own.get(&QueueId { number, ..self.queue.clone() })?.unwrap_or(0)),
            None => self.broker.get(number).await,
        }
    }

    async fn set(&self, number: i32, value: i64) -> Answer<()> {
        match &self.broker.group.own_offsets {
            Some(own) => own.set(&QueueId { number, ..self.queue.clone() }, value),
            None => self.broker.set(number, value).await,
        }
    }
}

impl Group {
    pub(super) fn broker_table<'a>(&'a self, to: &'a Master, topic: &'a str) -> BrokerTable<'a> {
        BrokerTable { group: self, to, topic }
    }

    /// Why the broker keeps no records, if it does not. The first call for a broker writes one under this topic.
    pub(super) async fn record_refusal(&self, to: &Master, topic: &str) -> Answer<Option<String>> {
        if !self.broker.config.group_records {
            return Ok(Some("`group_records` is false".into()));
        }
        if let Some(known) = lock(&self.records.refusals).get(&to.name) {
            return Ok(known.clone());
        }
        let refusal = self.broker_table(to, topic).test().await?;
        lock(&self.records.refusals).insert(to.name.clone(), refusal.clone());
        Ok(refusal)
    }

    /// For an operator's command that has the queue's lock.
    pub(super) async fn mark_taken(&self, to: &Master, queue: &QueueId) -> Answer<()> {
        let roster = self.roster(to);
        let is_shared = self.own_offsets.is_none() && self.read(to, queue).await?.is_some();
        if is_shared && self.record_refusal(to, &queue.topic).await?.is_none() {
            roster.hold(queue).await?;
        }
        Ok(())
    }

    pub(super) fn note_place<'a>(&'a self, to: &'a Master, queue: &'a QueueId) -> NotePlace<NoteTable<'a>> {
        let (kind, expression) = self.expression(&queue.topic);
        NotePlace {
            table: NoteTable { broker: self.broker_table(to, &queue.topic), queue },
            queue: queue.number,
            scope: format!("{}\n{queue}\n{kind}\n{expression}", self.name),
            now: epoch_millis(std::time::SystemTime::now()),
        }
    }

    /// It may write a record, so the queue must have an offset: the broker can erase one of a group's first commits when
    /// they race.
    pub(super) async fn read_note(&self, to: &Master, queue: &QueueId) -> Answer<Noted> {
        if self.own_offsets.is_none() && self.record_refusal(to, &queue.topic).await?.is_some() {
            return Ok(Noted::Unsupported);
        }
        self.note_place(to, queue).read().await
    }

    /// Like `read_note`, for an operator's command. It writes nothing.
    pub(super) async fn look_at_note(&self, to: &Master, queue: &QueueId) -> Answer<Noted> {
        let place = self.note_place(to, queue);
        if self.own_offsets.is_some()
            || (self.broker.config.group_records
                && place.table.broker.ask_to_get(place.head()).await?.code() == status::SUCCESS)
        {
            return place.read().await;
        }
        Ok(Noted::Absent)
    }
}
