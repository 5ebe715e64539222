//! Derives the grants that a server probably needs from the paths and addresses in its entry.

use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;

use serde_json::Value;

use super::entry::{ServerEntry, resolve_path};
use super::variables::Variables;
use crate::grants::directories::{BaseDirectories, resolve_real_path};
use crate::grants::{Permission, Permissions};
use crate::host::find_grantable_parent;
use crate::json::items;
use crate::secrets::find_in_variable;

/// Variables that locate the runtime or a proxy, and not the server's data.
const RUNTIME_VARIABLES: &str = "path home shell tmpdir node_path nvm_dir http_proxy https_proxy all_proxy no_proxy";
/// Words in an option's name, a variable's name or a file's extension that mark a file that is written.
const WRITTEN_FILE_WORDS: &str =
    "cache data database db duckdb jsonl log memory out output sqlite sqlite3 state storage";
const DEFAULT_PORTS: [(&str, u16); 13] = [
    ("http", 80),
    ("ws", 80),
    ("https", 443),
    ("wss", 443),
    ("postgres", 5432),
    ("postgresql", 5432),
    ("mysql", 3306),
    ("mariadb", 3306),
    ("mongodb", 27017),
    ("redis", 6379),
    ("rediss", 6379),
    ("sqlserver", 1433),
    ("mssql", 1433),
];

/// The grants and denials for one server.
#[derive(Default)]
pub(super) struct Proposal {
    pub allow: Permissions,
    pub deny: Permissions,
    pub warnings: Vec<String>,
}

/// Proposes grants for `server`, which was read from `entry`.
pub(super) fn propose_grants(
    server: &ServerEntry,
    entry: &Value,
    variables: &Variables<'_>,
    directories: &BaseDirectories,
) -> Proposal {
    let mut builder = ProposalBuilder { server, variables, directories, proposal: Proposal::default() };
    let values = list_named_values(server);
    for (name, value) in &values {
        let is_secret = find_in_variable(name, value).iter().any(|secret| secret == value);
        if let Some(prefix) = name.strip_suffix("host").or(name.strip_suffix("hostname")).filter(|_| is_host(value)) {
            let port = values.iter().find(|(name, _)| name.strip_prefix(prefix) == Some("port"));
            builder.add_address(value, port.and_then(|(_, port)| port.parse().ok()));
        } else if !is_secret || value.starts_with('/') && Path::new(value).exists() {
            builder.add_value(name, value);
        }
    }
    builder.proposal.allow.extend(server.forwarded.keys().map(|name| Permission::Env(Some(name.clone()))));
    builder.add_sandbox_grants(&entry["sandbox"]);
    builder.add_sandbox_denials(&entry["sandbox"]);
    builder.add_sandbox_denials(&variables.section.sandbox);
    builder.proposal
}

/// Each argument and variable as a value, with the lower-case name of its option or variable if it has one.
fn list_named_values(server: &ServerEntry) -> Vec<(String, &str)> {
    let mut values = Vec::new();
    let mut option = "";
    for arg in &server.args {
        match arg.split_once('=').filter(|_| arg.starts_with('-')) {
            Some((name, value)) => values.push((name.to_lowercase(), value)),
            None if arg.starts_with('-') => {}
            None => values.push((option.to_lowercase(), arg.as_str())),
        }
        option = if arg.starts_with('-') && !arg.contains('=') { arg.as_str() } else { "" };
    }
    values.extend(server.variables.iter().map(|(name, value)| (name.to_lowercase(), value.as_str())));
    values.retain(|(name, _)| !RUNTIME_VARIABLES.split(' ').any(|runtime| runtime == name.as_str()));
    values
}

/// Whether `value` may be a host to connect to, as opposed to a URL, a socket or the wildcard address.
fn is_host(value: &str) -> bool {
    !value.contains('/') && !["", "0.0.0.0", "::", "true", "false"].contains(&value)
}

/// Whether the option or variable `name` may take a directory. A positional argument has an empty name.
fn is_directory_name(name: &str) -> bool {
    name.is_empty() || ["dir", "folder", "path", "root"].iter().any(|word| name.contains(word))
}

struct ProposalBuilder<'a> {
    server: &'a ServerEntry,
    variables: &'a Variables<'a>,
    directories: &'a BaseDirectories,
    proposal: Proposal,
}

impl ProposalBuilder<'_> {
    fn add_value(&mut self, name: &str, value: &str) {
        match value.split_once("://") {
            Some(("file" | "sqlite" | "unix", path)) => self.add_path(name, path.split('?').next().unwrap_or(path)),
            Some(_) => value.split_whitespace().for_each(|url| self.add_url(url)),
            None if Path::new(value).exists() => self.add_path(name, value),
            None => value.split([',', ':']).for_each(|path| self.add_path(name, path.trim())),
        }
    }

    /// A URL parser rejects connection strings with several hosts, or with unescaped characters in the password.
    fn add_url(&mut self, url: &str) {
        let Some((scheme, rest)) = url.split_once("://") else { return };
        let is_web = ["http", "https", "ws", "wss"].contains(&scheme);
        let end = if is_web { rest.find(['/', '?', '#']).unwrap_or(rest.len()) } else { rest.len() };
        let after_credentials = rest[..end].rsplit('@').next().unwrap_or_default();
        let hosts = after_credentials.split(['/', '?', '#', ';']).next().unwrap_or_default();
        let port = DEFAULT_PORTS.iter().find(|(known, _)| *known == scheme).map(|(_, port)| *port);
        for host in hosts.split(',') {
            // An SRV record lists hosts under the parent of the name.
            match host.split_once('.').filter(|(_, parent)| scheme.ends_with("+srv") && parent.contains('.')) {
                Some((_, parent)) => self.add_address(&format!("*.{parent}"), None),
                None => self.add_address(host, port),
            }
        }
    }

    fn add_address(&mut self, host: &str, default_port: Option<u16>) {
        if let Ok(Permission::Net(Some(mut scope))) = format!("net:{host}").parse::<Permission>() {
            scope.port = scope.port.or(default_port);
            self.proposal.allow.insert(Permission::Net(Some(scope)));
        }
    }

    /// `name` is that of the option or variable whose value is `text`.
    fn add_path(&mut self, name: &str, text: &str) {
        let (home, directory) = (self.directories.home.as_deref(), self.server.directory.as_deref());
        let Some(path) = resolve_path(text, home, directory).filter(|_| !text.is_empty()) else { return };
        let is_explicit = text.starts_with(['/', '~']);
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let mut words = name.split(|character: char| !character.is_alphanumeric()).chain([extension.as_str()]);
        let is_written = words.any(|word| WRITTEN_FILE_WORDS.split(' ').any(|known| known == word));
        match path.metadata() {
            Ok(metadata) if metadata.is_dir() && is_directory_name(name) => self.add_tree(&path, true),
            // In `NODE_ENV=test`, a bare word is a path only by coincidence.
            Ok(metadata) if !is_explicit && (!metadata.is_file() || extension.is_empty()) => {}
            Ok(metadata) if metadata.file_type().is_socket() => {
                self.proposal.allow.extend(format!("net:unix:{}", path.display()).parse::<Permission>());
            }
            Ok(metadata)
                if metadata.is_file() && metadata.permissions().mode() & 0o111 != 0 && extension.is_empty() =>
            {
                self.proposal.allow.insert(Permission::Run(Some(path.display().to_string())));
            }
            Ok(metadata) if metadata.is_file() && is_written => self.add_written_file(&path),
            Ok(metadata) => self.add_tree(&path, metadata.is_dir()),
            // A missing top-level path is more often a URL's path, as in `--endpoint /mcp`.
            Err(_) if is_explicit && path.ancestors().any(|above| above.parent().is_some() && above.is_dir()) => {
                if extension.is_empty() || !is_written {
                    self.add_tree(&path, true)
                } else {
                    self.add_written_file(&path)
                }
            }
            Err(_) => {}
        }
    }

    /// A data file is usually replaced by a temporary file, or has a journal, in its directory.
    fn add_written_file(&mut self, path: &Path) {
        self.add_tree(find_grantable_parent(path, self.directories).unwrap_or(path), true);
    }

    fn add_tree(&mut self, path: &Path, is_writable: bool) {
        let (real, store) = (resolve_real_path(path), &self.directories.store);
        if store.starts_with(&real) || real.starts_with(store) {
            let reason = "it overlaps plugcell's store; grant the directories in it that the server needs";
            return self.proposal.warnings.push(format!("{} cannot be granted, because {reason}", path.display()));
        }
        self.proposal.allow.insert(Permission::Read(Some(path.to_owned())));
        self.proposal.allow.extend(is_writable.then(|| Permission::Write(Some(path.to_owned()))));
    }

    /// The strings in `list`, expanded.
    fn expand_list(&self, list: &Value) -> Vec<String> {
        items(Some(list)).iter().filter_map(Value::as_str).map(|text| self.variables.expand(text).text).collect()
    }

    fn resolve_sandbox_path(&self, text: &str) -> Option<std::path::PathBuf> {
        let text = text.trim_end_matches("/**").trim_end_matches("/*");
        resolve_path(text, self.directories.home.as_deref(), self.variables.workspace)
            .filter(|_| !text.contains("${") && !text.contains('*'))
    }

    fn add_sandbox_grants(&mut self, sandbox: &Value) {
        for text in self.expand_list(&sandbox["filesystem"]["allowWrite"]) {
            if let Some(path) = self.resolve_sandbox_path(&text) {
                self.add_tree(&path, true);
            }
        }
        for domain in self.expand_list(&sandbox["network"]["allowedDomains"]) {
            self.proposal.allow.extend(format!("net:{domain}").parse::<Permission>());
        }
    }

    fn add_sandbox_denials(&mut self, sandbox: &Value) {
        let lists = [("filesystem", "denyRead"), ("filesystem", "denyWrite"), ("network", "deniedDomains")];
        for (group, list) in lists {
            for text in self.expand_list(&sandbox[group][list]) {
                let denial = match list {
                    "denyRead" => self.resolve_sandbox_path(&text).map(|path| Permission::Read(Some(path))),
                    "denyWrite" => self.resolve_sandbox_path(&text).map(|path| Permission::Write(Some(path))),
                    _ => format!("net:{text}").parse().ok(),
                };
                match denial {
                    Some(denial) => drop(self.proposal.deny.insert(denial)),
                    None => self.proposal.warnings.push(format!("sandbox.{group}.{list}: {text:?} is NOT enforced")),
                }
            }
        }
    }
}
