//! Version 1 of the state files' format.
//!
//! `state.json`, the snapshot, is one JSON object. `state.journal` is [`HEADER`] and then one line for each later
//! write: `[key, value]`, or `[key]` for a removal. The journal ends at its first NUL, where preallocated space begins,
//! and an unterminated last line is an interrupted write that was never acknowledged.

use std::fmt::Display;
use std::path::Path;

use indexmap::IndexMap;
use serde_json::Value;
use serde_json::value::RawValue;

use super::StateWrite;
use crate::error::{Error, Result};
use crate::json::strip_bom;

/// The journal's first line, which carries the format version of both files.
pub(super) const HEADER: &[u8] = b"{\"plugcellState\":1}\n";

/// A key and its value's JSON text, or `None` for a removal.
pub(super) type JournalEntry<'a> = (String, Option<&'a str>);

/// The parsed contents of the journal from some offset on.
pub(super) struct JournalTail<'a> {
    pub entries: Vec<JournalEntry<'a>>,
    /// Bytes up to the end of the last complete line.
    pub length: u64,
    /// Whether part of an interrupted write follows that line.
    pub is_torn: bool,
}

/// Parses `bytes`, which were read from the journal at `path`, from `offset` to its end.
pub(super) fn parse_journal<'a>(bytes: &'a [u8], offset: u64, path: &Path) -> Result<JournalTail<'a>> {
    let written = &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())];
    if offset == 0 && !written.starts_with(HEADER) && !HEADER.starts_with(written) {
        return Err(create_damage_error(path, "its header is invalid, or a newer plugcell wrote it"));
    }
    let length = memchr::memrchr(b'\n', written).map_or(0, |index| index + 1);
    let lines = written[..length].split_inclusive(|byte| *byte == b'\n').skip(usize::from(offset == 0));
    let entries: serde_json::Result<Vec<_>> =
        lines.filter(|line| !line.trim_ascii().is_empty()).map(parse_line).collect();
    Ok(JournalTail {
        entries: entries.map_err(|cause| create_damage_error(path, cause))?,
        length: length as u64,
        is_torn: bytes[length..].iter().any(|byte| *byte != 0),
    })
}

fn parse_line(line: &[u8]) -> serde_json::Result<JournalEntry<'_>> {
    let items: Vec<&RawValue> = serde_json::from_slice(line)?;
    match items[..] {
        [key] => Ok((serde_json::from_str(key.get())?, None)),
        [key, value] => Ok((serde_json::from_str(key.get())?, Some(value.get()))),
        _ => Err(serde::de::Error::invalid_length(items.len(), &"a key and at most one value")),
    }
}

/// Parses `snapshot`, the contents of `path`, and applies `entries` to it. Values stay JSON text, of any depth.
pub(super) fn replay_journal<'a>(
    snapshot: Option<&'a [u8]>,
    entries: Vec<JournalEntry<'a>>,
    path: &Path,
) -> Result<IndexMap<String, &'a str>> {
    let text = snapshot.map_or(Ok("{}"), str::from_utf8).map_err(|cause| create_damage_error(path, cause))?;
    let stored: IndexMap<String, &RawValue> =
        serde_json::from_str(strip_bom(text)).map_err(|cause| create_damage_error(path, cause))?;
    let mut values: IndexMap<String, &str> = stored.into_iter().map(|(key, value)| (key, value.get())).collect();
    for (key, json) in entries {
        match json {
            Some(json) => values.insert(key, json),
            None => values.swap_remove(&key),
        };
    }
    Ok(values)
}

/// Appends the journal line of `write` to `output`.
pub(super) fn encode_line(write: &StateWrite, output: &mut Vec<u8>) {
    output.push(b'[');
    encode_key(&write.key, output);
    if let Some(json) = &write.json {
        output.push(b',');
        output.extend_from_slice(json.as_bytes());
    }
    output.extend_from_slice(b"]\n");
}

pub(super) fn encode_snapshot(values: &IndexMap<String, &str>) -> Vec<u8> {
    let size: usize = values.iter().map(|(key, json)| key.len() + json.len() + "\"\":,".len()).sum();
    let mut output = Vec::with_capacity(size + "{}".len());
    output.push(b'{');
    for (index, (key, json)) in values.iter().enumerate() {
        if index > 0 {
            output.push(b',');
        }
        encode_key(key, &mut output);
        output.push(b':');
        output.extend_from_slice(json.as_bytes());
    }
    output.push(b'}');
    output
}

fn encode_key(key: &str, output: &mut Vec<u8>) {
    output.extend_from_slice(Value::from(key).to_string().as_bytes());
}

fn create_damage_error(path: &Path, cause: impl Display) -> Error {
    Error::storage(path, format!("the file is damaged: {cause}"))
        .with_help("it has not been modified; repair it, or move it away to start without it")
}
