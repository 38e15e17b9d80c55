//! Sends a message that has been acked back to its real broker, so that it runs again.
//!
//! A client names a message by its position in the log. The one that the gateway gives it is the real position, with a
//! mark of the broker in the highest bits. So a program can send a message back at any later time, as it can alone.

use std::sync::Arc;
use std::time::Duration;

use super::access::CREDENTIALS;
use super::requests;
use crate::broker::rocketmq::RETRY_PREFIX;
use crate::broker::rocketmq::wire::{Command, Master, Stored, code};
use crate::error::{Error, Result};
use crate::gateway::Gateway;
use crate::message::Message;
use crate::sync::lock;
use crate::text::printable;

/// Enough for a log of a petabyte.
const POSITION_BITS: u32 = 50;
const MARKS: i64 = (1 << (63 - POSITION_BITS)) - 1;
const RETRY: Duration = Duration::from_millis(500);

/// It must stay the same from one start of mqrun to the next.
fn mark(broker: &str) -> i64 {
    1 + broker.bytes().fold(0, |mark, byte| (mark * 31 + i64::from(byte)) % MARKS)
}

pub(super) fn handle(message: &Message, stored: &Stored) -> i64 {
    let broker = message.content.queue.as_deref().and_then(|queue| queue.split('/').nth(1));
    mark(broker.unwrap_or_default()) << POSITION_BITS | stored.position()
}

impl Gateway {
    /// None if the program must get no answer. After any, even an error, a client other than Java's forgets the message.
    pub(super) async fn pass_send_back_on(&self, request: Command) -> Option<Command> {
        match self.send_back(request.clone().without(&CREDENTIALS)).await {
            Ok(()) => Some(requests::success()),
            Err(error) => {
                tracing::warn!("the program cannot send a message back: {}", printable(&error.to_string()));
                request.is_from_java().then(|| requests::refusal(error))
            }
        }
    }

    /// Tries until all are sent.
    pub(in crate::gateway) async fn run_again(self: Arc<Self>, group: String, messages: Vec<(i64, Message)>) {
        for (handle, message) in messages {
            let id = printable(message.id());
            tracing::warn!(%id, "it was acked just before its listener's client ended, so it will run again");
            let request = Command::new(code::SEND_BACK).with("group", &group).with("offset", handle);
            let request = request.with("originMsgId", message.id()).with("originTopic", message.topic());
            let request =
                request.with("delayLevel", 1).with("maxReconsumeTimes", i32::MAX).with("unitMode", false);
            let subject = format!("sending back {id:.100}");
            let records = lock(&self.records).get(&(group.clone(), message.topic().to_owned())).cloned();
            let attempt = async || {
                if let Some(records) = &records {
                    records.erase(&message).await?;
                }
                self.send_back(request.clone()).await
            };
            while let Err(error) = attempt().await {
                self.problems.report(&subject, error);
                tokio::time::sleep(RETRY).await;
            }
            self.problems.clear(&subject);
        }
    }

    async fn send_back(&self, request: Command) -> Result<()> {
        let handle: i64 = request.field("offset")?;
        let retry_topic = format!("{RETRY_PREFIX}{}", request.text("group").unwrap_or_default());
        // A new group's retry topic has no route for a moment.
        for topic in [&retry_topic, request.text("originTopic").unwrap_or(&retry_topic)] {
            let mut shares = self.name_servers.route(topic).await?.unwrap_or_default();
            shares.retain(|share| mark(&share.broker) == handle >> POSITION_BITS);
            if let [share] = &shares[..]
                && let Some(address) = share.address.clone()
            {
                let request = request.clone().with("offset", handle & ((1 << POSITION_BITS) - 1));
                let master = Master { name: share.broker.clone(), address };
                return Ok(self.brokers.ask(&master, request).await?.success().map(drop)?);
            }
        }
        Err(Error::failed("no route tells which master has it"))
    }
}
