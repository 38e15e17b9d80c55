//! The JSON lines that pass between mqrun and a worker.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::handler::Attempt;
use crate::handler::answer::{Answer, read_each};
use crate::json;
use crate::message::{Fields, Message};

pub(super) const READY_LINE: &str = r#"{"ready": true}"#;
pub(super) const MAX_LINE_BYTES: usize = 1 << 20;

#[derive(Serialize)]
struct Delivery<'a> {
    delivery: u64,
    #[serde(flatten)]
    fields: Fields<'a>,
}

#[derive(Serialize)]
struct BatchDelivery<'a> {
    delivery: u64,
    messages: Vec<Fields<'a>>,
}

/// What one line gives a worker.
pub(super) enum Work {
    One(Message),
    Batch(Vec<Message>),
}

pub(super) fn write_delivery(
    out: &mut impl std::io::Write,
    delivery: u64,
    work: &Work,
) -> std::io::Result<()> {
    match work {
        Work::One(message) => {
            serde_json::to_writer(&mut *out, &Delivery { delivery, fields: message.fields() })?
        }
        Work::Batch(messages) => {
            let messages = messages.iter().map(Message::fields).collect();
            serde_json::to_writer(&mut *out, &BatchDelivery { delivery, messages })?
        }
    }
    out.write_all(b"\n")
}

#[derive(Debug, PartialEq)]
pub(super) enum Said {
    Ready,
    Answer(u64, Attempt),
    /// Meant as an answer, but wrong in this way.
    Malformed(&'static str),
    /// Anything else is the worker's own output.
    Chatter,
}

#[derive(Deserialize)]
struct Line<'a> {
    #[serde(borrow)]
    ready: Option<&'a RawValue>,
    delivery: Option<&'a RawValue>,
    outcome: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
    delay: Option<&'a RawValue>,
    outcomes: Option<&'a RawValue>,
}

pub(super) fn read(line: &[u8]) -> Said {
    let text = json::text(line);
    let is_object = text.trim_start().starts_with('{');
    let Some(line) = serde_json::from_str::<Line>(&text).ok().filter(|_| is_object) else {
        return Said::Chatter;
    };
    let Some(delivery) = line.delivery else {
        return if line.ready.map(RawValue::get) == Some("true") { Said::Ready } else { Said::Chatter };
    };
    let Ok(delivery) = delivery.get().parse() else {
        return Said::Malformed("`delivery` must be the number it was given");
    };
    let attempt = match line.outcomes {
        // An `outcome` for all must not hide a failure in `outcomes`.
        Some(outcomes) if line.outcome.is_none() || read_each(outcomes).is_ok_and(|all| !all.is_empty()) => {
            read_each(outcomes).map(Attempt::Each)
        }
        _ => Answer { outcome: line.outcome, error: line.error, delay: line.delay }.read().map(Attempt::Done),
    };
    attempt.map_or_else(Said::Malformed, |attempt| Said::Answer(delivery, attempt))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::message::Outcome;

    #[test]
    fn only_a_whole_answer_settles_anything() {
        assert_eq!(read(b"\xEF\xBB\xBF{\"ready\":true}"), Said::Ready);
        assert_eq!(
            read(br#"{"delivery": 7, "outcome": "ACK", "error": null}"#),
            Said::Answer(7, Attempt::Done(Outcome::Ack))
        );
        let retry = Outcome::Retry { error: "down".into(), delay: Some(Duration::from_secs(30)) };
        assert_eq!(
            read(br#"{"delivery":1,"outcome":"retry","error":"down","delay":"30s"}"#),
            Said::Answer(1, Attempt::Done(retry))
        );
        for line in [
            r#"{"delivery": 7}"#,
            r#"{"delivery": 7, "outcomes": ["ack"]}"#,
            r#"{"delivery": 7, "outcomes": [{"outcome": "ack"}, {}]}"#,
            r#"{"delivery": 7, "outcome": "ok"}"#,
            r#"{"delivery": -1, "outcome": "ack"}"#,
        ] {
            assert!(matches!(read(line.as_bytes()), Said::Malformed(_)), "{line}");
        }
        for line in ["", "hello", "[7]", r#"{"ready": false}"#, r#"x{"delivery": 7, "outcome": "ack"}"#] {
            assert_eq!(read(line.as_bytes()), Said::Chatter, "{line}");
        }
    }

    #[test]
    fn a_delay_without_a_unit_still_retries_and_says_why() {
        let said = read(br#"{"delivery": 1, "outcome": "retry", "delay": 30}"#);
        assert!(
            matches!(said, Said::Answer(1, Attempt::Done(Outcome::Retry { error, delay: None })) if error.contains("unit"))
        );
    }
}
