//! A POST for each message, with CloudEvents binary-mode headers.

use std::collections::BTreeMap;
use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use serde_json::Value;

use super::Attempt;
use crate::config::{self, Url};
use crate::error::{Context, Error, Result, causes};
use crate::http::{self, MAX_ANSWER_BYTES, connect};
use crate::message::{Message, Outcome};
use crate::text::rfc3339;

/// What the CloudEvents HTTP binding escapes, beside all that is not ASCII.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');

pub(crate) struct Http {
    client: reqwest::Client,
    url: Url,
    headers: HeaderMap,
    dead_on: Vec<u16>,
    ack_when: BTreeMap<String, String>,
}

impl Http {
    pub(super) fn new(url: &Url, config: &config::Handler) -> Result<Self> {
        let mut headers = config.header_map()?;
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/octet-stream"));
        let (dead_on, ack_when) = (config.dead_on.clone(), config.ack_when.clone());
        Ok(Self { client: http::client(url)?, url: url.clone(), headers, dead_on, ack_when })
    }

    pub(super) async fn probe(&self) -> Result<()> {
        connect(&self.url.address()).await
    }

    pub(super) async fn post(&self, message: &Message) -> Attempt {
        let error = match self.exchange(message).await {
            Ok(outcome) => return Attempt::Done(outcome),
            Err(error) => error.without_url(),
        };
        if error.is_connect() {
            return Attempt::Unreachable(format!(
                "cannot connect to {}: {}",
                self.url.address(),
                causes(&error)
            ));
        }
        // A dying service drops its connections a moment before it stops listening.
        tokio::time::sleep(Duration::from_millis(50)).await;
        match self.probe().await {
            Ok(()) => Attempt::Done(Outcome::retry(causes(&error))),
            Err(down) => Attempt::Unreachable(down.to_string()),
        }
    }

    async fn exchange(&self, message: &Message) -> reqwest::Result<Outcome> {
        let content = &message.content;
        let properties = Some(&content.properties).filter(|all| !all.is_empty());
        let mut request = self.client.post(self.url.0.clone()).body(content.body.clone());
        for (name, value) in [
            ("ce-specversion", "1.0"),
            ("ce-id", message.id()),
            ("ce-source", &format!("/topics/{}", message.topic())),
            ("ce-type", message.tag().unwrap_or(message.topic())),
            ("ce-time", &rfc3339(message.sent_at())),
            ("ce-topic", message.topic()),
            ("ce-tag", message.tag().unwrap_or_default()),
            ("ce-keys", &content.keys.join(" ")),
            ("ce-attempt", &message.attempt().to_string()),
            ("ce-properties", &properties.map(|all| serde_json::json!(all).to_string()).unwrap_or_default()),
        ] {
            if !value.is_empty() {
                request = request.header(name, utf8_percent_encode(value, ESCAPED).to_string());
            }
        }
        let mut response = request.headers(self.headers.clone()).send().await?;
        // Read even when unused, so that the connection can be kept.
        let answer = http::body(&mut response, MAX_ANSWER_BYTES).await?;
        // Lets the connection return to the pool before the next request looks there.
        tokio::task::yield_now().await;
        let status = response.status();
        Ok(if status.is_success() {
            self.check_answer(&answer).map_or_else(Outcome::retry, |()| Outcome::Ack)
        } else if self.dead_on.contains(&status.as_u16()) {
            Outcome::dead(format_args!("HTTP {status}"))
        } else {
            Outcome::retry(format_args!("HTTP {status}"))
        })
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
