//! A command run once for each message.

use std::io::ErrorKind;

use nix::sys::signal::Signal;
use tokio::io::AsyncWriteExt;

use super::{Attempt, Interrupt};
use crate::config::{Place, Words};
use crate::error::{Context, Result};
use crate::message::{Message, Outcome};
use crate::process::{Child, Pipes};

/// `EX_DATAERR` in sysexits.h.
const DEAD: i32 = 65;

pub(crate) struct Exec {
    pub name: String,
    pub words: Words,
    pub place: Place,
}

impl Exec {
    pub(super) async fn attempt(&self, message: &Message, interrupt: Interrupt<'_>) -> Attempt {
        let mut place = self.place.clone();
        for (name, value) in [
            ("MQ_ID", message.id().to_owned()),
            ("MQ_TOPIC", message.topic().to_owned()),
            ("MQ_TAG", message.tag().unwrap_or_default().to_owned()),
            ("MQ_KEYS", message.content.keys.join(" ")),
            ("MQ_ATTEMPT", message.attempt().to_string()),
        ] {
            if value.contains('\0') || value.len() > 64 << 10 {
                return Attempt::Done(Outcome::dead(format_args!(
                    "{name} cannot hold a NUL or more than 64 KiB"
                )));
            }
            place.env.insert(name.into(), value);
        }
        let mut child = match Child::spawn(&self.name, &self.words, &place, Pipes::Stdin, Signal::SIGKILL) {
            Ok(child) => child,
            Err(error) => return Attempt::Unreachable(error.to_string()),
        };
        let attempt = tokio::select! {
            biased;
            outcome = run(&mut child, message.body()) => Attempt::Done(outcome.unwrap_or_else(Outcome::retry)),
            () = interrupt => Attempt::Interrupted,
        };
        if let Err(error) = child.kill().await {
            tracing::error!(child = self.name, "{error}");
        }
        attempt
    }
}

async fn run(child: &mut Child, body: &[u8]) -> Result<Outcome> {
    if let (Some(mut stdin), _) = child.pipes() {
        tokio::select! {
            // A command may leave its input unread.
            written = stdin.write_all(body) => match written {
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                written => written.context("cannot write the body")?,
            },
            _ = child.wait() => {}
        }
    }
    let status = child.finish().await?;
    Ok(match status.code() {
        Some(0) => Outcome::Ack,
        Some(DEAD) => Outcome::dead(child.describe(status)),
        _ => Outcome::retry(child.describe(status)),
    })
}
