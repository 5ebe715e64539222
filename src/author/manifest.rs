//! Writing `manifest.json`: a new one from a loaded plugin, or changes to one that keep its comments and layout.

use std::path::{Path, PathBuf};

use jsonc_parser::cst::{CstInputValue, CstRootNode};
use serde_json::{Value, json};

use crate::dialect::{MANIFEST_FILES, Package, get_descriptor};
use crate::error::{AtPath, Result};
use crate::grants::{Permission, Permissions};
use crate::host::Description;
use crate::json::{Object, items, options, strip_bom};
use crate::protocol::Dialect;
use crate::protocol::catalog::Tool;

/// The manifest that a plugin has, or would have.
pub(super) fn path(package: &Package) -> PathBuf {
    let mut paths = MANIFEST_FILES.iter().map(|name| package.root.join(name));
    paths.find(|path| path.is_file()).unwrap_or_else(|| package.root.join(MANIFEST_FILES[0]))
}

pub(super) fn spell_permissions(permissions: &Permissions) -> Value {
    let mut lists = Object::new();
    for (list, entry) in permissions.iter().map(Permission::manifest_entry) {
        if let Value::Array(entries) = lists.entry(list).or_insert(json!([])) {
            entries.push(entry.into());
        }
    }
    lists.into()
}

/// A tool as CortexPrism's manifests list it.
pub(super) fn spell_tool(tool: &Tool) -> Value {
    let required = items(tool.input_schema.get("required"));
    let properties = tool.input_schema.get("properties").and_then(Value::as_object).into_iter().flatten();
    let params = properties.map(|(name, schema)| {
        let mut param = json!({ "name": name });
        for key in ["type", "description", "enum", "default"] {
            if let Some(value) = schema.get(key) {
                param[key] = value.clone();
            }
        }
        param["required"] = required.contains(&json!(name)).into();
        param
    });
    json!({ "name": tool.name, "description": tool.description, "params": params.collect::<Vec<_>>() })
}

pub(super) fn generate(package: &Package, plugin: &Description) -> Object {
    let entry = package.entry.strip_prefix(&package.root).unwrap_or(&package.entry).to_string_lossy();
    let implied = get_descriptor(plugin.dialect).implied_permissions();
    let mut members = vec![
        ("name", json!(plugin.name)),
        ("version", json!(plugin.version)),
        ("description", json!(plugin.description)),
        ("entryPoint", json!(entry)),
        ("permissions", spell_permissions(&(&plugin.permissions - &implied))),
    ];
    if plugin.dialect == Dialect::Cortex {
        let tools = plugin.catalog.tools.iter().map(spell_tool).collect();
        members.extend([
            ("kind", json!("esm")),
            ("runtime", json!("deno")),
            ("capabilities", json!(["tools"])),
            ("tools", tools),
        ]);
    } else {
        members.push(("dialect", json!(plugin.dialect)));
    }
    members.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

fn input_of(value: &Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(value) => CstInputValue::Bool(*value),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => CstInputValue::String(text.clone()),
        Value::Array(items) => CstInputValue::Array(items.iter().map(input_of).collect()),
        Value::Object(members) => {
            CstInputValue::Object(members.iter().map(|(key, value)| (key.clone(), input_of(value))).collect())
        }
    }
}

/// Gives these members their values, and leaves the rest of the file as it is.
pub(super) fn update(path: &Path, changes: &Object) -> Result<()> {
    let text = if path.exists() { std::fs::read_to_string(path).at(path)? } else { "{}\n".to_owned() };
    let body = strip_bom(&text);
    let root = CstRootNode::parse(body, &options()).at(path)?;
    let object = root.object_value_or_set();
    for (key, value) in changes {
        match object.get(key) {
            Some(member) => member.set_value(input_of(value)),
            None => drop(object.append(key, input_of(value))),
        }
    }
    super::save(path, format!("{}{root}", &text[..text.len() - body.len()]).as_bytes())
}
