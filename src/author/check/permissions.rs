//! Compares what a plugin declares with what its source uses.

use std::collections::BTreeSet;
use std::mem::discriminant;

use super::uses::Use;
use super::{Finding, Kind};
use crate::error::Result;
use crate::grants::directories::BaseDirectories;
use crate::grants::resolve::{Choices, resolve};
use crate::grants::{Grants, Permission, Permissions, denial};

/// What these requests come to once the operator has accepted them.
pub(super) fn grants_of(declared: &Permissions, directories: &BaseDirectories) -> Result<Grants> {
    Ok(resolve(declared, &Choices { accepted: declared.clone(), ..Choices::default() }, directories)?.grants)
}

pub(super) fn undeclared(
    plugin: &str,
    declared: &Permissions,
    uses: &[Use],
    directories: &BaseDirectories,
) -> Result<Vec<Finding>> {
    let grants = grants_of(declared, directories)?;
    let is_covered = |used: &&Use| match &used.access {
        Permission::Read(Some(path)) if path.is_relative() => true,
        access if !used.is_known() => grants.allow.iter().any(|rule| discriminant(rule) == discriminant(access)),
        access => grants.allows(access) || !used.is_exact && grants.allow.iter().any(|rule| access.covers(rule)),
    };
    let mut reported = BTreeSet::new();
    let findings = uses.iter().filter(|used| !is_covered(used)).filter_map(|used| {
        let help = denial(plugin, &used.access).into_failure().help.filter(|help| reported.insert(help.clone()))?;
        let what = match &used.access {
            Permission::Net(None) => "uses the network".to_owned(),
            Permission::Read(None) => "reads files".to_owned(),
            Permission::Write(None) => "writes files".to_owned(),
            Permission::Env(None) => "reads the environment".to_owned(),
            Permission::Run(None) => "runs a program".to_owned(),
            known => format!("needs to {}", known.deed()),
        };
        // Those could be in the plugin's own directories, or be among the variables that every cell has.
        let is_doubtful =
            matches!(used.access, Permission::Read(None) | Permission::Write(None) | Permission::Env(None));
        let finding =
            Finding::error(Kind::UndeclaredPermission, format!("{}: the code {what}, which is not declared", used.at));
        Some(Finding { is_error: !is_doubtful, help: Some(help), ..finding })
    });
    Ok(findings.collect())
}

/// Whether the source shows a reason for a permission. Services and presets are taken on trust.
pub(super) fn is_motivated(rule: &Permission, uses: &[Use], directories: &BaseDirectories) -> bool {
    let expanded = grants_of(&[rule.clone()].into(), directories).unwrap_or_default().allow;
    let rules: Vec<&Permission> =
        expanded.iter().filter(|found| discriminant(*found) == discriminant(rule)).chain([rule]).collect();
    // A program that is run reaches what its plugin may.
    let may_be_a_programs =
        !matches!(rule, Permission::Run(_)) && uses.iter().any(|used| matches!(used.access, Permission::Run(_)));
    matches!(rule, Permission::Service(_) | Permission::Preset(_))
        || may_be_a_programs
        || uses.iter().any(|used| rules.iter().any(|rule| used.may_need(rule)))
}

pub(super) fn unused(declared: &Permissions, uses: &[Use], directories: &BaseDirectories) -> Vec<Finding> {
    let idle = declared.iter().filter(|rule| !is_motivated(rule, uses, directories));
    let finding = |rule: &Permission| {
        Finding::warning(
            Kind::UnusedPermission,
            format!("the permission {rule} is declared but unused: no code needs to {}", rule.deed()),
        )
    };
    idle.map(finding).collect()
}
