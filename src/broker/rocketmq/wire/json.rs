//! The JSON that RocketMQ writes, in which a map's key may be a bare number or a whole object.

use serde::de::DeserializeOwned;

pub(crate) fn read<T: DeserializeOwned>(bytes: &[u8]) -> serde_json::Result<T> {
    serde_json::from_str(&quote_keys(&String::from_utf8_lossy(bytes)))
}

/// Turns each key that is not a string into a string of its own text.
fn quote_keys(text: &str) -> String {
    let mut strict = String::with_capacity(text.len());
    let (mut open, mut in_string, mut escaped, mut expects_key) = (Vec::new(), false, false, false);
    // Where the bare key began, and how deep.
    let mut key: Option<(usize, usize)> = None;
    for (at, c) in text.char_indices() {
        if in_string {
            (in_string, escaped) = (escaped || c != '"', !escaped && c == '\\');
        } else if !c.is_whitespace() {
            if expects_key && key.is_none() && !matches!(c, '"' | '}') {
                key = Some((at, open.len()));
            }
            match c {
                '"' => in_string = true,
                '{' | '[' => open.push(c),
                '}' | ']' => drop(open.pop()),
                ':' => {
                    if let Some((start, _)) = key.take_if(|(_, depth)| *depth == open.len()) {
                        strict.push_str(&serde_json::Value::from(text[start..at].trim()).to_string());
                    }
                }
                _ => {}
            }
            expects_key = matches!(c, '{' | ',') && open.last() == Some(&'{');
        }
        if key.is_none() {
            strict.push(c);
        }
    }
    strict
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn bare_and_object_keys_become_strings() {
        let value: Value = read(br#"{"a":{0:"x:{\"",-1 :[1,{}]},"b":{{"q":1,"t":"}"}:7}}"#).unwrap();
        assert_eq!(value, json!({"a": {"0": "x:{\"", "-1": [1, {}]}, "b": {r#"{"q":1,"t":"}"}"#: 7}}));
    }

    #[test]
    fn fuzz_the_brokers_json() {
        let samples = [r#"{"a":{0:"é\\",{"k":[1]}:2}}"#, r#"{"a":[{"b":"{:"},1]}"#].map(Into::into);
        crate::fuzz::run(&samples, |bytes| {
            let value = read::<Value>(bytes).ok();
            // Sound JSON means what it says.
            assert!(serde_json::from_slice::<Value>(bytes).ok().is_none_or(|strict| Some(strict) == value));
            value.is_some()
        });
    }
}
