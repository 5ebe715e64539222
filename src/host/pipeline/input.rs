//! A tool's input on its way to the cell. JSON text stays text unless something has to look into it.

use std::borrow::Cow;

use serde_json::Value;
use serde_json::value::RawValue;

use crate::error::{Error, ErrorCode, Result};
use crate::json::{replace_lone_surrogates, scan_punctuation};
use crate::transport::body::Body;

pub(crate) enum Input<'a> {
    Value(Cow<'a, Value>),
    Text(Box<RawValue>),
}

fn create_syntax_error(cause: serde_json::Error) -> Error {
    Error::new(ErrorCode::InvalidInput, format!("the input is not JSON: {cause}"))
}

impl Input<'_> {
    pub fn from_text(json: String) -> Result<Self> {
        let json = match replace_lone_surrogates(json.as_bytes()) {
            Cow::Owned(replaced) => String::from_utf8_lossy(&replaced).into_owned(),
            Cow::Borrowed(_) => json,
        };
        // On the wire a NUL can be a mark, which only a `Value` is written with care for.
        if json.contains(r"\u0000") {
            return serde_json::from_str::<Value>(&json).map(Self::from).map_err(create_syntax_error);
        }
        RawValue::from_string(json).map(Self::Text).map_err(create_syntax_error)
    }

    pub fn check_nesting(&self, limit: usize) -> Result<()> {
        let is_too_deep = match self {
            Self::Value(value) => is_deeper_than(value, limit),
            Self::Text(json) => is_text_deeper_than(json.get(), limit),
        };
        if is_too_deep {
            let message = format!("the input is nested more than {limit} levels deep");
            return Err(Error::new(ErrorCode::LimitExceeded, message).with_help("raise the limit with --max-nesting"));
        }
        Ok(())
    }

    pub fn into_value(self) -> Result<Value> {
        match self {
            Self::Value(value) => Ok(value.into_owned()),
            Self::Text(json) => serde_json::from_str(json.get()).map_err(create_syntax_error),
        }
    }
}

impl From<Value> for Input<'_> {
    fn from(value: Value) -> Self {
        Self::Value(Cow::Owned(value))
    }
}

impl Body for Input<'_> {
    fn write<'a>(&'a self, json: &mut Vec<u8>, texts: &mut Vec<&'a str>) {
        match self {
            Self::Value(value) => value.write(json, texts),
            Self::Text(text) => text.write(json, texts),
        }
    }
}

/// Whether a value has more than `limit` levels. It looks no deeper than that.
fn is_deeper_than(value: &Value, limit: usize) -> bool {
    match value {
        Value::Array(items) => limit == 0 || items.iter().any(|item| is_deeper_than(item, limit - 1)),
        Value::Object(members) => limit == 0 || members.values().any(|member| is_deeper_than(member, limit - 1)),
        _ => false,
    }
}

/// The same of well-formed JSON.
fn is_text_deeper_than(json: &str, limit: usize) -> bool {
    let mut depth = 0;
    scan_punctuation(json.as_bytes()).any(|byte| {
        match byte {
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
        depth > limit
    })
}
