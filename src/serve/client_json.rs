//! JSON text from a client, before it is parsed or when it cannot be.

use std::borrow::Cow;
use std::fmt;

use serde::Deserializer;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde_json::Value;

use crate::json::replace_lone_surrogates;

/// Replaces each unpaired surrogate escape in `json`, and copies it only if there is one.
pub(super) fn repair_surrogates<T: AsRef<[u8]> + From<Vec<u8>>>(json: T) -> T {
    let repaired = match replace_lone_surrogates(json.as_ref()) {
        Cow::Owned(repaired) => Some(repaired),
        Cow::Borrowed(_) => None,
    };
    repaired.map_or(json, T::from)
}

/// Estimates the bytes that `json` occupies once parsed. Each item costs far more than its text.
pub(super) fn estimate_parsed_size(json: &[u8]) -> usize {
    let (mut item_count, mut is_quoted, mut escaped_index) = (0, false, None);
    for index in memchr::memchr3_iter(b',', b'"', b'\\', json) {
        match json[index] {
            _ if escaped_index == Some(index) => {}
            b'\\' => escaped_index = Some(index + 1),
            b'"' => is_quoted = !is_quoted,
            _ => item_count += usize::from(!is_quoted),
        }
    }
    json.len() + item_count * size_of::<Value>()
}

/// The top-level members that identify a message which is truncated, malformed or nested too deeply.
#[derive(Default)]
pub(super) struct Envelope {
    /// A string or a number.
    pub id: Option<Value>,
    /// Whether the message has a `result` or an `error`.
    pub is_response: bool,
}

impl Envelope {
    /// Reads `json` up to its first syntax error. Nesting is not limited, because values are skipped.
    pub fn scan(json: &[u8]) -> Self {
        let mut envelope = Self::default();
        let _ = serde_json::Deserializer::from_slice(json).deserialize_map(&mut envelope);
        envelope
    }
}

impl<'de> Visitor<'de> for &mut Envelope {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some(key) = members.next_key::<String>()? {
            self.is_response |= key == "result" || key == "error";
            if key == "id" {
                self.id = Some(members.next_value::<Value>()?).filter(|id| id.is_string() || id.is_number());
            } else {
                members.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_id_is_found_after_deep_nesting_and_before_a_syntax_error() {
        let deep = format!(r#"{{"params": {}{}, "id": 7}}"#, "[".repeat(5000), "]".repeat(5000));
        assert_eq!(Envelope::scan(deep.as_bytes()).id, Some(Value::from(7)));
        let truncated = Envelope::scan(br#"{"id": "a", "result": tru"#);
        assert_eq!((truncated.id, truncated.is_response), (Some(Value::from("a")), true));
        assert_eq!(Envelope::scan(br#"{"id": {}}"#).id, None);
    }

    #[test]
    fn commas_inside_strings_are_not_items() {
        let json = br#"["a,\",b\\",1,2]"#;
        assert_eq!(estimate_parsed_size(json), json.len() + 2 * size_of::<Value>());
    }
}
