//! Which state folder a file's instance runs on, so that a command does not act on another one by mistake.
//!
//! An instance binds an abstract socket whose name says so. That name ends with the process, and any user can read it.
//! It is trusted only to refuse a command, or to find a folder that belongs to the same user.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};

use crate::config::File;
use crate::error::{Error, Result};
use crate::text::printable;

/// Where the systemd unit has its files and its state folders.
const UNIT_FILES: &str = "/etc/mqrun";
const UNIT_FOLDERS: &str = "/var/lib/mqrun";
const LONGEST_NAME: usize = 107;

fn fingerprint(path: &Path) -> String {
    let mut hasher = DefaultHasher::new();
    // An instance with no file goes by the one that it would have.
    let whole = path.canonicalize().or_else(|_| std::path::absolute(path));
    whole.as_deref().unwrap_or(path).hash(&mut hasher);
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

/// Of each instance of this file, the fingerprint of its state folder, and as much of that folder's path as fits.
fn instances(file: &Path) -> Vec<(String, String)> {
    // Where the list is hidden, no instance can be seen.
    let sockets = std::fs::read("/proc/net/unix").unwrap_or_default();
    let start = format!("@mqrun:{}", fingerprint(file));
    let instance = |line: &str| {
        let (mark, folder) = line.split_once(&start)?.1.split_once(':')?;
        Some((format!("{mark}:"), folder.to_owned()))
    };
    String::from_utf8_lossy(&sockets).lines().filter_map(instance).collect()
}

/// The state folder of the instance that was started in this folder with no file. Fails if there are several.
pub(crate) fn find_without_file(would_be_file: &Path) -> Result<Option<PathBuf>> {
    let is_own =
        |folder: &Path| folder.metadata().is_ok_and(|found| found.uid() == nix::unistd::geteuid().as_raw());
    match &instances(would_be_file)[..] {
        [] => Ok(None),
        [(mark, folder)] => {
            Ok(Some(PathBuf::from(folder)).filter(|folder| fingerprint(folder) == *mark && is_own(folder)))
        }
        several => {
            let folders: Vec<_> = several.iter().map(|(_, folder)| printable(folder)).collect();
            Err(Error::failed(format!(
                "several instances run from here; say which with --state-dir: {}",
                folders.join(", ")
            )))
        }
    }
}

/// Fails if no state folder was given, and the file's instance has another than the file's own.
pub(crate) fn check_state_dir(file: &File) -> Result<()> {
    if file.is_state_dir_given {
        return Ok(());
    }
    let running = instances(&file.path);
    if running.iter().any(|(mark, _)| *mark == fingerprint(&file.state_dir)) {
        return Ok(());
    }
    let elsewhere = running.into_iter().next().map(|(_, folder)| folder);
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
