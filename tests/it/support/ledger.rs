//! What handlers wrote down, which is the only evidence that the tests accept.

use std::collections::HashMap;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::time::SystemTime;

pub fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}

#[derive(Default)]
pub struct Ledger {
    path: PathBuf,
    read: u64,
    pub begins: Vec<(String, u64)>,
    pub ends: Vec<(String, u64)>,
    pub batch_sizes: Vec<usize>,
    /// As the Rust member notes them.
    pub retries: usize,
    /// How often each body has ended.
    pub counts: HashMap<String, usize>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Tally {
    pub missing: usize,
    pub twice: usize,
    pub cut_off: usize,
}

impl Ledger {
    pub fn new(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }

    pub fn refresh(&mut self) {
        let mut file =
            std::fs::File::options().read(true).append(true).create(true).open(&self.path).unwrap();
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start(self.read)).and_then(|_| file.read_to_end(&mut bytes)).unwrap();
        let whole = bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
        self.read += whole as u64;
        for line in str::from_utf8(&bytes[..whole]).unwrap().lines() {
            let (event, rest) = line.split_once(' ').unwrap();
            let (body, at) = rest.rsplit_once(' ').unwrap();
            let entry = (body.to_owned(), at.parse().unwrap());
            if event == "begin" {
                self.begins.push(entry);
            } else if event == "batch" {
                self.batch_sizes.push(body.parse().unwrap());
            } else if event == "retry" {
                self.retries += 1;
            } else if event == "end" {
                *self.counts.entry(body.into()).or_default() += 1;
                self.ends.push(entry);
            }
        }
    }

    pub fn tally(&self, sent: usize) -> Tally {
        let missing = sent.checked_sub(self.counts.len()).expect("more bodies were handled than sent");
        Tally {
            missing,
            twice: self.ends.len() - self.counts.len(),
            cut_off: self.begins.len().saturating_sub(self.ends.len()),
        }
    }

    /// Among bodies of the form `KEY-NUMBER`, the longest time for which a key had none handled.
    pub fn longest_stall_ms(&self) -> u64 {
        let mut last: HashMap<&str, u64> = HashMap::new();
        let keyed = self.ends.iter().filter_map(|(body, at)| Some((body.split_once('-')?.0, *at)));
        keyed.filter_map(|(key, at)| Some(at.saturating_sub(last.insert(key, at)?))).max().unwrap_or(0)
    }

    /// Among bodies of the form `KEY-NUMBER`, those that ended after a later one of their key.
    pub fn out_of_order(&self) -> usize {
        let mut last: HashMap<&str, u64> = HashMap::new();
        let numbered = self.ends.iter().filter_map(|(body, _)| body.split_once('-'));
        numbered
            .map(|(key, number)| (key, number.parse().unwrap()))
            .filter(|(key, number)| last.insert(key, *number) > Some(*number))
            .count()
    }
}
