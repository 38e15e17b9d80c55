//! Commands. mqrun fills in the variables of a list's words. A script's are the shell's alone, or a value would be read
//! as code.

use std::fmt;

use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, Deserializer, Visitor};

pub(super) const TYPE_NAME: &str = "CommandLine";

/// A program and its arguments: a list, or a string for `sh -c`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CommandLine(pub Vec<String>);

impl CommandLine {
    /// What was written as a string.
    pub fn script(&self) -> Option<&str> {
        match &self.0[..] {
            [shell, flag, script] if shell == "/bin/sh" && flag == "-c" => Some(script),
            _ => None,
        }
    }
}

/// Whether the word after these is a script, as in `[bash, -ec, SCRIPT]`.
pub(super) fn is_before_script(words: &[String]) -> bool {
    let [program, .., flag] = words else { return false };
    let is_script_flag = flag.starts_with('-') && !flag.starts_with("--") && flag.contains('c');
    crate::text::is_shell(program) && is_script_flag
}

/// Refuses what a shell reads otherwise than the rest of the file is read.
pub(super) fn check_script(script: &str) -> Result<(), &'static str> {
    if script.contains("$$") {
        return Err(
            "the shell fills in this command's variables, and takes `$$` for its process id; write `$` in \
                    place of `$$`, or `${$}` for that id (see CHANGELOG.md, 0.2.0)",
        );
    }
    let mut quote = None;
    let mut chars = script.char_indices();
    while let Some((at, c)) = chars.next() {
        match (quote, c) {
            (Some('\''), '$') if script[at..].starts_with("${") => {
                return Err(
                    "the shell fills in this command's variables, and not within single quotes; use double \
                            quotes, or write `$NAME` if it is meant for an inner shell (see CHANGELOG.md, 0.2.0)",
                );
            }
            (None | Some('"'), '\\') => drop(chars.next()),
            (None, '#') if script[..at].chars().next_back().is_none_or(char::is_whitespace) => {
                chars.find(|(_, c)| *c == '\n');
            }
            (None, '\'' | '"') => quote = Some(c),
            (Some(open), _) if open == c => quote = None,
            _ => {}
        }
    }
    Ok(())
}

impl<'de> Deserialize<'de> for CommandLine {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_newtype_struct(TYPE_NAME, CommandLineVisitor)
    }
}

struct CommandLineVisitor;

impl<'de> Visitor<'de> for CommandLineVisitor {
    type Value = CommandLine;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a command: a string, or a list of words")
    }

    fn visit_str<E: de::Error>(self, script: &str) -> Result<CommandLine, E> {
        if script.trim().is_empty() {
            return Err(E::custom("the command is empty"));
        }
        Ok(CommandLine(vec!["/bin/sh".into(), "-c".into(), script.into()]))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<CommandLine, A::Error> {
        let words = Vec::<String>::deserialize(SeqAccessDeserializer::new(items))?;
        if words.first().is_none_or(String::is_empty) {
            return Err(de::Error::custom("the command is empty"));
        }
        Ok(CommandLine(words))
    }
}
