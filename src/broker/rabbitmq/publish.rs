//! Publishing that succeeds only on a confirm with no return.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use lapin::options::{BasicPublishOptions, QueueDeclareOptions};
use lapin::{Channel, Confirmation, Connection};
use tokio::sync::Semaphore;

use super::annex::Annex;
use super::envelope::Envelope;
use super::link::{Dialer, bounded};
use crate::config::KILL_WAIT;
use crate::error::{Error, Result};
use crate::sync::lock;
use crate::text::printable;

const CHANNELS: usize = 64;

pub(super) struct Publisher {
    dialer: Arc<Dialer>,
    line: tokio::sync::Mutex<Option<Arc<Line>>>,
    permits: Semaphore,
}

struct Line {
    connection: Connection,
    /// A channel serves one batch at a time, since lapin cannot say which message a return is for.
    idle: Mutex<Vec<Channel>>,
    declared: Mutex<HashSet<Annex>>,
}

impl Publisher {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        Self { dialer, line: Default::default(), permits: Semaphore::new(CHANNELS) }
    }

    async fn line(&self) -> Result<Arc<Line>> {
        let mut line = self.line.lock().await;
        if let Some(open) = line.as_ref().filter(|open| open.connection.status().connected()) {
            return Ok(open.clone());
        }
        let connection = self.dialer.connect("mqrun sending").await?;
        Ok(line
            .insert(Arc::new(Line { connection, idle: Mutex::default(), declared: Mutex::default() }))
            .clone())
    }

    pub async fn publish(&self, envelopes: &[Envelope]) -> Result<()> {
        let _permit = self.permits.acquire().await.map_err(|_| Error::failed("the producer is closed"))?;
        let line = self.line().await?;
        if line.connection.status().blocked() {
            return Err(Error::failed("the broker takes nothing while it is short of memory or disk"));
        }
        let channel = line.channel().await?;
        line.publish(&channel, envelopes).await.inspect_err(|_| lock(&line.declared).clear())?;
        lock(&line.idle).push(channel);
        Ok(())
    }

    pub async fn close(&self) {
        self.permits.close();
        let close = async {
            let line = self.line.lock().await.take()?;
            line.connection.close(200, "done".into()).await.ok()
        };
        // All that counts has been confirmed.
        drop(tokio::time::timeout(KILL_WAIT / 2, close).await);
    }
}

impl Line {
    async fn channel(&self) -> Result<Channel> {
        if let Some(channel) = lock(&self.idle).pop().filter(|channel| channel.status().connected()) {
            return Ok(channel);
        }
        let channel = bounded(self.connection.create_channel()).await?;
        bounded(channel.confirm_select(Default::default())).await.map(|()| channel)
    }

    async fn declare(&self, channel: &Channel, envelope: &Envelope) -> Result<()> {
        let Some(annex) = envelope.annex.as_ref().filter(|annex| !lock(&self.declared).contains(annex))
        else {
            return Ok(());
        };
        if let Annex::Wait(queue, _) = annex {
            let passive = QueueDeclareOptions::default().passive();
            bounded(channel.queue_declare(queue.as_str().into(), passive, Default::default())).await?;
        }
        bounded(annex.declare(channel)).await?;
        lock(&self.declared).insert(annex.clone());
        Ok(())
    }

    async fn publish(&self, channel: &Channel, envelopes: &[Envelope]) -> Result<()> {
        for envelope in envelopes {
            self.declare(channel, envelope)
                .await
                .map_err(|error| explain(error, std::slice::from_ref(envelope)))?;
        }
        let (options, mut confirms) =
            (BasicPublishOptions { mandatory: true, immediate: false }, FuturesOrdered::new());
        let mut unsent = Ok(());
        for Envelope { exchange, routing_key, body, properties, .. } in envelopes {
            let publish = channel.basic_publish(
                exchange.clone(),
                routing_key.clone(),
                options,
                body,
                properties.clone(),
            );
            match bounded(publish).await {
                Ok(confirm) => confirms.push_back(confirm),
                // If the broker has closed the channel, an earlier confirm says why.
                Err(error) => {
                    unsent = Err(explain(error, envelopes));
                    break;
                }
            }
        }
        while let Some(confirmation) = bounded(async { confirms.next().await.transpose() })
            .await
            .map_err(|error| explain(error, envelopes))?
        {
            match confirmation {
                Confirmation::Ack(None) => {}
                Confirmation::Ack(Some(returned)) | Confirmation::Nack(Some(returned)) => {
                    let (exchange, key) = (&returned.delivery.exchange, &returned.delivery.routing_key);
                    let why = match exchange.as_str() {
                        "" => format!("there is no queue {key}"),
                        _ => format!("exchange {exchange} routes {key} to no queue"),
                    };
                    let error = Error::failed(format!("the broker returned it: {}", printable(&why)));
                    let sent =
                        envelopes.iter().find(|sent| (&sent.exchange, &sent.routing_key) == (exchange, key));
                    return Err(sent.into_iter().fold(error, |error, sent| error.for_lack_of(&sent.topic)));
                }
                _ => return Err(Error::failed("the broker would not store it; its queue may be full")),
            }
        }
        unsent
    }
}

/// Tells from the words with which the broker closed a channel what kind of failure it is.
fn explain(error: Error, envelopes: &[Envelope]) -> Error {
    let text = error.to_string();
    let lacks = |sent: &&Envelope| {
        let is_waiting = |annex: &Annex| matches!(annex, Annex::Wait(queue, _) if text.contains(&format!("no queue '{queue}'")));
        text.contains(&format!("no exchange '{}'", sent.exchange))
            || sent.annex.as_ref().is_some_and(is_waiting)
    };
    match envelopes.iter().find(lacks) {
        Some(sent) => error.for_lack_of(&sent.topic),
        None if text.contains("is larger than") => Error::lasting(text),
        None => error,
    }
}
