//! JSON as people save it: with a byte-order mark, comments or trailing commas.

use std::borrow::Cow;
use std::path::Path;
use std::{fs, io};

use serde_json::{Map, Value};

use crate::error::{Error, ErrorCode, Result};

pub(crate) type Object = Map<String, Value>;

pub(crate) fn strip_bom(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

/// Reads a file that holds one object. Gives `None` if there is no such file.
pub(crate) fn read_object(path: &Path) -> Result<Option<Object>> {
    match fs::read_to_string(path) {
        Ok(text) => parse_object(&text, path).map(Some),
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        Err(error) => Err(Error::new(ErrorCode::LoadFailed, format!("{}: {error}", path.display()))),
    }
}

pub(crate) fn parse_object(text: &str, path: &Path) -> Result<Object> {
    let malformed = |what: String| Error::new(ErrorCode::LoadFailed, format!("{}:{what}", path.display()));
    match jsonc_parser::parse_to_serde_value(strip_bom(text), &options()) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => Err(malformed("1:1: expected a JSON object, in braces".to_owned())),
        Err(error) => Err(malformed(format!("{}:{}: {}", error.line_display(), error.column_display(), error.kind()))),
    }
}

/// Comments and trailing commas, and none of the parser's other liberties.
pub(crate) fn options() -> jsonc_parser::ParseOptions {
    jsonc_parser::ParseOptions {
        allow_comments: true,
        allow_bare_decimal_point_numbers: false,
        allow_non_finite_numbers: false,
        allow_extended_string_escapes: false,
        allow_trailing_commas: true,
        allow_loose_object_property_names: false,
        allow_missing_commas: false,
        allow_single_quoted_strings: false,
        allow_hexadecimal_numbers: false,
        allow_unary_plus_numbers: false,
    }
}

/// The string under `key`. A value of another type is an error, and no value is `None`.
pub(crate) fn text<'a>(object: &'a Object, key: &str) -> Result<Option<&'a str>> {
    match object.get(key) {
        None | Some(Value::Null) => Ok(None),
        Some(Value::String(text)) => Ok(Some(text)),
        Some(other) => Err(Error::new(ErrorCode::LoadFailed, format!("\"{key}\" must be a string, not {other}"))),
    }
}

/// The items of a list, where a lone item stands for a list of one.
pub(crate) fn items(value: Option<&Value>) -> &[Value] {
    match value {
        None | Some(Value::Null) => &[],
        Some(Value::Array(items)) => items,
        Some(lone) => std::slice::from_ref(lone),
    }
}

/// Replaces each `\u` escape of an unpaired surrogate with `\ufffd`. JavaScript writes them, and a `str` cannot hold one.
pub(crate) fn replace_lone_surrogates(json: &[u8]) -> Cow<'_, [u8]> {
    let read_escape = |index: usize| {
        let digits = json.get(index..index + 6)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let (mut result, mut index) = (Cow::Borrowed(json), 0);
    while let Some(offset) = json.get(index..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        index += offset;
        index += match read_escape(index) {
            Some(0xd800..0xdc00) if matches!(read_escape(index + 6), Some(0xdc00..0xe000)) => 12,
            Some(0xd800..0xe000) => {
                result.to_mut()[index..index + 6].copy_from_slice(br"\ufffd");
                6
            }
            _ => 2,
        };
    }
    result
}

/// The brackets and commas of `json` that are outside its strings.
pub(crate) fn scan_punctuation(json: &[u8]) -> impl Iterator<Item = u8> {
    let (mut bytes, mut is_quoted) = (json.iter().copied(), false);
    std::iter::from_fn(move || {
        loop {
            match bytes.next()? {
                b'\\' => drop(bytes.next()),
                b'"' => is_quoted = !is_quoted,
                byte @ (b'[' | b']' | b'{' | b'}' | b',') if !is_quoted => return Some(byte),
                _ => {}
            }
        }
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_unpaired_surrogates_are_replaced() {
        for (json, expected) in [
            (r#""\ud83c\udf75 \\ud83c""#, r#""\ud83c\udf75 \\ud83c""#),
            (r#""\uD83C \udf75\ud83c\ud83c\udf75\"#, r#""\ufffd \ufffd\ufffd\ud83c\udf75\"#),
        ] {
            assert_eq!(super::replace_lone_surrogates(json.as_bytes()), expected.as_bytes());
        }
    }
}
