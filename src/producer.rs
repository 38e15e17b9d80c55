//! Sends messages to one of a file's brokers.

use std::path::Path;
use std::sync::Arc;

use crate::broker::{self, Broker};
use crate::config::{File, Source, Span, check_topic};
use crate::error::{Error, Result};
use crate::message::{MAX_BODY, Outgoing};

/// RocketMQ has 32 KiB for tag, keys and properties together, and adds some of its own on a retry.
const MAX_LABEL_BYTES: usize = 30 << 10;

/// Sends messages to a broker. Clones share its connections.
#[derive(Clone)]
pub struct Producer {
    broker: Arc<dyn Broker>,
}

impl Producer {
    /// Opens the file's broker of this name, or its default one, on the current tokio runtime.
    pub async fn from_file(path: impl AsRef<Path>, broker: Option<&str>) -> Result<Self> {
        Self::open(&Source::new(path.as_ref(), None).load_brokers()?, broker).await
    }

    pub(crate) async fn open(file: &File, broker: Option<&str>) -> Result<Self> {
        Ok(Self { broker: broker::open(file, &file.choose_broker(broker)?).await? })
    }

    /// Succeeds once the broker has confirmed the message. After an error it may or may not be stored.
    pub async fn send(&self, message: Outgoing) -> Result<()> {
        self.send_all(&[message]).await
    }

    /// Like [`send`](Self::send) for many, and much faster. Messages with one key keep their order.
    pub async fn send_all(&self, messages: &[Outgoing]) -> Result<()> {
        messages.iter().try_for_each(check)?;
        self.broker.send(messages).await
    }

    /// Closes the connections, for its clones too.
    pub async fn close(self) {
        self.broker.close().await;
    }
}

/// The same rules on every broker, so that a program can move between them.
pub(crate) fn check(message: &Outgoing) -> Result<()> {
    let content = &message.content;
    check_topic(&content.topic).map_err(Error::invalid)?;
    let properties = content.properties.iter().flat_map(|(name, value)| [name, value]);
    let labels: Vec<&String> = content.tag.iter().chain(&content.keys).chain(properties).collect();
    let why = if content.body.len() > MAX_BODY {
        "a body may have 64 MiB at most"
    } else if labels.iter().map(|label| label.len() + 1).sum::<usize>() > MAX_LABEL_BYTES {
        "the tag, keys and properties may have 30 KiB in all"
    } else if labels.iter().any(|label| label.is_empty() || label.contains(['\0', '\u{1}', '\u{2}'])) {
        "a tag, key or property cannot be empty or hold the bytes 0, 1 or 2"
    } else if content.keys.iter().any(|key| key.contains(' ')) {
        "a key cannot hold a space, which separates keys"
    } else if content.tag.as_ref().is_some_and(|tag| tag.trim() != tag || tag.contains('|')) {
        "a tag cannot hold `|` or start or end with a space, as no consumer could ask for it"
    } else if message.delay > Span::LONGEST {
        "a delay may be 365 days at most"
    } else {
        return Ok(());
    };
    Err(Error::invalid(why))
}

impl std::fmt::Debug for Producer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Producer").finish_non_exhaustive()
    }
}
