//! Keeps sends in a table while their broker is down, and replays them in order.

mod replay;
mod source;
mod table;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::broker::admin::Admin;
use crate::broker::{Broker, Patience, Sent, Sink, Source, Subscription};
use crate::database::Database;
use crate::error::Result;
use crate::message::Outgoing;
use crate::problems::Problems;

/// How long a sender waits for the broker before its messages go to the table.
const PATIENCE: Duration = Duration::from_secs(10);

/// A broker with its outbox.
pub(crate) struct Outbox {
    pub name: String,
    pub broker: Arc<dyn Broker>,
    database: Arc<Database>,
    problems: Problems,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct OutboxStatus {
    pub broker: String,
    /// None if the table cannot be read.
    pub waiting: Option<u64>,
    pub set_aside: Option<u64>,
    #[serde(rename = "troubles")]
    pub problems: Vec<String>,
}

impl Outbox {
    pub fn new(name: &str, broker: Arc<dyn Broker>, database: Arc<Database>) -> Self {
        Self { name: name.into(), broker, database, problems: Problems::default() }
    }

    pub async fn status(&self) -> OutboxStatus {
        let mut problems = self.problems.list();
        let counts = self.counts().await.map_err(|error| problems.push(format!("counting: {error}")));
        let (waiting, set_aside) = counts.ok().unzip();
        OutboxStatus { broker: self.name.clone(), waiting, set_aside, problems }
    }

    /// Keeps only what the broker has neither confirmed nor refused for good.
    async fn send_or_keep(&self, messages: &[Outgoing]) -> Vec<Sent> {
        let mut results = match self.has_rows().await {
            Ok(true) => return self.insert(messages).await,
            Ok(false) => self.send_now(messages).await,
            Err(error) => {
                let error = error.within("cannot tell whether sends wait in the outbox");
                return vec![Sent::Deferred(error); messages.len()];
            }
        };
        let is_open = |index: &usize| matches!(results[*index], Sent::Deferred(_) | Sent::Unknown(_));
        let open: Vec<usize> = (0..messages.len()).filter(is_open).collect();
        if let Some(error) = open.first().and_then(|first| results[*first].error()) {
            warn!("broker {}: {error}; keeping sends in the outbox", self.name);
            let to_keep: Vec<Outgoing> = open.iter().map(|index| messages[*index].clone()).collect();
            for (index, kept) in open.into_iter().zip(self.insert(&to_keep).await) {
                results[index] = match (&results[index], kept) {
                    (Sent::Unknown(_), Sent::Deferred(error)) => Sent::Unknown(error),
                    (_, kept) => kept,
                };
            }
        }
        results
    }

    async fn send_now(&self, messages: &[Outgoing]) -> Vec<Sent> {
        let send = async { Ok(self.broker.send(messages, Patience::Brief).await) };
        let results = crate::pace::within(PATIENCE, send).await;
        results.unwrap_or_else(|silence| vec![Sent::Unknown(silence); messages.len()])
    }
}

impl Broker for Outbox {
    fn subscribe(self: Arc<Self>, subscription: Subscription) -> Arc<dyn Source> {
        self.broker.clone().subscribe(subscription)
    }

    fn subscribe_together(self: Arc<Self>, subscriptions: Vec<Subscription>) -> Vec<Arc<dyn Source>> {
        self.broker.clone().subscribe_together(subscriptions)
    }

    fn member_suffix(&self) -> &'static str {
        self.broker.member_suffix()
    }

    fn tend(self: Arc<Self>, config: crate::config::Consumer) -> BoxFuture<'static, ()> {
        self.broker.clone().tend(config)
    }

    fn admin(self: Arc<Self>, config: crate::config::Consumer) -> Box<dyn Admin> {
        self.broker.clone().admin(config)
    }

    fn reach(&self) -> BoxFuture<'_, Result<()>> {
        async {
            self.probe(&Outgoing::new("any", [])).await.map_err(|error| error.within("its outbox"))?;
            self.broker.reach().await
        }
        .boxed()
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        self.broker.close()
    }
}

impl Sink for Outbox {
    fn check(&self, message: &Outgoing) -> Result<()> {
        self.broker.check(message)
    }

    fn send<'a>(&'a self, messages: &'a [Outgoing], _: Patience) -> BoxFuture<'a, Vec<Sent>> {
        self.send_or_keep(messages).boxed()
    }

    /// The table takes what the broker does not.
    fn probe<'a>(&'a self, like: &'a Outgoing) -> BoxFuture<'a, Result<()>> {
        self.database.rehearse(self.insertion(std::slice::from_ref(like))).boxed()
    }
}
