//! Outcomes as workers and HTTP services write them in JSON.

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::config::HumanDuration;
use crate::json;
use crate::message::Outcome;

/// Each value is read on its own, so that an error's text cannot spoil the outcome.
#[derive(Deserialize)]
pub(super) struct Answer<'a> {
    #[serde(borrow)]
    pub outcome: Option<&'a RawValue>,
    pub error: Option<&'a RawValue>,
    pub delay: Option<&'a RawValue>,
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
}

/// The value of `outcomes`.
pub(super) fn read_each(outcomes: &RawValue) -> Result<Vec<Outcome>, &'static str> {
    let answers: Vec<Answer<'_>> = serde_json::from_str(outcomes.get())
        .map_err(|_| r#"`outcomes` must be a list of objects such as {"outcome": "ack"}"#)?;
    answers.iter().map(Answer::read).collect()
}
