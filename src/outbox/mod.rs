//! Keeps sends in a table while their broker is down, and replays them in order.

mod replay;
mod table;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::broker::desk::Desk;
use crate::broker::{Broker, Feed, Subscription};
use crate::database::Database;
use crate::error::Result;
use crate::message::Outgoing;
use crate::troubles::Troubles;

/// How long a sender waits for the broker before its messages go to the table.
const PATIENCE: Duration = Duration::from_secs(10);

/// A broker with its outbox.
pub(crate) struct Outbox {
    name: String,
    broker: Arc<dyn Broker>,
    database: Arc<Database>,
    troubles: Troubles,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct OutboxStatus {
    pub broker: String,
    /// None if the table cannot be read.
    pub waiting: Option<u64>,
    pub set_aside: Option<u64>,
    pub troubles: Vec<String>,
}

impl Outbox {
    pub fn new(name: &str, broker: Arc<dyn Broker>, database: Arc<Database>) -> Self {
        Self { name: name.into(), broker, database, troubles: Troubles::default() }
    }

    pub async fn status(&self) -> OutboxStatus {
        let mut troubles = self.troubles.list();
        let counts = self.counts().await.map_err(|error| troubles.push(format!("counting: {error}")));
        let (waiting, set_aside) = counts.ok().unzip();
        OutboxStatus { broker: self.name.clone(), waiting, set_aside, troubles }
    }

    async fn send_or_keep(&self, messages: &[Outgoing]) -> Result<()> {
        let is_behind = self
            .has_rows()
            .await
            .map_err(|error| error.within("cannot tell whether sends wait in the outbox"))?;
        if !is_behind {
            match crate::pace::within(PATIENCE, self.broker.send(messages)).await {
                Err(error) if !error.is_permanent() => {
                    warn!("broker {}: {error}; keeping sends in the outbox", self.name)
                }
                sent => return sent,
            }
        }
        self.insert(messages).await.map_err(|error| error.within("the outbox did not store it"))
    }
}

impl Broker for Outbox {
    fn subscribe(self: Arc<Self>, subscription: Subscription) -> Arc<dyn Feed> {
        self.broker.clone().subscribe(subscription)
    }

    fn desk(self: Arc<Self>, config: crate::config::Consumer) -> Box<dyn Desk> {
        self.broker.clone().desk(config)
    }

    fn check(&self, message: &Outgoing) -> Result<()> {
        self.broker.check(message)
    }

    fn send<'a>(&'a self, messages: &'a [Outgoing]) -> BoxFuture<'a, Result<()>> {
        self.send_or_keep(messages).boxed()
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        self.broker.close()
    }
}
