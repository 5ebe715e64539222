//! Finds and reads the configuration files of MCP clients.

use std::env;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::error::{Error, ErrorCode, Result};
use crate::grants::directories::BaseDirectories;
use crate::json::{Object, parse_object, strip_bom};

const PROJECT_FILES: [&str; 3] = [".mcp.json", ".cursor/mcp.json", ".vscode/mcp.json"];
const HOME_FILES: [&str; 3] = [".claude.json", ".cursor/mcp.json", ".copilot/mcp-config.json"];
/// Relative to `$XDG_CONFIG_HOME`.
const PROFILE_FILES: [&str; 2] = ["Claude/claude_desktop_config.json", "Code/User/mcp.json"];
/// Where VS Code keeps `servers`: in `mcp.json`, in `settings.json`, and in a `.code-workspace` file.
const VSCODE_PARENTS: [&[&str]; 3] = [&[], &["mcp"], &["settings", "mcp"]];

/// The program that reads a file, which determines the syntax of its variables.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Client {
    ClaudeDesktop,
    /// Also VS Code's portable format.
    ClaudeCode,
    Cursor,
    VsCode,
    /// The file's path does not show it, so every syntax is accepted.
    Unknown,
}

/// One object of server entries in a file.
pub(super) struct Section {
    pub client: Client,
    /// The keys that lead to the object.
    pub keys: Vec<String>,
    pub entries: Object,
    /// The project that the entries apply to, or `None` if they apply to all.
    pub project: Option<PathBuf>,
    /// The key of the entry that replaces them. Of equal keys in several scopes, a client uses only the narrowest.
    pub replacement_key: &'static str,
    /// VS Code's `inputs`.
    pub inputs: Value,
    /// VS Code's top-level `sandbox`.
    pub sandbox: Value,
}

/// The clients' configuration files that exist in the workspace and in the user's home.
pub(super) fn find_files(directories: &BaseDirectories) -> Vec<PathBuf> {
    let profile = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let profile = profile.or_else(|| Some(directories.home.as_ref()?.join(".config")));
    let groups = [
        (&directories.workspace, &PROJECT_FILES[..]),
        (&directories.home, &HOME_FILES[..]),
        (&profile, &PROFILE_FILES[..]),
    ];
    let mut files = Vec::new();
    for (directory, names) in groups {
        for path in names.iter().filter_map(|name| Some(directory.as_ref()?.join(name))) {
            if path.is_file() && !files.contains(&path) {
                files.push(path);
            }
        }
    }
    files
}

pub(super) fn read_text(path: &Path) -> Result<String> {
    std::fs::read_to_string(path).map_err(|cause| {
        let message = format!("cannot read {}: {cause}", path.display());
        match cause.kind() {
            std::io::ErrorKind::NotFound => Error::new(ErrorCode::NotFound, message),
            std::io::ErrorKind::InvalidData => {
                Error::new(ErrorCode::InvalidInput, message).with_help("save it as UTF-8")
            }
            _ => Error::new(ErrorCode::InvalidInput, message),
        }
    })
}

/// Reads the sections of the file at the absolute `path`. `home` is the user's home directory.
pub(super) fn read_sections(path: &Path, home: Option<&Path>) -> Result<Vec<Section>> {
    let text = read_text(path)?;
    if strip_bom(&text).trim().is_empty() {
        return Ok(Vec::new());
    }
    let root = Value::Object(parse_object(&text, path).map_err(|error| error.with_code(ErrorCode::InvalidInput))?);
    let (client, project) = classify_path(path, home);
    let is_user_scope = project.is_none() && client != Client::ClaudeDesktop && client != Client::Unknown;
    let replacement_key = if is_user_scope { "plugcell-user" } else { "plugcell" };

    let mut sections = Vec::new();
    let mut add_section = |client, keys: &[&str], project: Option<PathBuf>, replacement_key| {
        let parent = keys[..keys.len() - 1].iter().fold(&root, |value, key| &value[*key]);
        let entries = match &parent[keys[keys.len() - 1]] {
            Value::Null => return Ok(()),
            Value::Object(entries) => entries.clone(),
            _ => {
                let message = format!("{}: {} must be an object of servers by name", path.display(), keys.join("."));
                return Err(Error::new(ErrorCode::InvalidInput, message));
            }
        };
        let keys = keys.iter().map(|key| (*key).to_owned()).collect();
        let (inputs, sandbox) = (parent["inputs"].clone(), parent["sandbox"].clone());
        sections.push(Section { client, keys, entries, project, replacement_key, inputs, sandbox });
        Ok(())
    };
    add_section(client, &["mcpServers"], project.clone(), replacement_key)?;
    for parent in VSCODE_PARENTS {
        add_section(Client::VsCode, &[parent, &["servers"][..]].concat(), project.clone(), replacement_key)?;
    }
    for directory in root["projects"].as_object().into_iter().flat_map(Object::keys) {
        let keys = ["projects", directory.as_str(), "mcpServers"];
        add_section(Client::ClaudeCode, &keys, Some(directory.into()), "plugcell-local")?;
    }
    Ok(sections)
}

/// The client that reads the file at `path`, and the project that the file belongs to.
fn classify_path(path: &Path, home: Option<&Path>) -> (Client, Option<PathBuf>) {
    let get_name = |height: usize| path.ancestors().nth(height).and_then(Path::file_name)?.to_str();
    let get_project =
        |height: usize| path.ancestors().nth(height).filter(|directory| Some(*directory) != home).map(Path::to_owned);
    match (get_name(1).unwrap_or_default(), get_name(0).unwrap_or_default()) {
        (_, "claude_desktop_config.json") => (Client::ClaudeDesktop, None),
        (_, ".mcp.json") => (Client::ClaudeCode, get_project(1)),
        (_, ".claude.json") | (".copilot", _) => (Client::ClaudeCode, None),
        (".cursor", _) => (Client::Cursor, get_project(2)),
        (".vscode", _) => (Client::VsCode, get_project(2)),
        ("User", _) => (Client::VsCode, None),
        (_, name) if name.ends_with(".code-workspace") => (Client::VsCode, get_project(1)),
        _ => (Client::Unknown, None),
    }
}
