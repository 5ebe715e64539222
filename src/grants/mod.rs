//! What a cell may touch: from permissions and the operator's choices to Deno's rules and the kernel's.

pub(crate) mod browser;
pub(crate) mod deno;
pub(crate) mod directories;
pub(crate) mod kernel;
pub(crate) mod net;
mod permission;
mod presets;
pub(crate) mod programs;
pub(crate) mod protected;
mod repository;
pub(crate) mod resolve;
#[cfg(test)]
mod tests;

use std::path::Path;

use serde::{Deserialize, Serialize};

pub use self::net::{Hosts, NetScope};
pub use self::permission::{Permission, Permissions, Service};
pub use self::presets::Preset;
use crate::error::{Error, ErrorCode};

/// Everything that one cell may touch. Paths are absolute.
#[derive(Clone, Debug, Default, Eq, PartialEq, Deserialize, Serialize)]
pub(crate) struct Grants {
    pub allow: Permissions,
    /// Beats `allow`, except that a deeper path wins: a cell's own directories lie inside the store.
    pub deny: Permissions,
    /// Host names that the operator chose, which may therefore resolve to private addresses.
    pub trusted_names: Vec<String>,
}

impl Grants {
    pub fn allows(&self, access: &Permission) -> bool {
        let depth = |rule: &Permission| rule.path().map_or(0, |path| path.as_os_str().len());
        let deepest = |rules: &Permissions| rules.iter().filter(|rule| rule.covers(access)).map(depth).max();
        deepest(&self.allow) > deepest(&self.deny)
    }

    /// Whether a denial covers `access`, and no deeper grant overrides it.
    pub fn denies(&self, access: &Permission) -> bool {
        self.deny.iter().any(|rule| rule.covers(access)) && !self.allows(access)
    }

    pub fn has_preset(&self, preset: Preset) -> bool {
        self.allow.contains(&Permission::Preset(preset))
    }

    pub fn allows_read(&self, path: &Path) -> bool {
        self.allows(&Permission::Read(Some(path.to_owned())))
    }

    pub fn has(&self, service: Service) -> bool {
        self.allows(&service.into())
    }

    pub fn may_run(&self) -> bool {
        self.allow.iter().any(|rule| matches!(rule, Permission::Run(_)))
    }

    pub fn has_network(&self) -> bool {
        self.allow.iter().any(|rule| matches!(rule, Permission::Net(_)))
    }

    /// Whether it can read files of the user's, by itself or through a program.
    pub fn reads_files(&self) -> bool {
        self.allow.iter().any(|rule| matches!(rule, Permission::Read(_) | Permission::Run(_)))
    }

    pub fn reaches_public(&self) -> bool {
        self.allow.contains(&Permission::Net(None))
    }

    pub fn net_scopes(&self) -> impl Iterator<Item = &NetScope> {
        scopes(&self.allow)
    }

    /// The programs that it may run, or `None` for any.
    pub fn programs(&self) -> Option<Vec<&str>> {
        let programs = self.allow.iter().filter_map(|rule| match rule {
            Permission::Run(program) => Some(program.as_deref()),
            _ => None,
        });
        programs.collect()
    }
}

fn scopes(rules: &Permissions) -> impl Iterator<Item = &NetScope> {
    rules.iter().filter_map(|rule| match rule {
        Permission::Net(scope) => scope.as_ref(),
        _ => None,
    })
}

/// The error for a refused access: who, what, and the line or flag that would allow it.
pub(crate) fn denial(plugin: &str, access: &Permission) -> Error {
    let needed = access.to_origin();
    let (list, entry) = needed.manifest_entry();
    Error::new(ErrorCode::PermissionDenied, format!("plugin \"{plugin}\" may not {}", access.deed()))
        .with_help(format!("add \"{entry}\" to permissions.{list} in manifest.json, or pass {}", needed.flag()))
}

/// As [`denial`], but where a request in `withheld` covers `access`, the help says how to consent.
pub(crate) fn explain_denial(plugin: &str, access: &Permission, withheld: &Permissions) -> Error {
    let error = denial(plugin, access);
    if !withheld.iter().any(|rule| rule.covers(access)) {
        return error;
    }
    error.with_help(format!("it needs your consent: accept with --yes, or pass {}", access.to_origin().flag()))
}

/// Returns the help for `access` if no grant can allow it, because its path is in `store` or contains it.
/// `data_directory` is the plugin's own.
pub(crate) fn get_store_help(access: &Permission, store: &Path, data_directory: &Path) -> Option<String> {
    let path = access.path()?;
    let flag = if matches!(access, Permission::Write(_)) { "--allow-write" } else { "--allow-read" };
    if path.starts_with(store) {
        return Some(format!(
            "no grant covers the store, where installed code is read-only; use the plugin's own setting, argument \
             or variable to choose a path in its data directory, {}, or one that you grant with {flag}",
            data_directory.display()
        ));
    }
    store.starts_with(path).then(|| {
        format!("no grant may contain the store; grant a narrower path with {flag}, or move the store with --home")
    })
}
