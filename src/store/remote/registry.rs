//! npm's registry protocol, which JSR speaks too: which registry, which version, and its tarball.

use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use deno_npmrc::{RegistryConfig, ResolvedNpmRc};
use serde_json::Value;
use url::Url;

use super::http::{DownloadScope, Http, RequestOptions, format_url};
use super::listing::Listing;
use super::lock::Release;
use super::npmrc::OperatorConfig;
use super::request::Request;
use super::{Importer, integrity, npmrc};
use crate::error::{Error, ErrorCode, Result};
use crate::net::ClientSettings;
use crate::store::files;

const ABBREVIATED: &str = "application/vnd.npm.install-v1+json; q=1.0, application/json; q=0.8";

/// The registries of the operator, and those that a plugin's own `.npmrc` puts before them.
pub(crate) struct Registries<'a> {
    http: &'a Http,
    importer: Option<Importer<'a>>,
    operators: ResolvedNpmRc,
    /// Knows none of the operator's credentials.
    plugins: ResolvedNpmRc,
    client_settings: ClientSettings,
    retry_count: u32,
    /// Patterns of the names to which `min-release-age` does not apply.
    age_exclusions: Vec<String>,
}

impl<'a> Registries<'a> {
    /// `project` is one more `.npmrc` of the operator's, which outranks the user's.
    pub fn read(http: &'a Http, project: Option<&Path>, importer: Option<Importer<'a>>) -> Result<Self> {
        let OperatorConfig { registries: operators, client_settings, retry_count, age_exclusions } =
            npmrc::read_operator_config(project)?;
        let plugins = npmrc::read_plugin_config(&operators, importer.map(|importer| importer.package.root.as_path()))?;
        Ok(Self {
            http,
            importer,
            operators: npmrc::resolve_config(&operators)?,
            plugins: npmrc::resolve_config(&plugins)?,
            client_settings,
            retry_count,
            age_exclusions,
        })
    }

    /// The settings that apply to a package, and whether they are the operator's.
    fn get_settings(&self, name: &str) -> (&ResolvedNpmRc, bool) {
        let is_operators = self.plugins.get_registry_url(name) == self.operators.get_registry_url(name);
        (if is_operators { &self.operators } else { &self.plugins }, is_operators)
    }

    async fn get(&self, name: &str, url: &Url, accept: &str) -> Result<Vec<u8>> {
        let (settings, is_operators) = self.get_settings(name);
        let registry = settings.get_registry_url(name);
        let scope = DownloadScope { importer: self.importer, trusted: is_operators.then_some(registry) };
        let credentials = settings.tarball_config_for_package(url, name).filter(|_| url.scheme() == registry.scheme());
        let authorization = credentials.and_then(|config| format_authorization(config));
        let options = RequestOptions {
            accept,
            authorization: authorization.as_deref(),
            client_settings: &self.client_settings,
            retry_count: self.retry_count,
        };
        Ok(self.http.get_with(url, scope, options).await?.bytes)
    }

    /// What the registry has of a package.
    pub async fn fetch_listing(&self, name: &str) -> Result<Listing> {
        let registry = self.get_settings(name).0.get_registry_url(name);
        let url =
            registry.join(&name.replace('/', "%2f")).map_err(|cause| Error::new(ErrorCode::InvalidInput, cause))?;
        // Only the whole document has the dates.
        let is_excluded = self.age_exclusions.iter().any(|pattern| matches_pattern(pattern, name));
        let min_age = self.operators.min_release_age_days.filter(|days| *days > 0 && !is_excluded);
        let bytes = self.get(name, &url, if min_age.is_some() { "application/json" } else { ABBREVIATED }).await?;
        let name = name.to_owned();
        files::run_blocking(move || {
            Listing::parse(&name, &bytes, min_age).map_err(|cause| {
                Error::new(ErrorCode::Unavailable, format!("{} is not a package's listing: {cause}", format_url(&url)))
            })
        })
        .await
    }

    /// Returns the release in `listing` that `request` selects, and its `package.json`.
    pub fn select_release(&self, listing: &Listing, request: &Request) -> Result<(Release, Value)> {
        let (name, (version, package_json)) = (&request.name, listing.select_version(request)?);
        let lacks = |what| Error::new(ErrorCode::Unavailable, format!("the registry gives {name}@{version} no {what}"));
        let dist = |key: &str| package_json["dist"][key].as_str();
        let tarball = dist("tarball").and_then(|url| Url::parse(url).ok()).ok_or_else(|| lacks("tarball"))?;
        let integrity = dist("integrity").map(str::to_owned).or_else(|| integrity::from_shasum(dist("shasum")?));
        let integrity = integrity.ok_or_else(|| lacks("hash"))?;
        let tarball = self.get_settings(name).0.replace_tarball_url(tarball, name);
        Ok((
            Release {
                name: name.clone(),
                version,
                tarball,
                integrity,
                pinned_integrity: None,
                dependencies: Default::default(),
            },
            package_json,
        ))
    }

    /// A release's archive, checked against its hash.
    pub async fn fetch_tarball(&self, release: &Release) -> Result<Vec<u8>> {
        let bytes = self.get(&release.name, &release.tarball, "*/*").await?;
        let (id, hashes) = (release.id(), [release.pinned_integrity.clone(), Some(release.integrity.clone())]);
        files::run_blocking(move || match hashes.iter().flatten().find(|hash| !integrity::matches(hash, &bytes)) {
            Some(expected) => Err(super::create_integrity_error(&id, expected)),
            None => Ok(bytes),
        })
        .await
    }
}

/// Whether `name` matches `pattern`, in which `*` stands for any text.
fn matches_pattern(pattern: &str, name: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return pattern == name };
    let Some(name) = name.strip_prefix(prefix) else { return false };
    (0..=name.len()).filter_map(|start| name.get(start..)).any(|suffix| matches_pattern(rest, suffix))
}

fn format_authorization(config: &RegistryConfig) -> Option<String> {
    if let Some(token) = &config.auth_token {
        return Some(format!("Bearer {token}"));
    }
    let from_parts = || {
        let password = BASE64_STANDARD.decode(config.password.as_ref()?).ok()?;
        Some(BASE64_STANDARD.encode([config.username.as_ref()?.as_bytes(), b":", &password].concat()))
    };
    config.auth.clone().or_else(from_parts).map(|encoded| format!("Basic {encoded}"))
}
