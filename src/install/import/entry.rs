//! Converts one entry of a client's configuration into the inputs of an install.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::command::{Target, parse_command, split_command};
use super::file::{Client, read_text};
use super::variables::{Expansion, Unresolved, Variables};
use crate::error::{Error, ErrorCode};
use crate::json::strip_bom;
use crate::secrets::find_in_variable;

/// Why an entry is not imported.
pub(super) enum Rejection {
    /// It is valid, and not something that plugcell runs.
    Unsupported(String),
    Invalid(Error),
}

fn reject_as_invalid(message: impl std::fmt::Display) -> Rejection {
    Rejection::Invalid(Error::new(ErrorCode::InvalidInput, message))
}

/// A server that an entry starts.
#[derive(Default)]
pub(super) struct ServerEntry {
    /// As `plugcell install` takes it.
    pub source: String,
    /// The package's `bin` that the entry names, if it names one.
    pub bin: Option<String>,
    pub args: Vec<String>,
    pub variables: BTreeMap<String, String>,
    /// Variables whose values only the client knows, as they were written. The replacement entry passes them on.
    pub forwarded: BTreeMap<String, String>,
    /// What relative paths resolve against.
    pub directory: Option<PathBuf>,
    pub warnings: Vec<String>,
}

/// Reads `entry`, whose references `variables` expands.
pub(super) fn parse_entry(entry: &Value, variables: &Variables<'_>) -> Result<ServerEntry, Rejection> {
    let command = match &entry["command"] {
        _ if !entry.is_object() => return Err(Rejection::Unsupported("it is not an object".to_owned())),
        _ if entry["disabled"] == true || entry["enabled"] == false => {
            return Err(Rejection::Unsupported("it is disabled".to_owned()));
        }
        Value::String(command) if entry["type"].as_str().is_none_or(|kind| ["stdio", "local"].contains(&kind)) => {
            command
        }
        _ if entry.get("url").or(entry.get("serverUrl")).is_some() => {
            return Err(Rejection::Unsupported("it is a remote server".to_owned()));
        }
        _ => return Err(Rejection::Unsupported("it has no command for a stdio server".to_owned())),
    };
    let args = match &entry["args"] {
        Value::Null => Some(Vec::new()),
        Value::Array(args) => args.iter().map(format_scalar).collect(),
        _ => None,
    };
    let args = args.ok_or_else(|| reject_as_invalid("args must be a list of strings"))?;
    let expanded: Vec<Expansion> = args.iter().map(|arg| variables.expand(arg)).collect();
    let mut words = split_command(&variables.expand(command).text);
    if words.len() > 1 && command.contains(['"', '\'']) {
        return Err(Rejection::Unsupported("its command has shell quoting; move the arguments to args".to_owned()));
    }
    words.extend(expanded.iter().map(|arg| arg.text.clone()));
    let launch = parse_command(&words).map_err(Rejection::Unsupported)?;

    let mut reader = EntryReader { variables, server: ServerEntry { bin: launch.bin, ..ServerEntry::default() } };
    for (index, arg) in expanded.iter().enumerate() {
        reader.check_resolved(&format!("args[{index}]"), arg)?;
    }
    reader.read_directory(&entry["cwd"])?;
    reader.server.source = match launch.target {
        Target::Remote(source) => source,
        Target::Path(path) => reader.resolve_script(&path)?,
    };
    let env_file = entry["envFile"].as_str().map(|file| reader.expand_field("envFile", file)).transpose()?;
    for file in launch.env_files.iter().chain(&env_file) {
        reader.read_env_file(file)?;
    }
    reader.read_variables(&entry["env"])?;
    reader.server.variables.extend(launch.variables);
    reader.server.args = launch.args;
    reader.pin_relative_paths();
    reader.add_scope_warnings(&entry.to_string());
    Ok(reader.server)
}

fn format_scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// Makes `path` absolute, where `~` is `home` and a relative path is in `directory`.
pub(super) fn resolve_path(path: &str, home: Option<&Path>, directory: Option<&Path>) -> Option<PathBuf> {
    let path = Path::new(path);
    let absolute = match path.strip_prefix("~") {
        Ok(rest) => home?.join(rest),
        Err(_) if path.is_absolute() => path.to_owned(),
        Err(_) => directory?.join(path),
    };
    Some(absolute.components().collect())
}

struct EntryReader<'a> {
    variables: &'a Variables<'a>,
    server: ServerEntry,
}

impl EntryReader<'_> {
    /// Fails if the value of `field` has an unresolved reference, unless the client would pass that as text too.
    fn check_resolved(&mut self, field: &str, value: &Expansion) -> Result<(), Rejection> {
        for unresolved in &value.unresolved {
            let message = format!("{field}: {}", unresolved.describe());
            match unresolved {
                Unresolved::Variable(name)
                    if self.variables.section.client == Client::ClaudeCode
                        || value.text.contains(&format!("${{{name}}}")) =>
                {
                    self.server.warnings.push(format!("{message}, so the reference stays as text"));
                }
                _ => return Err(reject_as_invalid(message)),
            }
        }
        Ok(())
    }

    fn expand_field(&mut self, field: &str, template: &str) -> Result<String, Rejection> {
        let value = self.variables.expand(template);
        self.check_resolved(field, &value).map(|()| value.text)
    }

    fn resolve_path(&self, path: &str) -> Result<PathBuf, Rejection> {
        resolve_path(path, self.variables.home, self.server.directory.as_deref())
            .ok_or_else(|| reject_as_invalid(format!("the path {path} is relative; pass --workspace DIR")))
    }

    fn read_directory(&mut self, cwd: &Value) -> Result<(), Rejection> {
        self.server.directory = self.variables.workspace.map(Path::to_owned);
        let Some(template) = cwd.as_str() else { return Ok(()) };
        let expanded = self.expand_field("cwd", template)?;
        let directory = self.resolve_path(&expanded)?;
        if self.server.directory.as_ref() != Some(&directory) {
            self.server.warnings.push(format!(
                "its working directory will be the workspace; its relative paths were resolved against {}",
                directory.display()
            ));
        }
        self.server.directory = Some(directory);
        Ok(())
    }

    /// Like Node, it accepts a script without its extension.
    fn resolve_script(&self, path: &str) -> Result<String, Rejection> {
        let path = self.resolve_path(path)?;
        let found = [path.clone(), path.with_added_extension("js")].into_iter().find(|path| path.exists());
        let missing =
            || Rejection::Invalid(Error::new(ErrorCode::NotFound, format!("{} does not exist", path.display())));
        found.map(|path| path.display().to_string()).ok_or_else(missing)
    }

    fn read_env_file(&mut self, path: &str) -> Result<(), Rejection> {
        let text = read_text(&self.resolve_path(path)?).map_err(Rejection::Invalid)?;
        deno_dotenv::parse_env_content_hook(strip_bom(&text), &mut |name: &str, value: &str| {
            self.server.variables.insert(name.to_owned(), value.to_owned());
        });
        Ok(())
    }

    fn read_variables(&mut self, env: &Value) -> Result<(), Rejection> {
        if !env.is_null() && !env.is_object() {
            return Err(reject_as_invalid("env must be an object of strings"));
        }
        for (name, value) in env.as_object().into_iter().flatten() {
            self.server.variables.remove(name);
            if value.is_null() {
                continue;
            }
            let template =
                format_scalar(value).ok_or_else(|| reject_as_invalid(format!("env.{name} must be a string")))?;
            let value = self.variables.expand(&template);
            if !value.unresolved.is_empty() && is_printable(name, &template, &value) {
                self.server.forwarded.insert(name.clone(), template);
            } else {
                self.check_resolved(&format!("env.{name}"), &value)?;
                self.server.variables.insert(name.clone(), value.text);
            }
        }
        Ok(())
    }

    /// Makes `.`, `./…` and `../…` absolute, so that they and their grants agree in any working directory.
    fn pin_relative_paths(&mut self) {
        let ServerEntry { args, variables, directory, .. } = &mut self.server;
        for text in args.iter_mut().chain(variables.values_mut()) {
            let start = text.find('=').filter(|_| text.starts_with('-')).map_or(0, |index| index + 1);
            let value = &text[start..];
            let is_explicit = matches!(value.split('/').next(), Some("." | ".."));
            if let Some(path) = resolve_path(value, None, directory.as_deref())
                && (is_explicit || value.contains('/') && !value.starts_with('/') && path.exists())
            {
                text.replace_range(start.., &path.to_string_lossy());
            }
        }
    }

    fn add_scope_warnings(&mut self, entry_json: &str) {
        let section = self.variables.section;
        if section.client == Client::ClaudeDesktop && entry_json.contains("${") {
            self.server.warnings.push("Claude Desktop documents no variables, so ${…} stays as text".to_owned());
        } else if let Some(workspace) = self.variables.workspace.filter(|_| section.project.is_none())
            && entry_json.contains("${workspaceFolder")
        {
            self.server.warnings.push(format!("${{workspaceFolder}} is {} in every project", workspace.display()));
        }
    }
}

/// Whether `template`, the value of the variable `name`, has no secret outside its references.
fn is_printable(name: &str, template: &str, value: &Expansion) -> bool {
    let literal = value.literal_text.trim();
    !template.contains(":-") && (literal.eq_ignore_ascii_case("bearer") || find_in_variable(name, literal).is_empty())
}
