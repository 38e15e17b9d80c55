//! A consumer's `tags`. A slip here would skip messages for good, so text that may mean something else is refused.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, Deserializer, Visitor};

/// The tags to take. None means all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tags(pub BTreeSet<String>);

impl Tags {
    pub fn admit(&self, tag: Option<&str>) -> bool {
        self.0.is_empty() || tag.is_some_and(|tag| self.0.contains(tag))
    }

    pub fn overlap(&self, other: &Self) -> bool {
        self.0.is_empty() || other.0.is_empty() || !self.0.is_disjoint(&other.0)
    }

    /// Each item is one tag, whatever it holds.
    pub fn of_list(items: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, String> {
        let tags: BTreeSet<String> = items.into_iter().map(|tag| tag.as_ref().trim().to_owned()).collect();
        if tags.len() == 1 && tags.contains("*") {
            return Ok(Self::default());
        }
        if tags.is_empty() || tags.iter().any(|tag| tag.is_empty() || tag == "*" || tag.contains('|')) {
            return Err("each item of the list is one tag, which cannot be empty or `*`, or hold `|`".into());
        }
        Ok(Self(tags))
    }
}

/// Not a separator, a quote or a wildcard in any notation that people know. `+86` is a tag, and `a+b` may be two.
fn is_plain(tag: &str) -> bool {
    let tag = tag.strip_prefix('+').unwrap_or(tag);
    !tag.is_empty() && tag.chars().all(|c| c.is_alphanumeric() || "_-.:#@$%".contains(c))
}

impl FromStr for Tags {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let tags = || text.split("||").map(str::trim);
        if text != "*" && !tags().all(is_plain) {
            return Err(
                "expected `*`, or whole tags separated by `||`, as in `paid || refunded`; for a tag that \
                        really has a space or punctuation, write a list, as in `[\"paid in full\", refunded]`"
                    .into(),
            );
        }
        Self::of_list(tags())
    }
}

impl fmt::Display for Tags {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tags: Vec<&str> = self.0.iter().map(String::as_str).collect();
        if tags.is_empty() { f.write_str("*") } else { f.write_str(&tags.join(" || ")) }
    }
}

impl<'de> Deserialize<'de> for Tags {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // So that a tag is taken as it is written, even if YAML would read it as a number.
        deserializer.deserialize_str(TagsVisitor)
    }
}

struct TagsVisitor;

impl<'de> Visitor<'de> for TagsVisitor {
    type Value = Tags;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("tags, as text or a list; quote a tag that looks like a fraction")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Tags, E> {
        text.trim().parse().map_err(E::custom)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Tags, A::Error> {
        Tags::of_list(Vec::<String>::deserialize(SeqAccessDeserializer::new(items))?)
            .map_err(de::Error::custom)
    }
}
