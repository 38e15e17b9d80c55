//! Reads children's output as bounded lines, and logs it at a bounded rate.

use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tracing::{Level, debug, error, info, warn};

use crate::text::printable;

const LOGGED_LINE_BYTES: usize = 8 << 10;
/// Room for a Java stack trace with its causes.
const LOGGED_EVENT_BYTES: usize = 32 << 10;
const LOGGED_LINES_A_SECOND: u32 = 1000;

pub(crate) struct Line<'a> {
    /// Without the line's ending.
    pub bytes: &'a [u8],
    /// Whether the line was longer than the limit, and this is only its start.
    pub cut: bool,
}

pub(crate) struct Lines<R> {
    reader: BufReader<R>,
    limit: usize,
    line: Vec<u8>,
    delivered: bool,
    /// Set while the rest of a line that was too long goes by.
    is_skipping: bool,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub fn new(reader: R, limit: usize) -> Self {
        Self { reader: BufReader::new(reader), limit, line: Vec::new(), delivered: false, is_skipping: false }
    }

    pub fn has_line(&self) -> bool {
        self.reader.buffer().contains(&b'\n')
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> std::io::Result<Option<Line<'_>>> {
        if std::mem::take(&mut self.delivered) {
            self.line.clear();
            self.line.shrink_to(1 << 20);
        }
        // Buffered lines need no I/O, so a flood would otherwise never yield.
        tokio::task::consume_budget().await;
        loop {
            let available = self.reader.fill_buf().await?;
            if available.is_empty() && self.line.is_empty() {
                return Ok(None);
            }
            let end = available.iter().position(|byte| *byte == b'\n');
            let part = &available[..end.unwrap_or(available.len())];
            if self.is_skipping && !available.is_empty() {
                let used = part.len() + usize::from(end.is_some());
                self.is_skipping = end.is_none();
                self.reader.consume(used);
                continue;
            }
            // Room for a CR and for one byte that shows the line to be too long.
            let room = (self.limit + 2).saturating_sub(self.line.len());
            self.line.extend_from_slice(&part[..part.len().min(room)]);
            let (used, at_end) = (part.len() + usize::from(end.is_some()), available.is_empty());
            self.reader.consume(used);
            self.is_skipping = end.is_none() && self.line.len() == self.limit + 2;
            if end.is_some() || at_end || self.is_skipping {
                self.delivered = true;
                let bytes = self.line.strip_suffix(b"\r").unwrap_or(&self.line);
                return Ok(Some(Line {
                    bytes: &bytes[..bytes.len().min(self.limit)],
                    cut: bytes.len() > self.limit,
                }));
            }
        }
    }
}

/// Logs lines under a child's name.
pub(crate) struct Log {
    name: String,
    second: Instant,
    lines: u32,
}

impl Log {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), second: Instant::now(), lines: 0 }
    }

    /// `note` goes before the line. Returns the line, unless it was blank or over the rate.
    pub fn line(&mut self, note: &str, bytes: &[u8]) -> Option<String> {
        if !self.is_within_rate() || bytes.trim_ascii().is_empty() {
            return None;
        }
        let text =
            printable(&String::from_utf8_lossy(&bytes[..bytes.len().min(LOGGED_LINE_BYTES)])).into_owned();
        info!(target: "mqrun::child", child = self.name, "{note}{text}");
        Some(text)
    }

    /// One event about a message. Its later lines are indented, so that none can pass for an event of its own.
    pub fn event(&mut self, level: Level, message: Option<&crate::message::Message>, text: &str) {
        if !self.is_within_rate() {
            return;
        }
        let lines = text[..text.floor_char_boundary(LOGGED_EVENT_BYTES)].trim_end().lines();
        let cut = if text.len() > LOGGED_EVENT_BYTES { " (cut)" } else { "" };
        let text = lines.map(printable).collect::<Vec<_>>().join("\n    ");
        let id = message.map(|message| tracing::field::display(printable(message.id())));
        let attempt = message.map(|message| message.attempt());
        macro_rules! log {
        ($level:ident) => {
            $level!(target: "mqrun::child", child = self.name, id, attempt, "{text}{cut}")
        };
    }
        match level {
            Level::ERROR => log!(error),
            Level::WARN => log!(warn),
            Level::INFO => log!(info),
            _ => log!(debug),
        }
    }

    fn is_within_rate(&mut self) -> bool {
        if self.second.elapsed() >= Duration::from_secs(1) {
            self.report_dropped();
            (self.second, self.lines) = (Instant::now(), 0);
        }
        self.lines = self.lines.saturating_add(1);
        self.lines <= LOGGED_LINES_A_SECOND
    }

    fn report_dropped(&self) {
        if let Some(dropped @ 1..) = self.lines.checked_sub(LOGGED_LINES_A_SECOND) {
            warn!(
                child = self.name,
                "dropped {dropped} lines of output, past {LOGGED_LINES_A_SECOND} a second"
            );
        }
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.report_dropped();
    }
}

/// Reads a stream to its end, logs it unless `quiet`, and returns its last line.
pub(super) async fn log_all(name: String, quiet: bool, stream: impl AsyncRead + Unpin) -> Option<String> {
    let (mut log, mut lines, mut last) = (Log::new(&name), Lines::new(stream, LOGGED_LINE_BYTES), None);
    loop {
        match lines.next().await {
            Ok(Some(line)) if quiet => {
                last = Some(printable(&String::from_utf8_lossy(line.bytes)).into_owned())
            }
            Ok(Some(line)) => last = log.line(if line.cut { "(cut) " } else { "" }, line.bytes).or(last),
            Ok(None) => return last,
            Err(error) => {
                warn!(child = name, "cannot read its output: {error}");
                return last;
            }
        }
    }
}
