//! What a message must be like to be sent.

use crate::config::{HumanDuration, Kind};
use crate::error::{Error, Result};
use crate::message::{MAX_BODY, Outgoing};

/// RocketMQ has 32 KiB for tag, keys and properties together, and adds some of its own on a retry.
const MAX_LABEL_BYTES: usize = 30 << 10;

/// Much the same rules on every broker, so that a program can move between them.
pub(crate) fn check(kind: Kind, message: &Outgoing) -> Result<()> {
    let content = &message.content;
    kind.check_topic(&content.topic).map_err(Error::invalid)?;
    let mut names = content.tag.iter().chain(&content.keys).chain(content.properties().keys());
    let why = if let Some(defect) = &content.defect {
        defect
    } else if content.body.len() > MAX_BODY {
        "a body may have 64 MiB at most"
    } else if content.weight() - content.body.len() > MAX_LABEL_BYTES || content.id.len() > 255 {
        "the tag, keys and properties may have 30 KiB in all, and the id 255 bytes"
    } else if names.any(String::is_empty)
        || content.labels().chain([&content.id]).any(|label| label.contains(['\0', '\u{1}', '\u{2}']))
    {
        "a tag, key or property cannot be empty or hold the bytes 0, 1 or 2"
    } else if content.keys.iter().any(|key| key.contains(' ')) {
        "a key cannot hold a space, which separates keys"
    } else if content.tag.as_ref().is_some_and(|tag| tag.trim() != tag || tag.contains('|')) {
        "a tag cannot hold `|` or start or end with a space, as no consumer could ask for it"
    } else if message.delay > HumanDuration::LONGEST {
        "a delay may be 365 days at most"
    } else if kind != Kind::RabbitMq && (message.exchange.is_some() || message.routing_key.is_some()) {
        "only RabbitMQ has exchanges and routing keys"
    } else {
        return Ok(());
    };
    Err(Error::invalid(why))
}
