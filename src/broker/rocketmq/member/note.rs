//! The hand-over note: which messages above a queue's stored offset are finished, and how the others have fared.
//!
//! The bytes are a released format. `records` has its version, and stores it.

use std::collections::BTreeMap;
use std::time::Duration;

pub(crate) const MOST_NOTE_BYTES: usize = 3066;
/// Seven numbers of up to ten bytes.
const HEADER_BYTES: usize = 70;
/// Far above any prefetch. It bounds what a damaged note can make a reader allocate.
const MOST_UNDONE: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Note {
    /// The stored offset that it belongs to.
    pub offset: i64,
    /// All from `offset` up to here is finished, except for those in `undone`.
    pub end: i64,
    pub undone: BTreeMap<i64, Option<Retry>>,
    /// A message at or after the last finished one. While the log has it, it has all before it too.
    pub anchor: Mark,
}

/// Tells a message from any other that may take its offset.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Mark {
    pub offset: i64,
    pub position: i64,
    pub fingerprint: u32,
}

/// A retry in place.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Retry {
    /// The attempt that comes next.
    pub attempt: u32,
    pub wait: Duration,
}

fn put(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

fn take(bytes: &mut &[u8]) -> Option<i64> {
    let length = bytes.iter().take(9).position(|byte| *byte < 0x80)? + 1;
    Some(bytes.split_off(..length)?.iter().rev().fold(0, |number, byte| number << 7 | i64::from(byte & 0x7F)))
}

impl Note {
    pub fn is_finished(&self, offset: i64) -> bool {
        (self.offset..self.end).contains(&offset) && !self.undone.contains_key(&offset)
    }

    /// The first offset from this one on that is not finished.
    pub fn next_undone(&self, from: i64) -> i64 {
        if !self.is_finished(from) {
            return from;
        }
        self.undone.range(from..).next().map_or(self.end, |(offset, _)| *offset)
    }

    pub fn finished_from(&self, from: i64) -> u64 {
        ((self.end - from.max(self.offset)).max(0) as u64)
            .saturating_sub(self.undone.range(from..).count() as u64)
    }

    /// Lowers `end` until it can be stored. No undone message is left out below it.
    pub fn fit(&mut self) {
        if let Some(cut) = self.runs().2 {
            self.undone.split_off(&cut);
            self.end = cut;
        }
    }

    /// The undone messages as runs of neighbours: their bytes, their number, and where the first that has no room begins.
    fn runs(&self) -> (Vec<u8>, u64, Option<i64>) {
        let (mut bytes, mut count, mut next) = (Vec::new(), 0, self.offset);
        let mut undone = self.undone.iter().take(MOST_UNDONE).peekable();
        while let Some((&start, retry)) = undone.next() {
            let before = bytes.len();
            put(&mut bytes, ((start - next) as u64) << 1 | u64::from(retry.is_some()));
            next = start + 1;
            if let Some(retry) = retry {
                put(&mut bytes, retry.attempt.into());
                put(&mut bytes, retry.wait.as_millis() as u64);
            } else {
                while undone.next_if(|(offset, retry)| **offset == next && retry.is_none()).is_some() {
                    next += 1;
                }
                put(&mut bytes, (next - start - 1) as u64);
            }
            if bytes.len() > MOST_NOTE_BYTES - HEADER_BYTES {
                bytes.truncate(before);
                return (bytes, count, Some(start));
            }
            count += 1;
        }
        (bytes, count, self.undone.keys().nth(MOST_UNDONE).copied())
    }

    /// `now` is in milliseconds since 1970.
    pub fn encode(&self, now: i64) -> Vec<u8> {
        let (mut bytes, (runs, count, cut)) = (Vec::new(), self.runs());
        let Mark { offset: anchor, position, fingerprint } = self.anchor;
        for number in
            [self.offset, cut.unwrap_or(self.end), anchor, position, fingerprint.into(), now, count as i64]
        {
            put(&mut bytes, number.max(0) as u64);
        }
        bytes.extend(runs);
        bytes
    }

    pub fn decode(mut bytes: &[u8], now: i64) -> Option<Self> {
        let mut number = || take(&mut bytes);
        let (offset, end) = (number()?, number()?);
        let anchor = Mark { offset: number()?, position: number()?, fingerprint: number()?.try_into().ok()? };
        let age = (now - number()?).max(0);
        let (mut undone, mut next) = (BTreeMap::new(), offset);
        for _ in 0..number()? {
            let head = number()?;
            let start = next.checked_add(head >> 1)?;
            let (retry, more) = if head & 1 == 1 {
                let attempt = number()?.try_into().ok()?;
                let wait = Duration::from_millis((number()? - age).max(0) as u64)
                    .min(crate::config::HumanDuration::LONGEST);
                (Some(Retry { attempt, wait }), 0)
            } else {
                (None, number()?)
            };
            next = start.checked_add(more)?.checked_add(1).filter(|next| *next <= end)?;
            if undone.len() + more as usize >= MOST_UNDONE {
                return None;
            }
            undone.extend((start..next).map(|offset| (offset, retry)));
        }
        (offset <= end && end - 1 <= anchor.offset).then_some(Self { offset, end, undone, anchor })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_note(random: &mut fastrand::Rng) -> Note {
        let (offset, widest) = (random.i64(0..1 << 40), 1 << random.u8(..16));
        let (mut undone, mut end) = (BTreeMap::new(), offset);
        for _ in 0..random.usize(..3000) {
            let retry = Retry { attempt: random.u32(..), wait: Duration::from_millis(random.u64(..1 << 30)) };
            undone.insert(end, (random.u8(..20) == 0).then_some(retry));
            end += random.i64(1..=widest);
        }
        Note {
            offset,
            end,
            undone,
            anchor: Mark { offset: end, position: random.i64(0..), fingerprint: random.u32(..) },
        }
    }

    #[test]
    fn a_note_that_is_too_long_claims_less_and_never_more() {
        let (mut random, mut cut) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..200 {
            let whole = random_note(&mut random);
            let mut fitted = whole.clone();
            fitted.fit();
            cut += usize::from(fitted.end < whole.end);
            assert!(whole.encode(7).len() <= MOST_NOTE_BYTES);
            assert_eq!(Note::decode(&whole.encode(7), 7).as_ref(), Some(&fitted));
            assert!(whole.undone.keys().all(|offset| !fitted.is_finished(*offset)));
        }
        assert!((20..180).contains(&cut), "{cut}");
    }

    #[test]
    fn the_format_stays_as_it_is_and_waits_go_on_running() {
        let retry = |seconds| Some(Retry { attempt: 3, wait: Duration::from_secs(seconds) });
        let anchor = Mark { offset: 901, position: 5, fingerprint: 6 };
        let note =
            Note { offset: 7, end: 900, undone: [(7, retry(2)), (20, None), (21, None)].into(), anchor };
        let bytes = [7, 132, 7, 133, 7, 5, 6, 9, 2, 1, 3, 208, 15, 24, 1];
        assert_eq!(note.encode(9), bytes);
        assert_eq!(Note::decode(&bytes, 1009).unwrap().undone[&7], retry(1));
    }

    #[test]
    fn fuzz_notes() {
        let sample = [7, 132, 7, 133, 7, 5, 6, 9, 2, 1, 3, 208, 15, 24, 1];
        crate::fuzz::run(&[sample.into()], |bytes| {
            let Some(note) = Note::decode(bytes, 9) else { return false };
            assert!(note.undone.keys().all(|offset| (note.offset..note.end).contains(offset)));
            assert!(!note.is_finished(note.next_undone(note.offset)));
            assert!(note.finished_from(note.offset) <= (note.end - note.offset) as u64);
            true
        });
    }
}
