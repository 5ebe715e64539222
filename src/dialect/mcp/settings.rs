//! The settings of an MCP server: `args`, `env` and `bin`.

use std::path::PathBuf;

use serde_json::Value;

use super::detection::list_bins;
use crate::dialect::Package;
use crate::error::{Error, ErrorCode, Result};
use crate::json::{Object, read_object};

/// How a server is started.
pub(crate) struct ServerSettings {
    pub entry: PathBuf,
    pub arguments: Vec<String>,
    pub variables: Vec<(String, String)>,
}

/// A scalar as a command line or an environment has it.
fn to_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) if !text.contains('\0') => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

impl ServerSettings {
    pub fn parse(settings: &Object, package: &Package) -> Result<Self> {
        let create_error = |key: &str, expected: &str| {
            Error::new(
                ErrorCode::InvalidInput,
                format!("the setting {key} of \"{}\" must be {expected}", package.name()),
            )
        };
        let get_setting = |key: &str| settings.get(key).filter(|value| !value.is_null());
        let arguments = get_setting("args")
            .map_or(Some(Vec::new()), |value| value.as_array()?.iter().map(to_text).collect())
            .ok_or_else(|| create_error("args", "a list of strings"))?;
        let parse_variable = |(name, value): (&String, &Value)| {
            (!name.is_empty() && !name.contains(['=', '\0'])).then_some((name.clone(), to_text(value)?))
        };
        let variables = get_setting("env")
            .map_or(Some(Vec::new()), |value| {
                value.as_object()?.iter().filter(|(_, value)| !value.is_null()).map(parse_variable).collect()
            })
            .ok_or_else(|| create_error("env", "an object of strings, by the names of variables"))?;
        let entry = match get_setting("bin") {
            Some(name) => find_bin(package, name.as_str().ok_or_else(|| create_error("bin", "a string"))?)?,
            None => package.entry.clone(),
        };
        Ok(Self { entry, arguments, variables })
    }
}

fn find_bin(package: &Package, name: &str) -> Result<PathBuf> {
    let package_json = if package.lone { None } else { read_object(&package.root.join("package.json"))? };
    let bins = list_bins(&package.root, &package_json.unwrap_or_default());
    bins.iter().find(|(other, _)| other == name).map(|(_, file)| file.clone()).ok_or_else(|| {
        Error::unknown(&format!("\"{}\"", package.name()), "bin", name, bins.iter().map(|(name, _)| name.as_str()))
    })
}
