//! Outcomes and follow-ups, as workers and HTTP services write them in JSON.

use std::collections::BTreeMap;

use base64::Engine;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::Attempt;
use crate::config::HumanDuration;
use crate::json;
use crate::message::{FollowUp, Message, Outcome, Outgoing};

/// Each value is read on its own, so that an error's text cannot spoil the outcome.
#[derive(Deserialize)]
pub(super) struct Answer<'a> {
    #[serde(borrow)]
    pub outcome: Option<&'a RawValue>,
    pub error: Option<&'a RawValue>,
    pub delay: Option<&'a RawValue>,
    pub send: Option<&'a RawValue>,
}

/// All that was said about one delivery.
#[derive(Debug)]
pub(super) struct Reply {
    pub attempt: Attempt,
    /// By message.
    follow_ups: Vec<Vec<FollowUp>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct Send<'a> {
    topic: String,
    body: Option<String>,
    body_base64: Option<String>,
    broker: Option<String>,
    tag: Option<String>,
    #[serde(borrow)]
    key: Option<&'a RawValue>,
    keys: Option<Vec<&'a RawValue>>,
    properties: Option<BTreeMap<String, &'a RawValue>>,
    delay: Option<&'a RawValue>,
    exchange: Option<String>,
    routing_key: Option<String>,
}

impl Answer<'_> {
    pub fn read(&self) -> Result<Outcome, &'static str> {
        let error =
            || self.error.map_or("no reason given".into(), |error| crate::text::lossy(&json::plain(error)));
        Ok(match self.outcome.map(|outcome| json::plain(outcome).to_ascii_lowercase()).as_deref() {
            Some("ack") => Outcome::Ack,
            Some("dead") => Outcome::Dead { error: error() },
            Some("retry") => {
                match self.delay.map(|delay| json::plain(delay).parse::<HumanDuration>()).transpose() {
                    Ok(delay) => Outcome::Retry { error: error(), delay: delay.map(|delay| delay.0) },
                    Err(why) => Outcome::retry(format_args!("{} (its `delay` was ignored: {why})", error())),
                }
            }
            _ => return Err("`outcome` must be ack, retry or dead"),
        })
    }

    fn follow_ups(&self, outcome: &Outcome) -> Result<Vec<FollowUp>, String> {
        let Some(send) = self.send else { return Ok(Vec::new()) };
        let all: Vec<&RawValue> = serde_json::from_str(send.get()).map_err(|_| "`send` must be a list")?;
        if !all.is_empty() && *outcome != Outcome::Ack {
            return Err("`send` goes only with an ack".into());
        }
        let read = |(index, one): (usize, &RawValue)| {
            let send = serde_json::from_str::<Send>(one.get()).map_err(|error| error.to_string());
            send.and_then(Send::read).map_err(|why| format!("`send[{index}]`: {why:.300}"))
        };
        all.into_iter().enumerate().map(read).collect()
    }
}

impl Send<'_> {
    fn read(self) -> Result<FollowUp, String> {
        let body = match (self.body, self.body_base64) {
            (Some(text), None) => text.into_bytes(),
            (None, Some(encoded)) => base64::prelude::BASE64_STANDARD
                .decode(encoded)
                .map_err(|error| format!("`body_base64`: {error}"))?,
            _ => return Err("give exactly one of `body` and `body_base64`".into()),
        };
        let mut message = Outgoing::new(self.topic, body);
        if let Some(delay) = self.delay {
            message.delay =
                json::plain(delay).parse::<HumanDuration>().map_err(|why| format!("`delay`: {why}"))?.0;
        }
        message.exchange = self.exchange;
        message.routing_key = self.routing_key;
        message.content.tag = self.tag;
        for key in self.key.into_iter().chain(self.keys.unwrap_or_default()) {
            message = message.key(scalar(key).ok_or("a key must be text or a number")?);
        }
        for (name, value) in self.properties.unwrap_or_default() {
            message = message.property(name, scalar(value).ok_or("a property must be text or a number")?);
        }
        Ok(FollowUp { broker: self.broker, message })
    }
}

fn scalar(value: &RawValue) -> Option<String> {
    (!value.get().starts_with(['[', '{', 'n'])).then(|| json::plain(value).into())
}

impl Reply {
    /// A malformed answer acks nothing.
    pub fn malformed(why: impl std::fmt::Display) -> Self {
        let outcome = Outcome::retry(format_args!("its answer is malformed: {why}"));
        Self { attempt: Attempt::Done(outcome), follow_ups: Vec::new() }
    }

    /// One outcome for all the messages.
    pub fn of_one(answer: &Answer, outcome: Outcome) -> Self {
        match answer.follow_ups(&outcome) {
            Ok(own) if own.is_empty() => Self { attempt: Attempt::Done(outcome), follow_ups: Vec::new() },
            Ok(own) => Self { attempt: Attempt::Done(outcome), follow_ups: vec![own] },
            Err(why) => Self::malformed(why),
        }
    }

    /// The value of `outcomes`.
    pub fn of_each(outcomes: &RawValue) -> Self {
        let Ok(answers) = serde_json::from_str::<Vec<Answer<'_>>>(outcomes.get()) else {
            return Self::malformed(r#"`outcomes` must be a list of objects such as {"outcome": "ack"}"#);
        };
        let read = |answer: &Answer| {
            let outcome = answer.read()?;
            answer.follow_ups(&outcome).map(|own| (outcome, own))
        };
        match answers.iter().map(read).collect() {
            Ok((outcomes, follow_ups)) => Self { attempt: Attempt::Each(outcomes), follow_ups },
            Err(why) => Self::malformed(why),
        }
    }

    /// Gives the messages their follow-ups. `written` is the answer as it came.
    pub fn apply(self, messages: &[Message], is_batch: bool, written: &[u8]) -> Attempt {
        if self.follow_ups.iter().all(Vec::is_empty) {
            return self.attempt;
        }
        if str::from_utf8(written).is_err() {
            return Self::malformed("with `send` it must be UTF-8; give other bytes as `body_base64`")
                .attempt;
        }
        // A follow-up's id derives from its message's, and a batch has other messages when it runs again.
        if is_batch && matches!(self.attempt, Attempt::Done(_)) {
            return Self::malformed("for a batch, `send` belongs in each of `outcomes`").attempt;
        }
        for (message, own) in messages.iter().zip(self.follow_ups) {
            own.into_iter().for_each(|follow_up| message.content.follow_ups.push(follow_up));
        }
        self.attempt
    }
}
