//! Builds the entry that replaces imported ones, and writes it into the client's file.

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use jsonc_parser::cst::{CstInputValue, CstObject, CstObjectProp, CstRootNode};
use serde_json::{Value, json};

use super::command::get_program_name;
use super::file::{Client, Section, read_text};
use crate::error::{AtPath, Error, ErrorCode, Result};
use crate::json::{items, options, strip_bom};
use crate::store::files;

/// The changes to one section.
pub(super) struct SectionEdit<'a> {
    pub section: &'a Section,
    /// The key of the replacement entry, which an earlier import may have written.
    pub key: String,
    program: &'a Path,
    /// The arguments after the servers' names.
    flags: Vec<String>,
    /// The installed names of the servers that the replacement entry runs.
    names: Vec<String>,
    /// The variables that the client passes to plugcell, with their references.
    forwarded: BTreeMap<String, String>,
    /// The keys of the entries to remove.
    pub replaced_keys: Vec<String>,
}

impl<'a> SectionEdit<'a> {
    /// `store` is the value of `--home`, or `None` for the default store.
    pub fn new(section: &'a Section, program: &'a Path, store: Option<&Path>) -> Self {
        let flags: Vec<String> =
            store.iter().flat_map(|store| ["--home".to_owned(), store.display().to_string()]).collect();
        let (key, names) = (1..)
            .map(|number| format_numbered_name(section.replacement_key, number))
            .find_map(|key| match section.entries.get(&key) {
                None => Some((key, Vec::new())),
                Some(entry) => read_server_names(entry, program, &flags).map(|names| (key, names)),
            })
            .expect("a section has finitely many keys");
        Self { section, key, program, flags, names, forwarded: BTreeMap::new(), replaced_keys: Vec::new() }
    }

    /// A variable of `forwarded` that the replacement entry already passes with another value.
    pub fn find_conflict<'b>(&self, forwarded: &'b BTreeMap<String, String>) -> Option<&'b String> {
        let existing = self.section.entries.get(&self.key);
        let get_value = |name: &String| {
            self.forwarded.get(name).map(String::as_str).or_else(|| existing?["env"][name.as_str()].as_str())
        };
        forwarded
            .iter()
            .find(|(name, value)| get_value(name).is_some_and(|used| used != value.as_str()))
            .map(|(name, _)| name)
    }

    /// Replaces the entry `key` with the installed server `name`.
    pub fn add_server(&mut self, key: &str, name: &str, forwarded: BTreeMap<String, String>) {
        self.replaced_keys.push(key.to_owned());
        if !self.names.iter().any(|known| known == name) {
            self.names.push(name.to_owned());
        }
        self.forwarded.extend(forwarded);
    }

    /// The replacement entry, without what the operator has added to an existing one.
    pub fn build_entry(&self) -> Value {
        let mut entry = if self.section.client == Client::VsCode { json!({ "type": "stdio" }) } else { json!({}) };
        entry["command"] = self.program.display().to_string().into();
        entry["args"] = [&["mcp".to_owned()][..], &self.names[..], &self.flags[..]].concat().into();
        if !self.forwarded.is_empty() {
            entry["env"] = json!(self.forwarded);
        }
        entry
    }

    /// Returns `None` if the entries in `root` differ from those that were imported.
    fn apply(&self, root: &CstRootNode) -> Option<()> {
        let mut entries = root.object_value()?;
        for key in &self.section.keys {
            entries = list_properties(&entries, key).pop()?.object_value()?;
        }
        let current = entries.to_serde_value()?;
        if self.replaced_keys.iter().chain([&self.key]).any(|key| current.get(key) != self.section.entries.get(key)) {
            return None;
        }
        match list_properties(&entries, &self.key).pop() {
            Some(existing) => self.extend_entry(&existing.object_value()?)?,
            None => drop(entries.append(&self.key, convert_value(&self.build_entry()))),
        }
        self.replaced_keys.iter().flat_map(|key| list_properties(&entries, key)).for_each(CstObjectProp::remove);
        Some(())
    }

    fn extend_entry(&self, entry: &CstObject) -> Option<()> {
        let args = entry.array_value("args")?;
        let existing_count = read_server_names(&entry.to_serde_value()?, self.program, &self.flags)?.len();
        for (index, name) in self.names.iter().enumerate().skip(existing_count) {
            args.insert(index + 1, CstInputValue::String(name.clone()));
        }
        for (name, value) in &self.forwarded {
            let env = entry.object_value_or_set("env");
            if env.get(name).is_none() {
                env.append(name, CstInputValue::String(value.clone()));
            }
        }
        Some(())
    }
}

/// `base` for the number 1, and `base-2` and so on for the others.
pub(super) fn format_numbered_name(base: &str, number: usize) -> String {
    if number == 1 { base.to_owned() } else { format!("{base}-{number}") }
}

/// The servers that `entry` names, if it is exactly `plugcell mcp NAME… FLAGS`. Any other flag,
/// such as a grant, would apply to the servers that are added.
fn read_server_names(entry: &Value, program: &Path, flags: &[String]) -> Option<Vec<String>> {
    let command = entry["command"].as_str()?;
    let args: Vec<String> =
        items(entry.get("args")).iter().map(|arg| arg.as_str().map(str::to_owned)).collect::<Option<_>>()?;
    let (subcommand, names) = args.strip_suffix(flags)?.split_first()?;
    let is_plugcell = Path::new(command) == program || get_program_name(command) == "plugcell";
    let has_only_names = !names.is_empty() && names.iter().all(|name| !name.starts_with('-') && !name.contains(':'));
    (is_plugcell && subcommand == "mcp" && has_only_names).then(|| names.to_vec())
}

/// JSON allows a key to be repeated, and the last one counts.
fn list_properties(object: &CstObject, key: &str) -> Vec<CstObjectProp> {
    object.properties().into_iter().filter(|property| property.decoded_name().as_deref() == Some(key)).collect()
}

fn convert_value(value: &Value) -> CstInputValue {
    match value {
        Value::Object(members) => {
            CstInputValue::Object(members.iter().map(|(key, value)| (key.clone(), convert_value(value))).collect())
        }
        // A number's text is written verbatim, which keeps any other value on one line.
        Value::Array(items) => {
            CstInputValue::Number(format!("[{}]", items.iter().map(Value::to_string).collect::<Vec<_>>().join(", ")))
        }
        _ => CstInputValue::Number(value.to_string()),
    }
}

/// Applies `edits` to the file at `path`, and returns the path of its backup.
///
/// The file is read again, since its client may have changed other parts of it during the installs.
pub(super) fn write_edits(path: &Path, edits: &[SectionEdit<'_>]) -> Result<PathBuf> {
    let text = read_text(path)?;
    let body = strip_bom(&text);
    let root = CstRootNode::parse(body, &options()).at(path)?;
    edits.iter().try_for_each(|edit| edit.apply(&root)).ok_or_else(|| {
        let message = format!("the servers in {} changed during the import, so it was not edited", path.display());
        Error::new(ErrorCode::Unavailable, message).with_help("run the import again")
    })?;
    let permissions = path.metadata().at(path)?.permissions();
    let backup = write_backup(path, &text)?;
    files::replace(path, format!("{}{root}", &text[..text.len() - body.len()]).as_bytes())?;
    fs::set_permissions(path, permissions).at(path)?;
    Ok(backup)
}

/// Writes `text` to `FILE.bak`, or `FILE.bak-2` and so on: an earlier backup is never overwritten.
fn write_backup(path: &Path, text: &str) -> Result<PathBuf> {
    let mut number = 1;
    loop {
        let backup = path.with_added_extension(format_numbered_name("bak", number));
        match OpenOptions::new().write(true).create_new(true).mode(0o600).open(&backup) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => number += 1,
            opened => {
                opened
                    .and_then(|mut file| file.write_all(text.as_bytes()).and_then(|()| file.sync_all()))
                    .at(&backup)?;
                return Ok(backup);
            }
        }
    }
}
