//! Derives grants from the denials in a plugin's audit trail.

use serde::Serialize;
use serde_json::Value;

use super::permissions::PermissionReport;
use crate::grants::directories::BaseDirectories;
use crate::grants::{Permission, Permissions};
use crate::host::{derive_grants, find_grantable_parent, format_grant_command, is_probe, remove_covered};

/// This many grants of one kind in a directory are replaced by one for the directory.
const MIN_SIBLING_COUNT: usize = 4;

/// The grants that would have allowed what a plugin was denied.
#[derive(Debug, Serialize)]
pub(crate) struct Suggestion {
    pub grants: Permissions,
    /// The shell command that stores `grants`, if there are any.
    pub command: Option<String>,
    /// Denied reads that are left out because code usually survives them.
    pub probes: Permissions,
}

/// Suggests grants for `plugin`, as the operator named it. Those that `report` allows or denies are left out.
pub(crate) fn suggest_grants(
    plugin: &str,
    audit_trail: &[Value],
    report: &PermissionReport,
    directories: &BaseDirectories,
) -> Suggestion {
    let is_allowed = |access: &Permission| report.effective.iter().any(|rule| rule.covers(access));
    let denials = audit_trail.iter().filter(|entry| entry["allowed"] == false);
    let accesses: Permissions = denials.filter_map(|entry| entry["access"].as_str()?.parse().ok()).collect();
    let (probes, accesses): (Permissions, Permissions) =
        accesses.into_iter().filter(|access| !is_allowed(access)).partition(|access| is_probe(access, directories));

    let derived = accesses.iter().flat_map(|access| derive_grants(access, &report.denied, directories));
    let mut grants: Permissions = derived.filter(|grant| !is_allowed(grant)).collect();
    grants.extend(find_common_directories(&grants, directories));
    let grants = remove_covered(grants);
    let command = (!grants.is_empty()).then(|| format_grant_command(plugin, &grants, directories));
    Suggestion { grants, command, probes }
}

/// The directories in which `grants` has at least [`MIN_SIBLING_COUNT`] entries of one kind.
fn find_common_directories(grants: &Permissions, directories: &BaseDirectories) -> Vec<Permission> {
    let get_parent = |grant: &Permission| {
        let parent = Some(find_grantable_parent(grant.path()?, directories)?.to_owned());
        Some(if matches!(grant, Permission::Read(_)) { Permission::Read(parent) } else { Permission::Write(parent) })
    };
    let mut parents: Vec<Permission> = grants.iter().filter_map(get_parent).collect();
    parents.sort();
    let groups = parents.chunk_by(|first, second| first == second);
    groups.filter(|siblings| siblings.len() >= MIN_SIBLING_COUNT).map(|siblings| siblings[0].clone()).collect()
}
