//! RabbitMQ, through lapin. A retry or a dead letter is a confirmed copy in a queue beside the original's.

mod annex;
mod desk;
mod envelope;
mod feed;
mod link;
mod publish;
mod session;

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::desk::Desk;
use super::{Broker, Feed, Subscription};
use crate::config::{self, Kind};
use crate::error::{Error, Result};
use crate::message::Outgoing;
use envelope::Envelope;

pub(crate) struct RabbitMq {
    dialer: Arc<link::Dialer>,
    /// On a connection of its own, since a memory or disk alarm stalls any that publishes.
    publisher: publish::Publisher,
    exchange: String,
}

impl RabbitMq {
    pub fn new(config: &config::Broker) -> Result<Self> {
        let dialer = Arc::new(link::Dialer::new(config)?);
        let exchange = config.exchange.clone().unwrap_or_default();
        Ok(Self { publisher: publish::Publisher::new(dialer.clone()), dialer, exchange })
    }
}

impl Broker for RabbitMq {
    fn subscribe(self: Arc<Self>, subscription: Subscription) -> Arc<dyn Feed> {
        feed::RabbitFeed::start(self, subscription)
    }

    fn desk(self: Arc<Self>, config: config::Consumer) -> Box<dyn Desk> {
        Box::new(desk::RabbitDesk::new(self, config))
    }

    fn check(&self, message: &Outgoing) -> Result<()> {
        super::check(Kind::RabbitMq, message)?;
        Envelope::of(message, &self.exchange).map(drop).map_err(Error::invalid)
    }

    fn send<'a>(&'a self, messages: &'a [Outgoing]) -> BoxFuture<'a, Result<()>> {
        async {
            let envelopes =
                messages.iter().map(|message| Envelope::of(message, &self.exchange).map_err(Error::invalid));
            self.publisher.publish(&envelopes.collect::<Result<Vec<_>>>()?).await
        }
        .boxed()
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        self.publisher.close().boxed()
    }
}
