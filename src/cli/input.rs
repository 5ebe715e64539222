//! A tool's input as people type it, typed by the tool's schema.

use std::io::Read;

use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use crate::error::{Error, ErrorCode, Result};
use crate::json::{items, replace_lone_surrogates, strip_bom};
use crate::limits::{Limits, format_size};

fn invalid(message: String) -> Error {
    Error::new(ErrorCode::InvalidInput, message)
}

fn parse_json(text: &str) -> serde_json::Result<Value> {
    serde_json::from_slice(&replace_lone_surrogates(text.as_bytes()))
}

/// serde_json has no other way to identify this error.
fn is_too_deep(cause: &serde_json::Error) -> bool {
    cause.to_string().starts_with("recursion limit exceeded")
}

/// Creates the error for malformed JSON in `subject`: the input, a file or a parameter.
fn create_json_error(subject: &str, cause: &serde_json::Error) -> Error {
    match is_too_deep(cause) {
        true => invalid(format!("{subject} is nested more than {} levels deep", Limits::MAX_NESTING))
            .with_help("that is the largest value of --max-nesting; flatten the input"),
        false => invalid(format!("{subject} is not valid JSON: {cause}")),
    }
}

/// Returns `text` without its leading whitespace, comments and Markdown fence.
fn skip_preamble(text: &str) -> &str {
    let mut text = text.trim_start();
    loop {
        let terminator = match text.as_bytes() {
            [b'/', b'*', ..] => "*/",
            [b'/', b'/', ..] | [b'`', b'`', b'`', ..] => "\n",
            _ => return text,
        };
        text = text.split_once(terminator).map_or("", |(_, rest)| rest.trim_start());
    }
}

/// Whether `text`, which failed to parse with `cause`, was meant as a JSON object or array. Text such as
/// `{name}` or `[INFO] started` was not.
fn resembles_json(text: &str, cause: &serde_json::Error) -> bool {
    let body = skip_preamble(text);
    let Some(rest) = body.strip_prefix(['{', '[']).map(str::trim_start) else { return false };
    let is_number_list =
        rest.starts_with(|first: char| first.is_ascii_digit()) && rest.contains(',') && rest.trim_end().ends_with(']');
    let has_json_item = body.starts_with('[') && (rest.starts_with(['{', '[']) || is_number_list);
    has_json_item || rest.starts_with(['"', '\'']) || cause.is_eof() || is_too_deep(cause)
}

/// Whether `schema`, or one of its alternatives, lists `type_name` as its type.
fn accepts_type(schema: &Value, type_name: &str) -> bool {
    let mut alternatives = ["anyOf", "oneOf"].into_iter().flat_map(|key| items(schema.get(key)));
    items(schema.get("type")).iter().any(|listed| listed == type_name)
        || alternatives.any(|alternative| accepts_type(alternative, type_name))
}

/// Whether `text`, which failed to parse with `cause`, is malformed JSON and not a plain value for `schema`.
fn is_malformed_json(text: &str, cause: &serde_json::Error, schema: &Value) -> bool {
    let expects_json =
        (accepts_type(schema, "object") || accepts_type(schema, "array")) && !accepts_type(schema, "string");
    expects_json && text.trim_start().starts_with(['{', '[']) || resembles_json(text, cause)
}

/// Parses `text` as JSON, or else returns it as a string. A number that JSON would change, such as `1.10`,
/// stays a string.
pub(super) fn guess(text: &str) -> Value {
    parse_json(text)
        .ok()
        .filter(|value| !value.is_number() || *value.to_string() == *text)
        .unwrap_or_else(|| text.into())
}

/// Inserts under a dotted key, as in `server.port`.
pub(super) fn insert_at(object: &mut Map<String, Value>, key: &str, value: Value) {
    match key.split_once('.') {
        Some((first, rest)) => match object.entry(first).or_insert_with(|| Map::new().into()) {
            Value::Object(inner) => insert_at(inner, rest, value),
            other => *other = value,
        },
        None => drop(object.insert(key.to_owned(), value)),
    }
}

/// Converts `text`, the value of `subject`, to the type of `schema`. Malformed JSON is an error. Any other
/// mismatch is left for validation to report.
fn typed(subject: &str, text: &str, schema: &Value) -> Result<Value> {
    match (schema["type"].as_str(), parse_json(text)) {
        (Some("string"), _) => Ok(text.into()),
        (_, Err(cause)) if is_malformed_json(text, &cause, schema) => Err(create_json_error(subject, &cause)),
        (Some("array"), Ok(array @ Value::Array(_))) => Ok(array),
        (Some("array"), Ok(object @ Value::Object(_))) => Ok(vec![object].into()),
        (Some("array"), _) => text.split(',').map(|item| typed(subject, item, &schema["items"])).collect(),
        (Some(_), Ok(value)) => Ok(value),
        _ => Ok(guess(text)),
    }
}

/// `key=value` and `--key value` words, or `None` if the first is neither.
fn pairs(words: &[String], schema: &Value) -> Result<Option<Value>> {
    let is_key = |key: &str| !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c));
    let mut object = Map::new();
    let mut words = words.iter().peekable();
    while let Some(word) = words.next() {
        let flag = word.strip_prefix("--");
        let (key, text) = match (flag.unwrap_or(word).split_once('='), flag) {
            (Some((key, text)), _) if is_key(key) => (key, text),
            (_, Some(key)) if is_key(key) => {
                (key, words.next_if(|next| !next.starts_with("--")).map_or("true", |next| next))
            }
            _ if object.is_empty() => return Ok(None),
            _ => return Err(invalid(format!("\"{word}\" is not key=value"))),
        };
        let subject = format!("the value of \"{key}\"");
        match schema["properties"].get(key) {
            Some(property) => drop(object.insert(key.to_owned(), typed(&subject, text, property)?)),
            None => {
                let property = key.split('.').fold(schema, |schema, part| &schema["properties"][part]);
                insert_at(&mut object, key, typed(&subject, text, property)?);
            }
        }
    }
    Ok(Some(object.into()))
}

/// One text that is JSON or is bare.
fn whole(text: &str, schema: &Value) -> Result<Value> {
    let kind = schema["type"].as_str();
    let properties = schema["properties"].as_object().into_iter().flatten();
    let required: Vec<&str> = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let mut main = properties.filter(|(key, _)| required.is_empty() || required.contains(&key.as_str()));
    match (kind, parse_json(text), main.next().filter(|_| main.next().is_none())) {
        (Some("string"), Ok(quoted @ Value::String(_)), _) => Ok(quoted),
        (Some("string"), ..) => Ok(text.into()),
        (_, Err(cause), _) if text.trim_start().starts_with('{') || is_malformed_json(text, &cause, schema) => {
            Err(create_json_error("the input", &cause))
        }
        // Bare text is the value of a tool's only parameter.
        (Some("object"), Err(_), Some((key, property))) => {
            Ok(Map::from_iter([(key.clone(), typed("the input", text, property)?)]).into())
        }
        (_, Ok(value), _) => Ok(value),
        _ => typed("the input", text, schema),
    }
}

/// Replaces a lone `@file` or `-` in `words` with its contents, and returns whether it did. A `.json` file
/// must be valid JSON.
pub(super) fn read(words: Vec<String>, limit: usize) -> Result<(Vec<String>, bool)> {
    let (name, source): (&str, Box<dyn Read>) = match &words[..] {
        [word] if word == "-" => ("standard input", Box::new(std::io::stdin())),
        [word] if word.len() > 1 && word.starts_with('@') => {
            let file = std::fs::File::open(&word[1..]).map_err(|cause| invalid(format!("{}: {cause}", &word[1..])))?;
            (&word[1..], Box::new(file))
        }
        _ => return Ok((words, false)),
    };
    let text =
        std::io::read_to_string(source.take(limit as u64 + 1)).map_err(|cause| invalid(format!("{name}: {cause}")))?;
    if text.len() > limit {
        let message = format!("{name} is over the limit of {}", format_size(limit));
        return Err(Error::new(ErrorCode::LimitExceeded, message).with_help("raise it with --max-message"));
    }
    let text = strip_bom(&text);
    if name.to_lowercase().ends_with(".json") {
        serde_json::from_str::<IgnoredAny>(text).map_err(|cause| create_json_error(name, &cause))?;
    }
    Ok((vec![text.to_owned()], true))
}

pub(super) fn parse(words: &[String], is_file: bool, schema: &Value) -> Result<Value> {
    let kind = schema["type"].as_str();
    match words {
        [] if kind.is_none_or(|kind| kind == "object") => Ok(Map::new().into()),
        [] => Ok(Value::Null),
        _ if is_file || kind.is_some_and(|kind| kind != "object") => whole(&words.join(" "), schema),
        _ => pairs(words, schema)?.map_or_else(|| whole(&words.join(" "), schema), Ok),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::parse;

    fn parse_word(word: &str, schema: &Value) -> Result<Value, String> {
        parse(&[word.to_owned()], false, schema).map_err(|error| error.to_string())
    }

    #[test]
    fn malformed_json_is_an_error() {
        let schema = json!({ "type": "object", "required": ["city"], "properties": {
            "city": { "type": "string" }, "filter": { "type": ["object", "null"] }, "tags": { "type": "array" },
            "any": {},
        } });
        let inputs = [
            "{city}",
            "/* a */ {\"city\": 1}",
            "```json\n{\"city\": 1}\n```",
            "filter={a: 1}",
            "tags=[a,b]",
            "any=[1,",
        ];
        for input in inputs {
            assert!(parse_word(input, &schema).unwrap_err().contains("is not valid JSON"), "{input}");
        }
        let deep = ["[".repeat(500), "]".repeat(500)].concat();
        for (input, schema) in [(deep.clone(), &json!({})), (format!("any={deep}"), &schema)] {
            assert!(parse_word(&input, schema).unwrap_err().contains("levels deep"));
        }
    }

    #[test]
    fn text_that_is_not_meant_as_json_stays_text() {
        for text in ["[INFO] started", "// a comment\nlet a = {};", "```sh\nls\n```", "/*"] {
            assert_eq!(parse_word(text, &json!({ "type": "string" })), Ok(json!(text)));
            assert_eq!(super::whole(text, &json!({})).unwrap(), json!(text));
        }
        assert_eq!(parse_word("template={name}", &json!({})), Ok(json!({ "template": "{name}" })));
    }

    #[test]
    fn a_lone_surrogate_becomes_the_replacement_character() {
        assert_eq!(parse_word(r#"{"a": "\ud800"}"#, &json!({})), Ok(json!({ "a": "\u{fffd}" })));
    }
}
