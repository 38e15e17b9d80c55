//! `mqrun stop`, `reload`, `pause` and `resume`, and the way to a running instance.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use super::say;
use crate::config::{File, Loader};
use crate::error::{Context, Error, Result};
use crate::state_dir::SocketPath;
use crate::supervisor::control::{Addressed, Reply, Request};
use crate::text::printable;
use crate::whereabouts::check_state_dir;

pub(super) fn act(loader: &Loader, request: &Request, done: &str) -> Result<()> {
    let reply = match try_ask(loader, request)? {
        Asked::Answered(reply) => reply,
        Asked::Nobody(absence) => {
            let elsewhere = loader.load_sections(|key| key == "state_dir").map(|file| check_state_dir(&file));
            return Err(elsewhere.ok().and_then(Result::err).unwrap_or(absence));
        }
    };
    say(done)?;
    for remark in &reply.remarks {
        say(format_args!("warning: {remark}"))?;
    }
    if matches!(request, Request::Resume { .. }) {
        for hold in reply.status.holds {
            say(format_args!(
                "still holding {} ({}): {}",
                hold.on,
                hold.cause.name(),
                printable(&hold.reason)
            ))?;
        }
    }
    Ok(())
}

pub(super) enum Asked {
    Answered(Box<Reply>),
    /// Says that no instance is running.
    Nobody(Error),
}

/// Waits until the instance has done it.
pub(super) fn try_ask(loader: &Loader, request: &Request) -> Result<Asked> {
    let mut stream = match connect(loader)? {
        Ok(stream) => stream,
        Err(absence) => return Ok(Asked::Nobody(absence)),
    };
    let mut line = String::new();
    let talked = serde_json::to_string(&Addressed { file: meant_file(loader), request: request.clone() })
        .map_err(std::io::Error::from);
    let talked = talked
        .and_then(|request| writeln!(stream, "{request}"))
        .and_then(|()| BufReader::new(stream).read_line(&mut line));
    if talked.context("lost the instance")? == 0 {
        return Err(Error::failed("the instance ended without an answer"));
    }
    let reply: Reply = serde_json::from_str(&line).context(
        "cannot read the instance's answer; if it runs another version of mqrun, use that version's command",
    )?;
    match reply.error {
        None => Ok(Asked::Answered(reply.into())),
        Some(error) => Err(Error::new(crate::error::ErrorKind::of_exit_code(reply.exit_code), error)),
    }
}

/// None if the operator has named only a state folder, or there is no such file.
fn meant_file(loader: &Loader) -> Option<String> {
    let names_only_folder = loader.state_dir.is_some() && loader.path == Path::new(super::USUAL_FILE);
    let path = std::path::absolute(&loader.path).ok().filter(|path| path.exists() && !names_only_folder)?;
    Some(path.to_string_lossy().into())
}

/// Needs only the state folder, so that a broken file or a missing secret does not lock the operator out.
/// The inner error says that there is no instance.
fn connect(loader: &Loader) -> Result<Result<UnixStream>> {
    let folder: Result<PathBuf> = match &loader.state_dir {
        Some(given) => Ok(given.clone()),
        None => loader.load_sections(|key| key == "state_dir").map(|file| file.state_dir),
    };
    let usual = loader.path.parent().unwrap_or(Path::new("")).join(File::default().state_dir);
    let tried = folder.as_ref().unwrap_or(&usual);
    let connected = SocketPath::new(tried).and_then(|socket| UnixStream::connect(&socket.path));
    match (connected, &folder) {
        (Ok(stream), _) => Ok(Ok(stream)),
        (Err(error), _) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
            Err(error).context(format_args!(
                "cannot reach the instance in {}, which only its owner may",
                tried.display()
            ))
        }
        (Err(_), Ok(_)) => {
            Ok(Err(Error::failed(format!("no instance is running on the state folder {}", tried.display()))))
        }
        (Err(_), Err(why)) => Ok(Err(Error::failed(format!(
            "no instance is running on the state folder {}, and the file cannot name another: {why}",
            tried.display()
        )))),
    }
}
