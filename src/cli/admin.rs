//! What the commands that look at or mend a consumer's queues share.

use std::sync::Arc;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{block_on, say};
use crate::backends::Backends;
use crate::broker::Broker;
use crate::broker::admin::{Admin, Found};
use crate::config::{self, File, Loader};
use crate::error::{Context, Result};
use crate::text::{printable, rfc3339};

#[derive(clap::Args)]
pub(super) struct Target {
    /// The consumer's name, which for a listener is its group
    pub consumer: String,
    /// Print JSON, one value on each line
    #[arg(long)]
    pub json: bool,
}

pub(super) struct Opened {
    pub file: File,
    pub config: config::Consumer,
    /// Without its outbox.
    pub broker: Arc<dyn Broker>,
    pub admin: Box<dyn Admin>,
}

impl Target {
    /// Undoes the admin's locks however `work` ends.
    pub fn with_admin<T>(
        &self,
        loader: &Loader,
        work: impl AsyncFnOnce(&mut Opened) -> Result<T>,
    ) -> Result<T> {
        self.open(loader, config::Consumer::is_local, work)
    }

    /// For what concerns the whole group, and not one instance's offsets.
    pub fn with_group<T>(
        &self,
        loader: &Loader,
        work: impl AsyncFnOnce(&mut Opened) -> Result<T>,
    ) -> Result<T> {
        self.open(loader, |config| config.broker == config::LOCAL, work)
    }

    fn open<T>(
        &self,
        loader: &Loader,
        uses_state_dir: fn(&config::Consumer) -> bool,
        work: impl AsyncFnOnce(&mut Opened) -> Result<T>,
    ) -> Result<T> {
        let file = super::locate::queues(loader, Some(&self.consumer))?;
        let config = file.consumer(&self.consumer)?;
        if uses_state_dir(&config) {
            crate::whereabouts::check_state_dir(&file)?;
        }
        super::log::warnings()?;
        block_on(async {
            let mut backends = Backends::default();
            let broker = backends.bare_broker(&file, &config.broker).await?;
            let mut opened = Opened { admin: broker.clone().admin(config.clone()), file, config, broker };
            let done = work(&mut opened).await;
            let closed = opened.admin.close().await;
            tokio::join!(opened.broker.close(), backends.close());
            done.and_then(|done| closed.map(|()| done))
        })
    }

    pub fn show(&self, found: &Found) -> Result<()> {
        if self.json { say(fields_of(found)) } else { say(describe(found)) }
    }

    /// Ends a command's output with `text`, or with `fields` as JSON.
    pub fn sum_up(&self, text: impl std::fmt::Display, fields: serde_json::Value) -> Result<()> {
        if self.json { say(fields) } else { say(printable(&text.to_string())) }
    }
}

pub(super) fn error_of(found: &Found) -> Option<&String> {
    found.message.content.defect.as_ref().or(found.error.as_ref())
}

pub(super) fn fields_of(found: &Found) -> serde_json::Value {
    let mut fields = serde_json::json!(found.message.fields());
    fields["queue"] = found.queue.as_str().into();
    fields["place"] = found.place.into();
    fields["died_at"] = found.died_at.map(rfc3339).into();
    fields["error"] = error_of(found).cloned().into();
    fields
}

/// Two or three lines.
pub(super) fn describe(found @ Found { queue, message, died_at, .. }: &Found) -> String {
    let when = match died_at {
        Some(at) => format!("died {}", rfc3339(*at)),
        None => format!("sent {}", rfc3339(message.sent_at())),
    };
    let tag = message.tag().map(|tag| format!(", tag {tag}"));
    let labels: String = tag.into_iter().chain(message.keys().map(|key| format!(", key {key}"))).collect();
    let lines = [
        Some(format!("{} in {queue}: attempt {}, {when}{labels}", message.id(), message.attempt())),
        error_of(found).map(|error| format!("  error: {error}")),
        Some(format!("  body: {}", message.excerpt())),
    ];
    lines.iter().flatten().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
}

/// Cancelled by a stop signal, so that a long command can end between two steps.
pub(super) fn stop_signals() -> Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in
        [SignalKind::user_defined2(), SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()]
    {
        let (mut signals, stop) = (signal(kind).context("cannot catch signals")?, stop.clone());
        tokio::spawn(async move { signals.recv().await.map(|()| stop.cancel()) });
    }
    Ok(stop)
}

/// `first`, `last`, a time with its zone, or how long ago.
pub(super) fn moment(text: &str) -> Result<config::StartFrom, String> {
    let ago = text.trim().trim_end_matches("ago").trim().parse::<config::HumanDuration>();
    let ago = ago.map(|ago| config::StartFrom::Time(std::time::SystemTime::now() - ago.0));
    text.trim().parse().or_else(|why| ago.map_err(|_| format!("{why}, or how long ago, such as `2h`")))
}
