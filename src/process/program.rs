//! Whether a command can be run, without running it.

use std::path::PathBuf;

use nix::unistd::{AccessFlags, access};

use crate::config::{CommandLine, Place};
use crate::error::{Error, Result};

/// What a script may well begin with, and no folder has.
const SHELL_WORDS: [&str; 25] = [
    ".", "alias", "case", "cd", "command", "eval", "exec", "exit", "export", "for", "if", "local", "read",
    "readonly", "return", "set", "shift", "source", "trap", "ulimit", "umask", "unset", "until", "wait",
    "while",
];

fn script(words: &CommandLine) -> Option<&str> {
    match &words.0[..] {
        [shell, flag, script] if shell == "/bin/sh" && flag == "-c" => Some(script),
        _ => None,
    }
}

fn first_plain_word(script: &str) -> Option<&str> {
    let is_plain = |word: &&str| word.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
    script.split_whitespace().next().filter(is_plain)
}

/// Fails if the program is plainly named, and is missing or not executable.
pub(crate) fn find_program(words: &CommandLine, place: &Place) -> Result<()> {
    let program = match script(words) {
        // A word without a slash may be the shell's own.
        Some(script) => first_plain_word(script).filter(|word| word.contains('/')),
        None => words.0.first().map(String::as_str),
    };
    program.map_or(Ok(()), |program| find(program, place))
}

/// Also looks for a script's first word on the PATH. That is right too seldom to hold a consumer for it.
pub(crate) fn find_likely_program(words: &CommandLine, place: &Place) -> Result<()> {
    let word =
        script(words).and_then(|script| first_plain_word(script.trim_start().trim_start_matches("exec ")));
    match word.filter(|word| !SHELL_WORDS.contains(word)) {
        Some(program) => find(program, place),
        None => find_program(words, place),
    }
}

fn find(program: &str, place: &Place) -> Result<()> {
    let folders: Vec<PathBuf> =
        match place.env.get("PATH").map(Into::into).or_else(|| std::env::var_os("PATH")) {
            _ if program.contains('/') => vec![PathBuf::new()],
            Some(path) => std::env::split_paths(&path).collect(),
            None => return Ok(()),
        };
    let mut files = folders.iter().map(|folder| place.cwd.join(folder).join(program));
    if files.any(|file| file.is_file() && access(&file, AccessFlags::X_OK).is_ok()) {
        return Ok(());
    }
    Err(Error::failed(format!(
        "cannot run `{program}` in {}: it is missing or not executable",
        place.cwd.display()
    )))
}
