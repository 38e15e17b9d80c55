//! Where the log of `mqrun run` goes.

use std::io::{IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::field::RecordFields;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::{JsonFields, Writer};
use tracing_subscriber::prelude::*;

use crate::error::{Context, Error, Result};
use crate::sync::lock;

/// How long the exit waits for whoever reads stderr.
const FLUSH_WAIT: Duration = Duration::from_millis(500);

/// Flushes the log when it is dropped.
static UNFLUSHED: Mutex<Option<WorkerGuard>> = Mutex::new(None);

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
    if lock(&UNFLUSHED).is_some() {
        return Ok(());
    }
    start(&Options { log_format: Some(Format::Text), log: "warn".into() })
}

/// Writes what is left of the log, and then the error. A reader that stalls does not hold up the exit.
pub(super) fn finish(error: Option<Error>) {
    // With stderr gone too, the status is all that can tell.
    let tell = move || error.iter().for_each(|error| drop(writeln!(std::io::stderr(), "mqrun: {error}")));
    let Some(guard) = lock(&UNFLUSHED).take() else { return tell() };
    let (done, ended) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        drop(guard);
        tell();
        drop(done);
    });
    _ = ended.recv_timeout(FLUSH_WAIT);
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
    // A reader of stderr that stalls must not stall the supervisor, so lines past this many are dropped.
    let (writer, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(16_384).finish(std::io::stderr());
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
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
    *lock(&UNFLUSHED) = Some(guard);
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
