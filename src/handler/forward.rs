//! Sends each message on to another broker or topic.

use std::sync::Arc;

use super::Attempt;
use crate::broker::{Broker, Patience, Sent};
use crate::config;
use crate::error::{Error, Result};
use crate::message::{Message, Outcome, Outgoing};

pub(crate) struct Forward {
    pub broker: Arc<dyn Broker>,
    pub config: config::Forward,
}

impl Forward {
    pub(super) async fn send(&self, message: &Message) -> Attempt {
        let copy = self.addressed(Outgoing::copy_of(message, &self.config.topic));
        let sent = async {
            self.broker.check(&copy)?;
            Sent::all(&self.broker.send(&[copy], Patience::Endless).await)
        };
        match sent.await {
            Ok(()) => Attempt::Done(Outcome::Ack),
            Err(error) if error.is_permanent() => Attempt::Done(Outcome::dead(error)),
            Err(error) => Attempt::Unreachable(self.of_broker(error).to_string()),
        }
    }

    pub(super) async fn probe(&self) -> Result<()> {
        let sample = self.addressed(Outgoing::new(&self.config.topic, []));
        self.broker.probe(&sample).await.map_err(|error| self.of_broker(error))
    }

    fn addressed(&self, message: Outgoing) -> Outgoing {
        Outgoing {
            exchange: self.config.exchange.clone(),
            routing_key: self.config.routing_key.clone(),
            ..message
        }
    }

    fn of_broker(&self, error: Error) -> Error {
        error.within(format_args!("broker {}", self.config.broker))
    }
}
