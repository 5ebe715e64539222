//! Finds the secrets in settings and environment variables, and masks them in logs and errors.

mod masker;
mod names;
mod urls;

use serde_json::Value;

pub(crate) use self::masker::Masker;
pub(crate) use self::names::is_numeric_secret_name;
use self::names::{is_metadata_name, is_secret_name};
use crate::json::Object;

/// What is shown instead of a secret.
pub(crate) const MASK: &str = "***";

/// What a manifest declares about one setting.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Secrecy {
    /// The whole value is secret.
    Secret,
    /// The setting's name is ignored. Credentials in URLs and members with secret names are still secret.
    Public,
    /// The setting's name decides.
    Undeclared,
}

/// Returns the secrets in the environment variable `name`.
pub(crate) fn find_in_variable(name: &str, value: &str) -> Vec<String> {
    // The shell's working directories only look like passwords.
    let secrecy = if matches!(name, "PWD" | "OLDPWD") { Secrecy::Public } else { Secrecy::Undeclared };
    mask_setting(name, &mut Value::from(value), secrecy)
}

/// Replaces each secret in `value`, the value of the setting `name`, with [`MASK`]. Returns the secrets.
pub(crate) fn mask_setting(name: &str, value: &mut Value, secrecy: Secrecy) -> Vec<String> {
    let mut found = Vec::new();
    match secrecy {
        Secrecy::Secret if value.is_null() || value.as_str() == Some("") => {}
        Secrecy::Secret => collect_leaves(&std::mem::replace(value, MASK.into()), &mut found),
        Secrecy::Public => mask_nested(value, false, &mut found),
        Secrecy::Undeclared => mask_member(name, value, false, &mut found),
    }
    found
}

/// `is_inherited` says that an enclosing member has a secret name, as `credentials` has.
fn mask_member(name: &str, value: &mut Value, is_inherited: bool, found: &mut Vec<String>) {
    if value.is_number() && is_numeric_secret_name(name) {
        collect_leaves(&std::mem::replace(value, MASK.into()), found);
    } else {
        mask_nested(value, is_secret_name(name) || (is_inherited && !is_metadata_name(name)), found);
    }
}

fn mask_nested(value: &mut Value, is_secret: bool, found: &mut Vec<String>) {
    match value {
        Value::String(text) if text.is_empty() => {}
        Value::String(text) if is_secret => collect_forms(&std::mem::replace(text, MASK.to_owned()), found),
        Value::String(text) => mask_parts(text, found),
        Value::Array(items) => mask_items(items, is_secret, found),
        Value::Object(members) => {
            let pair_name = find_pair_name(members);
            for (name, member) in members {
                match (name.as_str(), &pair_name) {
                    ("name" | "key", Some(_)) => mask_nested(member, false, found),
                    ("value", Some(pair_name)) => mask_member(pair_name, member, is_secret, found),
                    _ => mask_member(name, member, is_secret, found),
                }
            }
        }
        _ => {}
    }
}

/// In a command's arguments, an option's name decides for its value: `--token VALUE`, or `--token=VALUE`.
fn mask_items(items: &mut [Value], is_secret: bool, found: &mut Vec<String>) {
    let mut follows_secret_option = false;
    for item in items {
        let option = item.as_str().filter(|text| text.starts_with('-') && !is_secret).map(str::to_owned);
        match option.as_deref().and_then(|option| option.split_once('=')) {
            Some((name, value)) if is_secret_name(name) && !value.is_empty() => {
                collect_forms(value, found);
                *item = format!("{name}={MASK}").into();
            }
            _ => mask_nested(item, is_secret || follows_secret_option && option.is_none(), found),
        }
        follows_secret_option = option
            .is_some_and(|option| !option.contains('=') && !option.starts_with("--no-") && is_secret_name(&option));
    }
}

/// The name in an object such as `{"name": "X-Api-Key", "value": "…"}`, which is how lists of headers are written.
fn find_pair_name(members: &Object) -> Option<String> {
    let name = members.get("name").xor(members.get("key")).filter(|_| members.contains_key("value"))?;
    name.as_str().map(str::to_owned)
}

/// Masks the credentials inside `text`, which is not a secret as a whole.
fn mask_parts(text: &mut String, found: &mut Vec<String>) {
    let ranges = match split_authorization(text) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
            std::iter::once(text.len() - token.len()..text.len()).collect()
        }
        _ => urls::find_credentials(text),
    };
    let (mut masked, mut end) = (String::new(), 0);
    for range in ranges {
        let secret = &text[range.clone()];
        found.push(secret.to_owned());
        found.extend(urls::list_decoded_forms(secret));
        masked.extend([&text[end..range.start], MASK]);
        end = range.end;
    }
    text.replace_range(..end, &masked);
}

/// Splits the value of an `Authorization` header, with or without the header's name, into its scheme and its token.
fn split_authorization(text: &str) -> Option<(&str, &str)> {
    let (prefix, token) = text.rsplit_once(' ').filter(|(_, token)| !token.is_empty())?;
    let scheme = prefix.rsplit_once(':').map_or(prefix, |(_, scheme)| scheme).trim();
    ["bearer", "basic", "token", "bot"]
        .iter()
        .any(|known| scheme.eq_ignore_ascii_case(known))
        .then_some((scheme, token))
}

fn collect_leaves(value: &Value, found: &mut Vec<String>) {
    match value {
        Value::String(text) => collect_forms(text, found),
        Value::Number(number) => found.push(number.to_string()),
        Value::Array(items) => items.iter().for_each(|item| collect_leaves(item, found)),
        Value::Object(members) => members.values().for_each(|member| collect_leaves(member, found)),
        _ => {}
    }
}

/// Collects `secret`, and the parts of it that a plugin may log separately.
fn collect_forms(secret: &str, found: &mut Vec<String>) {
    found.push(secret.to_owned());
    found.extend(split_authorization(secret).map(|(_, token)| token.to_owned()));
    mask_parts(&mut secret.to_owned(), found);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn mask_setting_masks_only_the_secret_parts() {
        let cases = [
            ("apiKeys", json!(["one", ""]), json!([MASK, ""])),
            ("accounts", json!([{ "user": "u", "passwd": 1234 }]), json!([{ "user": "u", "passwd": MASK }])),
            ("auth", json!({ "type": "basic", "login": "x" }), json!({ "type": "basic", "login": MASK })),
            ("env", json!([{ "key": "TOKEN", "value": "x" }]), json!([{ "key": "TOKEN", "value": MASK }])),
            ("env", json!([{ "key": "COLOR", "value": "x" }]), json!([{ "key": "COLOR", "value": "x" }])),
            ("header", json!("Authorization: Bearer abc"), json!("Authorization: Bearer ***")),
            (
                "args",
                json!(["--api-key", "a", "--token=b", "-v", "c"]),
                json!(["--api-key", MASK, "--token=***", "-v", "c"]),
            ),
            ("plan", json!("Basic tier"), json!("Basic tier")),
            ("url", json!("redis://:abc@host/0?token=def&db=1"), json!("redis://:***@host/0?token=***&db=1")),
            ("contextTokens", json!(4096), json!(4096)),
            ("useToken", json!(true), json!(true)),
        ];
        for (name, mut value, expected) in cases {
            mask_setting(name, &mut value, Secrecy::Undeclared);
            assert_eq!(value, expected, "{name}");
        }
    }

    #[test]
    fn find_in_variable_returns_the_parts_that_can_be_logged_alone() {
        assert_eq!(find_in_variable("AUTH_HEADER", "Basic dXNlcg=="), ["Basic dXNlcg==", "dXNlcg=="]);
        assert_eq!(find_in_variable("DATABASE_URL", "postgres://u:p%40ss@host"), ["p%40ss", "p@ss"]);
        assert!(find_in_variable("PWD", "/home/user").is_empty());
    }
}
