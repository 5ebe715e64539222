//! The differences between two versions of an MCP server, in what a model reads of it.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;
use serde_json::Value;

use crate::protocol::mcp::McpCatalog;

/// One difference between the installed version of an MCP server and a new one.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "change", rename_all = "lowercase")]
#[non_exhaustive]
pub enum ToolChange {
    /// The new version has a tool that the installed one lacks.
    Added {
        /// The tool's name.
        tool: String,
        /// The tool as the server lists it.
        definition: Value,
    },
    /// The new version lacks a tool.
    Removed {
        /// The tool's name.
        tool: String,
    },
    /// A member of a tool's definition differs.
    Changed {
        /// The tool's name.
        tool: String,
        /// The member, such as `description` or `inputSchema`.
        field: String,
        /// Its value in the installed version, or null.
        before: Value,
        /// Its value in the new version, or null.
        after: Value,
    },
    /// The server's instructions for the model differ.
    Instructions {
        /// Those of the installed version, or null.
        before: Value,
        /// Those of the new version, or null.
        after: Value,
    },
}

/// Lists what differs from `before` in `after`. The order of tools and of members does not count.
pub(super) fn compare_catalogs(before: &McpCatalog, after: &McpCatalog) -> Vec<ToolChange> {
    let get_name = |tool: &Value| tool["name"].as_str().unwrap_or_default().to_owned();
    let mut changes = Vec::new();
    for new in &after.tools {
        let Some(old) = before.tools.iter().find(|old| old["name"] == new["name"]) else {
            changes.push(ToolChange::Added { tool: get_name(new), definition: new.clone() });
            continue;
        };
        let fields: BTreeSet<&String> =
            [old, new].into_iter().filter_map(Value::as_object).flat_map(|tool| tool.keys()).collect();
        for field in fields {
            let (before, after) = (old[field.as_str()].clone(), new[field.as_str()].clone());
            if before != after {
                changes.push(ToolChange::Changed { tool: get_name(new), field: field.clone(), before, after });
            }
        }
    }
    let removed = before.tools.iter().filter(|old| after.tools.iter().all(|new| old["name"] != new["name"]));
    changes.extend(removed.map(|old| ToolChange::Removed { tool: get_name(old) }));
    if before.instructions != after.instructions {
        let (before, after) = (before.instructions.clone().into(), after.instructions.clone().into());
        changes.push(ToolChange::Instructions { before, after });
    }
    changes
}

/// `value` as JSON on one line. Invisible characters, which a model reads and a terminal hides, are escaped.
fn format_value(value: &Value) -> String {
    let mut text = String::new();
    for character in value.to_string().chars() {
        if character.is_ascii() { text.push(character) } else { text.extend(character.escape_debug()) }
    }
    text
}

impl fmt::Display for ToolChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Added { tool, definition } => {
                write!(f, "added the tool {tool:?}")?;
                let mut members = definition.as_object().into_iter().flatten().filter(|(field, _)| *field != "name");
                members
                    .try_for_each(|(field, value)| write!(f, "\n  + {}: {}", field.escape_debug(), format_value(value)))
            }
            Self::Removed { tool } => write!(f, "removed the tool {tool:?}"),
            Self::Changed { tool, field, before, after } => {
                let (field, before, after) = (field.escape_debug(), format_value(before), format_value(after));
                write!(f, "changed the {field} of {tool:?}\n  - {before}\n  + {after}")
            }
            Self::Instructions { before, after } => {
                write!(f, "changed its instructions\n  - {}\n  + {}", format_value(before), format_value(after))
            }
        }
    }
}
