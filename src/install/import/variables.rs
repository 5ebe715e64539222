//! Expands the `${…}` references in a client's configuration.

use std::collections::BTreeMap;
use std::env;
use std::path::Path;

use super::file::{Client, Section};
use crate::json::items;

/// A reference that has no value during the import.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(super) enum Unresolved {
    /// An environment variable that is not set.
    Variable(String),
    /// The id of one of VS Code's `inputs`.
    Input(String),
    /// The text between the braces of a reference that only the client can expand.
    Other(String),
}

impl Unresolved {
    /// Says what is missing, and how to supply it.
    pub fn describe(&self) -> String {
        match self {
            Self::Variable(name) => format!("the environment variable {name} is not set"),
            Self::Input(id) => format!("the input \"{id}\" has no value; pass --input {id}=VALUE"),
            Self::Other(text) if text.starts_with("workspace") => {
                format!("${{{text}}} has no value; pass --workspace DIR")
            }
            Self::Other(text) => format!("only the client can expand ${{{text}}}"),
        }
    }
}

/// A text after its expansion.
#[derive(Debug, Default)]
pub(super) struct Expansion {
    /// Unresolved references remain as they were written.
    pub text: String,
    /// The original text without any reference.
    pub literal_text: String,
    pub unresolved: Vec<Unresolved>,
}

/// The values of one section's references.
pub(super) struct Variables<'a> {
    pub section: &'a Section,
    pub home: Option<&'a Path>,
    pub workspace: Option<&'a Path>,
    /// The operator's values for VS Code's inputs, by id.
    pub inputs: &'a BTreeMap<String, String>,
}

impl Variables<'_> {
    /// Expands `template` once: a value is never searched for further references.
    pub fn expand(&self, template: &str) -> Expansion {
        let (mut expansion, mut rest) = (Expansion::default(), template);
        while let Some((before, after)) = rest.split_once("${")
            && let Some((reference, after)) = after.split_once('}')
        {
            expansion.text.push_str(before);
            expansion.literal_text.push_str(before);
            let written = format!("${{{reference}}}");
            match self.resolve_reference(reference) {
                Some(Ok(value)) => expansion.text.push_str(&value),
                Some(Err(unresolved)) => {
                    expansion.text.push_str(&written);
                    expansion.unresolved.push(unresolved);
                }
                None => {
                    expansion.text.push_str(&written);
                    expansion.literal_text.push_str(&written);
                }
            }
            rest = after;
        }
        expansion.text.push_str(rest);
        expansion.literal_text.push_str(rest);
        expansion
    }

    /// Returns `None` if the client treats `${reference}` as plain text.
    fn resolve_reference(&self, reference: &str) -> Option<Result<String, Unresolved>> {
        match self.section.client {
            Client::ClaudeDesktop => None,
            Client::ClaudeCode => resolve_shell_reference(reference),
            Client::Cursor | Client::VsCode => self.resolve_editor_reference(reference),
            Client::Unknown => self.resolve_editor_reference(reference).or_else(|| resolve_shell_reference(reference)),
        }
    }

    fn resolve_editor_reference(&self, reference: &str) -> Option<Result<String, Unresolved>> {
        let format_path = |path: Option<&Path>| {
            path.map(|path| path.display().to_string()).ok_or_else(|| Unresolved::Other(reference.to_owned()))
        };
        Some(match reference.split_once(':').unwrap_or((reference, "")) {
            ("env", name) if !name.is_empty() => env::var(name).map_err(|_| Unresolved::Variable(name.to_owned())),
            ("input", id) if !id.is_empty() => self.find_input(id).ok_or_else(|| Unresolved::Input(id.to_owned())),
            ("userHome", "") => format_path(self.home),
            ("workspaceFolder" | "workspaceRoot" | "cwd", "") => format_path(self.workspace),
            ("workspaceFolderBasename", "") => format_path(self.workspace.and_then(Path::file_name).map(Path::new)),
            ("pathSeparator" | "/", "") => Ok("/".to_owned()),
            ("config" | "command" | "workspaceFolder", _) | ("file" | "fileDirname" | "execPath", "") => {
                Err(Unresolved::Other(reference.to_owned()))
            }
            _ => return None,
        })
    }

    fn find_input(&self, id: &str) -> Option<String> {
        let declared = items(Some(&self.section.inputs)).iter().find(|input| input["id"] == id);
        let default = declared.and_then(|input| input["default"].as_str()).filter(|default| !default.is_empty());
        self.inputs.get(id).map(String::as_str).or(default).map(str::to_owned)
    }
}

/// Resolves `NAME` or `NAME:-default`.
fn resolve_shell_reference(reference: &str) -> Option<Result<String, Unresolved>> {
    let (name, default) = reference.split_once(":-").map_or((reference, None), |(name, default)| (name, Some(default)));
    let value = is_variable_name(name).then(|| env::var(name).ok())?;
    let value = value.filter(|value| !value.is_empty() || default.is_none()).or(default.map(str::to_owned));
    Some(value.ok_or_else(|| Unresolved::Variable(name.to_owned())))
}

pub(super) fn is_variable_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}
