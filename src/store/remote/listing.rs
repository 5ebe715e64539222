//! A registry's document of all the versions of one package, and npm's rules for selecting one.

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use chrono::{DateTime, TimeDelta, Utc};
use deno_runtime::deno_node::NODE_VERSION;
use deno_semver::{Version, VersionReq};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::request::Request;
use crate::error::{Error, ErrorCode, Result};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Document {
    #[serde(rename = "dist-tags")]
    tags: HashMap<String, String>,
    versions: HashMap<String, Box<RawValue>>,
    time: Value,
}

pub(crate) struct Listing {
    tags: HashMap<String, Version>,
    /// The `package.json` of each version that is old enough. It stays unparsed until it is a candidate,
    /// because there may be thousands.
    package_jsons: BTreeMap<Version, Box<RawValue>>,
}

/// How suitable a version is. An earlier field outweighs a later one.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
struct Suitability {
    supports_node: bool,
    is_maintained: bool,
}

impl Suitability {
    const BEST: Self = Self { supports_node: true, is_maintained: true };

    fn of(package_json: &Value) -> Self {
        static NODE: LazyLock<Version> = LazyLock::new(|| Version::parse_from_npm(NODE_VERSION).unwrap_or_default());
        let range = package_json["engines"]["node"].as_str().and_then(|range| VersionReq::parse_from_npm(range).ok());
        let deprecation = &package_json["deprecated"];
        Self {
            supports_node: range.is_none_or(|range| range.tag().is_some() || range.matches(&NODE)),
            is_maintained: deprecation.as_str().map_or(deprecation.as_bool() != Some(true), str::is_empty),
        }
    }
}

impl Listing {
    /// Parses the listing of the package `name`. A version younger than `min_age_days` will not be selected.
    pub(super) fn parse(name: &str, bytes: &[u8], min_age_days: Option<u64>) -> serde_json::Result<Self> {
        let Document { tags, versions, time } = serde_json::from_slice(bytes)?;
        let cutoff = min_age_days.map(|days| {
            let age = i64::try_from(days).ok().and_then(TimeDelta::try_days);
            age.and_then(|age| Utc::now().checked_sub_signed(age)).unwrap_or(DateTime::UNIX_EPOCH)
        });
        let mut package_jsons = BTreeMap::new();
        for (text, package_json) in versions {
            let is_too_young = cutoff.is_some_and(|cutoff| {
                let date = time[&text].as_str().and_then(|date| DateTime::parse_from_rfc3339(date).ok());
                date.is_some_and(|date| date.to_utc() > cutoff)
            });
            if !is_too_young && let Ok(version) = Version::parse_from_npm(&text) {
                package_jsons.insert(version, package_json);
            }
        }
        let mut tags: HashMap<String, Version> =
            tags.into_iter().filter_map(|(tag, text)| Some((tag, Version::parse_from_npm(&text).ok()?))).collect();
        // JSR tags its highest version as `latest` even if that is a prerelease, which Deno skips.
        let has_latest = tags.get("latest").is_some_and(|latest| latest.pre.is_empty() || !name.starts_with("@jsr/"));
        if !has_latest && let Some(highest) = package_jsons.keys().rfind(|version| version.pre.is_empty()) {
            tags.insert("latest".to_owned(), highest.clone());
        }
        Ok(Self { tags, package_jsons })
    }

    /// Returns the version that npm selects for `request`, and its `package.json`.
    pub(super) fn select_version(&self, request: &Request) -> Result<(Version, Value)> {
        let latest = self.tags.get("latest");
        let selected = match request.range.tag().map(|tag| self.tags.get(tag)) {
            Some(None) => None,
            Some(Some(tagged)) => self.read_version(tagged).or_else(|| {
                self.select_best(None, |version| version < tagged && (version.pre.is_empty() || !tagged.pre.is_empty()))
            }),
            None => {
                let preferred = latest.filter(|latest| request.range.version_text() == "*" || request.accepts(latest));
                self.select_best(preferred, |version| request.accepts(version))
            }
        };
        selected.ok_or_else(|| {
            let latest = latest.map(|latest| format!("; the latest is {latest}")).unwrap_or_default();
            Error::new(ErrorCode::NotFound, format!("no version of {} matches {}{latest}", request.name, request.range))
        })
    }

    /// Returns the best version that all of `requests` accept.
    pub(super) fn find_common_version(&self, requests: &[&Request]) -> Option<Version> {
        Some(self.select_best(None, |version| requests.iter().all(|request| request.accepts(version)))?.0)
    }

    fn read_version(&self, version: &Version) -> Option<(Version, Value)> {
        let (version, package_json) = self.package_jsons.get_key_value(version)?;
        Some((version.clone(), serde_json::from_str(package_json.get()).unwrap_or_default()))
    }

    /// Returns the most suitable of `preferred` and the accepted versions. Among equals it is `preferred`,
    /// or else the highest.
    fn select_best(
        &self,
        preferred: Option<&Version>,
        is_accepted: impl Fn(&Version) -> bool,
    ) -> Option<(Version, Value)> {
        let accepted = self.package_jsons.keys().rev().filter(|version| is_accepted(version));
        let mut best: Option<(Suitability, (Version, Value))> = None;
        for candidate in preferred.into_iter().chain(accepted).filter_map(|version| self.read_version(version)) {
            let suitability = Suitability::of(&candidate.1);
            if suitability == Suitability::BEST {
                return Some(candidate);
            }
            if best.as_ref().is_none_or(|(highest, _)| suitability > *highest) {
                best = Some((suitability, candidate));
            }
        }
        best.map(|(_, candidate)| candidate)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_version_that_is_too_young_falls_back_to_an_older_one_below_the_tag() {
        let document = json!({
            "dist-tags": { "latest": "1.1.0" },
            "versions": { "1.0.0": {}, "1.1.0": {}, "2.0.0": {}, "invalid": {} },
            "time": { "1.0.0": "2020-01-01T00:00:00Z", "1.1.0": Utc::now().to_rfc3339() },
        });
        let select_version = |min_age_days| {
            let listing = Listing::parse("a", document.to_string().as_bytes(), min_age_days).unwrap();
            listing.select_version(&Request::new("a", "latest").unwrap()).unwrap().0.to_string()
        };
        assert_eq!([select_version(None), select_version(Some(7))], ["1.1.0", "1.0.0"]);
    }
}
