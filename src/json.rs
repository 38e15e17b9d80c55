//! Values out of other programs' JSON, which may be in another encoding than UTF-8, such as GBK.

use std::borrow::Cow;
use std::collections::HashMap;

use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::text::{widen, without_bom};

/// A document as text that a parser accepts. Different bytes stay different.
pub(crate) fn text(bytes: &[u8]) -> Cow<'_, str> {
    let bytes = without_bom(bytes);
    let text = widen(bytes);
    if matches!(text, Cow::Borrowed(_)) || serde_json::from_str::<IgnoredAny>(&text).is_ok() {
        return text;
    }
    // In GBK, the second byte of a character can be that of a backslash.
    let (mut escaped, mut is_second) = (Vec::with_capacity(bytes.len()), false);
    for &byte in bytes {
        escaped.extend((is_second && byte == b'\\').then_some(b'\\').into_iter().chain([byte]));
        is_second = !is_second && !byte.is_ascii();
    }
    widen(&escaped).into_owned().into()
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
