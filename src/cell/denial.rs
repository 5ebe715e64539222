//! Turns Deno's description of a denial into plugcell's message and Node's error code.

use std::path::{Path, PathBuf};

use nix::errno::Errno;
use serde_json::{Value, json};

use super::guard::{DENIED_URL_PREFIX, PROTECTED_PATH_PREFIX};
use super::{CELL, Cell, fs};
use crate::grants::directories::resolve_real_path;
use crate::grants::{Permission, Service};

/// Splits one of Deno's descriptions, such as `read access to "/etc/passwd"`, into its kind and its target.
fn split_description(description: &str) -> Option<(&str, Option<&str>)> {
    let (kind, rest) = description.split_once(" access")?;
    Some((kind, rest.strip_prefix(" to \"").and_then(|rest| rest.strip_suffix('"'))))
}

/// Returns the access in one of Deno's descriptions, if a permission can express it.
pub(super) fn parse_access(description: &str) -> Option<Permission> {
    let (kind, target) = split_description(description)?;
    let to_absolute = |path: &str| std::path::absolute(path).unwrap_or_else(|_| PathBuf::from(path));
    Some(match kind {
        // The links there lead to files that only this process has by that name.
        "read" if target?.starts_with("/proc/self/") => Permission::Read(Some(target?.into())),
        // Addon loaders read this link to find the C library, and continue without it.
        "read" if target? == "/proc/self/exe" => Permission::Read(Some(target?.into())),
        "read" => Permission::Read(Some(resolve_real_path(&to_absolute(target?)))),
        "write" => {
            // A protected link is named as it is written, because a grant for its target would not allow it.
            let written = to_absolute(target?);
            let is_protected = CELL.get().is_some_and(|cell| cell.is_protected(&written));
            Permission::Write(Some(if is_protected { written } else { resolve_real_path(&written) }))
        }
        "all" => Permission::Write(Some(target?.strip_prefix(PROTECTED_PATH_PREFIX)?.into())),
        "run" => Permission::Run(target.map(str::to_owned)),
        "ffi" => Service::Native.into(),
        "net" => {
            let target = target?;
            let url = target.strip_prefix("unix:").and_then(|rest| rest.strip_prefix(DENIED_URL_PREFIX));
            Permission::Net(Some(url.unwrap_or(target).parse().ok()?))
        }
        _ => return None,
    })
}

/// Returns the description of the denied access in `message`, which is that of a `NotCapable` error.
fn find_description(message: &str) -> Option<String> {
    let description = message.strip_prefix("Requires ").and_then(|rest| rest.rsplit_once(", run again with"));
    // Such as `remove 'path'`.
    let get_file_denial = || message.ends_with('\'').then(fs::get_last_denial).flatten();
    description.map(|(description, _)| description.to_owned()).or_else(get_file_denial)
}

/// Records the denial that Deno's `message` describes, and returns plugcell's message for it.
pub(super) fn explain(message: &str) -> String {
    let (Some(cell), Some(description)) = (CELL.get(), find_description(message)) else { return message.to_owned() };
    match parse_access(&description) {
        Some(Permission::Service(Service::Native)) if cell.grants.load().has(Service::Native) => {
            let message = "this program cannot load native addons, because it does not export Node-API\n\
                help: link it with -Wl,--export-dynamic-symbol=PATTERN for napi_*, node_api_* and uv_*, \
                or name a plugcell program with HostBuilder::program";
            cell.link.notify("log", &json!({ "level": "error", "message": message }));
            message.to_owned()
        }
        Some(access) => {
            let error = cell.record_denial(cell.find_needed_grant(access));
            // An MCP server has no manifest. The host adds the command that allows the access.
            match error.help.as_deref().filter(|_| !cell.spec.is_main) {
                Some(help) => format!("{error}\nhelp: {help}"),
                None => error.to_string(),
            }
        }
        None => {
            let message = format!("plugin \"{}\" may not have {description}: no grant allows that", cell.spec.name);
            cell.link.notify("log", &json!({ "level": "warn", "message": format!("denied: {message}") }));
            message
        }
    }
}

impl Cell {
    /// Returns the error number for a denied read of `path`.
    ///
    /// Packages continue after `ENOENT` only, so that is the answer whether or not `path` exists. It would
    /// be harmful in two cases: a guard would take its rules for absent, and a plugin that may write `path`
    /// would replace it with a new file.
    fn get_read_errno(&self, path: &Path) -> Errno {
        let grants = self.grants.load();
        let may_overwrite = grants.allows(&Permission::Write(Some(path.to_owned()))) && path.exists();
        if may_overwrite || grants.has(Service::Calls) { Errno::EACCES } else { Errno::ENOENT }
    }
}

/// Returns `code`, `errno` and `path` of Node's error for the denial that Deno's `message` describes.
pub(super) fn get_node_properties(message: &str) -> Value {
    let description = find_description(message).unwrap_or_default();
    let (kind, target) = split_description(&description).unwrap_or_default();
    let (errno, path) = match (CELL.get(), parse_access(&description), target) {
        (Some(cell), Some(Permission::Read(Some(path))), _) => (cell.get_read_errno(&path), target),
        (_, Some(Permission::Write(_)), Some(path)) => {
            (Errno::EACCES, Some(path.strip_prefix(PROTECTED_PATH_PREFIX).unwrap_or(path)))
        }
        // Deno's own denial of a file in `/proc`, `/sys` or `/dev`.
        (Some(cell), None, Some(path)) if kind == "all" => (cell.get_read_errno(Path::new(path)), target),
        (_, Some(_), _) => (Errno::EACCES, None),
        _ => (Errno::EPERM, None),
    };
    let mut properties = json!({ "code": format!("{errno:?}"), "errno": -(errno as i32) });
    if let Some(path) = path {
        properties["path"] = path.into();
    }
    properties
}
