//! A consumer's `handler` section.

use std::collections::BTreeMap;
use std::path::PathBuf;

use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;

use super::values::{HumanDuration, Scalar, Size, Url};
use super::{CommandLine, exactly_one, shown, wrong};
use crate::error::Result;

const MAX_PROCESSES: usize = 512;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default)]
pub(crate) struct HandlerSection {
    /// A long-lived process that gets and answers JSON lines.
    worker: Option<CommandLine>,
    /// A command run for each message.
    exec: Option<CommandLine>,
    /// A URL that each message is POSTed to.
    http: Option<Url>,
    /// Where each message is sent on to.
    forward: Option<Forward>,
    /// The resource whose own listener of this `group` gets the messages. The program says what it reads.
    pub listener: Option<String>,
    /// The command's working directory. Default: the file's folder.
    cwd: Option<PathBuf>,
    /// Added to the command's environment.
    env: BTreeMap<String, String>,
    /// Workers to run. With fewer than `concurrency`, each gets several messages at once. Default:
    /// `concurrency`.
    processes: Option<usize>,
    /// How long a worker may take to say that it is ready. Default: `30s`.
    start_timeout: Option<HumanDuration>,
    /// How long a worker may take to exit after the end of its input. Default: `5s`.
    stop_timeout: Option<HumanDuration>,
    /// When to replace a worker that still works.
    recycle: Option<Recycle>,
    /// Added to each request.
    headers: BTreeMap<String, String>,
    /// The statuses that dead-letter a message at once.
    dead_on: Vec<u16>,
    /// What a 2xx answer's JSON must hold to be an ack, as `{/pointer: value}`; `{}` takes any. Default: no `success` or
    /// `ok` of false, and no `code` from 400 to 599.
    #[cfg_attr(feature = "cli", schemars(with = "Option<BTreeMap<String, String>>"))]
    ack_when: Option<BTreeMap<String, Scalar>>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default)]
pub(crate) struct Forward {
    /// The broker to send to. Default: the consumer's.
    pub broker: String,
    /// The topic or queue to send to. Default: the consumer's.
    #[serde(alias = "queue")]
    pub topic: String,
    /// On RabbitMQ. Default: the broker's.
    pub exchange: Option<String>,
    /// On RabbitMQ. Default: the topic.
    pub routing_key: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default)]
pub(crate) struct Recycle {
    /// After it has had this many messages.
    pub messages: Option<u64>,
    /// When it and its children take this much resident memory.
    pub memory: Option<Size>,
    /// After a resource that it needs has restarted or been down, since its connections are then dead.
    pub on_restart: bool,
}

impl Default for Recycle {
    fn default() -> Self {
        Self { messages: None, memory: None, on_restart: true }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Handler {
    /// A Rust program supplies it.
    Function,
    Worker(Worker),
    Exec(Command),
    Http(Http),
    Forward(Forward),
    Listener(Listener),
}

impl Handler {
    /// Whether it makes no difference which of the two gets a message. Of two Rust functions that cannot be known.
    pub fn does_the_same_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Worker(own), Self::Worker(other)) => own.command == other.command,
            (Self::Function, _) => false,
            _ => self == other,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Listener {
    pub resource: String,
    /// Whether the file leaves `retry.max` to it.
    pub chooses_retries: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Command {
    pub words: CommandLine,
    pub cwd: Option<PathBuf>,
    pub env: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Worker {
    pub command: Command,
    pub processes: usize,
    pub start_timeout: HumanDuration,
    pub stop_timeout: HumanDuration,
    pub recycle: Recycle,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Http {
    pub url: Url,
    pub headers: HeaderMap,
    pub dead_on: Vec<u16>,
    pub ack_when: Option<BTreeMap<String, Scalar>>,
}

impl HandlerSection {
    pub(super) fn for_listener(resource: &str) -> Self {
        Self { listener: Some(resource.into()), ..Self::default() }
    }

    fn header_map(&self) -> Result<HeaderMap> {
        let mut headers = HeaderMap::new();
        for (name, value) in &self.headers {
            let (Ok(header), Ok(mut value)) =
                (HeaderName::try_from(name), HeaderValue::try_from(value.trim()))
            else {
                return wrong(format_args!("handler.headers.{}", shown(name)), "not a valid HTTP header");
            };
            value.set_sensitive(true);
            headers.insert(header, value);
        }
        Ok(headers)
    }

    pub(super) fn check(self, concurrency: usize, has_retry_limit: bool) -> Result<Handler> {
        let (worker, http) = (self.worker.is_some(), self.http.is_some());
        let exec = self.exec.is_some();
        exactly_one(
            "handler",
            [
                ("worker", worker),
                ("exec", exec),
                ("http", http),
                ("forward", self.forward.is_some()),
                ("listener", self.listener.is_some()),
            ],
        )?;
        for (key, given, fits, kinds) in [
            ("cwd", self.cwd.is_some(), worker || exec, "`worker` and `exec`"),
            ("env", !self.env.is_empty(), worker || exec, "`worker` and `exec`"),
            ("processes", self.processes.is_some(), worker, "`worker`"),
            ("start_timeout", self.start_timeout.is_some(), worker, "`worker`"),
            ("stop_timeout", self.stop_timeout.is_some(), worker, "`worker`"),
            ("recycle", self.recycle.is_some(), worker, "`worker`"),
            ("headers", !self.headers.is_empty(), http, "`http`"),
            ("dead_on", !self.dead_on.is_empty(), http, "`http`"),
            ("ack_when", self.ack_when.is_some(), http, "`http`"),
        ] {
            if given && !fits {
                return wrong(format_args!("handler.{key}"), format_args!("this is only for {kinds}"));
            }
        }
        let most = concurrency.min(MAX_PROCESSES);
        if worker && !(1..=most).contains(&self.processes.unwrap_or(concurrency)) {
            return wrong(
                "handler.processes",
                format_args!("must be from 1 to {most}, and no more than `concurrency`"),
            );
        }
        let recycle = self.recycle.clone().unwrap_or_default();
        if recycle.messages == Some(0) {
            return wrong("handler.recycle.messages", "must be at least 1");
        }
        if recycle.memory.is_some_and(|memory| memory.0 < 1 << 20) {
            return wrong("handler.recycle.memory", "must be at least 1MiB; give it a unit, as in `512MiB`");
        }
        if self.dead_on.iter().any(|status| !(300..600).contains(status)) {
            return wrong("handler.dead_on", "expected HTTP statuses from 300 to 599");
        }
        if self.ack_when.iter().flatten().any(|(pointer, _)| !pointer.starts_with('/')) {
            return wrong("handler.ack_when", "each key is a JSON pointer, such as `/code`");
        }
        if let Some(resource) = self.listener {
            return Ok(Handler::Listener(Listener { resource, chooses_retries: !has_retry_limit }));
        }
        let headers = self.header_map()?;
        let command = |words| Command { words, cwd: self.cwd, env: self.env };
        Ok(match (self.worker, self.exec, self.http) {
            (Some(words), ..) => Handler::Worker(Worker {
                command: command(words),
                processes: self.processes.unwrap_or(concurrency),
                start_timeout: self.start_timeout.unwrap_or(HumanDuration::secs(30)),
                stop_timeout: self.stop_timeout.unwrap_or(HumanDuration::secs(5)),
                recycle,
            }),
            (_, Some(words), _) => Handler::Exec(command(words)),
            (.., Some(url)) => {
                Handler::Http(Http { url, headers, dead_on: self.dead_on, ack_when: self.ack_when })
            }
            _ => Handler::Forward(self.forward.unwrap_or_default()),
        })
    }
}
