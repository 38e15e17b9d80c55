//! A POST for each message, with CloudEvents binary-mode headers, or for each batch, with a JSON array.

mod endpoint;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio_util::sync::CancellationToken;

use super::answer::Reply;
use super::{Attempt, Handler, unless};
use crate::config;
use crate::error::{Context, Error, Result};
use crate::http::{MAX_ANSWER_BYTES, connect};
use crate::json;
use crate::message::{Content, Message, Outcome};
use crate::pace::fitting;
use crate::text::{lossy, printable, rfc3339};
use endpoint::{Answer, Endpoint, Fault};

/// What the CloudEvents HTTP binding escapes, beside all that is not ASCII.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');

/// Most servers take 8 KiB, for the request line and all headers together or for each one.
const USUAL_HEADER_BYTES: usize = 7500;

pub(crate) struct Http {
    endpoint: Endpoint,
    headers: HeaderMap,
    dead_on: Vec<u16>,
    ack_when: Option<BTreeMap<String, config::Scalar>>,
    is_batched: bool,
}

macro_rules! named {
    ($($name:literal: $value:expr),* $(,)?) => { [$((const { HeaderName::from_static($name) }, $value)),*] };
}

impl Handler for Http {
    fn attempt<'a>(
        &'a self,
        _: usize,
        messages: &'a [Message],
        interrupt: &'a CancellationToken,
    ) -> BoxFuture<'a, Attempt> {
        unless(interrupt, self.post(messages)).boxed()
    }

    fn probe(&self) -> BoxFuture<'_, Result<()>> {
        async { connect(&self.endpoint.url.address()).await }.boxed()
    }

    fn close(&self) -> BoxFuture<'_, Result<()>> {
        self.endpoint.close();
        std::future::ready(Ok(())).boxed()
    }
}

impl Http {
    pub fn new(config: &config::Http, is_batched: bool) -> Result<Self> {
        let endpoint = Endpoint::new(&config.url)?;
        let mut headers = endpoint.headers.clone();
        if is_batched {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        } else {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
            headers.insert("ce-specversion", HeaderValue::from_static("1.0"));
        }
        headers.extend(config.headers.clone());
        Ok(Self {
            endpoint,
            headers,
            dead_on: config.dead_on.clone(),
            ack_when: config.ack_when.clone(),
            is_batched,
        })
    }

    async fn post(&self, messages: &[Message]) -> Attempt {
        let answer =
            if self.is_batched { self.post_batch(messages).await } else { self.post_one(&messages[0]).await };
        let error = match answer {
            Ok(answer) => return self.judge(&answer, messages),
            Err(Fault::Unreachable(error)) => return Attempt::Done(Outcome::unreachable(error)),
            Err(Fault::Broken(error)) => error,
        };
        // A dying service drops its connections a moment before it stops listening.
        tokio::time::sleep(Duration::from_millis(50)).await;
        match self.probe().await {
            Ok(()) => Attempt::Crashed { error: error.to_string(), is_down: false },
            Err(down) => Attempt::Crashed { error: format!("{error}, and then: {down}"), is_down: true },
        }
    }

    async fn post_batch(&self, messages: &[Message]) -> Result<Answer, Fault> {
        let fields: Vec<_> = messages.iter().map(Message::fields).collect();
        let body = serde_json::to_vec(&fields).context("cannot encode a batch").map_err(Fault::Broken)?;
        drop(fields);
        self.endpoint.post(self.headers.clone(), body.into()).await
    }

    async fn post_one(&self, message: &Message) -> Result<Answer, Fault> {
        let (headers, body) = (self.headers_for(message), || message.content.body.clone().into());
        let is_large = size(&headers) > USUAL_HEADER_BYTES;
        let mut answer = self.endpoint.post(headers, body()).await;
        // Some servers say so with 400, or by closing the connection.
        let is_refused = match &answer {
            Ok(answer) => matches!(answer.status.as_u16(), 400 | 413 | 431),
            Err(fault) => matches!(fault, Fault::Broken(_)),
        };
        if is_large
            && is_refused
            && let Some(headers) = self.fewer_headers_for(message)
        {
            answer = self.endpoint.post(headers, body()).await;
        }
        answer
    }

    /// Leaves out the largest properties, then the keys, until the rest fits. None if that does not help.
    fn fewer_headers_for(&self, message: &Message) -> Option<HeaderMap> {
        let mut content = (*message.content).clone();
        let mut by_size: Vec<_> = std::mem::take(content.properties_mut()).into_iter().collect();
        by_size.sort_by_cached_key(property_size);
        let room = |content: &Content| {
            USUAL_HEADER_BYTES.checked_sub(size(&self.headers_for(&Message::new(content.clone(), 1))))
        };
        let mut omitted = by_size.len();
        if room(&content).is_none() {
            omitted += std::mem::take(&mut content.keys).len();
        }
        by_size.truncate(fitting(by_size.iter().map(property_size), room(&content)?));
        omitted -= by_size.len();
        content.properties_mut().extend(by_size);
        let mut headers = self.headers_for(&Message::new(content, message.attempt()));
        headers.insert("ce-omitted", omitted.into());
        tracing::warn!(id = %printable(message.id()), "the service refused its headers, so {omitted} properties or keys are left out");
        Some(headers)
    }

    fn headers_for(&self, message: &Message) -> HeaderMap {
        // CloudEvents needs an id, and takes two events with the same one for duplicates.
        let made_up = message.id().is_empty().then(|| uuid::Uuid::new_v4().to_string());
        let properties = Some(message.content.properties()).filter(|all| !all.is_empty());
        let mut headers = HeaderMap::with_capacity(self.headers.len() + 9);
        for (name, value) in named! {
            "ce-id": made_up.as_deref().unwrap_or(message.id()),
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
        for (name, value) in crate::trace::context(message) {
            headers.extend(value.parse::<HeaderValue>().map(|value| (HeaderName::from_static(name), value)));
        }
        self.headers.iter().for_each(|(name, value)| drop(headers.insert(name, value.clone())));
        headers
    }

    fn judge(&self, Answer { status, retry_after, body }: &Answer, messages: &[Message]) -> Attempt {
        Attempt::Done(if status.is_success() {
            match self.check_answer(body).and_then(|()| self.outcomes_in(body)) {
                Ok(Some(reply)) => return reply.apply(messages, true, body),
                Ok(None) => Outcome::Ack,
                Err(error) => Outcome::retry(error),
            }
        } else if self.dead_on.contains(&status.as_u16()) {
            Outcome::dead(format_args!("HTTP {status}"))
        } else {
            Outcome::Retry { error: format!("HTTP {status}"), delay: retry_after.as_ref().and_then(wait) }
        })
    }

    /// An answer that may hold failures which cannot be read must not pass for an ack.
    fn outcomes_in(&self, answer: &[u8]) -> Result<Option<Reply>> {
        if !self.is_batched {
            return Ok(None);
        }
        if answer.len() > MAX_ANSWER_BYTES {
            return Err(Error::failed("the answer to a batch may have 1 MiB at most"));
        }
        let text = json::text(answer);
        if !text.contains("\"outcomes\"") {
            return Ok(None);
        }
        let whole = serde_json::from_str(&text).context("the answer has `outcomes`, and is not JSON")?;
        let misplaced = || Error::failed("`outcomes` must be at the top level of the answer");
        let outcomes = json::find(whole, &["outcomes".into()]).ok_or_else(misplaced)?;
        Ok((outcomes.get() != "null").then(|| Reply::of_each(outcomes)))
    }

    fn check_answer(&self, answer: &[u8]) -> Result<()> {
        let Some(conditions) = &self.ack_when else { return check_envelope(answer) };
        if conditions.is_empty() {
            return Ok(());
        }
        if answer.len() > MAX_ANSWER_BYTES {
            return Err(Error::failed("`ack_when` cannot read an answer of more than 1 MiB"));
        }
        let text = json::text(answer);
        let answer = serde_json::from_str(&text).context("`ack_when` needs an answer in JSON")?;
        for (pointer, wanted) in conditions {
            let missing = || Error::failed(format!("the answer has no {pointer}"));
            let raw = json::find(answer, &json::steps(pointer)).ok_or_else(missing)?;
            let found = match serde_json::from_str(raw.get()) {
                Ok(Value::String(_)) | Err(_) => json::plain(raw),
                Ok(other) => other.to_string().into(),
            };
            if found != wanted.0 {
                return Err(Error::failed(format!("the answer's {pointer} is {:.100}", lossy(&found))));
            }
        }
        Ok(())
    }
}

/// Many services answer 200, and put their failure inside.
fn check_envelope(answer: &[u8]) -> Result<()> {
    let text = json::text(answer);
    let fields = match serde_json::from_str::<BTreeMap<String, &RawValue>>(&text) {
        Ok(fields) => fields,
        // A byte of another encoding can be that of a backslash, and so hide a failure.
        Err(error)
            if text.starts_with('{')
                && answer.len() <= MAX_ANSWER_BYTES
                && str::from_utf8(answer).is_err() =>
        {
            return Err(error).context("the answer is not UTF-8, and cannot be read");
        }
        Err(_) => return Ok(()),
    };
    for (name, value) in fields {
        let value = json::plain(value);
        let is_failure = match name.to_ascii_lowercase().as_str() {
            "success" | "ok" => value.eq_ignore_ascii_case("false"),
            "code" => value.parse().is_ok_and(|code: u16| (400..600).contains(&code)),
            _ => false,
        };
        if is_failure {
            return Err(Error::failed(format!(
                "the answer's /{name} is {value}; if that is a success, give `ack_when`"
            )));
        }
    }
    Ok(())
}

fn size(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len() + ": \r\n".len()).sum()
}

/// What it adds to `ce-properties`.
fn property_size(property: &(String, String)) -> usize {
    utf8_percent_encode(&serde_json::json!(property).to_string(), ESCAPED).map(str::len).sum()
}

/// `Retry-After` has seconds or a date. It is at least a second, so that retries are not spent at once.
fn wait(retry_after: &HeaderValue) -> Option<Duration> {
    let text = retry_after.to_str().ok()?.trim();
    let wait = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => {
            let until = SystemTime::from(chrono::DateTime::parse_from_rfc2822(text).ok()?);
            until.duration_since(SystemTime::now()).unwrap_or_default()
        }
    };
    Some(wait.max(Duration::from_secs(1)))
}
