//! `learnt.json`: what a running instance knows and its file does not say, for the commands. It ends with the instance.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::config::{Plan, Reading};
use crate::error::{Context, Error, Result};
use crate::state_dir::SocketPath;

const NAME: &str = "learnt.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Learnt {
    version: u32,
    /// The name servers, if they are not the file's.
    pub rocketmq: Option<String>,
    /// By the consumer's name.
    pub listeners: BTreeMap<String, Reading>,
}

pub(super) struct Writer(PathBuf);

impl Writer {
    pub fn new(plan: &Plan) -> Self {
        let writer = Self(plan.file.state_dir.join(NAME));
        writer.remove();
        writer.write(plan);
        writer
    }

    pub fn write(&self, plan: &Plan) {
        if !plan.file.has_gateway() && plan.file.given_rocketmq.is_none() {
            return;
        }
        let listeners = plan.consumers.iter().filter(|(_, consumer)| consumer.listener().is_some());
        let learnt = Learnt {
            version: VERSION,
            rocketmq: plan.file.given_rocketmq.clone(),
            listeners: listeners.map(|(name, consumer)| (name.clone(), consumer.reading())).collect(),
        };
        // It need not outlive a crash, so nothing waits for the disk.
        let draft = self.0.with_extension("new");
        let written =
            serde_json::to_vec(&learnt).map_err(Into::into).and_then(|json| std::fs::write(&draft, json));
        if let Err(error) = written.and_then(|()| std::fs::rename(draft, &self.0)) {
            tracing::warn!("commands will not know the listeners: {}: {error}", self.0.display());
        }
    }

    pub fn remove(&self) {
        match std::fs::remove_file(&self.0) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                tracing::warn!("{}: {error}", self.0.display())
            }
            _ => {}
        }
    }
}

/// None unless an instance that has learnt something is running on this state folder.
pub(crate) fn read(folder: &Path) -> Result<Option<Learnt>> {
    let path = folder.join(NAME);
    let is_running = || SocketPath::new(folder).and_then(|socket| UnixStream::connect(&socket.path)).is_ok();
    if !path.exists() || !is_running() {
        return Ok(None);
    }
    let json = std::fs::read(&path).context(path.display())?;
    let learnt = serde_json::from_slice(&json).ok().filter(|learnt: &Learnt| learnt.version == VERSION);
    learnt.map(Some).ok_or_else(|| {
        Error::failed("the instance runs another version of mqrun; use that version's command")
    })
}
