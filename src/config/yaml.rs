//! YAML text in, a plain tree out. The only file that names serde_yaml.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;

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

pub(super) const NEEDS_QUOTES: &str =
    "has a value that YAML takes for its own syntax; put it in single quotes";

fn check_nesting(text: &str) -> Result<()> {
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
    Ok(())
}

pub(super) fn parse(text: &str) -> Result<Node> {
    let text = text.trim_start_matches('\u{feff}');
    check_nesting(text)?;
    read(text).map_err(|error| match unquoted_line(text) {
        Some(line) => Error::invalid(format_args!("line {line} {NEEDS_QUOTES}")),
        None => Error::invalid(format_args!("not valid YAML: {error}")),
    })
}

fn read(text: &str) -> serde_yaml::Result<Node> {
    let budget = Cell::new(MAX_EXPANDED_BYTES);
    Weigh { budget: &budget, earlier_keys: None }.deserialize(serde_yaml::Deserializer::from_str(text))?;
    let shape: Value = serde_yaml::from_str(text)?;
    if shape.is_null() {
        return Ok(Node::Null);
    }
    Convert(&shape).deserialize(serde_yaml::Deserializer::from_str(text))
}

/// The line at which the parser gives up, if it does.
pub(super) fn error_line(text: &str) -> Option<usize> {
    Some(check_nesting(text).ok().and_then(|()| read(text).err())?.location()?.line())
}

/// That line, if quotes around its value get the parser past it.
pub(super) fn unquoted_line(text: &str) -> Option<usize> {
    let line = error_line(text)?;
    let quoted = quote_line(text, line)?;
    (read(&quoted).is_ok() || error_line(&quoted)? > line + 1).then_some(line)
}

pub(super) fn quote_line(text: &str, number: usize) -> Option<String> {
    let mut lines: Vec<&str> = text.lines().collect();
    let quoted = super::typos::with_quotes(lines.get(number.checked_sub(1)?)?)?;
    lines[number - 1] = &quoted;
    Some(lines.join("\n"))
}

/// A step down from a mapping or a list.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Step {
    Key(String),
    Index(usize),
}

/// The line of the last of these steps that the text spells out, and does not get from a merge.
pub(super) fn line_of(text: &str, steps: &[Step]) -> Option<usize> {
    (1..=steps.len()).rev().find_map(|depth| {
        let found = Locate(&steps[..depth]).deserialize(serde_yaml::Deserializer::from_str(text)).err()?;
        Some(found.location()?.line())
    })
}

/// Fails at the end of its steps, since serde_yaml tells a place only with an error.
#[derive(Clone, Copy)]
struct Locate<'a>(&'a [Step]);

/// Says whether a key is this one. With `true`, fails there instead.
struct IsKey<'a>(&'a str, bool);

impl<'de> DeserializeSeed<'de> for Locate<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Locate<'_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a way further down")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let [Step::Index(index), rest @ ..] = self.0 else { return Err(A::Error::custom("here")) };
        (0..*index).try_for_each(|_| items.next_element::<IgnoredAny>().map(drop))?;
        items.next_element_seed(Locate(rest))?;
        IgnoredAny.visit_seq(items).map(drop)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let [Step::Key(key), rest @ ..] = self.0 else { return Err(A::Error::custom("here")) };
        while let Some(is_it) = entries.next_key_seed(IsKey(key, rest.is_empty()))? {
            if is_it {
                entries.next_value_seed(Locate(rest))?
            } else {
                entries.next_value::<IgnoredAny>().map(drop)?
            }
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for IsKey<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<bool, D::Error> {
        from.deserialize_str(self)
    }
}

impl Visitor<'_> for IsKey<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E: serde::de::Error>(self, key: &str) -> Result<bool, E> {
        if key == self.0 && self.1 { Err(E::custom("here")) } else { Ok(key == self.0) }
    }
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
struct Weigh<'a> {
    budget: &'a Cell<usize>,
    /// Set while a key is read. serde_yaml refuses a repeated key too, but at its mapping's first line.
    earlier_keys: Option<&'a RefCell<HashSet<String>>>,
}

impl Weigh<'_> {
    fn spend<E: serde::de::Error>(self, bytes: usize) -> Result<(), E> {
        let left = self.budget.get().checked_sub(bytes + size_of::<Value>());
        self.budget.set(left.ok_or_else(|| E::custom("its aliases expand to more than 16 MiB"))?);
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
        if self.earlier_keys.is_some_and(|keys| !keys.borrow_mut().insert(text.into())) {
            return Err(E::custom(format_args!("duplicate key {:?}", super::shown(text))));
        }
        self.spend(text.len())
    }

    fn visit_seq<A: serde::de::SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        self.spend(0)
    }

    fn visit_map<A: serde::de::MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let keys = RefCell::default();
        let [key, value] = [Some(&keys), None].map(|earlier_keys| Weigh { earlier_keys, ..self });
        while entries.next_entry_seed(key, value)?.is_some() {}
        self.spend(0)
    }
}
