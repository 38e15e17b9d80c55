//! The state folder: its lock, and the small files in it.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::stat::{Mode, SFlag, mknod};
use nix::unistd::geteuid;

use crate::error::{Context, Error, Result};

/// Only its owner may enter: it holds messages and the control socket.
pub(crate) fn create(folder: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.context(format_args!("cannot create the state folder {}", folder.display()))
}

/// A state folder that lasts as long as this value.
pub(crate) struct Makeshift(pub PathBuf);

impl Makeshift {
    pub fn create() -> Result<Self> {
        let name = format!("mqrun-{:012x}", uuid::Uuid::new_v4().as_u64_pair().0 >> 16);
        let create = |parent: &Path| {
            let folder = parent.join(&name);
            DirBuilder::new().mode(0o700).create(&folder).map(|()| Self(folder))
        };
        // A container whose files are read-only can still write to /dev/shm.
        let created = create(&std::env::temp_dir()).or_else(|_| create(Path::new("/dev/shm")));
        created.context("cannot create a temporary state folder")
    }
}

impl Drop for Makeshift {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(&self.0) {
            tracing::warn!("cannot remove {}: {error}", self.0.display());
        }
    }
}

/// The file of the `local` broker. Only its owner may read it, even in a folder that others may enter.
pub(crate) fn local_database(folder: &Path) -> Result<PathBuf> {
    create(folder)?;
    let path = folder.join("local.db");
    // Closing a descriptor ends the locks that SQLite has on the file in this process, so none is opened.
    match mknod(&path, SFlag::S_IFREG, Mode::S_IRUSR | Mode::S_IWUSR, 0) {
        Err(Errno::EEXIST) => {}
        made => made.context(path.display())?,
    }
    for file in ["local.db", "local.db-wal", "local.db-shm"].map(|name| folder.join(name)) {
        let is_open = |found: fs::Metadata| found.mode() & 0o007 != 0 && found.uid() == geteuid().as_raw();
        if file.metadata().is_ok_and(is_open) {
            match fs::set_permissions(&file, Permissions::from_mode(0o600)) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                changed => changed.context(file.display())?,
            }
        }
    }
    Ok(path)
}

/// `mqrun.pid`, locked for as long as this value lives. The kernel unlocks it after a crash.
pub(crate) struct Lock {
    path: PathBuf,
    file: File,
}

impl Lock {
    pub async fn take(folder: &Path) -> Result<Self> {
        create(folder)?;
        let path = folder.join("mqrun.pid");
        // An instance that was just killed needs a moment to let go.
        for _ in 0..25 {
            if let Some(file) = Self::try_take(&path).context(path.display())? {
                return Ok(Self { path, file });
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let pid = fs::read_to_string(&path).context(path.display())?;
        Err(Error::failed(format!(
            "another instance (pid {}) is running on the state folder {}; stop it, or choose another with --state-dir",
            pid.trim(),
            folder.display()
        )))
    }

    /// Ends if the file is deleted or replaced, after which it keeps no other instance out.
    pub async fn lost(&self) -> Error {
        while self.is_in_place() {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        Error::failed(format!(
            "{} was deleted or replaced, so this instance no longer has its state folder",
            self.path.display()
        ))
    }

    fn is_in_place(&self) -> bool {
        match (self.path.metadata(), self.file.metadata()) {
            (Ok(found), Ok(ours)) => (found.dev(), found.ino()) == (ours.dev(), ours.ino()),
            (Err(error), _) | (_, Err(error)) => error.kind() != std::io::ErrorKind::NotFound,
        }
    }

    fn try_take(path: &Path) -> std::io::Result<Option<File>> {
        let mut file = OpenOptions::new().write(true).create(true).truncate(false).open(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        // Its last owner removed it after we had opened it.
        if file.metadata()?.nlink() == 0 {
            return Ok(None);
        }
        file.set_len(0)?;
        file.write_all(format!("{}\n", std::process::id()).as_bytes())?;
        Ok(Some(file))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if self.is_in_place()
            && let Err(error) = fs::remove_file(&self.path)
        {
            tracing::warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}

/// The control socket's path, by way of a descriptor, since a socket's path may have only 107 bytes.
pub(crate) struct SocketPath {
    pub path: PathBuf,
    _folder: File,
}

impl SocketPath {
    pub fn new(folder: &Path) -> std::io::Result<Self> {
        let folder = File::open(folder)?;
        Ok(Self { path: format!("/proc/self/fd/{}/mqrun.sock", folder.as_raw_fd()).into(), _folder: folder })
    }
}

/// A file that always holds `1` or `0`.
pub(crate) struct RunFile(File);

impl RunFile {
    /// Creates it with a 0, and names it in `env` as `MQ_RUN_FILE`.
    pub fn create(path: &Path, env: &mut BTreeMap<String, String>) -> Result<Self> {
        let file =
            OpenOptions::new().write(true).create(true).truncate(false).open(path).context(path.display())?;
        file.write_all_at(b"0", 0).and_then(|()| file.set_len(1)).context(path.display())?;
        env.insert("MQ_RUN_FILE".into(), path.to_string_lossy().into());
        Ok(Self(file))
    }

    /// Overwrites the one byte, so that no reader ever finds the file empty.
    pub fn set(&self, on: bool) {
        if let Err(error) = self.0.write_all_at(if on { b"1" } else { b"0" }, 0) {
            tracing::error!("cannot write MQ_RUN_FILE: {error}");
        }
    }
}

/// Replaces a file so that a crash leaves the old content or the new.
pub(crate) fn replace(path: &Path, content: &[u8]) -> Result<()> {
    let write = || {
        let draft = path.with_extension("new");
        let mut file = File::create(&draft)?;
        file.write_all(content)?;
        file.sync_all()?;
        fs::rename(draft, path)
    };
    write().context(format_args!("cannot write {}", path.display()))
}
