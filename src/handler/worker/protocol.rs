//! The JSON lines that pass between mqrun and a worker.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::config::HumanDuration;
use crate::json;
use crate::message::{Fields, Message, Outcome};

pub(super) const READY_LINE: &str = r#"{"ready": true}"#;
pub(super) const MAX_LINE_BYTES: usize = 1 << 20;

#[derive(Serialize)]
struct Delivery<'a> {
    delivery: u64,
    #[serde(flatten)]
    fields: Fields<'a>,
}

pub(super) fn write_delivery(
    out: &mut impl std::io::Write,
    delivery: u64,
    message: &Message,
) -> std::io::Result<()> {
    serde_json::to_writer(&mut *out, &Delivery { delivery, fields: message.fields() })?;
    out.write_all(b"\n")
}

#[derive(Debug, PartialEq)]
pub(super) enum Said {
    Ready,
    Answer(u64, Outcome),
    /// Meant as an answer, but wrong in this way.
    Malformed(&'static str),
    /// Anything else is the worker's own output.
    Chatter,
}

/// Each value is read on its own, so that an error's text cannot spoil the outcome.
#[derive(Deserialize)]
struct Line<'a> {
    #[serde(borrow)]
    ready: Option<&'a RawValue>,
    delivery: Option<&'a RawValue>,
    outcome: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
    delay: Option<&'a RawValue>,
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
    let error =
        || line.error.map_or("no reason given".into(), |error| crate::text::lossy(&json::plain(error)));
    let outcome = match line.outcome.map(|outcome| json::plain(outcome).to_ascii_lowercase()).as_deref() {
        Some("ack") => Outcome::Ack,
        Some("dead") => Outcome::Dead { error: error() },
        Some("retry") => {
            match line.delay.map(|delay| json::plain(delay).parse::<HumanDuration>()).transpose() {
                Ok(delay) => Outcome::Retry { error: error(), delay: delay.map(|delay| delay.0) },
                Err(why) => Outcome::retry(format_args!("{} (its `delay` was ignored: {why})", error())),
            }
        }
        _ => return Said::Malformed("`outcome` must be ack, retry or dead"),
    };
    Said::Answer(delivery, outcome)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_a_whole_answer_settles_anything() {
        assert_eq!(read(b"\xEF\xBB\xBF{\"ready\":true}"), Said::Ready);
        assert_eq!(
            read(br#"{"delivery": 7, "outcome": "ACK", "error": null}"#),
            Said::Answer(7, Outcome::Ack)
        );
        let retry = Outcome::Retry { error: "down".into(), delay: Some(Duration::from_secs(30)) };
        assert_eq!(
            read(br#"{"delivery":1,"outcome":"retry","error":"down","delay":"30s"}"#),
            Said::Answer(1, retry)
        );
        for line in [
            r#"{"delivery": 7}"#,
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
            matches!(said, Said::Answer(1, Outcome::Retry { error, delay: None }) if error.contains("unit"))
        );
    }
}
