//! Sends each message on to another broker or topic.

use std::sync::Arc;

use super::Attempt;
use crate::broker::Broker;
use crate::config;
use crate::message::{Message, Outcome, Outgoing};

pub(crate) struct Forward {
    pub broker: Arc<dyn Broker>,
    pub config: config::Forward,
}

impl Forward {
    pub(super) async fn send(&self, message: &Message) -> Attempt {
        let config::Forward { broker, topic, exchange, routing_key } = self.config.clone();
        let copy = Outgoing { exchange, routing_key, ..Outgoing::copy_of(message, &topic) };
        let sent = async {
            self.broker.check(&copy)?;
            self.broker.send(&[copy]).await
        };
        match sent.await {
            Ok(()) => Attempt::Done(Outcome::Ack),
            Err(error) if error.is_permanent() => Attempt::Done(Outcome::dead(error)),
            Err(error) => Attempt::Unreachable(format!("broker {broker}: {error}")),
        }
    }
}
