//! Decides a file access, from the grants and from what the cell's Landlock rules cover.

use std::collections::HashSet;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::errno::Errno;

use super::Broker;
use super::caller::Caller;
use crate::grants::kernel::{FileAccess, KernelRules};
use crate::grants::{Grants, Permission};

/// The inodes that have a Landlock rule. A rule stays with its inode when another file takes the path.
pub(super) struct LandlockCoverage {
    readable: HashSet<(u64, u64)>,
    writable: HashSet<(u64, u64)>,
}

impl LandlockCoverage {
    pub fn new(rules: &KernelRules) -> Self {
        let collect_inodes = |is_write: bool| {
            let files = rules.files.iter().filter(|(_, access)| (*access == FileAccess::Write) == is_write);
            files.filter_map(|(path, _)| path.metadata().ok()).map(|metadata| get_inode(&metadata)).collect()
        };
        Self { readable: collect_inodes(false), writable: collect_inodes(true) }
    }

    /// Whether Landlock allows `access` to the real `path`.
    fn covers(&self, access: FileAccess, path: &Path) -> bool {
        let inodes = if access == FileAccess::Write { &self.writable } else { &self.readable };
        path.ancestors().flat_map(Path::symlink_metadata).any(|metadata| inodes.contains(&get_inode(&metadata)))
    }
}

fn get_inode(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

/// The decision on one access. The greatest of several is the decision on all of them.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Decision {
    /// No grant names it, but Landlock allows it to every such cell: a library, the compile cache, `/dev/null`.
    Implicit,
    /// It is granted, and Landlock allows it.
    Covered,
    /// It is granted, but Landlock would refuse it, so the broker has to perform it.
    Uncovered,
    Denied,
}

impl Broker {
    /// Decides `access` to the real `path`, and reports it. Landlock checks the access at `checked_path`,
    /// which is the parent directory when an entry is created or removed.
    ///
    /// Fails with `EACCES` if the grant has been revoked, since Landlock would still allow the access.
    pub(super) fn decide_access(
        &self,
        caller: &Caller,
        access: FileAccess,
        path: &Path,
        checked_path: &Path,
    ) -> nix::Result<Decision> {
        if access == FileAccess::Write && self.is_native_caller(caller) {
            self.check_unprotected(path, false)?;
        }
        let permission = to_permission(access, path);
        let is_covered = self.landlock.covers(access, checked_path);
        if self.grants.load().allows(&permission) {
            self.report_subprocess_access(caller, permission, true);
            return Ok(if is_covered { Decision::Covered } else { Decision::Uncovered });
        }
        let is_revoked = self.config.grants.allows(&permission);
        if is_covered && !is_revoked {
            return Ok(Decision::Implicit);
        }
        // A browser watches `/etc` for changes of the resolver's files and the time zone.
        let is_browser_probe = self.config.rules.browser && path == Path::new("/etc");
        if !is_harmless_probe(path) && !is_browser_probe {
            self.report_subprocess_access(caller, permission, false);
        }
        if is_revoked { Err(Errno::EACCES) } else { Ok(Decision::Denied) }
    }

    /// Fails with `EACCES` if giving `source` the name `destination` would get around a denial, or
    /// would make readable what is not.
    pub(super) fn check_relocation(&self, source: &Path, destination: &Path) -> nix::Result<()> {
        let grants = self.grants.load();
        let is_readable = |path: &Path| grants.allows_read(path) || self.landlock.covers(FileAccess::Read, path);
        let becomes_readable = || {
            let mut read_grants = grants.allow.iter().filter(|rule| matches!(rule, Permission::Read(_)));
            grants.allows_read(destination)
                || destination.parent().is_some_and(|parent| self.landlock.covers(FileAccess::Read, parent))
                || read_grants.any(|rule| is_beneath(rule, destination))
        };
        let violation = find_moved_denial(&grants, source, destination)
            .or_else(|| (!is_readable(source) && becomes_readable()).then(|| to_permission(FileAccess::Read, source)));
        let Some(permission) = violation else { return Ok(()) };
        self.report_access(permission, false);
        Err(Errno::EACCES)
    }
}

/// A denied path that would move away with `source`, or that would be written by replacing `destination`.
fn find_moved_denial(grants: &Grants, source: &Path, destination: &Path) -> Option<Permission> {
    let moved = grants.deny.iter().find(|rule| is_beneath(rule, source) && rule.path() != Some(source));
    moved.or_else(|| find_write_denial_beneath(grants, destination)).cloned()
}

/// A write denial of a path inside `directory`. Whoever replaces `directory` decides what that path holds.
pub(super) fn find_write_denial_beneath<'a>(grants: &'a Grants, directory: &Path) -> Option<&'a Permission> {
    let is_inside = |rule: &Permission| is_beneath(rule, directory) && rule.path() != Some(directory);
    grants.deny.iter().find(|rule| matches!(rule, Permission::Write(_)) && is_inside(rule))
}

/// Whether `rule` names `directory` or a path inside it.
fn is_beneath(rule: &Permission, directory: &Path) -> bool {
    rule.path().is_some_and(|path| path.starts_with(directory))
}

fn to_permission(access: FileAccess, path: &Path) -> Permission {
    let path = Some(path.to_owned());
    if access == FileAccess::Write { Permission::Write(path) } else { Permission::Read(path) }
}

/// Whether ordinary programs try `path` unasked and work without it, so that a denial is only noise.
fn is_harmless_probe(path: &Path) -> bool {
    let is_under_any = |directories: &[&str]| directories.iter().any(|directory| path.starts_with(directory));
    let is_bytecode = path.iter().any(|component| component == "__pycache__");
    path.is_relative()
        || path.as_os_str().as_encoded_bytes().starts_with(b"/memfd:")
        || is_under_any(&["/dev/tty", "/sys", "/var/cache/fontconfig"])
        || is_bytecode && is_under_any(&["/usr", "/lib", "/opt", "/nix/store", "/snap"])
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_rule_covers_its_inode_and_not_a_replacement() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        fs::create_dir(root.join("tree")).unwrap();
        fs::write(root.join("file"), "").unwrap();
        let files = [(root.join("tree"), FileAccess::Write), (root.join("file"), FileAccess::Execute)].into();
        let coverage = LandlockCoverage::new(&KernelRules { files, ..KernelRules::default() });
        assert!(coverage.covers(FileAccess::Write, &root.join("tree/missing/file")));
        assert!(coverage.covers(FileAccess::Read, &root.join("file")));
        assert!(!coverage.covers(FileAccess::Read, &root.join("tree")));
        assert!(!coverage.covers(FileAccess::Write, &root));
        fs::write(root.join("replacement"), "").unwrap();
        fs::rename(root.join("replacement"), root.join("file")).unwrap();
        assert!(!coverage.covers(FileAccess::Read, &root.join("file")));
    }

    #[test]
    fn the_parent_of_a_denied_path_is_neither_moved_nor_replaced() {
        let deny = ["read:/w/a/.env", "write:/w/b/hooks"].map(|text| text.parse().unwrap()).into();
        let grants = Grants { deny, ..Grants::default() };
        for (source, destination, expected) in [
            ("/w/a", "/w/c", Some("read:/w/a/.env")),
            ("/w/b", "/w/c", Some("write:/w/b/hooks")),
            ("/w/c", "/w/b", Some("write:/w/b/hooks")),
            ("/w/c", "/w/a/.env", None),
            ("/w/a/other", "/w/b/other", None),
        ] {
            let denial = find_moved_denial(&grants, Path::new(source), Path::new(destination));
            assert_eq!(denial.map(String::from).as_deref(), expected, "{source} to {destination}");
        }
    }

    #[test]
    fn bytecode_is_a_harmless_probe_only_in_system_directories() {
        assert!(is_harmless_probe(Path::new("/usr/lib/python3/__pycache__/os.pyc")));
        assert!(!is_harmless_probe(Path::new("/home/user/__pycache__/tool.pyc")));
        assert!(!is_harmless_probe(Path::new("/dev/ttyUSB0")));
    }
}
