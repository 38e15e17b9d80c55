//! One worker process, from its start to its end.

use std::collections::HashMap;
use std::time::Duration;

use bytes::{Buf, BufMut, BytesMut};
use nix::sys::signal::Signal;
use tokio::io::AsyncWriteExt;
use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::protocol::{self, MAX_LINE_BYTES, READY_LINE, Said, Work};
use crate::config::{CommandLine, HumanDuration, Place};
use crate::error::{Context, Error, Result};
use crate::handler::Attempt;

use crate::process::{Child, Lines, Log, Pipes, unread_bytes};

/// How long to go on reading from a worker that has exited, or wait for one that closed its output.
const LINGER: Duration = Duration::from_millis(200);

/// Further messages wait unencoded while this much is unwritten, so that no body is held twice for long.
const WRITE_AHEAD_BYTES: usize = 64 << 10;

pub(super) struct Job {
    pub work: Work,
    pub reply: oneshot::Sender<Attempt>,
}

pub(super) struct Session {
    child: Child,
    input: Input,
    output: Output,
}

struct Input {
    stdin: ChildStdin,
    unwritten: BytesMut,
    written: u64,
    deliveries: u64,
}

struct Output {
    lines: Lines<ChildStdout>,
    log: Log,
    /// Each unanswered delivery, with where its line starts in the input.
    waiting: HashMap<u64, (u64, oneshot::Sender<Attempt>)>,
    is_ready: bool,
    answered: bool,
}

impl Session {
    pub fn spawn(name: &str, words: &CommandLine, place: &Place) -> Result<Self> {
        let mut child =
            Child::spawn(name, words, place, Pipes::Both, Signal::SIGKILL).map_err(Error::failed)?;
        let (Some(stdin), Some(stdout)) = child.pipes() else { return Err(Error::failed("it has no pipes")) };
        let lines = Lines::new(stdout, MAX_LINE_BYTES);
        Ok(Self {
            child,
            input: Input { stdin, unwritten: BytesMut::new(), written: 0, deliveries: 0 },
            output: Output {
                lines,
                log: Log::new(name),
                waiting: HashMap::new(),
                is_ready: false,
                answered: false,
            },
        })
    }

    pub async fn ready(&mut self, limit: HumanDuration) -> Result<()> {
        let said_so = async {
            while !self.output.is_ready && self.output.read().await? {}
            if self.output.is_ready {
                return Ok(());
            }
            let status = self.child.finish().await?;
            Err(Error::failed(format!(
                "it ended before it printed {READY_LINE} ({})",
                self.child.describe(status)
            )))
        };
        timeout(limit.0, said_so).await.unwrap_or_else(|_| {
            Err(Error::failed(format!(
                "it did not say that it is ready within {limit}. It must print the line {READY_LINE} on stdout. If it \
                 does, output buffering is holding the line back: flush after each line (Python: flush=True)"
            )))
        })
    }

    /// Passes jobs in and answers out, until the worker dies or `hung` is cancelled.
    pub async fn serve(
        &mut self,
        jobs: &mut mpsc::UnboundedReceiver<Job>,
        hung: &CancellationToken,
    ) -> Error {
        let (input, output) = (&mut self.input, &mut self.output);

        let mut is_hung = std::pin::pin!(hung.cancelled());
        let broken = loop {
            tokio::select! {
                Some(job) = jobs.recv(), if input.has_room() => {
                    if let Err(error) = input.queue_at_hand(job, jobs, output) {
                        break error;
                    }
                }
                written = input.stdin.write(&input.unwritten), if !input.unwritten.is_empty() => match written {
                    Ok(bytes) => input.wrote(bytes),
                    Err(error) => break Error::failed(error).within("cannot write to it"),
                },
                more = output.read_all_at_hand() => match more {
                    Ok(true) => {}
                    Ok(false) => break Error::failed("it closed its output"),
                    Err(error) => break error,
                },
                _ = self.child.wait() => break Error::failed("it exited"),
                () = &mut is_hung => return Error::failed("it was killed to end an attempt that overran"),
            }
        };
        match timeout(LINGER, self.child.finish()).await {
            Ok(Ok(status)) => Error::failed(format!("it died ({})", self.child.describe(status))),
            Ok(Err(error)) => error,
            Err(_) => broken,
        }
    }

    /// Kills the worker, and only then fails what it left unanswered. Says whether it ever answered.
    pub async fn kill(mut self, why: &Error) -> Result<bool> {
        let killed = self.child.kill().await;
        // Answers written just before its death still count.
        let read = timeout(LINGER, self.output.read_to_end()).await.unwrap_or(Ok(()));
        let unread = unread_bytes(&self.input.stdin).context("cannot ask what it had read");
        let consumed = self.input.written.saturating_sub(*unread.as_ref().unwrap_or(&0));
        for (start, reply) in self.output.waiting.into_values() {
            let crashed = || Attempt::Crashed { error: format!("its worker is gone: {why}"), is_down: false };
            // The job is gone only if it was dropped, and then nothing is settled.
            drop(reply.send(if start >= consumed { Attempt::Missed } else { crashed() }));
        }
        killed.and(read).and(unread).map(|_| self.output.answered)
    }

    /// Ends the worker's input, and waits for it to close what it owns and exit.
    pub async fn close(self, limit: HumanDuration) -> Result<()> {
        let Self { mut child, input, mut output } = self;
        drop(input);
        let exited = async {
            tokio::select! {
                read = output.read_to_end() => read?,
                _ = child.wait() => {}
            }
            child.wait().await
        };
        let exited = timeout(limit.0, exited).await;
        child.kill().await?;
        timeout(LINGER, output.read_to_end()).await.unwrap_or(Ok(()))?;
        match exited {
            Ok(Ok(status)) if !status.success() => {
                tracing::warn!("a worker ended with {}", child.describe(status))
            }
            Ok(status) => drop(status?),
            Err(_) => {
                return Err(Error::failed(format!(
                    "killed, as it still ran {limit} after the end of its input"
                )));
            }
        }
        Ok(())
    }
}

impl Input {
    fn has_room(&self) -> bool {
        self.unwritten.len() < WRITE_AHEAD_BYTES
    }

    fn wrote(&mut self, bytes: usize) {
        self.unwritten.advance(bytes);
        self.written += bytes as u64;
        if self.unwritten.is_empty() && self.unwritten.try_reclaim(4 * WRITE_AHEAD_BYTES) {
            self.unwritten = BytesMut::new();
        }
    }

    fn queue_at_hand(
        &mut self,
        first: Job,
        jobs: &mut mpsc::UnboundedReceiver<Job>,
        output: &mut Output,
    ) -> Result<()> {
        self.queue(first, output)?;
        while self.has_room()
            && let Ok(job) = jobs.try_recv()
        {
            self.queue(job, output)?;
        }
        Ok(())
    }
    fn queue(&mut self, job: Job, output: &mut Output) -> Result<()> {
        self.deliveries += 1;
        output.waiting.insert(self.deliveries, (self.written + self.unwritten.len() as u64, job.reply));
        let mut out = (&mut self.unwritten).writer();
        protocol::write_delivery(&mut out, self.deliveries, &job.work).context("cannot encode a message")
    }
}

impl Output {
    /// Acts on one line. False at the end of the output. Safe to cancel.
    async fn read(&mut self) -> Result<bool> {
        let Some(line) = self.lines.next().await.context("cannot read from it")? else { return Ok(false) };
        let said = if line.cut {
            Said::Malformed("the line is longer than 1 MiB")
        } else {
            protocol::read(line.bytes)
        };
        let note = match said {
            Said::Ready if !self.is_ready => {
                self.is_ready = true;
                return Ok(true);
            }
            Said::Answer(delivery, attempt) => match self.waiting.remove(&delivery) {
                Some((_, reply)) => {
                    self.answered = true;
                    drop(reply.send(attempt));
                    return Ok(true);
                }
                None => "ignored, as no such delivery is waiting: ".into(),
            },
            Said::Malformed(why) => format!("ignored, as {why}: "),
            Said::Ready | Said::Chatter => String::new(),
        };
        self.log.line(&note, line.bytes);
        Ok(true)
    }

    /// Like `read`, and goes on while whole lines are buffered.
    async fn read_all_at_hand(&mut self) -> Result<bool> {
        let mut more = self.read().await?;
        while more && self.lines.has_line() {
            more = self.read().await?;
        }
        Ok(more)
    }

    async fn read_to_end(&mut self) -> Result<()> {
        while self.read().await? {}
        Ok(())
    }
}
