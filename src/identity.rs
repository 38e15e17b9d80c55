//! Member ids, noted in the state folder so that a restart can free what a crash left claimed.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::error::{Context, Result};

/// Claims expire within a minute, so older ids than these are of no use.
const KEPT: usize = 8;

pub(crate) struct Identity {
    file: PathBuf,
    pub member: String,
    pub previous: Vec<String>,
    is_noted: bool,
}

impl Identity {
    /// Each join has a new id, so that a late request of an earlier one cannot touch its claims.
    pub fn new(state_dir: &Path, consumer: &str, suffix: &str) -> Self {
        Self {
            file: state_dir.join(format!("member.{consumer}")),
            member: member_id() + suffix,
            previous: Vec::new(),
            is_noted: false,
        }
    }

    fn read(&self) -> Result<String> {
        match std::fs::read_to_string(&self.file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
            known => known.context(self.file.display()),
        }
    }

    /// Learns the previous ids, and adds this one to them.
    pub fn note(&mut self) -> Result<()> {
        self.previous = self.read()?.lines().take(KEPT).map(Into::into).collect();
        let all = format!("{}\n{}", self.member, self.previous.join("\n"));
        std::fs::write(&self.file, all).context(self.file.display())?;
        self.is_noted = true;
        Ok(())
    }

    /// Leaves the file of another instance, which it can be after the state folder was deleted.
    pub fn forget(self) -> Result<()> {
        if !self.is_noted || !self.read()?.starts_with(&self.member) {
            return Ok(());
        }
        std::fs::remove_file(&self.file).context(self.file.display())
    }
}

pub(crate) fn host() -> String {
    nix::unistd::gethostname()
        .unwrap_or_default()
        .to_string_lossy()
        .chars()
        .filter(char::is_ascii_graphic)
        .collect()
}

/// The random part tells apart containers that share a host name and a process id.
pub(crate) fn member_id() -> String {
    format!("{}@{}#mqrun-{:016x}", host(), std::process::id(), uuid::Uuid::new_v4().as_u64_pair().1)
}
