//! The file's JSON Schema, from the types that read it, widened to the other forms that the reader takes.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::values::{HumanDuration, Limit, Size};
use super::{CommandLine, File, Tags};

/// Draft 7, which every editor reads, and with no references.
pub(crate) fn file() -> Value {
    let root = schemars::schema_for!(File).to_value();
    let mut schema = widen(&root, &root["$defs"]);
    (schema["$schema"], schema["title"]) = ("http://json-schema.org/draft-07/schema#".into(), "mqrun".into());
    schema
}

fn widen(schema: &Value, types: &Value) -> Value {
    let mut wide = match (schema["$ref"].as_str(), &schema["anyOf"][0]) {
        (Some(reference), _) => {
            let name = percent_decode_str(reference.trim_start_matches("#/$defs/")).decode_utf8_lossy();
            let mut wide = widen(&types[&*name], types);
            if let Some((_, key)) = name.split_once('|') {
                wide["anyOf"] = json!([{"type": ["object", "null"]}, wide["properties"][key]]);
                wide["x-short-for"] = key.into();
                wide.as_object_mut().map(|fields| fields.remove("type"));
            }
            wide
        }
        (None, Value::Null) => shape(schema, types),
        // An `Option`.
        (None, some) => widen(some, types),
    };
    for note in ["description", "default"] {
        if ![json!(null), json!(""), json!([]), json!({})].contains(&schema[note]) {
            wide[note] = schema[note].clone();
        }
    }
    wide
}

fn shape(schema: &Value, types: &Value) -> Value {
    let or_variable = |exact: Value| json!({"anyOf": [exact, {"type": "string", "pattern": r"\$\{"}]});
    match schema["type"].as_str().or(schema["type"][0].as_str()).unwrap_or_default() {
        _ if schema["enum"].is_array() => or_variable(json!({"enum": schema["enum"]})),
        "string" => json!({"type": ["string", "number", "boolean"]}),
        "array" => {
            let item = widen(&schema["items"], types);
            json!({"anyOf": [{"type": ["array", "null"], "items": item}, item]})
        }
        "object" => match schema["properties"].as_object() {
            Some(keys) => section(keys, &schema["required"], types),
            None => {
                let entry = widen(&schema["additionalProperties"], types);
                json!({"type": ["object", "null"], "additionalProperties": entry, "patternProperties": {"^<<$": {}}})
            }
        },
        other => or_variable(json!({"type": other})),
    }
}

fn section(keys: &Map<String, Value>, required: &Value, types: &Value) -> Value {
    let mut keys: Map<_, _> = keys.iter().map(|(key, schema)| (key.clone(), widen(schema, types))).collect();
    if let Some(mut alias) = keys.get("topic").cloned() {
        alias["description"] = "Another name for `topic`.".into();
        keys.insert("queue".into(), alias);
    }
    json!({
        "type": ["object", "null"], "properties": keys, "required": required.as_array().unwrap_or(&Vec::new()),
        "patternProperties": {"^(x-|<<$)": {}}, "additionalProperties": false,
    })
}

impl JsonSchema for CommandLine {
    fn schema_name() -> Cow<'static, str> {
        "CommandLine".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "array", "items": {"type": "string"}})
    }
}

impl JsonSchema for Tags {
    fn schema_name() -> Cow<'static, str> {
        "Tags".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        CommandLine::json_schema(generator)
    }
}

// These let the schema show defaults.

impl Serialize for HumanDuration {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl Serialize for Size {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&bytesize::ByteSize(self.0 as u64))
    }
}

impl Serialize for Limit {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Some(most) => to.serialize_u32(most),
            None => to.serialize_str("forever"),
        }
    }
}
