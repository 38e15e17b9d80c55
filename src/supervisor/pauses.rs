//! `pauses.json`. Users keep it across releases, so a change needs a new `version` and a migration.

use std::io::ErrorKind;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    pauses: Vec<Pause>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Pause {
    /// None is everything.
    pub name: Option<String>,
    pub reason: String,
}

pub(super) fn load(file: &Path) -> Result<Vec<Pause>> {
    let saved: Saved = match std::fs::read(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        read => serde_json::from_slice(&read.context("cannot read it")?)
            .context("it is damaged; remove it to lift all pauses")?,
    };
    if saved.version != 1 {
        return Err(Error::failed(format!("a newer mqrun wrote it (format {})", saved.version)));
    }
    Ok(saved.pauses)
}

pub(super) fn save(file: &Path, pauses: Vec<Pause>) -> Result<()> {
    if pauses.is_empty() {
        return match std::fs::remove_file(file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.context(file.display()),
        };
    }
    let json =
        serde_json::to_vec_pretty(&Saved { version: 1, pauses }).context("cannot encode the pauses")?;
    crate::state_dir::replace(file, &json)
}
