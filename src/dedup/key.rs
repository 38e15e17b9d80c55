//! Finds a message's key, and turns it into the digest that a store holds.

use std::borrow::Cow;

use sha2::{Digest as _, Sha256};

use crate::config::KeyForm;
use crate::json;
use crate::message::Content;
use crate::text::widen;

/// Of one size and compared as bytes, so that no store's collation or length limit can merge two keys.
pub(crate) type Digest = [u8; 32];

/// Stores keep these across releases, so this must never change.
pub(crate) fn digest(parts: &[&[u8]]) -> Digest {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_be_bytes());
        hash.update(part);
    }
    hash.finalize().into()
}

/// Members that lock rows in one order cannot deadlock.
pub(super) fn sorted<'a>(keys: impl IntoIterator<Item = &'a Digest>) -> Vec<Digest> {
    let mut keys: Vec<Digest> = keys.into_iter().copied().collect();
    keys.sort_unstable();
    keys
}

/// None if the message has no such key, or an empty one.
pub(crate) fn find<'a>(form: &KeyForm, content: &'a Content) -> Option<Cow<'a, [u8]>> {
    let key: Cow<[u8]> = match form {
        KeyForm::Id => content.unique_id.as_ref().unwrap_or(&content.id).as_bytes().into(),
        KeyForm::Keys => content.keys.join(" ").into_bytes().into(),
        KeyForm::Property(name) => content.properties().get(name)?.as_bytes().into(),
        KeyForm::Body(steps) => in_json(&content.body, steps)?.into(),
        KeyForm::Regex(pattern) => {
            // `.` matches no byte outside UTF-8, so a key in GBK would be cut short.
            let text = (!pattern.is_binary()).then(|| widen(&content.body));
            let found = pattern.0.captures(text.as_ref().map_or(&content.body, |text| text.as_bytes()))?;
            found.get(found.len() - 1)?.as_bytes().to_vec().into()
        }
    };
    Some(key).filter(|key| !key.is_empty())
}

/// A number counts as it is written, since a float would merge large ones.
fn in_json(body: &[u8], steps: &[String]) -> Option<Vec<u8>> {
    let text = json::text(body);
    let value = json::find(serde_json::from_str(&text).ok()?, steps).filter(|value| value.get() != "null")?;
    Some(json::plain(value).as_bytes().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(form: &str, body: &str) -> Option<String> {
        let content = Content::new("id".into(), "t".into(), body.to_owned().into(), std::time::UNIX_EPOCH);
        find(&form.parse().unwrap(), &content).map(|key| String::from_utf8(key.into()).unwrap())
    }

    #[test]
    fn keys_are_found_exactly() {
        for (form, body, wanted) in [
            ("body:/a", r#"{"a": 18446744073709551617}"#, Some("18446744073709551617")),
            ("body:/a/1/b~1c", "\u{feff}{\"a\": [0, {\"b/c\": \"\\u0041 \"}]}\r\n", Some("A ")),
            ("body:/a", r#"{"a": null}"#, None),
            ("body:/a", r#"{"a": ""}"#, None),
            ("body:/a", "not json", None),
            (r"regex:id=(\d+)", "x id=42 y", Some("42")),
            (r"regex:\d+", "x 7", Some("7")),
            (r"regex:x|(\d)", "x", None),
            ("keys", "", None),
            ("property:p", "", None),
            ("ID", "", Some("id")),
        ] {
            assert_eq!(key(form, body).as_deref(), wanted, "{form} in {body}");
        }
    }

    #[test]
    fn digests_keep_their_format_and_their_parts_apart() {
        assert_eq!(digest(&[b"a", b"bc"])[..4], [63, 175, 161, 207]);
        assert_ne!(digest(&[b"a", b"bc"]), digest(&[b"ab", b"c"]));
    }
}
