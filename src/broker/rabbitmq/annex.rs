//! The queues in which retries wait and dead letters stay.

use std::time::Duration;

use lapin::Channel;
use lapin::options::QueueDeclareOptions;
use lapin::types::AMQPValue;

use super::link::{table, text};

/// A queue that mqrun keeps beside a user's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Annex {
    /// Its messages go on to the queue after this long. They expire only at the head, so each delay has its own.
    Wait(String, Duration),
    Dead(String),
}

impl Annex {
    /// Rounds up, so that few queues are needed: to a tenth of a second, and from ten seconds, minutes
    /// or hours to a whole one.
    pub fn wait(queue: &str, delay: Duration) -> Self {
        let millis = delay.as_millis().max(1) as u64;
        let unit = [3_600_000, 60_000, 1000]
            .into_iter()
            .find(|unit| millis >= 10 * unit || millis.is_multiple_of(*unit));
        Self::Wait(queue.into(), Duration::from_millis(millis.next_multiple_of(unit.unwrap_or(100))))
    }

    pub fn name(&self) -> String {
        match self {
            Self::Wait(queue, delay) => format!("{queue}.wait.{}", delay.as_millis()),
            Self::Dead(queue) => format!("{queue}.dead"),
        }
    }

    /// Users keep these queues across releases, and the broker refuses to declare one with other arguments.
    pub async fn declare(&self, channel: &Channel) -> lapin::Result<lapin::Queue> {
        let quorum = ("x-queue-type", text("quorum"));
        let arguments = match self {
            // Any other way back can lose the message.
            Self::Wait(queue, delay) => table([
                quorum,
                ("x-message-ttl", AMQPValue::LongLongInt(delay.as_millis() as i64)),
                ("x-dead-letter-exchange", text("")),
                ("x-dead-letter-routing-key", text(queue)),
                ("x-dead-letter-strategy", text("at-least-once")),
                ("x-overflow", text("reject-publish")),
            ]),
            // From 4.0 a message that has been looked at 20 times would be dropped.
            Self::Dead(_) => table([quorum, ("x-delivery-limit", AMQPValue::LongInt(i32::MAX))]),
        };
        channel.queue_declare(self.name().into(), QueueDeclareOptions::durable(), arguments).await
    }
}
