//! The JSON lines that pass between mqrun and a worker.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tracing::Level;

use crate::handler::Attempt;
use crate::handler::answer::{Answer, Reply};
use crate::json;
use crate::message::{Fields, Message, Outcome};

pub(super) const READY_LINE: &str = r#"{"ready": true}"#;
pub(super) const MAX_LINE_BYTES: usize = 16 << 20;
const NOT_UTF8: &str = "the line is not UTF-8";
const TOO_LONG: &str = "the line is longer than 16 MiB";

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

impl Work {
    pub fn messages(&self) -> &[Message] {
        match self {
            Self::One(message) => std::slice::from_ref(message),
            Self::Batch(messages) => messages,
        }
    }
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

pub(super) fn cancel_line(delivery: u64) -> String {
    format!("{{\"cancel\":{delivery}}}\n")
}

pub(super) fn draining_line(is_draining: bool) -> String {
    format!("{{\"draining\":{is_draining}}}\n")
}

/// The kinds of line that a worker has asked for, beside deliveries.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Accepts {
    pub cancel: bool,
    pub drain: bool,
}

#[derive(Debug)]
pub(super) enum Said {
    Ready(Accepts),
    Answer(u64, Reply),
    Log(LogEvent),
    /// Meant as an answer, but wrong in this way.
    Malformed(&'static str),
    /// Anything else is the worker's own output.
    Chatter,
}

#[derive(Debug)]
pub(super) struct LogEvent {
    pub delivery: u64,
    /// Which message of a batch.
    pub index: usize,
    pub level: Level,
    pub text: String,
}

#[derive(Deserialize)]
struct Line<'a> {
    #[serde(borrow)]
    ready: Option<&'a RawValue>,
    accepts: Option<&'a RawValue>,
    delivery: Option<&'a RawValue>,
    outcome: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
    delay: Option<&'a RawValue>,
    send: Option<&'a RawValue>,
    outcomes: Option<&'a RawValue>,
    log: Option<&'a RawValue>,
    level: Option<&'a RawValue>,
    index: Option<&'a RawValue>,
}

pub(super) fn read(line: &[u8]) -> Said {
    let text = json::text(line);
    let is_object = text.trim_start().starts_with('{');
    let Some(line) = serde_json::from_str::<Line>(&text).ok().filter(|_| is_object) else {
        // A byte of another encoding can be that of a backslash.
        return str::from_utf8(line).err().and_then(|_| read_start(line, NOT_UTF8)).unwrap_or(Said::Chatter);
    };
    let Some(delivery) = line.delivery else {
        return if line.ready.map(RawValue::get) == Some("true") {
            Said::Ready(line.accepts())
        } else {
            Said::Chatter
        };
    };
    let Ok(delivery) = delivery.get().parse() else {
        return Said::Malformed("`delivery` must be the number it was given");
    };
    let answer = Answer { outcome: line.outcome, error: line.error, delay: line.delay, send: line.send };
    let is_empty =
        |list: &RawValue| serde_json::from_str::<Vec<&RawValue>>(list.get()).is_ok_and(|all| all.is_empty());
    let reply = match (line.outcomes, line.log) {
        (None, Some(log)) if line.outcome.is_none() => return Said::Log(line.log_event(delivery, log)),
        (Some(_), _) if line.send.is_some_and(|send| !is_empty(send)) => {
            Reply::malformed("`send` belongs in each of `outcomes`")
        }
        // An `outcome` for all must not hide a failure in `outcomes`.
        (Some(outcomes), _) if line.outcome.is_none() || !is_empty(outcomes) => Reply::of_each(outcomes),
        _ => match answer.read() {
            Ok(outcome) => Reply::of_one(&answer, outcome),
            Err(why) => return Said::Malformed(why),
        },
    };
    Said::Answer(delivery, reply)
}

/// The start of a line that is too long.
pub(super) fn read_cut(start: &[u8]) -> Said {
    read_start(start, TOO_LONG).unwrap_or(Said::Malformed(TOO_LONG))
}

/// For a line that cannot be read whole. If it shows itself to be an answer, that is a failure.
fn read_start(line: &[u8], why: &str) -> Option<Said> {
    static ANSWER: LazyLock<Option<regex::bytes::Regex>> = LazyLock::new(|| {
        regex::bytes::Regex::new(
            r#"^\s*\{\s*"delivery"\s*:\s*([0-9]+)\s*,\s*"(?:outcome("\s*:\s*"dead")?|send)"#,
        )
        .ok()
    });
    let found = ANSWER.as_ref()?.captures(line)?;
    let mut reply = Reply::malformed(why);
    if found.get(2).is_some() {
        reply.attempt = Attempt::Done(Outcome::dead(format_args!("its reason cannot be read, as {why}")));
    }
    Some(Said::Answer(str::from_utf8(&found[1]).ok()?.parse().ok()?, reply))
}

impl Line<'_> {
    /// A later mqrun may know more kinds, so unknown ones are passed over.
    fn accepts(&self) -> Accepts {
        let kinds: Vec<String> =
            self.accepts.and_then(|all| serde_json::from_str(all.get()).ok()).unwrap_or_default();
        let has = |wanted: &str| kinds.iter().any(|kind| kind.eq_ignore_ascii_case(wanted));
        Accepts { cancel: has("cancel"), drain: has("drain") }
    }

    fn log_event(&self, delivery: u64, log: &RawValue) -> LogEvent {
        let level = match self.level.map(|level| json::plain(level).to_ascii_lowercase()).as_deref() {
            Some("error" | "fatal" | "critical") => Level::ERROR,
            Some("warn" | "warning") => Level::WARN,
            Some("debug" | "trace") => Level::DEBUG,
            _ => Level::INFO,
        };
        let index = self.index.and_then(|index| index.get().parse().ok()).unwrap_or(0);
        LogEvent { delivery, index, level, text: crate::text::lossy(&json::plain(log)) }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::handler::Attempt;
    use crate::message::Outcome;

    fn outcome(line: &str) -> Outcome {
        match read(line.as_bytes()) {
            Said::Answer(7, Reply { attempt: Attempt::Done(outcome), .. }) => outcome,
            other => panic!("{line}: {other:?}"),
        }
    }

    #[test]
    fn only_a_whole_answer_settles_anything() {
        assert!(matches!(
            read(b"\xEF\xBB\xBF{\"ready\":true}"),
            Said::Ready(Accepts { cancel: false, drain: false })
        ));
        assert_eq!(
            outcome(r#"{"delivery": 7, "outcome": "ACK", "error": null, "log": "done"}"#),
            Outcome::Ack
        );
        let retry = Outcome::Retry { error: "down".into(), delay: Some(Duration::from_secs(30)) };
        assert_eq!(outcome(r#"{"delivery":7,"outcome":"retry","error":"down","delay":"30s"}"#), retry);
        for line in [
            r#"{"delivery": 7}"#,
            r#"{"delivery": 7, "outcome": "ok"}"#,
            r#"{"delivery": -1, "outcome": "ack"}"#,
        ] {
            assert!(matches!(read(line.as_bytes()), Said::Malformed(_)), "{line}");
        }
        for line in ["", "hello", "[7]", r#"{"ready": false}"#, r#"x{"delivery": 7, "outcome": "ack"}"#] {
            assert!(matches!(read(line.as_bytes()), Said::Chatter), "{line}");
        }
    }

    #[test]
    fn fuzz_a_workers_lines() {
        let samples = [
            r#"{"delivery": 7, "outcome": "retry", "error": "down", "delay": "30s"}"#,
            r#"{"delivery": 7, "outcome": "ack", "send": [{"topic": "t", "body_base64": "AA==", "keys": ["k"], "delay": "1s"}]}"#,
            r#"{"delivery": 7, "outcomes": [{"outcome": "ack"}, {"outcome": "dead"}]}"#,
            r#"{"delivery": 7, "log": "text", "level": "warn", "index": 1}"#,
            r#"{"ready": true, "accepts": ["cancel"]}"#,
        ];
        crate::fuzz::run(&samples.map(Into::into), |bytes| {
            assert!(!matches!(read_cut(bytes), Said::Answer(_, reply) if reply.attempt.acks(0, 1)));
            let said = read(bytes);
            if matches!(&said, Said::Answer(_, reply) if reply.attempt.acks(0, 1) || reply.attempt.acks(0, 2))
            {
                let line = json::text(bytes);
                assert!(
                    serde_json::from_str::<&RawValue>(&line).is_ok()
                        && line.to_lowercase().contains(r#""ack""#)
                );
            }
            !matches!(said, Said::Chatter | Said::Malformed(_))
        });
    }

    #[test]
    fn malformed_outcomes_and_sends_fail_the_attempt_with_the_reason() {
        for (fields, reason) in [
            (r#""outcomes": ["ack"]"#, "a list of objects"),
            (r#""outcome": "ack", "outcomes": [{"outcome": "ack"}, {}]"#, "must be ack, retry or dead"),
            (r#""outcomes": [{"outcome": "ack"}], "send": [{}]"#, "in each of `outcomes`"),
            (r#""outcome": "ack", "send": {"topic": "t", "body": ""}"#, "must be a list"),
            (r#""outcome": "ack", "send": [{"body": ""}]"#, "missing field `topic`"),
            (r#""outcome": "ack", "send": [{"topic": "t"}]"#, "exactly one of `body`"),
            (r#""outcome": "ack", "send": [{"topic": "t", "body": {}}]"#, "expected a string"),
            (
                r#""outcome": "ack", "send": [{"topic": "t", "body": "", "tags": "a"}]"#,
                "unknown field `tags`",
            ),
            (r#""outcome": "ack", "send": [{"topic": "t", "body": "", "delay": 5}]"#, "unit"),
            (r#""outcome": "ack", "send": [{"topic": "t", "body": "", "keys": [null]}]"#, "a key must be"),
            (r#""outcome": "dead", "send": [{"topic": "t", "body": ""}]"#, "only with an ack"),
            (r#""outcome": "retry", "delay": 30"#, "unit"),
        ] {
            let said = outcome(&format!(r#"{{"delivery": 7, {fields}}}"#));
            assert!(
                matches!(&said, Outcome::Retry { error, delay: None } if error.contains(reason)),
                "{said:?}"
            );
        }
    }
}
