//! The `overrides` of a plugin's `package.json`, which replace the ranges that its packages list.

use deno_semver::VersionReq;
use serde_json::Value;

use super::request::Request;
use crate::json::Object;

const DEPENDENCY_LISTS: [&str; 4] = ["dependencies", "optionalDependencies", "peerDependencies", "devDependencies"];

/// The rules that apply to the dependencies of one package.
#[derive(Clone)]
pub(super) struct Overrides<'a> {
    /// The plugin's `package.json`, to whose ranges a rule refers as `$name`.
    package_json: &'a Value,
    /// From the outermost to the innermost, which takes precedence.
    scopes: Vec<&'a Object>,
}

impl<'a> Overrides<'a> {
    pub fn new(package_json: &'a Value) -> Self {
        Self { package_json, scopes: package_json["overrides"].as_object().into_iter().collect() }
    }

    /// Returns the rule whose key is `alias`, or is `alias@range` with a range that `is_selected` accepts.
    fn find_rule(&self, alias: &str, is_selected: impl Fn(&VersionReq) -> bool) -> Option<&'a Value> {
        for scope in self.scopes.iter().rev().copied() {
            for (key, rule) in scope {
                let selector = key.strip_prefix(alias).and_then(|rest| rest.strip_prefix('@'));
                let selector = selector.and_then(|range| VersionReq::parse_from_npm(range).ok());
                if key == alias || selector.is_some_and(|range| range.tag().is_none() && is_selected(&range)) {
                    return Some(rule);
                }
            }
        }
        None
    }

    /// Returns the range that replaces `range` for the dependency `alias`. A rule that names no registry is ignored.
    pub fn find_range(&self, alias: &str, range: &str) -> Option<String> {
        let intersects = |selector: &VersionReq| {
            Request::from_dependency(alias, range)
                .is_ok_and(|request| request.range.tag().is_none() && request.range.intersects(selector))
        };
        let rule = self.find_rule(alias, intersects)?;
        let mut replacement = rule.get(".").unwrap_or(rule).as_str()?;
        if let Some(name) = replacement.strip_prefix('$') {
            replacement = DEPENDENCY_LISTS.iter().find_map(|list| self.package_json[*list][name].as_str())?;
        }
        (replacement != "*" && Request::from_dependency(alias, replacement).is_ok()).then(|| replacement.to_owned())
    }

    /// Returns the rules for the dependencies of `alias`, which resolved to `version`.
    pub fn enter_package(&self, alias: &str, version: &deno_semver::Version) -> Self {
        let nested = self.find_rule(alias, |selector| selector.matches(version)).and_then(Value::as_object);
        Self { package_json: self.package_json, scopes: self.scopes.iter().copied().chain(nested).collect() }
    }
}

#[cfg(test)]
mod tests {
    use deno_semver::Version;
    use serde_json::json;

    use super::*;

    #[test]
    fn the_innermost_matching_rule_applies() {
        let package_json = json!({
            "dependencies": { "c": "^3" },
            "overrides": { "a@1": "1.5.0", "b": { ".": "2.0.0", "a": "9.0.0" }, "c": "$c", "d": "github:o/d" },
        });
        let outer = Overrides::new(&package_json);
        let inner = outer.enter_package("b", &Version::parse_from_npm("2.0.0").unwrap());
        let ranges = [("a", "^1.2"), ("a", "^2"), ("b", "1"), ("c", "1"), ("d", "1")]
            .map(|(alias, range)| outer.find_range(alias, range).unwrap_or_default());
        assert_eq!(ranges, ["1.5.0", "", "2.0.0", "^3", ""]);
        assert_eq!(inner.find_range("a", "^1.2").as_deref(), Some("9.0.0"));
    }
}
