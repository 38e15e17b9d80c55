//! With `broadcast`, an instance keeps its offsets and notes in its state folder, and locks that file in place of queues.
//!
//! Users keep the file across releases, so a change needs a new `VERSION` and a migration.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use super::member::call::{Answer, Fault, QueueId};
use crate::sync::lock;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    /// By `TOPIC/BROKER/NUMBER`, as a broker's table would have them.
    #[serde(default)]
    offsets: BTreeMap<String, i64>,
}

struct Held {
    saved: Saved,
    is_changed: bool,
    queues: BTreeSet<QueueId>,
    lock: File,
}

impl Drop for Held {
    fn drop(&mut self) {
        // Closing would do, were it not for a child that is being started and has a copy.
        drop(self.lock.unlock());
    }
}

pub(super) struct OwnOffsets {
    path: PathBuf,
    held: Mutex<Option<Held>>,
    saving: tokio::sync::Mutex<()>,
}

fn fault(path: &Path, why: impl std::fmt::Display) -> Fault {
    Fault::refused(format_args!("{}: {why}", path.display()))
}

impl OwnOffsets {
    pub fn new(path: PathBuf) -> Self {
        Self { path, held: Mutex::default(), saving: Default::default() }
    }

    fn load(&self) -> Answer<Saved> {
        let bytes = match std::fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Ok(Saved { version: VERSION, offsets: BTreeMap::new() });
            }
            read => read.map_err(|error| fault(&self.path, error))?,
        };
        let damaged = |error| {
            fault(
                &self.path,
                format_args!("it is damaged ({error}); remove it to begin again at `start_from`"),
            )
        };
        let saved: Saved = serde_json::from_slice(&bytes).map_err(damaged)?;
        if saved.version != VERSION {
            return Err(fault(&self.path, format_args!("a newer mqrun wrote it (format {})", saved.version)));
        }
        Ok(saved)
    }

    /// Gives all of them, or none if another has the file.
    pub fn lock(&self, queues: &[QueueId]) -> Answer<Vec<QueueId>> {
        let mut held = lock(&self.held);
        if held.is_none() {
            let path = self.path.with_extension("lock");
            let file = File::create(&path).map_err(|error| fault(&path, error))?;
            match file.try_lock() {
                Ok(()) => {
                    *held = Some(Held {
                        saved: self.load()?,
                        is_changed: false,
                        queues: BTreeSet::new(),
                        lock: file,
                    })
                }
                Err(TryLockError::WouldBlock) => return Ok(Vec::new()),
                Err(TryLockError::Error(error)) => return Err(fault(&path, error)),
            }
        }
        held.iter_mut().for_each(|held| held.queues.extend(queues.iter().cloned()));
        Ok(queues.into())
    }

    pub fn unlock(&self, queues: &[QueueId]) {
        lock(&self.held).take_if(|held| {
            queues.iter().for_each(|queue| _ = held.queues.remove(queue));
            held.queues.is_empty()
        });
    }

    pub fn close(&self) {
        *lock(&self.held) = None;
    }

    pub fn get(&self, queue: &QueueId) -> Answer<Option<i64>> {
        let find = |saved: &Saved| saved.offsets.get(&queue.to_string()).copied();
        lock(&self.held).as_ref().map_or_else(|| Ok(find(&self.load()?)), |held| Ok(find(&held.saved)))
    }

    /// It reaches the file with the next commit.
    pub fn set(&self, queue: &QueueId, value: i64) -> Answer<()> {
        let mut held = lock(&self.held);
        let held = held.as_mut().ok_or_else(|| fault(&self.path, "it is not locked"))?;
        held.is_changed |= held.saved.offsets.insert(queue.to_string(), value) != Some(value);
        Ok(())
    }

    /// Commits that come while one is being written share the next write.
    pub async fn commit(&self, queue: &QueueId, offset: i64) -> Answer<()> {
        self.set(queue, offset)?;
        let _turn = self.saving.lock().await;
        let json = match lock(&self.held).as_mut().filter(|held| held.is_changed) {
            Some(held) => {
                held.is_changed = false;
                serde_json::to_vec_pretty(&held.saved).map_err(|error| fault(&self.path, error))?
            }
            None => return Ok(()),
        };
        let path = self.path.clone();
        let written = tokio::task::spawn_blocking(move || crate::state_dir::replace(&path, &json)).await;
        written.map_err(Fault::refused)?.map_err(|error| {
            lock(&self.held).iter_mut().for_each(|held| held.is_changed = true);
            Fault::refused(error)
        })
    }
}
