//! A consumer's `dedup` and `serial_by` sections.

use std::str::FromStr;

use serde::Deserialize;

use super::secret_url::RedisUrl;
use super::values::{HumanDuration, deserialize_from_text};
use super::{LOCAL, check_name};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default, rename = "Dedup|store")]
pub(crate) struct Dedup {
    /// An `sql` broker, or a `redis://` or `redis+sentinel://` URL. No other instance sees `local`. Required on RocketMQ
    /// and RabbitMQ, except with `broadcast`. Default: the consumer's own `sql` broker.
    pub store: Option<StoreName>,
    /// What makes two messages the same: `id`, `keys`, `property:NAME`, `body:/json/pointer` or
    /// `regex:PATTERN`. Default: `id`.
    pub key: KeyForm,
    /// How long a message is remembered as done.
    pub keep: HumanDuration,
}

impl Default for Dedup {
    fn default() -> Self {
        Self { store: None, key: KeyForm::Id, keep: HumanDuration::secs(3 * 86_400) }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename = "SerialBy|key")]
pub(crate) struct SerialBy {
    /// Messages for which this is the same never run at once. It has the forms of `dedup.key`.
    pub key: KeyForm,
    /// Where the members claim keys, as `dedup.store`. Default: the store of `dedup`, or the consumer's own `sql` broker.
    pub store: Option<StoreName>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum StoreName {
    Sql(String),
    Redis(RedisUrl),
}

impl StoreName {
    pub fn local() -> Self {
        Self::Sql(LOCAL.into())
    }
}

impl FromStr for StoreName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if check_name("", text).is_ok() {
            return Ok(Self::Sql(text.into()));
        }
        text.parse().map(Self::Redis).map_err(|why| format!("not the name of an `sql` broker, so {why}"))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum KeyForm {
    Id,
    Keys,
    Property(String),
    /// The steps of a JSON pointer.
    Body(Vec<String>),
    Regex(Pattern),
}

#[derive(Clone, Debug)]
pub(crate) struct Pattern(pub regex::bytes::Regex);

impl Pattern {
    /// Whether it is written for bytes, with Unicode switched off.
    pub fn is_binary(&self) -> bool {
        let flags = self.0.as_str().split("(?").skip(1).filter_map(|group| group.split([':', ')']).next());
        flags.filter_map(|flags| flags.split_once('-')).any(|(_, off)| off.contains('u'))
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

impl FromStr for KeyForm {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (form, rest) = text.split_once(':').unwrap_or((text, ""));
        match (form.trim().to_lowercase().as_str(), rest.trim()) {
            ("id", "") => Ok(Self::Id),
            ("keys", "") => Ok(Self::Keys),
            ("property", name) if !name.is_empty() => Ok(Self::Property(name.into())),
            ("body", pointer) if pointer.starts_with('/') => Ok(Self::Body(crate::json::steps(pointer))),
            ("regex", _) if !rest.is_empty() => match regex::bytes::Regex::new(rest) {
                Ok(regex) if regex.captures_len() > 2 => {
                    Err("the pattern may capture one group; write the others as `(?:...)`".into())
                }
                Ok(regex) => Ok(Self::Regex(Pattern(regex))),
                Err(error) => Err(format!(
                    "the pattern is wrong: {}",
                    error.to_string().lines().last().unwrap_or_default()
                )),
            },
            _ => {
                Err("expected `id`, `keys`, `property:NAME`, `body:/json/pointer` or `regex:PATTERN`".into())
            }
        }
    }
}

deserialize_from_text!(StoreName, KeyForm);
