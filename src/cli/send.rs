//! `mqrun send`.

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;

use super::{block_on, say};
use crate::config::{HumanDuration, Loader};
use crate::error::{Context, Error, Result};
use crate::message::{MAX_BODY, Outgoing};
use crate::process::Lines;
use crate::producer::Producer;

const BATCH_MESSAGES: usize = 1024;
const BATCH_BYTES: usize = 4 << 20;

#[derive(clap::Args)]
pub(super) struct Options {
    topic: String,
    /// [default: one message for each line of stdin that is not blank]
    body: Option<OsString>,
    /// Send this file's bytes as one message; `-` is stdin
    #[arg(long, value_name = "FILE", conflicts_with = "body")]
    file: Option<PathBuf>,
    /// [default: the only broker declared, or `local` if there is none]
    #[arg(long)]
    broker: Option<String>,
    /// The tag that consumers select by
    #[arg(long)]
    tag: Option<String>,
    /// A key; messages with the same first key go to the same queue
    #[arg(long)]
    key: Vec<String>,
    /// A property
    #[arg(long, value_name = "NAME=VALUE", value_parser = property)]
    property: Vec<(String, String)>,
    /// Keep the message from consumers for at least this long
    #[arg(long, value_name = "DURATION")]
    delay: Option<HumanDuration>,
    /// On RabbitMQ, the exchange [default: the broker's `exchange`, or straight to the queue TOPIC]
    #[arg(long)]
    exchange: Option<String>,
    /// On RabbitMQ, the routing key [default: TOPIC]
    #[arg(long, value_name = "KEY")]
    routing_key: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn property(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("expected NAME=VALUE")
}

impl Options {
    fn message(&self, body: impl Into<Vec<u8>>) -> Outgoing {
        let mut message =
            Outgoing::new(&self.topic, body).delay(self.delay.map(|delay| delay.0).unwrap_or_default());
        (message.exchange, message.routing_key) = (self.exchange.clone(), self.routing_key.clone());
        message.content.tag = self.tag.clone();
        message.content.keys = self.key.clone();
        message.content.properties_mut().extend(self.property.clone());
        message
    }
}

pub(super) fn send(loader: &Loader, options: &Options) -> Result<()> {
    let file = super::locate::broker(loader)?.load_brokers()?;
    crate::broker::check(
        file.kind_of(&file.choose_broker(options.broker.as_deref())?),
        &options.message([]),
    )?;
    super::log::warnings()?;
    let body = match &options.file {
        Some(path) => Some(read(path)?),
        None => options.body.clone().map(OsString::into_vec),
    };
    let one = body.map(|body| options.message(body));
    let id = one.as_ref().map(|message| message.id().to_owned());
    let count = block_on(async {
        let producer = Producer::open_apart(&file, options.broker.as_deref()).await?;
        let sent = match one {
            Some(message) => producer.send(message).await.map(|()| 1),
            None => send_lines(&producer, options).await,
        };
        producer.close().await;
        sent
    })?;
    match (options.json, id) {
        (true, id) => say(serde_json::json!({"sent": count, "id": id})),
        (false, Some(id)) => say(format_args!("sent {id}")),
        (false, None) => say(format_args!("sent {count} message{}", if count == 1 { "" } else { "s" })),
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    let file = std::fs::File::open(if path == "-" { Path::new("/dev/stdin") } else { path });
    let read = file.and_then(|file| file.take(MAX_BODY as u64 + 1).read_to_end(&mut body));
    read.map_err(|error| Error::invalid(format!("cannot read {}: {error}", path.display())))?;
    Ok(body)
}

/// Sends what has arrived as soon as no more is at hand, so that a slow pipe is not held back.
async fn send_lines(producer: &Producer, options: &Options) -> Result<usize> {
    let mut lines = Lines::new(tokio::io::BufReader::with_capacity(1 << 20, tokio::io::stdin()), MAX_BODY);
    let (mut batch, mut bytes, mut sent) = (Vec::new(), 0, 0);
    let (mut number, mut confirmed) = (0, 0);
    loop {
        let next = match futures_util::FutureExt::now_or_never(tokio::task::unconstrained(next_body(
            &mut lines,
            number == 0,
        ))) {
            Some(next) => Some(next),
            None if batch.is_empty() => Some(next_body(&mut lines, number == 0).await),
            None => None,
        };
        if let Some(Ok(Some(body))) = &next {
            number += 1;
            if !body.trim_ascii().is_empty() {
                bytes += body.len();
                batch.push(options.message(body.as_slice()));
            }
            if batch.len() < BATCH_MESSAGES && bytes < BATCH_BYTES {
                continue;
            }
        }
        if !batch.is_empty() {
            producer.send_all(&batch).await.map_err(|error| {
                let first = confirmed + 1;
                error.within(format_args!(
                    "{sent} sent; lines {first} to {number} were not confirmed, and no later one was sent"
                ))
            })?;
        }
        (sent, confirmed, bytes) = (sent + batch.len(), number, 0);
        batch.clear();
        match next {
            Some(Ok(None)) => return Ok(sent),
            Some(Err(error)) => {
                return Err(error.within(format_args!("{sent} sent; stopped at line {}", number + 1)));
            }
            _ => {}
        }
    }
}

async fn next_body(
    lines: &mut Lines<impl tokio::io::AsyncRead + Unpin>,
    is_first: bool,
) -> Result<Option<Vec<u8>>> {
    let Some(line) = lines.next().await.context("cannot read stdin")? else { return Ok(None) };
    if line.cut {
        return Err(Error::invalid("a body may have 64 MiB at most"));
    }
    let refuse = |what: &str| Error::invalid(format!("{what}, or send the bytes as one message with --file"));
    let text = str::from_utf8(line.bytes).map_err(|_| refuse("it is not UTF-8 text; save it as UTF-8"))?;
    if text.contains('\0') {
        return Err(refuse("it has a NUL byte, as UTF-16 and binary files do; save it as UTF-8 text"));
    }
    if text.trim_end().contains('\r') {
        return Err(Error::invalid("it has a carriage return inside; end lines with LF or CRLF"));
    }
    let text = if is_first { text.trim_start_matches('\u{feff}') } else { text }.trim_end_matches('\r');
    if text.trim_start().starts_with(['[', '{'])
        && serde_json::from_str::<IgnoredAny>(text).is_err_and(|error| error.is_eof())
    {
        return Err(refuse(
            "it begins JSON that does not end on that line; give each message one line, as `jq -c` does",
        ));
    }
    Ok(Some(text.into()))
}
