//! A POST for each message, with CloudEvents binary-mode headers.

mod endpoint;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::Value;

use super::Attempt;
use crate::config::{self, Url};
use crate::error::{Context, Error, Result};
use crate::http::{MAX_ANSWER_BYTES, connect};
use crate::message::{Message, Outcome};
use crate::text::rfc3339;
use endpoint::{Endpoint, Fault};

/// What the CloudEvents HTTP binding escapes, beside all that is not ASCII.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');

pub(crate) struct Http {
    endpoint: Endpoint,
    headers: HeaderMap,
    dead_on: Vec<u16>,
    ack_when: BTreeMap<String, String>,
}

macro_rules! named {
    ($($name:literal: $value:expr),* $(,)?) => { [$((const { HeaderName::from_static($name) }, $value)),*] };
}

impl Http {
    pub(super) fn new(url: &Url, config: &config::Handler) -> Result<Self> {
        let endpoint = Endpoint::new(url)?;
        let mut headers = endpoint.headers.clone();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
        headers.insert("ce-specversion", HeaderValue::from_static("1.0"));
        headers.extend(config.header_map()?);
        Ok(Self { endpoint, headers, dead_on: config.dead_on.clone(), ack_when: config.ack_when.clone() })
    }

    pub(super) async fn probe(&self) -> Result<()> {
        connect(&self.endpoint.url.address()).await
    }

    pub(super) fn close(&self) {
        self.endpoint.close();
    }

    pub(super) async fn post(&self, message: &Message) -> Attempt {
        let error =
            match self.endpoint.post(self.headers_for(message), message.content.body.clone().into()).await {
                Ok((status, answer)) => return Attempt::Done(self.judge(status, &answer)),
                Err(Fault::Unreachable(error)) => return Attempt::Unreachable(error.to_string()),
                Err(Fault::Broken(error)) => error,
            };
        // A dying service drops its connections a moment before it stops listening.
        tokio::time::sleep(Duration::from_millis(50)).await;
        match self.probe().await {
            Ok(()) => Attempt::Done(Outcome::retry(error)),
            Err(down) => Attempt::Unreachable(down.to_string()),
        }
    }

    fn headers_for(&self, message: &Message) -> HeaderMap {
        let properties = Some(&message.content.properties).filter(|all| !all.is_empty());
        let mut headers = HeaderMap::with_capacity(self.headers.len() + 9);
        for (name, value) in named! {
            "ce-id": message.id(),
            "ce-source": &["/topics/", message.topic()].concat(),
            "ce-type": message.tag().unwrap_or(message.topic()),
            "ce-time": &rfc3339(message.sent_at()),
            "ce-topic": message.topic(),
            "ce-tag": message.tag().unwrap_or_default(),
            "ce-keys": &message.content.keys.join(" "),
            "ce-attempt": &message.attempt().to_string(),
            "ce-properties": &properties.map(|all| serde_json::json!(all).to_string()).unwrap_or_default(),
        } {
            // Once it is escaped, any text is a valid value.
            if !value.is_empty()
                && let Ok(value) = Cow::from(utf8_percent_encode(value, ESCAPED)).parse()
            {
                headers.insert(name, value);
            }
        }
        self.headers.iter().for_each(|(name, value)| drop(headers.insert(name, value.clone())));
        headers
    }

    fn judge(&self, status: StatusCode, answer: &[u8]) -> Outcome {
        if status.is_success() {
            self.check_answer(answer).map_or_else(Outcome::retry, |()| Outcome::Ack)
        } else if self.dead_on.contains(&status.as_u16()) {
            Outcome::dead(format_args!("HTTP {status}"))
        } else {
            Outcome::retry(format_args!("HTTP {status}"))
        }
    }

    fn check_answer(&self, answer: &[u8]) -> Result<()> {
        if self.ack_when.is_empty() {
            return Ok(());
        }
        if answer.len() > MAX_ANSWER_BYTES {
            return Err(Error::failed("`ack_when` cannot read an answer of more than 1 MiB"));
        }
        let answer: Value = serde_json::from_slice(crate::text::without_bom(answer))
            .context("`ack_when` needs an answer in JSON")?;
        for (pointer, wanted) in &self.ack_when {
            let found = match answer.pointer(pointer) {
                Some(Value::String(text)) => text.clone(),
                Some(other) => other.to_string(),
                None => return Err(Error::failed(format!("the answer has no {pointer}"))),
            };
            if found != *wanted {
                return Err(Error::failed(format!("the answer's {pointer} is {found:.100}")));
            }
        }
        Ok(())
    }
}
