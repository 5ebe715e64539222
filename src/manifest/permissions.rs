//! Permissions as every dialect spells them.

use serde_json::Value;

use crate::error::{Error, ErrorCode, Result};
use crate::grants::{Permission, Permissions};
use crate::json::items;

/// The unscoped names of CortexPrism's `capabilities` and of TIMPS, in our spelling.
fn translate(name: &str) -> Option<&'static str> {
    Some(match name {
        "network" | "network:fetch" | "net:outbound" | "net:inbound" => "net",
        "fs:read" | "fs:list" | "fs:search" => "read",
        "fs:write" | "fs:edit" | "fs:delete" => "write",
        "shell:run" | "process:spawn" => "run",
        "env:read" => "env",
        "memory:store" => "memory:write",
        "middleware:pre" | "middleware:post" => "calls",
        _ => return None,
    })
}

/// Reads `capabilities`. Most of its names declare extension points, which need no permission.
pub(super) fn from_capabilities(capabilities: Option<&Value>) -> Result<Permissions> {
    items(capabilities).iter().filter_map(Value::as_str).filter_map(translate).map(str::parse).collect()
}

/// Reads `permissions`: an object of scoped lists, or a list of names.
pub(crate) fn from_declaration(declaration: Option<&Value>) -> Result<Permissions> {
    let parsed: Result<Permissions> = match declaration {
        Some(Value::Object(lists)) => lists
            .iter()
            .flat_map(|(list, entries)| items(Some(entries)).iter().filter_map(|e| scoped(list, e)))
            .collect(),
        names => items(names).iter().map(named).collect(),
    };
    parsed.map_err(|error| error.context("permissions").with_code(ErrorCode::LoadFailed))
}

fn named(entry: &Value) -> Result<Permission> {
    let name = entry.as_str().ok_or_else(|| Error::new(ErrorCode::LoadFailed, format!("{entry} is not a string")))?;
    translate(name).unwrap_or(name).parse()
}

/// One entry of one list. `true` asks for the list's kind unscoped, and `false` for nothing.
fn scoped(list: &str, entry: &Value) -> Option<Result<Permission>> {
    let invalid = |message: String| Some(Err(Error::new(ErrorCode::LoadFailed, message)));
    let text = match entry {
        Value::String(text) => text.as_str(),
        Value::Bool(true) => "*",
        Value::Bool(false) => return None,
        other => return invalid(format!("{other} in \"{list}\" is not a string")),
    };
    let kind = text.split(':').next().unwrap_or_default();
    Some(match list {
        "network" if matches!(kind, "fetch" | "net") => text.parse(),
        "network" => format!("net:{text}").parse(),
        "filesystem" if matches!(kind, "read" | "write") => text.parse(),
        "filesystem" if entry.is_boolean() => {
            return invalid(r#""filesystem" must say which access, as in ["read", "write:out"]"#.to_owned());
        }
        "filesystem" => return invalid(format!("\"{text}\" in \"filesystem\" must start with read: or write:")),
        "env" | "run" => format!("{list}:{text}").parse(),
        "services" => text.parse(),
        _ => return invalid(format!("\"{list}\" is not one of network, filesystem, env, run and services")),
    })
}
