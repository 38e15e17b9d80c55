//! Values out of other programs' JSON.

use std::borrow::Cow;
use std::collections::HashMap;

use serde_json::value::RawValue;

use crate::text::{widen, without_bom};

/// Bytes that are not UTF-8 do not keep a document from being read, and different ones stay different.
pub(crate) fn text(bytes: &[u8]) -> Cow<'_, str> {
    widen(without_bom(bytes))
}

/// The steps of a JSON pointer.
pub(crate) fn steps(pointer: &str) -> Vec<String> {
    pointer.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~")).collect()
}

/// Reads only the way to the value, so that a flaw in another string does not hide it.
pub(crate) fn find<'a>(mut value: &'a RawValue, steps: &[String]) -> Option<&'a RawValue> {
    for step in steps {
        value = match value.get().starts_with('[') {
            true => {
                serde_json::from_str::<Vec<&RawValue>>(value.get()).ok()?.get(step.parse::<usize>().ok()?)?
            }
            false => serde_json::from_str::<HashMap<String, &RawValue>>(value.get()).ok()?.get(step)?,
        };
    }
    Some(value)
}

/// A string's content. Any other value is given as it is written, and so is a string with half a surrogate pair.
pub(crate) fn plain(value: &RawValue) -> Cow<'_, str> {
    match value.get() {
        quoted if quoted.starts_with('"') && !quoted.contains('\\') => quoted[1..quoted.len() - 1].into(),
        quoted if quoted.starts_with('"') => {
            serde_json::from_str::<String>(quoted).map_or(quoted.into(), Cow::Owned)
        }
        written => written.into(),
    }
}
