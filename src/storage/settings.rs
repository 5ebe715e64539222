//! The rules for a plugin's settings: their types, their secrets, and the network origins that they grant.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Config;
use crate::error::{Error, ErrorCode, Result};
use crate::grants::NetScope;
use crate::json::Object;
use crate::limits::format_size;
use crate::manifest::Setting;
use crate::secrets::{self, MASK, Secrecy};
use crate::store::record::Record;
use crate::store::{PluginDir, files};

/// The bytes of settings that a plugin may store. All plugins share one file, which is rewritten for each change.
const MAX_SETTINGS_SIZE: usize = 1 << 20;

fn find_setting<'a>(described: &'a [Setting], key: &str) -> Option<&'a Setting> {
    described.iter().find(|setting| setting.key == key)
}

/// Converts `value` back to a string if the setting `key` is text, such as a token that is all digits.
pub(crate) fn type_value(described: &[Setting], key: &str, value: &Value) -> Value {
    let is_text = match find_setting(described, key) {
        Some(setting) => matches!(&*setting.kind, "text" | "secret") && (value.is_number() || value.is_boolean()),
        None => value.is_number() && secrets::is_numeric_secret_name(key),
    };
    if is_text { value.to_string().into() } else { value.clone() }
}

/// Converts `value` to the type that `described` declares for `key`, or fails. Null, which removes a setting, passes.
pub(crate) fn validate_value(described: &[Setting], key: &str, value: Value) -> Result<Value> {
    let reject = |message: String| Err(Error::new(ErrorCode::InvalidInput, message));
    if key.split('.').any(str::is_empty) {
        return reject(format!("\"{key}\" is not a key: expected KEY=VALUE"));
    }
    // An edited copy of a masked value would overwrite the real secret.
    if secrets::mask_setting(key, &mut value.clone(), get_secrecy(described, key)).iter().any(|found| found == MASK) {
        return reject(format!("{key} contains the mask {MASK} in place of a secret: give the complete value"));
    }
    let Some(setting) = find_setting(described, key).filter(|_| !value.is_null()) else { return Ok(value) };
    let options: Vec<&Value> = setting.options.iter().map(|option| option.get("value").unwrap_or(option)).collect();
    // A value from the command line or from an environment variable arrives as a string.
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let parsed = serde_json::from_str(&text).unwrap_or(Value::Null);
    let (converted, expected) = match &*setting.kind {
        "number" => (Some(parsed).filter(Value::is_number), "a number".to_owned()),
        "boolean" => (Some(parsed).filter(Value::is_boolean), "true or false".to_owned()),
        "select" if !options.is_empty() => {
            let chosen = options.iter().find(|option| ***option == text || ***option == parsed);
            let names: Vec<String> = options.iter().map(ToString::to_string).collect();
            (chosen.map(|option| (*option).clone()), format!("one of {}", names.join(", ")))
        }
        _ => return Ok(value),
    };
    converted.map_or_else(|| reject(format!("{key} must be {expected}, not {value}")), Ok)
}

fn get_secrecy(described: &[Setting], key: &str) -> Secrecy {
    match find_setting(described, key) {
        Some(setting) if setting.kind == "secret" => Secrecy::Secret,
        Some(setting) if setting.is_public => Secrecy::Public,
        _ => Secrecy::Undeclared,
    }
}

/// Returns `values` with each secret replaced by [`MASK`], for display.
pub(crate) fn mask_settings(mut values: Object, described: &[Setting]) -> Object {
    for (key, value) in &mut values {
        secrets::mask_setting(key, value, get_secrecy(described, key));
    }
    values
}

/// Returns the secrets in `values`, for a [`Masker`](secrets::Masker).
pub(crate) fn find_secrets(values: &Object, described: &[Setting]) -> Vec<String> {
    let find =
        |(key, value): (&String, &Value)| secrets::mask_setting(key, &mut value.clone(), get_secrecy(described, key));
    values.iter().flat_map(find).collect()
}

/// Returns the origin of each URL in `value`, at any depth.
pub(crate) fn find_origins(value: &Value) -> Vec<NetScope> {
    match value {
        Value::String(text) if text.contains("://") => {
            let scope = url::Url::parse(text.trim()).ok().as_ref().and_then(NetScope::of_url);
            scope.filter(|scope| scope.port.is_some()).map(|scope| scope.origin()).into_iter().collect()
        }
        Value::Array(items) => items.iter().flat_map(find_origins).collect(),
        Value::Object(members) => members.values().flat_map(find_origins).collect(),
        _ => Vec::new(),
    }
}

/// Returns the origins in `stored`, except those that `record` marks as written by the plugin.
pub(crate) fn find_operator_origins(stored: &Object, record: &Record) -> Vec<NetScope> {
    let origins = stored.values().flat_map(find_origins);
    origins.filter(|origin| !record.written_origins.contains(&origin.to_string())).collect()
}

/// Stores a setting for the operator, or with `None` removes it. A URL in `value` grants its origin.
pub(crate) async fn set_as_operator(
    config: &dyn Config,
    plugin_key: &str,
    directory: &PluginDir,
    setting: &str,
    value: Option<Value>,
) -> Result<()> {
    let origins: BTreeSet<String> = value.iter().flat_map(find_origins).map(|origin| origin.to_string()).collect();
    config.set(plugin_key, setting, value).await?;
    if origins.is_empty() {
        return Ok(());
    }
    let path = directory.record();
    files::run_blocking(move || {
        Record::update(&path, |record| record.written_origins.retain(|origin| !origins.contains(origin)))
    })
    .await
}

/// Stores a setting for the plugin itself. A new URL in `value` is marked first, so that it grants nothing.
pub(crate) async fn set_as_plugin(
    config: &dyn Config,
    plugin_key: &str,
    directory: &PluginDir,
    setting: &str,
    value: Value,
) -> Result<()> {
    let stored = config.load(plugin_key).await?;
    let kept = stored.iter().filter(|(key, _)| *key != setting).map(|(key, value)| key.len() + value.to_string().len());
    if kept.sum::<usize>() + setting.len() + value.to_string().len() > MAX_SETTINGS_SIZE {
        let limit = format_size(MAX_SETTINGS_SIZE);
        let message = format!("with \"{setting:.100}\", the plugin would have more than {limit} of settings");
        return Err(Error::new(ErrorCode::LimitExceeded, message).with_help("keep large values in its state"));
    }
    let origins = find_origins(&value);
    if !origins.is_empty() {
        let path = directory.record();
        files::run_blocking(move || {
            Record::update(&path, |record| {
                let granted = find_operator_origins(&stored, record);
                let added = origins.iter().filter(|origin| !granted.contains(origin));
                record.written_origins.extend(added.map(NetScope::to_string));
            })
        })
        .await?;
    }
    config.set(plugin_key, setting, Some(value)).await
}
