//! `mqrun install`, by which an init container gives mqrun to an image that lacks it.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::say;
use crate::error::{Context, Result};

/// The file appears whole or not at all, and may replace one that is running.
pub(super) fn install(folder: &Path) -> Result<()> {
    let target = folder.join("mqrun");
    let mut own = std::env::current_exe().and_then(File::open).context("cannot read mqrun's own file")?;
    let mut copy = || {
        let mut part = tempfile::NamedTempFile::new_in(folder)?;
        std::io::copy(&mut own, part.as_file_mut())?;
        part.as_file().set_permissions(Permissions::from_mode(0o755))?;
        part.as_file().sync_all()?;
        part.persist(&target).map_err(|failed| failed.error)
    };
    copy().context(format_args!("cannot write {}", target.display()))?;
    say(format_args!("installed {}", target.display()))
}
