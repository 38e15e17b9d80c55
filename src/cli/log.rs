//! Where the log of `mqrun run` goes.

use std::io::{ErrorKind, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};
use tracing_subscriber::field::RecordFields;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::{JsonFields, Writer};
use tracing_subscriber::prelude::*;

use crate::error::{Context, Error, Result};
use crate::process::LOG_BACKLOG;

/// How long the exit waits for a reader of stderr that takes nothing.
const FLUSH_WAIT: Duration = Duration::from_secs(1);
/// Children wait long before this. mqrun itself must not, so its own events past it are counted and dropped.
const MAX_BACKLOG: usize = 64 << 20;

static EVENTS: OnceLock<mpsc::Sender<Vec<u8>>> = OnceLock::new();
static DROPPED: AtomicUsize = AtomicUsize::new(0);

/// Hands each event to the thread that writes stderr.
struct Queue;

impl Write for Queue {
    fn write(&mut self, event: &[u8]) -> std::io::Result<usize> {
        if LOG_BACKLOG.load(Relaxed) > MAX_BACKLOG {
            DROPPED.fetch_add(1, Relaxed);
        } else if let Some(events) = EVENTS.get() {
            LOG_BACKLOG.fetch_add(event.len(), Relaxed);
            events.send(event.into()).map_err(std::io::Error::other)?;
        }
        Ok(event.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn write_events(events: mpsc::Receiver<Vec<u8>>) {
    for event in events {
        let mut rest = &event[..];
        while !rest.is_empty() {
            let written = match std::io::stderr().write(&rest[..rest.len().min(64 << 10)]) {
                Ok(count @ 1..) => count,
                // A program that shares the stream may have made it non-blocking.
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    std::thread::sleep(Duration::from_millis(2));
                    0
                }
                // Nobody is left to tell.
                _ => rest.len(),
            };
            rest = &rest[written..];
            LOG_BACKLOG.fetch_sub(written, Relaxed);
        }
        if let dropped @ 1.. = DROPPED.swap(0, Relaxed) {
            tracing::warn!("dropped {dropped} events of its own, as 64 MiB of the log were unread");
        }
    }
}

#[derive(clap::Args)]
pub(super) struct Options {
    /// [default: journald when stderr is the journal, or else text]
    #[arg(long, value_name = "FORMAT", env = "MQRUN_LOG_FORMAT", ignore_case = true)]
    log_format: Option<Format>,
    /// A level, or targets with levels, as in `mqrun=debug,mqrun::child=off`
    #[arg(long, value_name = "FILTER", env = "MQRUN_LOG", default_value = "info")]
    log: String,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Journald,
}

/// For a command other than `run`, which may ask for it more than once.
pub(super) fn warnings() -> Result<()> {
    if EVENTS.get().is_some() {
        return Ok(());
    }
    start(&Options { log_format: Some(Format::Text), log: "warn".into() })
}

/// Writes what is left of the log, and then the error. A reader that stalls does not hold up the exit.
pub(super) fn finish(error: Option<Error>) {
    let last = error.map(|error| format!("mqrun: {error}\n")).unwrap_or_default();
    // With stderr gone too, the status is all that can tell.
    if EVENTS.get().is_none() {
        return drop(std::io::stderr().write_all(last.as_bytes()));
    }
    drop(Queue.write(last.as_bytes()));
    let (mut least, mut moved_at) = (usize::MAX, Instant::now());
    while let left @ 1.. = LOG_BACKLOG.load(Relaxed)
        && moved_at.elapsed() < FLUSH_WAIT
    {
        if left < least {
            (least, moved_at) = (left, Instant::now());
        }
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// The JSON log gives a span its own `name`, so there the name of the consumer or resource is `subject`.
struct SpanFields;

impl<'a> FormatFields<'a> for SpanFields {
    fn format_fields<R: RecordFields>(&self, mut writer: Writer<'a>, fields: R) -> std::fmt::Result {
        let mut json = String::new();
        JsonFields::new().format_fields(Writer::new(&mut json), fields)?;
        writer.write_str(&json.replacen(r#""name":"#, r#""subject":"#, 1))
    }
}

pub(super) fn start(options: &Options) -> Result<()> {
    // A bare level is for mqrun alone: its libraries log each failed request, which mqrun reports sparingly.
    let filter = match options.log.parse::<tracing::level_filters::LevelFilter>() {
        Ok(level) => Targets::new().with_target("mqrun", level),
        Err(_) if options.log.contains('=') => {
            options.log.parse().map_err(|error| Error::invalid(error).within("--log"))?
        }
        Err(error) => return Err(Error::invalid(error).within("--log")),
    };
    let lines = tracing_subscriber::fmt::layer().with_writer(|| Queue).with_target(false);
    let layer = match options.log_format {
        Some(Format::Json) => {
            lines.json().flatten_event(true).with_span_list(false).fmt_fields(SpanFields).boxed()
        }
        Some(Format::Journald) => journald().context("cannot reach the journal")?.boxed(),
        None if stderr_is_journal()
            && let Ok(journal) = journald() =>
        {
            journal.boxed()
        }
        _ => {
            lines.with_ansi(std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).boxed()
        }
    };
    tracing_subscriber::registry().with(layer).with(filter).try_init().context("cannot start the log")?;
    let (sender, events) = mpsc::channel();
    std::thread::Builder::new()
        .name("log".into())
        .spawn(|| write_events(events))
        .context("cannot start the log")?;
    EVENTS.get_or_init(|| sender);
    Ok(())
}

fn journald() -> std::io::Result<tracing_journald::Layer> {
    Ok(tracing_journald::layer()?.with_field_prefix(None))
}

/// As systemd.exec(5) says to tell.
fn stderr_is_journal() -> bool {
    let stderr = std::io::stderr()
        .as_fd()
        .try_clone_to_owned()
        .and_then(|stderr| std::fs::File::from(stderr).metadata());
    stderr.is_ok_and(|stderr| {
        std::env::var("JOURNAL_STREAM") == Ok(format!("{}:{}", stderr.dev(), stderr.ino()))
    })
}
