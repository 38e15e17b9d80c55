//! A consumer's `batch` and `rate`.

use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;

use super::values::{HumanDuration, deserialize_from_text};

pub(crate) const MAX_BATCH: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename = "Batch|size")]
pub(crate) struct Batch {
    /// The most messages in a batch.
    pub size: usize,
    /// How long a message may wait for its batch to fill.
    #[serde(default = "default_wait")]
    pub wait: HumanDuration,
}

fn default_wait() -> HumanDuration {
    HumanDuration(Duration::from_millis(100))
}

/// The time between two attempts, from a count and a unit such as `200/s`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rate(pub Duration);

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (count, unit) = text.split_once('/').unwrap_or((text, ""));
        let Ok(count) = count.trim().parse::<f64>() else {
            return Err("expected a count and a unit, such as `200/s` or `600/m`".into());
        };
        let seconds = match unit.trim().to_lowercase().as_str() {
            "s" | "sec" | "second" => 1.0,
            "m" | "min" | "minute" => 60.0,
            "h" | "hour" => 3600.0,
            "" => return Err(format!("a rate needs a unit, such as `{count}/s` or `{count}/m`")),
            _ => return Err("the unit must be `s`, `m` or `h`, as in `200/s`".into()),
        };
        let interval = seconds / count;
        if !(1e-6..=3600.0).contains(&interval) {
            return Err("must be from `1/h` to `1000000/s`; to have no limit, leave it out".into());
        }
        Ok(Self(Duration::from_secs_f64(interval)))
    }
}

deserialize_from_text!(Rate);
