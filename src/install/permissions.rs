//! Reads and changes a plugin's stored permissions, without running its code.

use std::{fs, io};

use serde::Serialize;
use serde_json::Value;

use crate::error::{AtPath, Result};
use crate::grants::directories::BaseDirectories;
use crate::grants::resolve::{Choices, Resolution, cancels, resolve};
use crate::grants::{Permission, Permissions};
use crate::store::record::Record;
use crate::store::{Located, PluginDir, Store};

/// An edit of a plugin's permissions. The fields are applied in this order.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct PermissionChanges {
    /// Whether to drop every grant and denial, leaving what was accepted at the install.
    pub reset: bool,
    pub grant: Permissions,
    /// Undoes a grant, or denies what the plugin asks for.
    pub revoke: Permissions,
    pub deny: Permissions,
}

impl PermissionChanges {
    fn apply(&self, record: &mut Record, requested: &Permissions) {
        if self.reset {
            record.granted.clear();
            record.denied.clear();
            record.accepted = record.installation.iter().flat_map(|known| known.permissions.clone()).collect();
        }
        for permission in &self.grant {
            record.denied.remove(permission);
            record.granted.insert(permission.clone());
        }
        for permission in &self.revoke {
            if !record.granted.remove(permission) || requested.contains(permission) {
                record.denied.insert(permission.clone());
            }
        }
        for permission in &self.deny {
            record.granted.remove(permission);
            record.denied.insert(permission.clone());
        }
    }
}

/// What a plugin asks for, what the operator decided, and the result.
#[derive(Debug, Serialize)]
pub(crate) struct PermissionReport {
    pub name: String,
    pub requested: Permissions,
    pub withheld: Permissions,
    pub granted: Permissions,
    pub denied: Permissions,
    pub effective: Permissions,
    /// Requests that no consent can satisfy in this workspace.
    #[serde(skip)]
    impossible: Permissions,
}

impl PermissionReport {
    /// Each permission with its state: `allowed`, `withheld`, `granted` or `denied`.
    pub fn list_states(&self) -> Vec<(&'static str, &Permission)> {
        let get_state = |permission: &Permission| {
            if self.denied.iter().any(|denial| cancels(denial, permission)) {
                "denied"
            } else if self.withheld.contains(permission) || self.impossible.contains(permission) {
                "withheld"
            } else {
                "allowed"
            }
        };
        let undecided = self.requested.difference(&self.denied).filter(|permission| !self.granted.contains(permission));
        undecided
            .map(|permission| (get_state(permission), permission))
            .chain(self.granted.iter().map(|permission| ("granted", permission)))
            .chain(self.denied.iter().map(|permission| ("denied", permission)))
            .collect()
    }
}

/// Stores `changes`, if there are any, and reports the permissions that result.
pub(crate) fn update_permissions(
    store: &Store,
    located: &Located,
    directories: &BaseDirectories,
    changes: &PermissionChanges,
) -> Result<PermissionReport> {
    let path = store.plugin(&located.key).record();
    let mut record = Record::read(&path)?;
    // Only a load would show what a path's code asks for, beyond what the operator has accepted.
    let known = record.installation.as_ref().map_or(&record.accepted, |installation| &installation.permissions);
    let requested = &located.package.manifest.permissions | known;

    changes.apply(&mut record, &requested);
    // Resolved before it is stored, because an invalid grant would fail every later load.
    let resolution = resolve_record(&record, &requested, directories)?;
    if *changes != PermissionChanges::default() {
        Record::update(&path, |record| changes.apply(record, &requested))?;
    }
    Ok(PermissionReport {
        name: located.package.name(),
        requested,
        withheld: resolution.withheld,
        granted: record.granted,
        denied: record.denied,
        effective: resolution.grants.allow,
        impossible: resolution.impossible.into_iter().map(|(permission, _)| permission).collect(),
    })
}

fn resolve_record(record: &Record, requested: &Permissions, directories: &BaseDirectories) -> Result<Resolution> {
    let choices = Choices {
        allow: record.granted.clone(),
        deny: record.denied.clone(),
        accepted: record.accepted.clone(),
        is_installed: record.installation.is_some(),
        origins: Vec::new(),
        had_network: record.observed.had_network,
        had_private_data: record.observed.had_private_data,
    };
    resolve(requested, &choices, directories)
}

/// The entries of a plugin's audit trail, oldest first.
pub(crate) fn read_audit_trail(dir: &PluginDir) -> Result<Vec<Value>> {
    let mut entries = Vec::new();
    for path in [dir.audit().with_added_extension("1"), dir.audit()] {
        let bytes = match fs::read(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
            read => read.at(&path)?,
        };
        // A kill can truncate a line.
        entries
            .extend(bytes.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice::<Value>(line).ok()));
    }
    Ok(entries)
}
