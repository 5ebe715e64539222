//! npm's configuration: the `.npmrc` files in npm's order of precedence, and its environment variables.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::{env, fs};

use deno_npmrc::{NpmRc, NpmRegistryUrl, ResolvedNpmRc};
use sys_traits::impls::RealSys;
use url::Url;

use super::http::{DEFAULT_RETRY_COUNT, format_url};
use crate::error::{AtPath, Error, ErrorCode, Result};
use crate::json::strip_bom;
use crate::net::ClientSettings;

pub(crate) const FILE_NAME: &str = ".npmrc";

/// Keeps `${SECRET}` in a plugin's `.npmrc` from sending the host's environment anywhere.
struct NoEnvironment;

impl sys_traits::BaseEnvVar for NoEnvironment {
    fn base_env_var_os(&self, _name: &OsStr) -> Option<OsString> {
        None
    }
}

/// The host's environment, in which `${NAME?}` is empty if `NAME` is not set.
struct OperatorEnvironment;

impl sys_traits::BaseEnvVar for OperatorEnvironment {
    fn base_env_var_os(&self, name: &OsStr) -> Option<OsString> {
        match name.to_str().and_then(|name| name.strip_suffix('?')) {
            Some(optional_name) => Some(env::var_os(optional_name).unwrap_or_default()),
            None => env::var_os(name),
        }
    }
}

/// The operator's settings, merged from all files and variables.
pub(super) struct OperatorConfig {
    pub registries: NpmRc,
    pub client_settings: ClientSettings,
    /// `fetch-retries`.
    pub retry_count: u32,
    /// `min-release-age-exclude`.
    pub age_exclusions: Vec<String>,
}

/// One configuration file. A missing file is empty.
struct ConfigFile {
    path: PathBuf,
    text: String,
}

impl ConfigFile {
    fn read(path: PathBuf) -> Result<Self> {
        // Reading a pipe or a device might never end.
        let text = if path.is_file() { fs::read_to_string(&path).at(&path)? } else { String::new() };
        Ok(Self { path, text: strip_bom(&text).replace("\r\n", "\n") })
    }

    fn parse(&self, variables: &impl sys_traits::EnvVar) -> Result<NpmRc> {
        // The parser's own message would quote the line, which may contain a token.
        NpmRc::parse(variables, &self.text).map_err(|_| Error::storage(&self.path, "expected lines of key=value"))
    }

    /// Returns the value of `key`, unquoted and with its variables expanded.
    fn get_value(&self, key: &str) -> Option<String> {
        self.list_values(key).pop()
    }

    /// Returns the values of all the entries `key` and `key[]`.
    fn list_values(&self, key: &str) -> Vec<String> {
        let entries = split_entries(&self.text).filter(|(name, _)| name.trim_end_matches("[]") == key);
        entries.map(|(_, value)| parse_value(value)).collect()
    }
}

fn parse_value(value: &str) -> String {
    // A certificate is a JSON string with escaped line breaks.
    if value.starts_with("\"-----")
        && let Ok(text) = serde_json::from_str(value)
    {
        return text;
    }
    // The parser drops the keys that it does not know, so the value is parsed under one that it does.
    let parsed = NpmRc::parse(&OperatorEnvironment, &format!("registry={value}")).ok();
    parsed.and_then(|config| config.registry).unwrap_or_else(|| value.to_owned())
}

fn split_entries(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines().filter_map(|line| line.split_once('=')).map(|(key, value)| (key.trim(), value.trim()))
}

/// Returns the `npm_config_*` variables by key. npm ignores the case of their names.
fn read_variables() -> HashMap<String, String> {
    let parse = |(name, value): (OsString, OsString)| {
        let key = name.to_str()?.to_lowercase().strip_prefix("npm_config_")?.to_owned();
        Some((key, value.into_string().ok().filter(|value| !value.is_empty())?))
    };
    let mut variables: Vec<_> = env::vars_os().collect();
    // Of two spellings of a name, the upper-case one comes last and takes precedence.
    variables.sort_by(|a, b| b.0.cmp(&a.0));
    variables.into_iter().filter_map(parse).collect()
}

fn expand_home(path: &str) -> PathBuf {
    path.strip_prefix("~/").and_then(|rest| Some(env::home_dir()?.join(rest))).unwrap_or_else(|| path.into())
}

/// Returns the directory above the `bin` that contains the real file of `program` on the `PATH`.
fn find_installation(program: &str) -> Option<PathBuf> {
    let search_path = env::var_os("PATH")?;
    let directories = env::split_paths(&search_path).filter(|directory| directory.is_absolute());
    let file = directories.map(|directory| directory.join(program)).find(|file| file.is_file())?;
    Some(file.canonicalize().ok()?.parent()?.parent()?.to_owned())
}

/// Reads the operator's files from the lowest precedence to the highest: built-in, global, user and `project`.
/// The variables and the files that were read earlier can set the path of the next.
fn read_operator_files(variables: &HashMap<String, String>, project: Option<&Path>) -> Result<Vec<ConfigFile>> {
    let read = |path: Option<PathBuf>| path.map(ConfigFile::read).transpose();
    let find_path = |key: &str, files: &[&Option<ConfigFile>]| {
        let from_files = || files.iter().find_map(|file| file.as_ref()?.get_value(key).filter(|path| !path.is_empty()));
        variables.get(key).cloned().or_else(from_files).map(|path| expand_home(&path))
    };
    let built_in = read(find_installation("npm").map(|directory| directory.join("npmrc")))?;
    let project = read(project.map(Path::to_owned))?;
    let user = find_path("userconfig", &[&project, &built_in]);
    let user = read(user.or_else(|| Some(env::home_dir()?.join(FILE_NAME))))?;
    let files = [&project, &user, &built_in];
    let prefix = find_path("prefix", &files)
        .or_else(|| env::var_os("PREFIX").filter(|prefix| !prefix.is_empty()).map(PathBuf::from))
        .or_else(|| find_installation("node"));
    let global = read(find_path("globalconfig", &files).or_else(|| prefix.map(|prefix| prefix.join("etc/npmrc"))))?;
    Ok([built_in, global, user, project].into_iter().flatten().collect())
}

fn merge_config(base: &mut NpmRc, overrides: NpmRc) {
    base.registry = overrides.registry.or(base.registry.take());
    base.scope_registries.extend(overrides.scope_registries);
    base.registry_configs.extend(overrides.registry_configs);
    base.replace_registry_host = overrides.replace_registry_host.or(base.replace_registry_host.take());
    base.min_release_age_days = overrides.min_release_age_days.or(base.min_release_age_days);
}

/// Reads the operator's configuration. `project` is the `.npmrc` of the project that the operator installs from.
pub(super) fn read_operator_config(project: Option<&Path>) -> Result<OperatorConfig> {
    let (mut config, variables) = (NpmRc::default(), read_variables());
    config.scope_registries.insert("jsr".to_owned(), NpmRegistryUrl::for_jsr(&RealSys).url.into());
    let files = read_operator_files(&variables, project)?;
    for file in &files {
        merge_config(&mut config, file.parse(&OperatorEnvironment)?);
    }
    let list_values = |key: &str| {
        let from_variable = variables.get(&key.replace('-', "_")).or_else(|| variables.get(key));
        let from_files = || files.iter().rev().map(|file| file.list_values(key)).find(|values| !values.is_empty());
        let mut values = from_variable.map(|value| vec![value.clone()]).or_else(from_files).unwrap_or_default();
        values.retain(|value| !matches!(value.as_str(), "" | "null" | "false"));
        values
    };
    // As in npm, a `cafile` that cannot be read counts as not set.
    let from_file = list_values("cafile").pop().and_then(|path| fs::read_to_string(expand_home(&path)).ok());
    let client_settings = ClientSettings {
        proxy: list_values("https-proxy").pop().or_else(|| list_values("proxy").pop()),
        no_proxy: list_values("noproxy").join(","),
        certificates: from_file.unwrap_or_else(|| list_values("ca").join("\n")),
    };
    let retry_count = list_values("fetch-retries").pop().and_then(|count| count.parse().ok());
    let age_exclusions = list_values("min-release-age-exclude");
    for (key, value) in variables {
        if key == "registry" {
            config.registry = Some(value);
        } else if let Some(scope) = parse_scope(&key) {
            config.scope_registries.insert(scope.to_owned(), value);
        }
    }
    let retry_count = retry_count.unwrap_or(DEFAULT_RETRY_COUNT);
    Ok(OperatorConfig { registries: config, client_settings, retry_count, age_exclusions })
}

/// Returns `operator_config` without its credentials, overridden by the `.npmrc` in `plugin_root`.
pub(super) fn read_plugin_config(operator_config: &NpmRc, plugin_root: Option<&Path>) -> Result<NpmRc> {
    let mut config = NpmRc { registry_configs: HashMap::new(), ..operator_config.clone() };
    if let Some(root) = plugin_root {
        merge_config(&mut config, ConfigFile::read(root.join(FILE_NAME))?.parse(&NoEnvironment)?);
    }
    Ok(config)
}

pub(super) fn resolve_config(config: &NpmRc) -> Result<ResolvedNpmRc> {
    let default_registry = NpmRegistryUrl::for_npm(&NoEnvironment);
    config
        .as_resolved(&default_registry)
        .map_err(|cause| Error::new(ErrorCode::InvalidInput, format!(".npmrc: {cause}")))
}

/// Returns the scope of a key `@scope:registry`.
fn parse_scope(key: &str) -> Option<&str> {
    key.strip_prefix('@')?.strip_suffix(":registry")
}

/// Returns only the settings of the `.npmrc` in `text` that select registries, without the credentials in their URLs.
pub(crate) fn remove_credentials(text: &str) -> String {
    let config = NpmRc::parse(&NoEnvironment, &strip_bom(text).replace("\r\n", "\n")).unwrap_or_default();
    let scopes = config.scope_registries.into_iter().map(|(scope, url)| (format!("@{scope}:registry"), url));
    let entries = config.registry.map(|url| ("registry".to_owned(), url)).into_iter().chain(scopes);
    let mut lines: Vec<String> = entries
        .map(|(key, url)| format!("{key}={}\n", Url::parse(&url).map_or(url, |url| format_url(&url).into())))
        .collect();
    lines.sort();
    lines.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_registries_survive_the_removal_of_credentials() {
        let text = "\u{feff}# _authToken=old\r\n@co:registry = \"https://me:secret@npm.co.test/\" ; secret\r\n\
            //npm.co.test/:_authToken=secret\n_auth=secret\n\
            proxy=http://me:secret@proxy.test\nregistry=https://r.test/\n";
        assert_eq!(remove_credentials(text), "@co:registry=https://npm.co.test/\nregistry=https://r.test/\n");
    }
}
