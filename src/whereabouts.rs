//! Which state folder a file's instance runs on, so that a command does not act on another one by mistake.
//!
//! An instance binds an abstract socket whose name says so. That name ends with the process, and any user can read it.
//! It is not trusted further than to refuse a command.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;

use crate::config::File;
use crate::error::{Error, Result};
use crate::text::printable;

/// Where the systemd unit has its files and its state folders.
const UNIT_FILES: &str = "/etc/mqrun";
const UNIT_FOLDERS: &str = "/var/lib/mqrun";
const LONGEST_NAME: usize = 107;

fn fingerprint(path: &Path) -> String {
    let mut hasher = DefaultHasher::new();
    path.canonicalize().as_deref().unwrap_or(path).hash(&mut hasher);
    format!("{:012x}:", hasher.finish() >> 16)
}

/// It lasts as long as the socket.
pub(crate) fn announce(file: &File) -> Option<UnixDatagram> {
    let folder = printable(&file.state_dir.to_string_lossy()).into_owned();
    let name = format!("mqrun:{}{}{folder}", fingerprint(&file.path), fingerprint(&file.state_dir));
    let address = SocketAddr::from_abstract_name(&name[..name.floor_char_boundary(LONGEST_NAME)]);
    let bound = address.and_then(|address| UnixDatagram::bind_addr(&address));
    bound.inspect_err(|error| tracing::debug!("cannot tell commands of this state folder: {error}")).ok()
}

/// Fails if no state folder was given, and the file's instance has another than the file's own.
pub(crate) fn check_state_dir(file: &File) -> Result<()> {
    if file.is_state_dir_given {
        return Ok(());
    }
    // Where the list is hidden, no instance can be seen.
    let sockets = std::fs::read("/proc/net/unix").unwrap_or_default();
    let (sockets, start) = (String::from_utf8_lossy(&sockets), format!("@mqrun:{}", fingerprint(&file.path)));
    let running: Vec<&str> = sockets.lines().filter_map(|line| Some(line.split_once(&start)?.1)).collect();
    if running.iter().any(|rest| rest.starts_with(&fingerprint(&file.state_dir))) {
        return Ok(());
    }
    let elsewhere = running.iter().find_map(|rest| Some(rest.split_once(':')?.1.to_owned()));
    match elsewhere.or_else(|| folder_of_unit(file)) {
        None => Ok(()),
        Some(folder) => Err(Error::failed(format!(
            "the instance of {} has the state folder {}, and not {}; give that with --state-dir",
            file.path.display(),
            printable(&folder),
            file.state_dir.display()
        ))),
    }
}

/// It is there even while the unit is stopped.
fn folder_of_unit(file: &File) -> Option<String> {
    let folder = Path::new(UNIT_FOLDERS).join(file.path.file_stem()?);
    let is_units = file.folder == Path::new(UNIT_FILES) && folder.symlink_metadata().is_ok();
    (is_units && fingerprint(&folder) != fingerprint(&file.state_dir)).then(|| folder.display().to_string())
}
