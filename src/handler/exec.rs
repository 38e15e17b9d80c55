//! A command run once for each message.

use std::io::ErrorKind;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use nix::unistd::{AccessFlags, access};
use tokio::io::AsyncWriteExt;

use super::{Attempt, Interrupt};
use crate::config::{CommandLine, Place};
use crate::error::{Context, Error, Result};
use crate::message::{Message, Outcome};
use crate::process::{Child, Pipes};

/// `EX_DATAERR` in sysexits.h.
const DEAD: i32 = 65;
/// What a shell exits with when a command cannot be executed, and when it is not found.
const NOT_RUN: [i32; 2] = [126, 127];
/// Linux takes up to 128 KiB in one variable.
const LARGEST_VARIABLE: usize = 64 << 10;

pub(crate) struct Exec {
    pub name: String,
    pub words: CommandLine,
    pub place: Place,
}

impl Exec {
    /// Fails if the program is plainly named, and is missing or not executable.
    pub(super) fn probe(&self) -> Result<()> {
        let is_path = |word: &&str| {
            word.contains('/') && word.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c))
        };
        let program = match &self.words.0[..] {
            // A word without a slash may be the shell's own.
            [shell, flag, script] if shell == "/bin/sh" && flag == "-c" => {
                script.split_whitespace().next().filter(is_path)
            }
            words => words.first().map(String::as_str),
        };
        let Some(program) = program else { return Ok(()) };
        let folders: Vec<PathBuf> =
            match self.place.env.get("PATH").map(Into::into).or_else(|| std::env::var_os("PATH")) {
                _ if program.contains('/') => vec![PathBuf::new()],
                Some(path) => std::env::split_paths(&path).collect(),
                None => return Ok(()),
            };
        if folders
            .iter()
            .any(|folder| access(&self.place.cwd.join(folder).join(program), AccessFlags::X_OK).is_ok())
        {
            return Ok(());
        }
        Err(Error::failed(format!(
            "cannot run `{program}` in {}: it is missing or not executable",
            self.place.cwd.display()
        )))
    }
    pub(super) async fn attempt(&self, message: &Message, interrupt: Interrupt<'_>) -> Attempt {
        let mut place = self.place.clone();
        for (name, value) in [
            ("MQ_ID", message.id().to_owned()),
            ("MQ_TOPIC", message.topic().to_owned()),
            ("MQ_TAG", message.tag().unwrap_or_default().to_owned()),
            ("MQ_KEYS", message.content.keys.join(" ")),
            ("MQ_ATTEMPT", message.attempt().to_string()),
        ] {
            if value.contains('\0') || value.len() > LARGEST_VARIABLE {
                return Attempt::Done(Outcome::dead(format_args!(
                    "{name} cannot hold a NUL or more than 64 KiB"
                )));
            }
            place.env.insert(name.into(), value);
        }
        let properties = serde_json::json!(message.content.properties).to_string();
        place
            .env
            .extend((properties.len() <= LARGEST_VARIABLE).then(|| ("MQ_PROPERTIES".into(), properties)));
        let mut child = match Child::spawn(&self.name, &self.words, &place, Pipes::Stdin, Signal::SIGKILL) {
            Ok(child) => child,
            Err(error) => return Attempt::Unreachable(error.to_string()),
        };
        let attempt = tokio::select! {
            biased;
            attempt = run(&mut child, message.body()) => attempt.unwrap_or_else(|error| Attempt::Done(Outcome::retry(error))),
            () = interrupt => Attempt::Interrupted,
        };
        if let Err(error) = child.kill().await {
            tracing::error!(child = self.name, "{error}");
        }
        attempt
    }
}

async fn run(child: &mut Child, body: &[u8]) -> Result<Attempt> {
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
    Ok(Attempt::Done(match status.code() {
        Some(0) => Outcome::Ack,
        Some(DEAD) => Outcome::dead(child.describe(status)),
        Some(code) if NOT_RUN.contains(&code) => {
            return Ok(Attempt::Unreachable(format!(
                "a command could not be run ({})",
                child.describe(status)
            )));
        }
        _ => Outcome::retry(child.describe(status)),
    }))
}
