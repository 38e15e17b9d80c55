//! Reads children's output as lines, and logs all of it. A log that is read slowly slows the child.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::task::JoinHandle;
use tracing::{Level, debug, error, info, warn};

use crate::text::printable;

/// The bytes of the log that have yet to be written. Only the `mqrun` command counts them.
pub(crate) static LOG_BACKLOG: AtomicUsize = AtomicUsize::new(0);
/// A child's next line waits while the backlog is larger. What one that has ended left in its pipe gets more room.
const ROOM: usize = 256 << 10;
const ROOM_AT_THE_END: usize = 8 << 20;
/// A longer line is logged in pieces.
const PIECE_BYTES: u64 = 1 << 20;
const QUIET: Duration = Duration::from_millis(20);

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
    /// Since it last waited for room.
    has_logged: bool,
}

impl Log {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), has_logged: false }
    }

    /// To be awaited before each read. Safe to cancel.
    pub async fn room(&mut self, has_ended: impl Fn() -> bool) {
        while self.has_logged && LOG_BACKLOG.load(Relaxed) > if has_ended() { ROOM_AT_THE_END } else { ROOM }
        {
            tokio::time::sleep(QUIET / 4).await;
        }
        self.has_logged = false;
    }

    /// `note` goes before the line. A blank one is left out.
    pub fn line(&mut self, note: &str, bytes: &[u8]) {
        let text = String::from_utf8_lossy(bytes);
        let mut rest = &*text;
        while !rest.trim_ascii().is_empty() {
            let piece;
            (piece, rest) = rest.split_at(rest.ceil_char_boundary(PIECE_BYTES as usize));
            self.has_logged = true;
            info!(target: "mqrun::child", child = self.name, "{note}{}", printable(piece));
        }
    }

    /// One event about a message. Its later lines are indented, so that none can pass for an event of its own.
    pub fn event(&mut self, level: Level, message: Option<&crate::message::Message>, text: &str) {
        self.has_logged = true;
        let text = text.trim_end().lines().map(printable).collect::<Vec<_>>().join("\n    ");
        let id = message.map(|message| tracing::field::display(printable(message.id())));
        let attempt = message.map(|message| message.attempt());
        macro_rules! log {
        ($level:ident) => {
            $level!(target: "mqrun::child", child = self.name, id, attempt, "{text}")
        };
    }
        match level {
            Level::ERROR => log!(error),
            Level::WARN => log!(warn),
            Level::INFO => log!(info),
            _ => log!(debug),
        }
    }
}

/// The task that reads a child's stream to its end.
pub(super) struct Reader {
    task: JoinHandle<Option<String>>,
    progress: Arc<Progress>,
}

#[derive(Default)]
struct Progress {
    lines: AtomicU64,
    has_ended: AtomicBool,
}

impl Reader {
    pub fn start(name: &str, is_quiet: bool, stream: impl AsyncRead + Unpin + Send + 'static) -> Self {
        let progress = Arc::<Progress>::default();
        Self {
            task: crate::tasks::spawn(log_all(Log::new(name), is_quiet, stream, progress.clone())),
            progress,
        }
    }

    /// For a child that has ended. Gives its last line, unless a daemon that has left its group keeps the pipe open.
    pub async fn finish(mut self) -> Option<String> {
        self.progress.has_ended.store(true, Relaxed);
        for _ in 0..50 {
            let before = self.progress.lines.load(Relaxed);
            match tokio::time::timeout(QUIET, &mut self.task).await {
                Ok(last_line) => return last_line.ok().flatten(),
                Err(_) if self.progress.lines.load(Relaxed) == before => break,
                Err(_) => {}
            }
        }
        None
    }
}

async fn log_all(
    mut log: Log,
    is_quiet: bool,
    stream: impl AsyncRead + Unpin,
    progress: Arc<Progress>,
) -> Option<String> {
    let (mut reader, mut last) = (BufReader::new(stream), None);
    loop {
        log.room(|| progress.has_ended.load(Relaxed)).await;
        // Buffered lines need no I/O, so a flood would otherwise never yield.
        tokio::task::consume_budget().await;
        let line = read_piece(&mut reader).await.unwrap_or_else(|error| {
            warn!(child = log.name, "cannot read its output: {error}");
            Vec::new()
        });
        if line.is_empty() {
            return last
                .map(|line: Vec<u8>| printable(&String::from_utf8_lossy(line.trim_ascii_end())).into());
        }
        progress.lines.fetch_add(1, Relaxed);
        if !is_quiet {
            let text = line.strip_suffix(b"\n").unwrap_or(&line);
            log.line("", text.strip_suffix(b"\r").unwrap_or(text));
        }
        if !line.trim_ascii().is_empty() {
            last = Some(line);
        }
    }
}

/// A line, or the next piece of a long one. It ends with a whole character.
async fn read_piece(reader: &mut BufReader<impl AsyncRead + Unpin>) -> std::io::Result<Vec<u8>> {
    let mut piece = Vec::new();
    reader.take(PIECE_BYTES).read_until(b'\n', &mut piece).await?;
    while (PIECE_BYTES..PIECE_BYTES + 3).contains(&(piece.len() as u64))
        && let [0x80..0xC0, ..] = reader.fill_buf().await?
    {
        piece.push(reader.read_u8().await?);
    }
    Ok(piece)
}
