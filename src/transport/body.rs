//! A frame's body: JSON, with long strings beside it so that neither side escapes or scans them.
//!
//! In the JSON each such string is a NUL and its index. `js/runtime/values.ts` does the same.

use std::borrow::Cow;

use serde::Serialize;
use serde::de::{DeserializeOwned, Error as _};
use serde_json::Value;
use serde_json::value::RawValue;

use super::frame::{Encoded, Frame, FrameWriter, Kind};

const LONG_TEXT: usize = 16 * 1024;
const MARK: char = '\0';
const ESCAPED_MARK: &[u8] = br#""\u0000"#;

/// Something that can be sent. A `Value` goes by reference, with its long strings beside it.
pub(crate) trait Body: Send + Sync {
    fn write<'a>(&'a self, json: &mut Vec<u8>, texts: &mut Vec<&'a str>);
}

/// Parsed, a value takes up to 150 bytes, so a small message could otherwise cost the host gigabytes.
const MAX_PARSED_VALUES: usize = 1_000_000;

/// Sends any serializable value, with every string inside the JSON.
pub(crate) struct Plain<T>(pub T);

impl<T: Serialize + Send + Sync> Body for Plain<T> {
    fn write<'a>(&'a self, json: &mut Vec<u8>, _: &mut Vec<&'a str>) {
        write_plain(json, &self.0);
    }
}

fn write_plain(json: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) {
    serde_json::to_writer(json, value).expect("writing JSON to memory cannot fail");
}

pub(crate) fn write_members<'a, B: Body + ?Sized + 'a>(
    members: impl Iterator<Item = (&'a str, &'a B)>,
    json: &mut Vec<u8>,
    texts: &mut Vec<&'a str>,
) {
    json.push(b'{');
    for (i, (key, value)) in members.enumerate() {
        json.extend((i > 0).then_some(b','));
        write_plain(json, key);
        json.push(b':');
        value.write(json, texts);
    }
    json.push(b'}');
}

impl<B: Body + ?Sized> Body for &B {
    fn write<'a>(&'a self, json: &mut Vec<u8>, texts: &mut Vec<&'a str>) {
        B::write(self, json, texts);
    }
}

impl Body for str {
    fn write<'a>(&'a self, json: &mut Vec<u8>, texts: &mut Vec<&'a str>) {
        write_text(self, json, texts);
    }
}

fn write_text<'a>(text: &'a str, json: &mut Vec<u8>, texts: &mut Vec<&'a str>) {
    if text.len() < LONG_TEXT && !text.starts_with(MARK) {
        return write_plain(json, text);
    }
    write_plain(json, &format!("{MARK}{}", texts.len()));
    texts.push(text);
}

impl<B: Body> Body for Option<B> {
    fn write<'a>(&'a self, json: &mut Vec<u8>, texts: &mut Vec<&'a str>) {
        match self {
            Some(body) => body.write(json, texts),
            None => json.extend(b"null"),
        }
    }
}

/// None of its strings may start with a NUL.
impl Body for RawValue {
    fn write<'a>(&'a self, json: &mut Vec<u8>, _: &mut Vec<&'a str>) {
        json.extend_from_slice(self.get().as_bytes());
    }
}

impl Body for Value {
    fn write<'a>(&'a self, json: &mut Vec<u8>, texts: &mut Vec<&'a str>) {
        match self {
            Self::String(text) => write_text(text, json, texts),
            Self::Object(members) => write_members(members.iter().map(|(key, value)| (&**key, value)), json, texts),
            Self::Array(items) => {
                json.push(b'[');
                for (i, item) in items.iter().enumerate() {
                    json.extend((i > 0).then_some(b','));
                    item.write(json, texts);
                }
                json.push(b']');
            }
            scalar => write_plain(json, scalar),
        }
    }
}

/// An object of borrowed members.
impl<const N: usize> Body for [(&str, &dyn Body); N] {
    fn write<'a>(&'a self, json: &mut Vec<u8>, texts: &mut Vec<&'a str>) {
        write_members(self.iter().copied(), json, texts);
    }
}

pub(crate) fn encode<'a>(kind: Kind, id: u32, method: &str, body: &'a dyn Body) -> Encoded<'a> {
    let (mut writer, mut texts) = (FrameWriter::new(kind, id, method), Vec::new());
    writer.part(|json| body.write(json, &mut texts));
    writer.finish(texts)
}

pub(crate) fn decode<T: DeserializeOwned>(frame: &Frame) -> serde_json::Result<T> {
    if frame.texts.is_empty() {
        return serde_json::from_slice(&frame.json);
    }
    let mut value = serde_json::from_slice(&frame.json)?;
    restore(&mut value, &mut frame.texts.iter().map(|text| Some(&**text)).collect::<Vec<_>>())?;
    serde_json::from_value(value)
}

/// Refuses JSON that would become too large a tree of `Value`s.
pub(crate) fn check_value_count(json: &[u8]) -> serde_json::Result<()> {
    if json.len() > MAX_PARSED_VALUES && crate::json::scan_punctuation(json).nth(MAX_PARSED_VALUES).is_some() {
        return Err(serde_json::Error::custom(format!("it has more than {MAX_PARSED_VALUES} values")));
    }
    Ok(())
}

/// As [`decode`], for a message whose size in memory the plugin must not choose.
pub(crate) fn decode_bounded<T: DeserializeOwned>(frame: &Frame) -> serde_json::Result<T> {
    check_value_count(&frame.json).and_then(|()| decode(frame))
}

/// The body as one JSON text, with its long strings back in place.
pub(crate) fn to_json_text(frame: &Frame) -> serde_json::Result<Cow<'_, [u8]>> {
    if frame.texts.is_empty() {
        return Ok(Cow::Borrowed(&frame.json));
    }
    let mut texts: Vec<_> = frame.texts.iter().map(|text| Some(&**text)).collect();
    let (json, mut result, mut copied) = (&*frame.json, Vec::with_capacity(frame.size() + 64), 0);
    for start in memchr::memmem::find_iter(json, ESCAPED_MARK) {
        let digits = &json[start + ESCAPED_MARK.len()..];
        let (digits, rest) = digits.split_at(digits.iter().take_while(|byte| byte.is_ascii_digit()).count());
        // After a backslash the quote is inside a string, and before a colon the string is a key.
        if json[..start].ends_with(b"\\") || !rest.starts_with(b"\"") || rest.starts_with(b"\":") {
            continue;
        }
        result.extend_from_slice(json.get(copied..start).unwrap_or_default());
        write_plain(&mut result, take_text(&mut texts, str::from_utf8(digits).unwrap_or_default())?);
        copied = json.len() - rest.len() + 1;
    }
    result.extend_from_slice(&json[copied..]);
    Ok(result.into())
}

/// Each text may be used once, or a small frame could expand without bound.
fn take_text<'a>(texts: &mut [Option<&'a [u8]>], index: &str) -> serde_json::Result<&'a str> {
    let text = index.parse().ok().and_then(|index: usize| texts.get_mut(index)?.take());
    let text = text.ok_or_else(|| serde_json::Error::custom("a long string is missing"))?;
    str::from_utf8(text).map_err(serde_json::Error::custom)
}

fn restore(value: &mut Value, texts: &mut [Option<&[u8]>]) -> serde_json::Result<()> {
    match value {
        Value::String(mark) if mark.starts_with(MARK) => {
            *mark = take_text(texts, &mark[1..])?.to_owned();
            Ok(())
        }
        Value::Array(items) => items.iter_mut().try_for_each(|item| restore(item, texts)),
        Value::Object(members) => members.values_mut().try_for_each(|member| restore(member, texts)),
        _ => Ok(()),
    }
}
