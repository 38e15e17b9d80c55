//! Messages as a broker stores them, and as a producer sends them.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read, Write};
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};

use super::stored::Stored;
use crate::broker::rocketmq::member::call::{Answer, Entry, Fault};
use crate::broker::rocketmq::{DEAD_PREFIX, RETRY_PREFIX};
use crate::message::{Content, MAX_BODY, Message, Properties};
use crate::text::from_epoch_millis;

/// On a replay's marker, the offset of the dead letter that it is a copy of.
pub(crate) const REPLAY_OF: &str = "__MQRUN_REPLAY_OF";
/// On a copy whose largest properties are left out. Its original has them.
pub(crate) const TRIMMED: &str = "__MQRUN_TRIMMED";
/// On a dead letter, why it died.
const LAST_ERROR: &str = "__MQRUN_ERROR";
const LONGEST_ERROR: usize = 1000;
/// A send-back does not wait for the disk or a replica. A copy that did could be stored and yet be refused.
pub(crate) const WAIT: &str = "WAIT";
pub(crate) const SCHEDULE_TOPIC: &str = "SCHEDULE_TOPIC_XXXX";
pub(crate) const ORIGIN: &str = "ORIGIN_MESSAGE_ID";
/// The broker stores 32,767 bytes of properties, and adds a few hundred to a retry.
pub(crate) const LARGEST_PROPERTIES: usize = i16::MAX as usize - 512;
/// The defect of a trimmed copy, until it has been completed.
pub(crate) const INCOMPLETE: &str =
    "its largest properties are only in its original, which the broker does not give";

const COMPRESSED: i32 = 1;
/// A whole batch under one offset, in topics with `queue.type=BatchCQ`.
const INNER_BATCH: i32 = 1 << 7;
const ZLIB: i32 = 3 << 8;
/// Up to the end of the position, which is all that a dead letter needs.
const FIXED_BYTES: usize = 36;
/// The most messages that a broker gives for one pull, by default.
pub(crate) const USUAL_PULL: usize = 32;

/// Whether the broker or its clients keep this property for themselves.
pub(crate) fn is_system_property(name: &str) -> bool {
    // The proxy takes no message for a FIFO topic without a sharding key.
    let is_hidden = name.starts_with("__") && name != "__SHARDINGKEY";
    is_hidden
        || name.starts_with("TIMER_")
        || matches!(
            name,
            "BORN_TIMESTAMP"
                | "CHECK_IMMUNITY_TIME_IN_SECONDS"
                | "CLUSTER"
                | "CONSUME_START_TIME"
                | "DELAY"
                | "DUP_INFO"
                | "KEYS"
                | "MAX_OFFSET"
                | "MAX_RECONSUME_TIMES"
                | "MIN_OFFSET"
                | "MSG_REGION"
                | "ORIGIN_MESSAGE_ID"
                | "PGROUP"
                | "REAL_QID"
                | "REAL_TOPIC"
                | "RECONSUME_TIME"
                | "RETRY_TOPIC"
                | "TAGS"
                | "TRACE_ON"
                | "TRANSACTION_CHECK_TIMES"
                | "TRAN_MSG"
                | "TRAN_PREPARED_QUEUE_OFFSET"
                | "TRANSFER_FLAG"
                | "UNIQ_KEY"
                | "WAIT"
                | "POP_CK"
        )
}

/// Decodes a pull's body, from offset `from`, until the bodies exceed `room`. It gives at least one
/// entry, and says whether it gave all. `prefix` is the namespace to take off topics.
pub(crate) fn decode(
    mut frames: Bytes,
    mut from: i64,
    room: usize,
    prefix: &str,
    queue: &Arc<str>,
) -> Answer<(Vec<Entry>, bool)> {
    let (mut entries, mut bytes) = (Vec::with_capacity(USUAL_PULL), 0);
    let mut last_topic = Arc::default();
    while frames.len() >= FIXED_BYTES && (bytes < room || entries.is_empty()) {
        let (size, offset, position) =
            ((&frames[..]).get_u32() as usize, (&frames[20..]).get_i64(), (&frames[28..]).get_i64());
        if !(FIXED_BYTES..=frames.len()).contains(&size) || !(from..i64::MAX).contains(&offset) {
            break;
        }
        let (stored_at, replay_of, (mut content, attempt)) = match Stored::read(&frames[..size]) {
            Ok(stored) if stored.flags & INNER_BATCH != 0 => {
                return Err(Fault::refused("mqrun cannot read topics of the type BatchCQ"));
            }
            Ok(stored) => (
                stored.stored_at,
                replay_of(&stored),
                (
                    content(&stored, &frames, position, prefix, &mut last_topic)?,
                    stored.retries.max(0) as u32 + 1,
                ),
            ),
            Err(why) => (i64::MAX, None, (Content::unreadable(format!("at-position-{position}"), why), 1)),
        };
        frames.advance(size);
        content.queue = Some(queue.clone());
        content.offset = Some(offset);
        let message = Message::new(content, attempt);
        (bytes, from) = (bytes + message.body().len(), offset + 1);
        entries.push(Entry { offset, position, stored_at, replay_of, message });
    }
    if entries.is_empty() {
        return Err(Fault::refused(format_args!("what it sent for offset {from} is not a message")));
    }
    Ok((entries, frames.is_empty()))
}

/// Splits the answer to a query by key, whose messages are of any queue and in any order.
pub(crate) fn split(mut frames: Bytes) -> impl Iterator<Item = Bytes> {
    std::iter::from_fn(move || {
        let size = u32::from_be_bytes(*frames.first_chunk()?) as usize;
        (FIXED_BYTES..=frames.len()).contains(&size).then(|| frames.split_to(size))
    })
}

/// One of those that the broker keeps for itself.
pub(crate) fn system_property(content: &Content, name: &str) -> Option<String> {
    let stored = Stored::read(content.stored.as_ref()?).ok()?;
    stored.properties().filter(|(own, _)| *own == name).last().map(|(_, value)| value.into())
}

pub(crate) fn last_error(content: &Content) -> Option<String> {
    system_property(content, LAST_ERROR)
}

/// The properties that the broker would give a dead letter of this message, and its error. None if they do not fit.
pub(crate) fn dead_properties(stored: &Stored, position: i64, topic: &str, error: &str) -> Option<String> {
    // The others would delay the copy, or send it elsewhere.
    let is_kept = |name: &str| {
        !is_system_property(name)
            || name.starts_with("__")
            || matches!(name, "UNIQ_KEY" | "KEYS" | "TAGS" | ORIGIN)
    };
    let place = place_id(stored, position);
    let error = error[..error.floor_char_boundary(LONGEST_ERROR)].replace(['\0', '\u{1}', '\u{2}'], " ");
    let mut all = BTreeMap::from([(ORIGIN, place.as_str())]);
    all.extend(stored.properties().filter(|(name, _)| is_kept(name)));
    all.extend([("RETRY_TOPIC", topic), (WAIT, "false"), (LAST_ERROR, &error)]);
    Some(join(all)).filter(|text| text.len() <= LARGEST_PROPERTIES)
}

fn replay_of(stored: &Stored) -> Option<i64> {
    (stored.retries < 0).then(|| stored.properties().find(|(name, _)| *name == REPLAY_OF)?.1.parse().ok())?
}

/// The message that a lookup by position gave, if one of its ids is this one.
pub(crate) fn original(frame: &Bytes, id: &str) -> Answer<Option<Content>> {
    let has_id = |stored: &Stored| {
        let mut ids = stored.properties().filter(|(name, _)| *name == "UNIQ_KEY").peekable();
        ids.peek().is_none() || ids.any(|(_, own)| own == id)
    };
    let Some(stored) = Stored::read(frame).ok().filter(has_id) else { return Ok(None) };
    content(&stored, frame, (&frame[28..]).get_i64(), "", &mut Arc::default()).map(Some)
}

fn user_properties(content: &Content) -> Properties {
    let Some(Ok(stored)) = content.stored.as_deref().map(Stored::read) else { return Properties::new() };
    let own = stored.properties().filter(|(name, _)| !is_system_property(name));
    own.map(|(name, value)| (name.into(), value.into())).collect()
}

/// Messages that follow each other share `last_topic`.
fn content(
    stored: &Stored,
    frames: &Bytes,
    position: i64,
    prefix: &str,
    last_topic: &mut Arc<str>,
) -> Answer<Content> {
    let mut content =
        Content::new(String::new(), last_topic.clone(), Bytes::new(), from_epoch_millis(stored.sent_at));
    let real_topic = || stored.properties().find(|(name, _)| *name == "REAL_TOPIC").map(|(_, topic)| topic);
    let bound_for =
        if stored.topic == SCHEDULE_TOPIC { real_topic().unwrap_or_default() } else { stored.topic };
    let is_copy = bound_for.starts_with(RETRY_PREFIX) || bound_for.starts_with(DEAD_PREFIX);
    let (mut id, mut origin, mut topic, mut is_trimmed) = (None, None, stored.topic, false);
    let mut has_keys = false;
    for (name, value) in stored.properties() {
        match name {
            // A message of a Java batch has its own id first, and then the batch's.
            "UNIQ_KEY" => id = id.or(Some(value)),
            ORIGIN => origin = Some(value),
            "KEYS" => has_keys = true,
            TRIMMED => is_trimmed = is_copy,
            "RETRY_TOPIC" if is_copy => topic = value,
            "TAGS" => content.tag = Some(value.into()),

            _ if is_system_property(name) => {}
            _ => content.read_properties = user_properties,
        }
    }
    content.stored = Some(frames.slice_ref(stored.frame));
    if has_keys {
        content.set_keys(own_keys(stored).unwrap_or_default());
    }
    let place = || place_id(stored, position);
    content.id = id.or(origin).map_or_else(place, Into::into);
    let topic = topic.strip_prefix(prefix).unwrap_or(topic);
    if *content.topic != *topic {
        content.topic = topic.into();
        last_topic.clone_from(&content.topic);
    }

    let origin = origin.filter(|_| is_copy);
    if let (Some(id), Some(origin)) = (id, origin) {
        // Of a batch's two ids, the broker's copy has only the shared one. So has a Java client's, as its origin.
        content.unique_id = Some(if origin == id { place() } else { origin.into() });
    }
    // A position means nothing in another broker's log.
    content.origin = origin.filter(|origin| origin.starts_with(&hex(stored.host))).map(Into::into);
    if stored.properties_len() > LARGEST_PROPERTIES {
        content.no_retry = Some("its properties leave no room for what the broker adds to a retry");
        content.origin.get_or_insert_with(place);
    }
    match decompress(frames.slice_ref(stored.body), stored.flags) {
        Ok(body) => content.body = body,
        // zstd says so only in words.
        Err(error)
            if error.kind() == ErrorKind::OutOfMemory || error.to_string().contains("Allocation error") =>
        {
            return Err(Fault::refused(
                "mqrun has no memory for the next message; lower `concurrency` or `prefetch`",
            ));
        }
        Err(error) => content.defect = Some(format!("its body does not decompress: {error}")),
    }
    if is_trimmed {
        content.defect = Some(INCOMPLETE.into());
    }
    Ok(content)
}

/// A Java producer's automatic batch has the keys of all its messages, and the broker adds the batch's properties
/// after each message's own. Java writes `KEYS` before `UNIQ_KEY` in both, unless there are very many properties.
fn own_keys<'a>(stored: &'a Stored) -> Option<&'a str> {
    let (mut keys, mut has_id, mut may_be_shared) = (None, false, false);
    for (name, value) in stored.properties() {
        match name {
            "KEYS" if !has_id => return Some(value),
            "KEYS" if keys.is_none() => (keys, may_be_shared) = (Some(value), true),
            "UNIQ_KEY" if may_be_shared => return None,
            "UNIQ_KEY" => has_id = true,
            _ => may_be_shared &= is_system_property(name),
        }
    }
    keys
}

/// The id that the broker gives a message whose producer gave none.
fn place_id(stored: &Stored, position: i64) -> String {
    hex(stored.host) + &hex(&position.to_be_bytes())
}

/// The position in the log that such an id ends in.
pub(crate) fn position(place_id: &str) -> Option<i64> {
    i64::from_str_radix(place_id.get(place_id.len().checked_sub(16)?..)?, 16).ok()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02X}")).collect()
}

/// The client crate's own has no bound, and its LZ4 is not the Java client's.
fn decompress(body: Bytes, flags: i32) -> std::io::Result<Bytes> {
    if flags & COMPRESSED == 0 {
        return Ok(body);
    }
    let reader: Box<dyn Read> = match (flags >> 8) & 7 {
        0 | 3 => Box::new(flate2::bufread::ZlibDecoder::new(&body[..])),
        1 => Box::new(lz4_flex::frame::FrameDecoder::new(&body[..])),
        2 => Box::new(zstd::Decoder::with_buffer(&body[..])?),
        other => return Err(std::io::Error::other(format!("unknown compression {other}"))),
    };
    let mut plain = Vec::new();
    if reader.take(MAX_BODY as u64 + 1).read_to_end(&mut plain)? > MAX_BODY {
        return Err(std::io::Error::other("it is larger than the limit of 64 MiB"));
    }
    plain.shrink_to_fit();
    Ok(plain.into())
}

/// The body to send, with its system flags. zlib is the one that every client reads.
pub(crate) fn compress(body: &Bytes) -> std::io::Result<(Bytes, i32)> {
    let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(body)?;
    let packed = encoder.finish()?;
    Ok(if packed.len() < body.len() || body.is_empty() {
        (packed.into(), COMPRESSED | ZLIB)
    } else {
        (body.clone(), 0)
    })
}

pub(crate) fn properties(content: &Content, more: &[(&str, String)]) -> String {
    let keys = content.keys.join(" ");
    let mut all: BTreeMap<&str, &str> =
        content.properties().iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
    all.extend([
        ("UNIQ_KEY", content.id.as_str()),
        ("KEYS", &keys),
        ("TAGS", content.tag.as_deref().unwrap_or_default()),
    ]);
    all.extend(more.iter().map(|(name, value)| (*name, value.as_str())));
    join(all)
}

fn join(properties: BTreeMap<&str, &str>) -> String {
    let mut text =
        String::with_capacity(properties.iter().map(|(name, value)| name.len() + value.len() + 2).sum());
    for (name, value) in properties.into_iter().filter(|(_, value)| !value.is_empty()) {
        text.extend([name, "\u{1}", value, "\u{2}"]);
    }
    text
}

/// Adds a message to the body of a batch.
pub(crate) fn append(batch: &mut Vec<u8>, content: &Content) {
    let properties = properties(content, &[]);
    batch.put_u32((22 + content.body.len() + properties.len()) as u32);
    // The magic number, the checksum and the flag.
    batch.put_bytes(0, 12);
    batch.put_u32(content.body.len() as u32);
    batch.put_slice(&content.body);
    batch.put_u16(properties.len() as u16);
    batch.put_slice(properties.as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(offset: i64, flags: i32, body: &[u8]) -> Vec<u8> {
        frame_of("t", b"UNIQ_KEY\x01id\x02colour\x01red\x02WAIT\x01true\x02", offset, flags, body)
    }

    fn frame_of(topic: &str, properties: &[u8], offset: i64, flags: i32, body: &[u8]) -> Vec<u8> {
        let mut frame = Vec::new();
        frame.put_u32((91 + topic.len() + body.len() + properties.len()) as u32);
        frame.put_u32(0xDAA3_20A7);
        frame.put_bytes(0, 12);
        frame.put_i64(offset);
        frame.put_i64(offset * 1000);
        frame.put_i32(flags);
        frame.put_bytes(0, 44);
        frame.put_u32(body.len() as u32);
        frame.put_slice(body);
        frame.put_u8(topic.len() as u8);
        frame.put_slice(topic.as_bytes());
        frame.put_u16(properties.len() as u16);
        frame.put_slice(properties);
        frame
    }

    fn defects(frames: &[Vec<u8>]) -> Vec<bool> {
        let (entries, whole) = decode(frames.concat().into(), 0, usize::MAX, "", &"q".into()).unwrap();
        assert!(whole);
        entries.iter().map(|entry| entry.message.content.defect.is_some()).collect()
    }

    #[test]
    fn a_damaged_message_is_marked_and_its_neighbours_are_kept() {
        let mut bad_magic = frame(1, 0, b"b");
        bad_magic[4] = 0;
        let bomb = zstd::encode_all(&vec![0; MAX_BODY + 1][..], 1).unwrap();
        let frames = [
            frame(0, 0, b"a"),
            bad_magic,
            frame(2, COMPRESSED, b"not zlib"),
            frame(3, COMPRESSED | 2 << 8, &bomb),
            frame(4, 0, b""),
        ];
        assert_eq!(defects(&frames), [false, true, true, true, false]);
    }

    #[test]
    fn decoding_stops_at_the_room_and_hides_system_properties() {
        let (entries, whole) =
            decode([frame(5, 0, b"aaaa"), frame(6, 0, b"b")].concat().into(), 5, 2, "", &"q".into()).unwrap();
        assert_eq!((entries.len(), whole, entries[0].position), (1, false, 5000));
        assert_eq!(entries[0].message.properties().collect::<Vec<_>>(), [("colour", "red")]);
    }

    #[test]
    fn it_reads_what_the_client_crate_reads() {
        use rocketmq_protocol::protocol::body::message_codec::decode_message_frame;
        let (mut random, mut read) = (fastrand::Rng::with_seed(2), 0);
        for _ in 0..20_000 {
            let mut bytes = frame(3, 0, b"aaaa");
            // An IPv6 host has 12 more bytes.
            for (flag, at) in [(1 << 5, 64), (1 << 4, 48)] {
                if random.bool() {
                    bytes[39] |= flag;
                    bytes.splice(at..at, [7; 12]);
                }
            }
            let at = random.usize(4..bytes.len());
            bytes[at] = random.u8(..);
            let (ours, theirs) = (Stored::read(&bytes), decode_message_frame(&mut bytes.clone().into()));
            assert_eq!(ours.is_ok(), theirs.is_ok());
            let (Ok(ours), Ok(theirs)) = (ours, theirs) else { continue };
            assert_eq!(
                (ours.flags, ours.sent_at, ours.stored_at, ours.retries, ours.topic, ours.body),
                (
                    theirs.sys_flag,
                    theirs.born_timestamp,
                    theirs.store_timestamp,
                    theirs.reconsume_times,
                    theirs.topic.as_str(),
                    &theirs.body[..]
                )
            );
            let properties = theirs.properties.iter().map(|(name, value)| (name.as_str(), value.as_str()));
            assert_eq!(ours.properties().collect::<BTreeMap<_, _>>(), properties.collect());
            read += 1;
        }
        assert!(read > 10_000);
    }

    #[test]
    fn fuzz_stored_messages() {
        let (packed, flags) = compress(&vec![7; 100].into()).unwrap();
        let copy = b"UNIQ_KEY\x01id\x02KEYS\x01a b\x02ORIGIN_MESSAGE_ID\x0100\x02RETRY_TOPIC\x01t\x02__MQRUN_ERROR\x01e\x02";
        let samples = [
            [frame(3, 0, b"aaaa"), frame(4, 0, b"b")].concat(),
            frame(3, flags, &packed),
            frame_of("%DLQ%g", copy, 3, 0, b"a"),
        ];
        crate::fuzz::run(&samples, |bytes| {
            let bytes = Bytes::copy_from_slice(bytes);
            assert!(split(bytes.clone()).map(|frame| frame.len()).sum::<usize>() <= bytes.len());
            let Ok((entries, _)) = decode(bytes, 3, usize::MAX, "", &"q".into()) else { return false };
            assert!(entries[0].offset >= 3 && entries.is_sorted_by(|a, b| a.offset < b.offset));
            for content in entries.iter().map(|entry| &entry.message.content) {
                let Some(stored) = content.stored.as_ref().map(|frame| Stored::read(frame).unwrap()) else {
                    continue;
                };
                assert!(last_error(content).is_none_or(|error| !error.is_empty()));
                assert!(dead_properties(&stored, 0, "t", "e\u{2}").unwrap().contains("ERROR\u{1}e \u{2}"));
                // What the gateway writes of it must read as the same message.
                let host = std::net::SocketAddrV4::new(std::net::Ipv4Addr::LOCALHOST, 1);
                let mut moved = Vec::new();
                stored.write_at(
                    &super::super::Position { host, topic: "t", queue: 0, offset: 0, in_log: 0 },
                    0,
                    &[],
                    &mut moved,
                );
                let moved = Stored::read(&moved).unwrap();
                assert!(moved.body == stored.body && moved.properties().eq(stored.properties()));
            }
            true
        });
    }
}
