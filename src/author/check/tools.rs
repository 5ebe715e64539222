//! Compares the tools that a manifest lists with those that the code offers, and checks their schemas.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Finding, Kind};
use crate::author::manifest::spell_tool;
use crate::json::{Object, items};
use crate::protocol::catalog::{Catalog, Tool};
use crate::protocol::schema;

fn by_name(list: &[Value]) -> BTreeMap<&str, &Value> {
    list.iter().filter_map(|item| Some((item.get("name")?.as_str()?, item))).collect()
}

/// What is on one side only, and the pairs that are on both.
fn compare<'a>(
    noun: &str,
    listed: &'a [Value],
    offered: &'a [Value],
) -> (Vec<String>, Vec<(&'a str, &'a Value, &'a Value)>) {
    let (listed, offered) = (by_name(listed), by_name(offered));
    let missing = listed.keys().filter(|name| !offered.contains_key(*name));
    let missing = missing.map(|name| format!("the {noun} \"{name}\" is in the manifest, but not in the code"));
    let unlisted = offered.keys().filter(|name| !listed.contains_key(*name));
    let unlisted = unlisted.map(|name| format!("the {noun} \"{name}\" is in the code, but not in the manifest"));
    let pairs = listed.iter().filter_map(|(name, entry)| Some((*name, *entry, *offered.get(name)?)));
    (missing.chain(unlisted).collect(), pairs.collect())
}

fn parameter_differences(listed: &Value, offered: &Value) -> Vec<String> {
    let Some(params) = listed.get("params") else { return Vec::new() };
    let (mut differences, pairs) = compare("parameter", items(Some(params)), items(offered.get("params")));
    for (name, listed, offered) in pairs {
        if let (Some(said), Some(real)) = (listed["type"].as_str(), offered["type"].as_str())
            && said != real
            && said != "enum"
        {
            differences
                .push(format!("the parameter \"{name}\" has the type {said} in the manifest, but {real} in the code"));
        }
        if (listed["required"] == true) != (offered["required"] == true) {
            let side = if listed["required"] == true { "manifest" } else { "code" };
            differences.push(format!("the parameter \"{name}\" is required only in the {side}"));
        }
    }
    differences
}

/// A manifest need not list tools, but one that does must list them all.
pub(super) fn differences(manifest: &Object, catalog: &Catalog) -> Vec<Finding> {
    let Some(listed) = manifest.get("tools").or_else(|| manifest.get("provides")?.get("functions")) else {
        return Vec::new();
    };
    let offered: Vec<Value> = catalog.tools.iter().map(spell_tool).collect();
    let (mut differences, pairs) = compare("tool", items(Some(listed)), &offered);
    for (name, listed, offered) in pairs {
        differences.extend(
            parameter_differences(listed, offered).iter().map(|what| format!("in the tool \"{name}\", {what}")),
        );
    }
    differences.into_iter().map(|message| Finding::error(Kind::ToolMismatch, message)).collect()
}

pub(super) fn bad_schemas(Tool { name, input_schema, .. }: &Tool) -> Vec<Finding> {
    if let Err(why) = schema::compile(input_schema) {
        return vec![Finding::error(
            Kind::BadSchema,
            format!("the schema of the tool \"{name}\" is invalid, and checks nothing: {why}"),
        )];
    }
    let Some(properties) = input_schema.get("properties").and_then(Value::as_object) else { return Vec::new() };
    let required = items(input_schema.get("required")).iter().filter_map(Value::as_str);
    let undescribed = required.filter(|key| !properties.contains_key(*key));
    let finding = |key| {
        Finding::warning(
            Kind::BadSchema,
            format!("the tool \"{name}\" requires \"{key}\", which is not among its properties"),
        )
    };
    undescribed.map(finding).collect()
}
