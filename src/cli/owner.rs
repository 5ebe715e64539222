//! A command that root runs on another user's store runs as that user, so that the files stay theirs.

use std::ffi::CString;
use std::os::unix::fs::MetadataExt;

use nix::unistd::{Gid, Uid, User, geteuid, initgroups, setgid, setgroups, setuid};

use super::flags::Flags;
use crate::error::{Error, ErrorCode, Result};
use crate::host::discard_early_template;

/// As root, becomes the owner of the store, or of its nearest existing ancestor.
pub(super) fn switch_to_store_owner(flags: &Flags) -> Result<()> {
    if !geteuid().is_root() {
        return Ok(());
    }
    let store = flags.store()?;
    let nearest = store.root().ancestors().find_map(|path| path.metadata().ok());
    let Some(owned) = nearest.filter(|metadata| metadata.uid() != 0 && is_mapped(metadata.uid())) else {
        return Ok(());
    };
    // It was started as root.
    discard_early_template();
    set_credentials(Uid::from_raw(owned.uid()), Gid::from_raw(owned.gid())).map_err(|cause| {
        let (path, uid) = (store.root().display(), owned.uid());
        Error::new(ErrorCode::Unavailable, format!("cannot switch to uid {uid}, which owns the store {path}: {cause}"))
            .with_help("run the command as that user, or name another store with --home")
    })
}

/// Takes the groups from the user's account if there is one, and otherwise `directory_gid`.
fn set_credentials(uid: Uid, directory_gid: Gid) -> nix::Result<()> {
    let user = User::from_uid(uid).ok().flatten();
    let account = user.and_then(|user| Some((CString::new(user.name).ok()?, user.gid)));
    match &account {
        Some((name, gid)) => initgroups(name, *gid)?,
        None => setgroups(&[])?,
    }
    setgid(account.map_or(directory_gid, |(_, gid)| gid))?;
    setuid(uid)
}

/// Whether `uid` exists in this process's user namespace.
fn is_mapped(uid: u32) -> bool {
    // A kernel without user namespaces has no such file.
    std::fs::read_to_string("/proc/self/uid_map").ok().is_none_or(|uid_map| contains_uid(&uid_map, uid))
}

fn contains_uid(uid_map: &str, uid: u32) -> bool {
    uid_map.lines().any(|line| {
        let numbers: Vec<u64> = line.split_whitespace().filter_map(|number| number.parse().ok()).collect();
        matches!(numbers[..], [first, _, count] if (first..first + count).contains(&u64::from(uid)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uid_is_mapped_if_any_range_contains_it() {
        assert!(contains_uid("         0          0 4294967295\n", 1000));
        assert!(contains_uid("0 1000 1\n1 100000 65536\n", 65536));
        assert!(!contains_uid("0 1000 1\n", 65534));
    }
}
