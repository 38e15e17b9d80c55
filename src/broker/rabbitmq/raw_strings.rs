//! Stands between lapin and the broker, and escapes the short strings that are not text.
//!
//! AMQP lets an id, a routing key or a header's name hold any bytes. lapin closes the connection on one
//! that is not UTF-8, and the message would then block its queue for good.

use std::borrow::Cow;
use std::io;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{Buf, BytesMut};
use lapin::types::MAX_FIELD_NESTING;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const ESCAPED: &str = "base64:";
const GREETING_BYTES: usize = 8;
/// A frame's type, channel and size.
const HEAD_BYTES: usize = 7;
/// Far above any broker's `frame_max`, which is 128 KiB by default.
const LARGEST_FRAME: usize = 128 << 20;
const METHOD: u8 = 1;
const HEADER: u8 = 2;

#[derive(Clone, Copy)]
enum Field {
    Fixed(usize),
    Short,
    Table,
}

use Field::{Fixed, Short, Table};

/// A message's properties, in the order of their flags.
const PROPERTIES: [Field; 14] = [
    Short,
    Short,
    Table,
    Fixed(1),
    Fixed(1),
    Short,
    Short,
    Short,
    Short,
    Fixed(8),
    Short,
    Short,
    Short,
    Short,
];

type Convert = fn(&[u8]) -> Cow<'_, [u8]>;

/// Bytes as text that every broker can store: as they are, or else `base64:` and their encoding.
pub(super) fn as_text(bytes: &[u8]) -> Cow<'_, str> {
    match str::from_utf8(bytes) {
        Ok(text) if !text.contains(['\0', '\u{1}', '\u{2}']) => text.into(),
        _ => format!("{ESCAPED}{}", BASE64_STANDARD.encode(bytes)).into(),
    }
}

fn escape(bytes: &[u8]) -> Cow<'_, [u8]> {
    match as_text(bytes) {
        Cow::Borrowed(_) => bytes.into(),
        Cow::Owned(text) if text.len() <= usize::from(u8::MAX) => text.into_bytes().into(),
        // It still tells one id from another.
        Cow::Owned(_) => {
            let digest = <sha2::Sha256 as sha2::Digest>::digest(bytes);
            format!("sha256:{}", BASE64_STANDARD.encode(digest)).into_bytes().into()
        }
    }
}

fn unescape(text: &[u8]) -> Cow<'_, [u8]> {
    let bytes = text.strip_prefix(ESCAPED.as_bytes()).and_then(|rest| BASE64_STANDARD.decode(rest).ok());
    bytes.filter(|bytes| *escape(bytes) == *text).map_or(text.into(), Cow::Owned)
}

/// Passes frames both ways until either side ends.
pub(super) async fn relay(
    client: impl AsyncRead + AsyncWrite,
    broker: impl AsyncRead + AsyncWrite,
) -> io::Result<()> {
    let (mut from_client, to_client) = tokio::io::split(client);
    let (from_broker, mut to_broker) = tokio::io::split(broker);
    let mut greeting = [0; GREETING_BYTES];
    from_client.read_exact(&mut greeting).await?;
    to_broker.write_all(&greeting).await?;
    to_broker.flush().await?;
    tokio::select! {
        ended = pass(from_broker, to_client, escape) => ended,
        ended = pass(from_client, to_broker, unescape) => ended,
    }
}

async fn pass(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    convert: Convert,
) -> io::Result<()> {
    let (mut unread, mut out) = (BytesMut::with_capacity(16 << 10), Vec::new());
    while from.read_buf(&mut unread).await? > 0 {
        while unread.len() >= HEAD_BYTES {
            let size = (&unread[3..]).get_u32() as usize;
            if size > LARGEST_FRAME {
                return Err(io::Error::other("what the server sends is not AMQP 0-9-1"));
            }
            let Some(frame) = unread.get(..HEAD_BYTES + size + 1) else { break };
            convert_frame(frame, convert, &mut out);
            unread.advance(frame.len());
        }
        to.write_all(&out).await?;
        to.flush().await?;
        out.clear();
        unread.reserve(8 << 10);
    }
    Ok(())
}

/// A frame that cannot be followed goes on as it is, for its reader to refuse.
fn convert_frame(frame: &[u8], convert: Convert, out: &mut Vec<u8>) {
    let (start, (end, body)) = (out.len(), (frame[frame.len() - 1], &frame[3..frame.len() - 1]));
    out.extend(&frame[..3]);
    if (Copier { rest: body, out, convert }).sized(|payload| payload.frame(frame[0])).is_some() {
        out.push(end);
    } else {
        out.truncate(start);
        out.extend(frame);
    }
}

struct Copier<'a, 'b> {
    rest: &'a [u8],
    out: &'b mut Vec<u8>,
    convert: Convert,
}

impl<'a> Copier<'a, '_> {
    fn frame(&mut self, kind: u8) -> Option<()> {
        if kind == METHOD {
            let fields: &[Field] = match self.copy(4)? {
                // basic.return, basic.deliver and basic.get-ok, each of which has a routing key.
                [0, 60, 0, 50] => &[Fixed(2), Short, Short, Short],
                [0, 60, 0, 60] => &[Short, Fixed(9), Short, Short],
                [0, 60, 0, 71] => &[Fixed(9), Short, Short],
                _ => &[],
            };
            fields.iter().try_for_each(|field| self.field(*field))?;
        } else if kind == HEADER {
            let flags = (&self.copy(14)?[12..]).get_u16();
            let mut present = PROPERTIES.iter().enumerate().filter(|(bit, _)| flags & (0x8000 >> bit) != 0);
            present.try_for_each(|(_, field)| self.field(*field))?;
        }
        self.copy(self.rest.len()).map(drop)
    }

    fn copy(&mut self, count: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..count).inspect(|bytes| self.out.extend_from_slice(bytes))
    }

    fn field(&mut self, field: Field) -> Option<()> {
        match field {
            Fixed(count) => self.copy(count).map(drop),
            Table => self.sized(|table| table.entries(true, 1)),
            Short => {
                let size = *self.rest.split_off_first()?;
                let converted = (self.convert)(self.rest.split_off(..size.into())?);
                self.out.push(converted.len() as u8);
                self.out.extend_from_slice(&converted);
                Some(())
            }
        }
    }

    /// Copies what has its size in front, and writes the size that it has then.
    fn sized(&mut self, inside: impl FnOnce(&mut Copier<'a, '_>) -> Option<()>) -> Option<()> {
        let size = self.copy(4)?.get_u32() as usize;
        let start = self.out.len();
        inside(&mut Copier { rest: self.rest.split_off(..size)?, out: self.out, convert: self.convert })?;
        let size = (self.out.len() - start) as u32;
        self.out[start - 4..start].copy_from_slice(&size.to_be_bytes());
        Some(())
    }

    /// Of a table, which has names, or of a list.
    fn entries(&mut self, has_names: bool, depth: usize) -> Option<()> {
        while !self.rest.is_empty() {
            if has_names {
                self.field(Short)?;
            }
            let kind = match *self.rest.split_off_first()? {
                // lapin refuses deeper ones, so the rest goes on as bytes.
                b'F' | b'A' if depth + 1 >= MAX_FIELD_NESTING => b'x',
                kind => kind,
            };
            self.out.push(kind);
            match kind {
                b'F' | b'A' => self.sized(|inner| inner.entries(kind == b'F', depth + 1))?,
                b'S' | b'x' => self.sized(|bytes| bytes.copy(bytes.rest.len()).map(drop))?,
                b'V' => {}
                b't' | b'b' | b'B' => self.field(Fixed(1))?,
                b's' | b'u' | b'U' => self.field(Fixed(2))?,
                b'I' | b'i' | b'f' => self.field(Fixed(4))?,
                b'D' => self.field(Fixed(5))?,
                b'l' | b'L' | b'd' | b'T' => self.field(Fixed(8))?,
                _ => return None,
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn converted(frame: &[u8], convert: Convert) -> Vec<u8> {
        let mut out = Vec::new();
        convert_frame(frame, convert, &mut out);
        out
    }

    #[test]
    fn whatever_is_escaped_comes_back_the_same_even_from_a_damaged_frame() {
        // A header frame with a nested table and a correlation id, neither of which is UTF-8.
        let mut frame = b"\x02\0\x01\0\0\0\x22\0\x3c\0\0\0\0\0\0\0\0\0\0\x24\0".to_vec();
        frame.extend(b"\0\0\0\x0c\x01aF\0\0\0\x05\x02\xfe\xfft\x01\x03\xff\0\x01\xce");
        let escaped = converted(&frame, escape);
        assert!(escaped.ends_with(b"\x0bbase64:/v8=t\x01\x0bbase64:/wAB\xce"), "{escaped:?}");

        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut damaged = frame.clone();
            damaged[random.usize(HEAD_BYTES..frame.len())] = random.u8(..);
            assert_eq!(converted(&converted(&damaged, escape), unescape), damaged);
        }
    }

    #[test]
    fn long_strings_stay_short_and_apart() {
        let [one, other] = [0xfe, 0xff].map(|byte| escape(&[byte; 255]).into_owned());
        assert!(one != other && one.len() <= 255 && one.is_ascii());
    }
}
