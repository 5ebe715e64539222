//! `plugcell inspect`.

use std::fmt::Write;

use clap::Args;
use serde_json::{Value, json};

use super::flags::{Flags, LoadPurpose};
use super::{Verdict, print};
use crate::error::Result;
use crate::{Description, Plugin, Tool};

/// Show a plugin's tools, commands, hooks and permissions
///
/// The words after -- are an MCP server's arguments.
#[derive(Args)]
pub(super) struct Inspect {
    /// A directory, a file, an installed name or an install source
    pub plugin: String,
}

impl Inspect {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let describe = async |_: &_, plugins: Vec<Plugin>| Ok(plugins.iter().map(Plugin::describe).collect());
        let descriptions: Vec<Description> =
            flags.with_plugins(&[self.plugin], LoadPurpose::Describe, describe).await?;
        match (&descriptions[..], flags.json) {
            ([one], true) => print::json(&json!(one)),
            (several, true) => print::json(&json!(several)),
            (all, false) => print::line(&all.iter().map(format_description).collect::<Vec<_>>().join("\n")),
        }
        Ok(Verdict::Success)
    }
}

fn format_signature(tool: &Tool) -> String {
    let schema = &tool.input_schema;
    let kind = |schema: &Value| schema["type"].as_str().unwrap_or("any").to_owned();
    let Some(properties) = schema["properties"].as_object() else { return format!("{}({})", tool.name, kind(schema)) };
    let is_required = |key: &str| schema["required"].as_array().is_some_and(|keys| keys.iter().any(|each| each == key));
    let parameters = properties
        .iter()
        .map(|(key, schema)| format!("{key}{}: {}", if is_required(key) { "" } else { "?" }, kind(schema)));
    format!("{}({})", tool.name, parameters.collect::<Vec<_>>().join(", "))
}

/// Returns the member `key` and the description of each of an MCP server's `entries`.
fn list_server_entries<'a>(entries: &'a [Value], key: &str) -> Vec<(String, &'a str)> {
    let get_text = |value: &'a Value| value.as_str().unwrap_or_default();
    entries.iter().map(|entry| (get_text(&entry[key]).to_owned(), get_text(&entry["description"]))).collect()
}

fn format_description(plugin: &Description) -> String {
    let mut text = format!("{} {} ({})\n{}", plugin.name, plugin.version, plugin.dialect, plugin.description);
    let mut section = |title: &str, rows: Vec<(String, &str)>| {
        text.truncate(text.trim_end().len());
        if !rows.is_empty() {
            let _ = write!(text, "\n\n{title}");
        }
        for (name, about) in rows {
            let _ = write!(text, "\n  {name}");
            about.lines().take(1).for_each(|line| text.extend(["\n      ", line]));
        }
    };
    let bare = |names: &[String]| names.iter().map(|name| (name.clone(), "")).collect();
    let catalog = &plugin.catalog;
    section("Tools", catalog.tools.iter().map(|tool| (format_signature(tool), &*tool.description)).collect());
    section("Commands", catalog.commands.iter().map(|command| (command.name.clone(), &*command.description)).collect());
    if let Some(server) = &catalog.mcp {
        section("Prompts", list_server_entries(&server.prompts, "name"));
        section("Resources", list_server_entries(&server.resources, "uri"));
        section("Resource templates", list_server_entries(&server.resource_templates, "uriTemplate"));
    }
    section("Hooks", bare(&catalog.hooks));
    section(
        "Providers",
        catalog.providers.iter().map(|provider| (provider.name.clone(), &*provider.default_model)).collect(),
    );
    section(
        "Settings",
        plugin.settings.iter().map(|field| (format!("{}: {}", field.key, field.kind), &*field.description)).collect(),
    );
    let permissions = plugin.permissions.iter().map(|permission| {
        let withheld = if plugin.withheld.contains(permission) { " (withheld until accepted)" } else { "" };
        (format!("{}{withheld}", permission.deed()), "")
    });
    section("Permissions it asks for", permissions.collect());
    section("Missing services", bare(&catalog.unmet));
    text + "\n"
}
