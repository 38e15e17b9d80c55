//! One message as the commit log has it, read in place. The client crate's decoder copies and hashes
//! every property, which would nearly double the processor time of a message.

use std::borrow::Cow;

const MAGIC: u32 = 0xDAA3_20A7;
/// With two bytes for the topic's length.
const MAGIC_2: u32 = 0xDAA3_20AB;
const SENDER_IS_V6: i32 = 1 << 4;
const HOST_IS_V6: i32 = 1 << 5;

type Read<T> = Result<T, &'static str>;

pub(super) struct Stored<'a> {
    pub flags: i32,
    pub sent_at: i64,
    pub stored_at: i64,
    /// The broker's address and port.
    pub host: &'a [u8],
    pub retries: i32,
    pub body: &'a [u8],
    pub topic: &'a str,
    properties: Cow<'a, str>,
}

struct Rest<'a>(&'a [u8]);

impl<'a> Rest<'a> {
    const CUT_SHORT: &'static str = "it is cut short";

    fn bytes(&mut self, count: usize) -> Read<&'a [u8]> {
        self.0.split_off(..count).ok_or(Self::CUT_SHORT)
    }

    fn array<const N: usize>(&mut self) -> Read<[u8; N]> {
        self.bytes(N)?.try_into().map_err(|_| Self::CUT_SHORT)
    }
}

impl<'a> Stored<'a> {
    pub fn read(frame: &'a [u8]) -> Read<Self> {
        let mut rest = Rest(frame);
        let (_size, magic) = (rest.bytes(4)?, u32::from_be_bytes(rest.array()?));
        if ![MAGIC, MAGIC_2].contains(&magic) {
            return Err("its magic number is wrong");
        }
        // The checksum, the queue, the producer's flag, the offset and the position.
        rest.bytes(28)?;
        let flags = i32::from_be_bytes(rest.array()?);
        let address = |is_v6: i32| if flags & is_v6 == 0 { 8 } else { 20 };
        let (sent_at, _sender) = (i64::from_be_bytes(rest.array()?), rest.bytes(address(SENDER_IS_V6))?);
        let (stored_at, host) = (i64::from_be_bytes(rest.array()?), rest.bytes(address(HOST_IS_V6))?);
        let (retries, _transaction) = (i32::from_be_bytes(rest.array()?), rest.bytes(8)?);
        let size = u32::from_be_bytes(rest.array()?);
        let body = rest.bytes(size as usize)?;
        let size = if magic == MAGIC {
            u8::from_be_bytes(rest.array()?).into()
        } else {
            u16::from_be_bytes(rest.array()?)
        };
        let topic = str::from_utf8(rest.bytes(size.into())?).map_err(|_| "its topic is not UTF-8")?;
        let size = u16::from_be_bytes(rest.array()?);
        let properties = rest.bytes(size.into())?;
        // The strict check is several times as fast.
        let properties =
            str::from_utf8(properties).map_or_else(|_| String::from_utf8_lossy(properties), Into::into);
        Ok(Self { flags, sent_at, stored_at, host, retries, body, topic, properties })
    }

    pub fn properties_len(&self) -> usize {
        self.properties.len()
    }

    pub fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        let pairs = self.properties.split('\u{2}').filter_map(|pair| pair.split_once('\u{1}'));
        pairs.filter(|(name, value)| !name.is_empty() && !value.is_empty())
    }
}
