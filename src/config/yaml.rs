//! YAML text in, a plain tree out. The only file that names serde_yaml.

use serde::de::{DeserializeSeed, Deserializer, Error as _, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_yaml::Value;

use crate::error::{Error, Result};

/// Brackets nested deeper than this are refused before parsing, which takes quadratic time on them.
const MAX_NESTING: usize = 128;
/// Aliases can make a small file expand without bound.
const MAX_EXPANDED_BYTES: usize = 16 << 20;

#[derive(Clone, Debug)]
pub(super) enum Node {
    Null,
    /// Text, or with a variable in it whatever the key that it stands under takes.
    Scalar(String),
    /// A whole number or a boolean, such as `0x1F` or `True`. A key that takes text gets it as it is written.
    Typed {
        written: String,
        value: String,
    },
    /// Kept apart, because `1.10` would come back as `1.1`.
    Fraction(f64),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

pub(super) fn parse(text: &str) -> Result<Node> {
    let text = text.trim_start_matches('\u{feff}');
    let mut depth = 0_usize;
    for byte in text.bytes() {
        depth = match byte {
            b'[' | b'{' => depth + 1,
            b']' | b'}' => depth.saturating_sub(1),
            _ => depth,
        };
        if depth > MAX_NESTING {
            return Err(Error::invalid(format!("brackets are nested more than {MAX_NESTING} deep")));
        }
    }
    let invalid = |error| Error::invalid(format!("not valid YAML: {error}{}", unseen_cause(text)));
    let budget = std::cell::Cell::new(MAX_EXPANDED_BYTES);
    serde::de::DeserializeSeed::deserialize(Weigh(&budget), serde_yaml::Deserializer::from_str(text))
        .map_err(invalid)?;
    let shape: Value = serde_yaml::from_str(text).map_err(invalid)?;
    if shape.is_null() {
        return Ok(Node::Null);
    }
    Convert(&shape).deserialize(serde_yaml::Deserializer::from_str(text)).map_err(Error::invalid)
}

/// What an editor does not show, and the parser does not name.
fn unseen_cause(text: &str) -> String {
    let cause = |(line, number): (&str, usize)| match line.trim_start_matches(' ') {
        rest if rest.starts_with('\t') => Some(format!("; line {number} is indented with a tab")),
        rest if rest.contains(['\u{a0}', '\u{3000}']) => {
            Some(format!("; line {number} has a no-break or wide space"))
        }
        _ => None,
    };
    text.lines().zip(1..).find_map(cause).unwrap_or_default()
}

/// Reads a document a second time, led by what the first reading found. serde_yaml gives a value as it is
/// written only to one who asks for text.
struct Convert<'a>(&'a Value);

impl<'de> DeserializeSeed<'de> for Convert<'_> {
    type Value = Node;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Node, D::Error> {
        let typed = |from: D, value: String| {
            Ok(Node::Typed { written: serde::Deserialize::deserialize(from)?, value })
        };
        let node = match self.0 {
            Value::Sequence(_) => return from.deserialize_seq(self),
            Value::Mapping(_) => return from.deserialize_map(self),
            Value::Bool(flag) => return typed(from, flag.to_string()),
            Value::Number(number) => match number.as_f64() {
                Some(fraction) if number.is_f64() => Node::Fraction(fraction),
                _ => return typed(from, number.to_string()),
            },
            Value::Null => Node::Null,
            Value::String(text) => Node::Scalar(text.clone()),
            Value::Tagged(tagged) => {
                return Err(D::Error::custom(format!("the tag {} has no meaning here", tagged.tag)));
            }
        };
        from.deserialize_ignored_any(IgnoredAny).map(|_| node)
    }
}

impl<'de> Visitor<'de> for Convert<'_> {
    type Value = Node;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a list or a mapping")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        let shapes = self.0.as_sequence().into_iter().flatten();
        shapes
            .filter_map(|shape| items.next_element_seed(Convert(shape)).transpose())
            .collect::<Result<_, _>>()
            .map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        let mut all = Vec::new();
        for (key, value) in self.0.as_mapping().into_iter().flatten() {
            all.extend(entries.next_entry_seed(Convert(key), Convert(value))?);
        }
        merge(all).map(Node::Map).map_err(A::Error::custom)
    }
}

/// Applies `<<` depth first and in place. serde_yaml's own merge misses a merge inside a merge, and
/// reorders keys, which would change the order of resources.
fn merge(mapping: Vec<(Node, Node)>) -> Result<Vec<(String, Node)>> {
    let mut entries = indexmap::IndexMap::new();
    for (key, value) in mapping {
        let (Node::Scalar(key) | Node::Typed { written: key, .. }) = key else {
            return Err(Error::invalid(
                "a key must be plain text; inside { }, quote a value that holds ${...}",
            ));
        };
        let sources = match (key.as_str(), value) {
            ("<<", Node::List(sources)) => sources,
            ("<<", source) => vec![source],
            (_, node) => {
                entries.insert(key, node);
                continue;
            }
        };
        for source in sources {
            let Node::Map(inherited) = source else {
                return Err(Error::invalid("`<<` takes a mapping, or a list of mappings"));
            };
            for (key, node) in inherited {
                entries.entry(key).or_insert(node);
            }
        }
    }
    Ok(entries.into_iter().collect())
}

/// Walks a document with its aliases expanded, keeps nothing, and fails once the budget is spent.
#[derive(Clone, Copy)]
struct Weigh<'a>(&'a std::cell::Cell<usize>);

impl Weigh<'_> {
    fn spend<E: serde::de::Error>(self, bytes: usize) -> Result<(), E> {
        let left = self.0.get().checked_sub(bytes + size_of::<Value>());
        self.0.set(left.ok_or_else(|| E::custom("its aliases expand to more than 16 MiB"))?);
        Ok(())
    }
}

impl<'de> serde::de::DeserializeSeed<'de> for Weigh<'_> {
    type Value = ();

    fn deserialize<D: serde::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! weigh_scalars {
    ($($method:ident($($type:ty)?))*) => {$(
        fn $method<E: serde::de::Error>(self $(, _: $type)?) -> Result<(), E> {
            self.spend(0)
        }
    )*};
}

impl<'de> serde::de::Visitor<'de> for Weigh<'_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a value with no `!` tag; quote text that starts with `!` or is a very long number")
    }

    weigh_scalars!(visit_unit() visit_none() visit_bool(bool) visit_i64(i64) visit_u64(u64) visit_f64(f64));

    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<(), E> {
        self.spend(text.len())
    }

    fn visit_seq<A: serde::de::SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        self.spend(0)
    }

    fn visit_map<A: serde::de::MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while entries.next_entry_seed(self, self)?.is_some() {}
        self.spend(0)
    }
}
