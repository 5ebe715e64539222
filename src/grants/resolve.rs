//! Decides what a plugin gets, from what it asks for and what the operator has said.

use std::path::{Path, PathBuf};

use super::directories::{BaseDirectories, resolve_real_path};
use super::{Grants, Hosts, NetScope, Permission, Permissions, Service};
use crate::error::{Error, ErrorCode, Result};

/// What the operator has said about one plugin.
#[derive(Clone, Debug, Default)]
pub(crate) struct Choices {
    /// Granted whether or not the plugin asks.
    pub allow: Permissions,
    pub deny: Permissions,
    /// Sensitive requests that the operator has agreed to.
    pub accepted: Permissions,
    /// Whether ordinary requests need agreeing to as well. An installed plugin's were shown at its
    /// install, and its code must not declare others later.
    pub is_installed: bool,
    /// The URLs in the plugin's settings. They count only if it has network access at all.
    pub origins: Vec<NetScope>,
    /// Whether an earlier run had the network. That run may still be reading the plugin's stored data.
    pub had_network: bool,
    /// Whether an earlier run had private data without the network. It may have stored what it read.
    pub had_private_data: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Resolution {
    pub grants: Grants,
    /// Sensitive requests that still need the operator's consent.
    pub withheld: Permissions,
    /// The same as absolute rules, which an access can be compared with.
    pub withheld_rules: Permissions,
    /// Whether it reads the workspace with nobody's consent, because it has no network.
    pub reads_by_default: bool,
    /// Requests that cannot be granted here, each with the reason.
    pub impossible: Vec<(Permission, &'static str)>,
}

impl BaseDirectories {
    fn make_absolute(&self, path: Option<&Path>) -> Result<PathBuf, &'static str> {
        let no_workspace = "there is no workspace, since the working directory contains your home or the store; \
                            pass --workspace DIR";
        let path = path.unwrap_or(Path::new(""));
        let whole = match path.strip_prefix("~") {
            Ok(rest) => self.home.as_ref().ok_or("there is no home directory")?.join(rest),
            Err(_) if path.is_absolute() => path.to_owned(),
            Err(_) => self.workspace.as_ref().ok_or(no_workspace)?.join(path),
        };
        Ok(whole.components().collect())
    }

    /// The rules that a permission stands for here. A path through a link gives two, the real one
    /// first, because Deno checks a path as it was written.
    fn expand(&self, permission: &Permission) -> Result<Vec<Permission>, &'static str> {
        let both = |path: &Option<PathBuf>, rule: fn(Option<PathBuf>) -> Permission| {
            let written = self.make_absolute(path.as_deref())?;
            let real = resolve_real_path(&written);
            let climbs = written.components().any(|part| part.as_os_str() == "..");
            Ok([Some(real), (!climbs).then_some(written)].into_iter().filter(Option::is_some).map(rule).collect())
        };
        match permission {
            Permission::Read(path) => both(path, Permission::Read),
            Permission::Write(path) => both(path, Permission::Write),
            // Deno treats a Unix socket as a file too.
            Permission::Net(Some(NetScope { hosts: Hosts::Unix(path), .. })) => {
                let files =
                    [both(&Some(path.clone()), Permission::Read)?, both(&Some(path.clone()), Permission::Write)?];
                let sockets = files[0].iter().filter_map(Permission::path).map(|path| {
                    let hosts = Hosts::Unix(path.to_owned());
                    Permission::Net(Some(NetScope { hosts, port: None, secure: None, path: None }))
                });
                Ok(sockets.chain(files.iter().flatten().cloned()).collect())
            }
            Permission::Preset(preset) => {
                // The preset itself stays among the rules, for what it adds to the kernel's.
                let parts = preset.permissions().flat_map(|part| self.expand(&part).unwrap_or_default());
                Ok(parts.chain([permission.clone()]).collect())
            }
            other => Ok(vec![other.clone()]),
        }
    }

    fn expand_grant(&self, permission: &Permission) -> Result<Vec<Permission>, &'static str> {
        let rules = self.expand(permission)?;
        let overlaps = |path: &Path| self.store.starts_with(path) || path.starts_with(&self.store);
        if rules.iter().filter_map(Permission::path).any(overlaps) {
            return Err(
                "no grant may contain the store or lie inside it; name a narrower path, or move it with --home",
            );
        }
        Ok(rules)
    }

    /// What could come of granting a request that nobody has agreed to.
    pub(super) fn classify(&self, permission: &Permission) -> Risk {
        let is_in_workspace = |path: &Option<PathBuf>| {
            let real = self.make_absolute(path.as_deref()).map(|path| resolve_real_path(&path));
            // A workspace in the temp directory is the user's own, and the temp directory in a workspace is not.
            let is_temp =
                |real: &Path, workspace: &Path| real.starts_with(&self.temp) && !workspace.starts_with(&self.temp);
            real.is_ok_and(|real| {
                self.workspace.iter().any(|workspace| real.starts_with(workspace) && !is_temp(&real, workspace))
            })
        };
        match permission {
            Permission::Net(scope) if !scope.as_ref().is_some_and(NetScope::is_private) => Risk::Network,
            Permission::Read(path) if is_in_workspace(path) => Risk::PrivateData,
            Permission::Service(Service::MemoryRead) => Risk::PrivateData,
            Permission::Service(Service::Llm) => Risk::None,
            _ => Risk::Sensitive,
        }
    }
}

pub(super) enum Risk {
    None,
    /// Harmless unless the plugin has private data to send.
    Network,
    /// Harmless unless the plugin has a network to send it over.
    PrivateData,
    Sensitive,
}

/// Whether a denial takes away a whole rule. With no scope it takes every rule of its kind.
pub(crate) fn cancels(denial: &Permission, rule: &Permission) -> bool {
    use Permission::{Net, Read, Write};
    denial.covers(rule)
        || matches!((denial, rule), (Net(None), Net(_)) | (Read(None), Read(_)) | (Write(None), Write(_)))
}

pub(crate) fn resolve(requested: &Permissions, choices: &Choices, directories: &BaseDirectories) -> Result<Resolution> {
    let refuse = |permission: &Permission, why| Error::new(ErrorCode::InvalidInput, format!("{permission}: {why}"));
    let mut resolution = Resolution::default();
    let Resolution { grants, withheld, withheld_rules, reads_by_default, impossible } = &mut resolution;

    for denial in &choices.deny {
        match denial {
            Permission::Read(None) | Permission::Write(None) => grants.deny.extend([denial.clone()]),
            _ => grants.deny.extend(directories.expand(denial).map_err(|why| refuse(denial, why))?),
        }
    }
    for permission in &choices.allow {
        grants.allow.extend(directories.expand_grant(permission).map_err(|why| refuse(permission, why))?);
    }
    let by_operator = grants.allow.clone();
    // Compared as real paths, so that `..` or a link does not lead out of what was accepted.
    let accepted: Permissions =
        choices.accepted.iter().flat_map(|each| directories.expand(each).unwrap_or_default()).collect();
    let is_network = |rule: &Permission| matches!(rule, Permission::Net(_));
    let denials = grants.deny.clone();
    let is_permitted = |rule: &Permission| !denials.iter().any(|denial| cancels(denial, rule));
    let has_network =
        choices.had_network || requested.iter().chain(&by_operator).filter(|rule| is_network(rule)).any(is_permitted);
    let is_ordinary = |permission| match directories.classify(permission) {
        _ if choices.is_installed => false,
        Risk::None => true,
        Risk::Network => !choices.had_private_data,
        Risk::PrivateData => !has_network,
        Risk::Sensitive => false,
    };
    let are_covered =
        |rules: &[Permission], by: &Permissions| rules.iter().all(|rule| by.iter().any(|granted| granted.covers(rule)));
    for permission in requested {
        match directories.expand_grant(permission) {
            Err(why) => impossible.push((permission.clone(), why)),
            Ok(rules) if !rules.iter().any(is_permitted) => {}
            Ok(rules) if are_covered(&rules, &accepted) => grants.allow.extend(rules),
            Ok(rules) if is_ordinary(permission) => {
                *reads_by_default |= matches!(permission, Permission::Read(_)) && !are_covered(&rules, &by_operator);
                grants.allow.extend(rules);
            }
            Ok(rules) if are_covered(&rules, &by_operator) => {}
            Ok(rules) => {
                withheld.insert(permission.clone());
                withheld_rules.extend(rules);
            }
        }
    }

    let may_use_origins = requested.iter().any(is_network) && (!choices.had_private_data || grants.has_network());
    let origins = choices.origins.iter().filter(|_| may_use_origins);
    grants.allow.extend(origins.clone().map(|origin| Permission::Net(Some(origin.clone()))));
    grants.trusted_names = super::scopes(&by_operator)
        .chain(origins)
        .filter_map(|scope| if let Hosts::Name(name) = &scope.hosts { Some(name.clone()) } else { None })
        .collect();

    grants.allow.retain(is_permitted);
    if grants.may_run() {
        let implied = [Permission::Read(None), Permission::Write(None), Permission::Env(Some("PATH".to_owned()))];
        grants.allow.extend(
            implied.iter().flat_map(|rule| directories.expand_grant(rule).unwrap_or_default()).filter(is_permitted),
        );
    }
    grants.deny.extend([
        Permission::Read(Some(directories.store.clone())),
        Permission::Write(Some(directories.store.clone())),
    ]);
    Ok(resolution)
}
