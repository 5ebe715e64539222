//! Landlock: which files and TCP ports a cell can use, and that it can signal only its own.

use std::io;

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, NetPort, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetStatus, Scope,
};

use super::raw;
use crate::error::{Error, ErrorCode, Result};
use crate::grants::kernel::FileAccess;
use crate::protocol::spec::Confinement;

/// The newest version whose rights these rules account for.
const NEWEST_ABI: i32 = 9;
/// From this version on, Landlock can allow a rename or link between directories.
pub(super) const REFER_ABI: i32 = 2;
/// From this version on, Landlock checks truncation.
pub(super) const TRUNCATE_ABI: i32 = 3;
/// From this version on, Landlock keeps signals and abstract sockets within a cell.
pub(super) const SCOPES_ABI: i32 = 6;

/// The version to use: the kernel's, or `PLUGCELL_LANDLOCK_ABI` if that is lower.
pub(crate) fn detect_abi() -> Result<i32> {
    let cap = std::env::var("PLUGCELL_LANDLOCK_ABI").ok().and_then(|cap| cap.parse().ok()).unwrap_or(NEWEST_ABI);
    match raw::get_landlock_version().min(cap).min(NEWEST_ABI) {
        abi @ 1.. => Ok(abi),
        _ => Err(Error::new(ErrorCode::Unavailable, "this kernel cannot confine plugins: it has no Landlock")
            .with_help(
                "use Linux 5.13 or later with Landlock enabled, or pass --unconfined to run plugins that you trust",
            )),
    }
}

fn to_rights(access: FileAccess, abi: ABI) -> BitFlags<AccessFs> {
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    match access {
        FileAccess::Read => read,
        FileAccess::Execute => read | AccessFs::Execute,
        FileAccess::Write => {
            AccessFs::from_write(abi) & !(AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev)
        }
    }
}

/// Restricts this thread and all that it starts. A second call can only narrow the first.
pub(crate) fn restrict(confinement: &Confinement) -> io::Result<()> {
    match apply_rules(confinement).map_err(io::Error::other)? {
        RulesetStatus::NotEnforced => Err(io::Error::other("Landlock is not enforced")),
        _ => Ok(()),
    }
}

fn apply_rules(Confinement { abi, rules }: &Confinement) -> Result<RulesetStatus, landlock::RulesetError> {
    let abi = ABI::from(*abi);
    let mut ruleset = Ruleset::default().handle_access(AccessFs::from_all(abi))?;
    let ports = [(AccessNet::ConnectTcp, &rules.connect), (AccessNet::BindTcp, &rules.bind)];
    let ports =
        ports.map(|(access, ports)| Some((access, ports.as_ref().filter(|_| rules.internet && abi >= ABI::V4)?)));
    for (access, _) in ports.iter().flatten() {
        ruleset = ruleset.handle_access(*access)?;
    }
    if abi >= ABI::from(SCOPES_ABI) {
        ruleset = ruleset.scope(Scope::from_all(abi))?;
    }

    let mut ruleset = ruleset.create()?;
    let mut files = rules.files.iter().peekable();
    while let Some((path, access)) = files.next() {
        let mut granted = to_rights(*access, abi);
        while let Some((_, access)) = files.next_if(|(same, _)| same == path) {
            granted |= to_rights(*access, abi);
        }
        // What does not exist needs no rule. The crate drops the rights that a file cannot have.
        if let Ok(opened) = PathFd::new(path) {
            ruleset = ruleset.add_rule(PathBeneath::new(opened, granted))?;
        }
    }
    for (access, ports) in ports.into_iter().flatten() {
        for port in ports {
            ruleset = ruleset.add_rule(NetPort::new(*port, access))?;
        }
    }
    Ok(ruleset.restrict_self()?.ruleset)
}
