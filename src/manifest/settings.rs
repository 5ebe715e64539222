//! A plugin's settings and panels, as its manifest describes them.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::json::{Object, items};

/// One setting that a plugin describes.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[non_exhaustive]
pub struct Setting {
    /// Its key in the plugin's config.
    pub key: String,
    /// Its display name.
    pub label: String,
    /// The heading of its section.
    pub section: String,
    /// `text`, `number`, `boolean`, `select` or `secret`.
    #[serde(rename = "type")]
    pub kind: String,
    /// What it is for.
    pub description: String,
    /// Its value until the operator gives one.
    pub default: Option<Value>,
    /// The choices of a `select`, each `{label, value}`.
    pub options: Vec<Value>,
    /// Whether the manifest declares that it is not a secret, whatever its key suggests.
    #[serde(skip)]
    pub(crate) is_public: bool,
}

/// A page that a plugin adds to the web console.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Panel {
    /// Its name in URLs.
    pub id: String,
    /// Its display name.
    #[serde(default)]
    pub title: String,
    /// Its HTML file, relative to the plugin's directory.
    pub html_path: String,
}

fn get_text(object: &Value, key: &str) -> Option<String> {
    object.get(key)?.as_str().map(str::to_owned)
}

fn parse_setting(key: String, section: &Value, field: &Value) -> Setting {
    let declared_type = get_text(field, "type");
    let kind = match declared_type.as_deref() {
        _ if field["secret"] == true || field["writeOnly"] == true || field["format"] == "password" => "secret",
        Some("secret" | "password") => "secret",
        Some("number" | "integer") => "number",
        Some("boolean") => "boolean",
        Some("select") => "select",
        _ => "text",
    };
    // JSON Schema's `string`, like a missing or unknown type, says nothing about secrecy.
    let is_public = match kind {
        "secret" => false,
        "text" => declared_type.as_deref() == Some("text") || field["secret"] == false,
        _ => true,
    };
    Setting {
        label: get_text(field, "label").unwrap_or_else(|| key.clone()),
        key,
        section: get_text(section, "section").unwrap_or_default(),
        kind: kind.to_owned(),
        description: get_text(field, "description").unwrap_or_default(),
        default: field.get("defaultValue").or(field.get("default")).cloned(),
        options: items(field.get("options")).to_vec(),
        is_public,
    }
}

/// Reads CortexPrism's `ui.settings`, and a `config` that is a JSON Schema as Allternit's is.
pub(super) fn settings(manifest: &Object) -> Vec<Setting> {
    let sections = items(manifest.get("ui").and_then(|ui| ui.get("settings")));
    let fields = sections.iter().flat_map(|section| {
        items(section.get("fields"))
            .iter()
            .filter_map(move |field| Some(parse_setting(get_text(field, "key")?, section, field)))
    });
    let properties = manifest.get("config").and_then(|config| config.get("properties")?.as_object());
    let properties = properties.into_iter().flatten().filter(|(_, schema)| schema["type"] != "object");
    fields.chain(properties.map(|(key, schema)| parse_setting(key.clone(), &Value::Null, schema))).collect()
}

/// The values that settings have until the operator gives others. An empty string means no default.
pub(super) fn defaults(manifest: &Object, settings: &[Setting]) -> Object {
    let of_fields = settings.iter().filter_map(|field| Some((field.key.clone(), field.default.clone()?)));
    let lists = [manifest.get("config").and_then(|config| config.get("settings")), manifest.get("defaults")];
    let listed = lists.into_iter().flatten().filter_map(Value::as_object).flatten();
    of_fields.filter(|(_, value)| value != "").chain(listed.map(|(key, value)| (key.clone(), value.clone()))).collect()
}

pub(super) fn panels(manifest: &Object) -> Vec<Panel> {
    let panels = items(manifest.get("ui").and_then(|ui| ui.get("panels")));
    panels.iter().filter_map(|panel| Panel::deserialize(panel).ok()).collect()
}
