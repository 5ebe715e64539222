//! Grants as rules for the kernel, which apply to the cell and to all that it starts.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::browser::list_browser_files;
use super::directories::resolve_real_path;
use super::programs::find_program;
use super::{Grants, Hosts, NetScope, Permission, Permissions, Preset, Service};

/// What name resolution reads, and the libraries that it loads.
const RESOLVER: &str = "/etc/hosts /etc/resolv.conf /etc/nsswitch.conf /etc/host.conf /etc/gai.conf /etc/services \
    /etc/protocols /etc/ld.so.cache /lib /lib64 /usr/lib /usr/lib64";
/// What programs read besides themselves: libraries, shared data and the public parts of `/etc`.
const SUPPORT: &str = "/usr/libexec /usr/share /usr/local/lib /usr/local/share /usr/local/etc /etc/alternatives \
    /etc/ld.so.conf /etc/ld.so.conf.d /etc/passwd /etc/group /etc/ssl/certs /etc/ssl/openssl.cnf /etc/pki/tls/certs \
    /etc/pki/ca-trust /etc/ca-certificates /etc/gitconfig /etc/os-release /etc/mime.types /etc/fonts /etc/locale.alias \
    /sys/devices/system/cpu /proc/cpuinfo /proc/meminfo /dev/zero /dev/random";
/// What starts a dynamically linked program.
const LOADERS: &str = "/lib64/ld-linux-x86-64.so.2 /lib/ld-linux-aarch64.so.1";
/// What every cell reads: the clock's zone, and randomness.
const ALWAYS: &str = "/etc/localtime /dev/urandom";

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Deserialize, Serialize)]
pub(crate) enum FileAccess {
    Read,
    Write,
    /// Reading and executing.
    Execute,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct KernelRules {
    pub files: BTreeSet<(PathBuf, FileAccess)>,
    /// TCP ports to connect to, or `None` for any.
    pub connect: Option<BTreeSet<u16>>,
    /// TCP ports to listen on, or `None` for any.
    pub bind: Option<BTreeSet<u16>>,
    pub internet: bool,
    pub unix_sockets: bool,
    pub subprocesses: bool,
    /// Whether the cell may load addons, so that the broker cannot rely on its Rust checks.
    pub native: bool,
    /// Whether subprocesses get what Chromium needs: their own `/proc` entries, and Unix sockets in the temp directory.
    pub browser: bool,
    /// Whether a grant names a private address, or a name that may resolve to one.
    pub private_addresses: bool,
    /// Whether a grant or a denial has a host name, so that the broker must learn its addresses.
    pub host_names: bool,
    /// Whether `files` cannot express some read grant.
    pub brokered_reads: bool,
    /// Whether `files` cannot express some write grant.
    pub brokered_writes: bool,
}

impl KernelRules {
    /// Whether the cell needs the syscall broker, because Landlock alone cannot apply its grants.
    pub fn needs_broker(&self) -> bool {
        self.runs_native_code() || self.private_addresses || self.brokered_reads || self.brokered_writes
    }

    /// Whether code runs that does not pass the cell's Rust checks: a subprocess or an addon.
    pub fn runs_native_code(&self) -> bool {
        self.subprocesses || self.native
    }
}

/// What the host adds so that granted work can succeed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Needs<'a> {
    pub search_path: &'a [PathBuf],
    pub certificates: &'a [PathBuf],
    pub proxy_ports: &'a [u16],
    pub home: Option<&'a Path>,
    pub workspace: Option<&'a Path>,
    /// Programs, and directories of them, that any run grant makes executable: the package's own.
    pub program_paths: &'a [PathBuf],
}

/// Whether `scope` applies to sockets whose address comes from DNS.
pub(crate) fn has_host_name(scope: &NetScope) -> bool {
    matches!(scope.hosts, Hosts::Name(_) | Hosts::Under(_)) && scope.path.is_none() && !scope.is_private()
}

/// Whether `path` belongs to a preset. Many are missing or single files, and the programs that
/// read them should not pay for brokered reads because of that.
fn is_preset_path(path: &Path, needs: &Needs) -> bool {
    Preset::list_all().flat_map(Preset::permissions).any(|permission| {
        let written = match &permission {
            Permission::Net(Some(NetScope { hosts: Hosts::Unix(socket), .. })) => Some(socket.clone()),
            other => other.path().and_then(|own| match own.strip_prefix("~") {
                Ok(rest) => Some(needs.home?.join(rest)),
                Err(_) => Some(own.to_owned()),
            }),
        };
        written.is_some_and(|written| written == path || resolve_real_path(&written) == path)
    })
}

/// The paths of the rules in `rules` that are for `access`, which is `Read` or `Write`.
fn list_rule_paths(rules: &Permissions, access: FileAccess) -> impl Iterator<Item = &Path> {
    rules.iter().filter_map(move |rule| match (rule, access) {
        (Permission::Read(path), FileAccess::Read) | (Permission::Write(path), FileAccess::Write) => path.as_deref(),
        _ => None,
    })
}

fn parse_paths(list: &'static str, access: FileAccess) -> impl Iterator<Item = (PathBuf, FileAccess)> {
    list.split_whitespace().map(move |path| (path.into(), access))
}

/// Landlock cannot subtract, so a tree with a hole in it becomes the parts around the hole.
fn carve(tree: PathBuf, holes: &[PathBuf], parts: &mut Vec<PathBuf>) {
    if !holes.iter().any(|hole| hole.starts_with(&tree)) {
        parts.push(tree);
    } else if !holes.contains(&tree) {
        let entries = fs::read_dir(&tree).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink())) {
            carve(entry.path(), holes, parts);
        }
    }
}

impl Grants {
    fn list_required_files(&self, needs: &Needs) -> Vec<(PathBuf, FileAccess)> {
        let any_program = self.programs().is_none();
        let mut files: Vec<_> = parse_paths(ALWAYS, FileAccess::Read).collect();
        files.extend([FileAccess::Read, FileAccess::Write].map(|access| (PathBuf::from("/dev/null"), access)));
        files.extend(self.allow.iter().filter_map(|rule| match rule {
            Permission::Read(Some(path)) if any_program => Some((path.clone(), FileAccess::Execute)),
            Permission::Read(Some(path)) => Some((path.clone(), FileAccess::Read)),
            Permission::Write(Some(path)) => Some((path.clone(), FileAccess::Write)),
            _ => None,
        }));
        let runs_native_code = self.may_run() || self.has(Service::Native);
        if self.has_network() || runs_native_code {
            files.extend(parse_paths(RESOLVER, FileAccess::Read));
            files.extend(needs.certificates.iter().map(|path| (path.clone(), FileAccess::Read)));
        }
        if runs_native_code {
            files.extend(parse_paths(SUPPORT, FileAccess::Read));
        }
        if self.may_run() {
            files.extend(parse_paths(LOADERS, FileAccess::Execute).chain(self.list_runnable_files(needs)));
            files.extend(needs.program_paths.iter().map(|path| (path.clone(), FileAccess::Execute)));
            if self.has_preset(Preset::GIT) {
                files.extend(self.list_repository_files(needs).into_iter().flatten());
            }
            if self.has_preset(Preset::BROWSER) {
                let is_permitted = |path: &Path| !self.denies(&Permission::Read(Some(path.to_owned())));
                files.extend(list_browser_files(needs).into_iter().filter(|(path, _)| is_permitted(path)));
            }
        }
        files
    }

    fn list_holes(&self, access: FileAccess, needs: &Needs) -> Vec<PathBuf> {
        let holes = self.deny.iter().filter_map(|rule| match (rule, access) {
            (Permission::Read(path), FileAccess::Read | FileAccess::Execute) => path.clone(),
            (Permission::Write(path), FileAccess::Write) => path.clone(),
            (Permission::Run(Some(name)), FileAccess::Execute) => {
                find_program(name, needs.search_path)?.canonicalize().ok()
            }
            _ => None,
        });
        holes.collect()
    }

    /// The paths that it may write.
    pub fn list_write_paths(&self) -> impl Iterator<Item = &Path> {
        list_rule_paths(&self.allow, FileAccess::Write)
    }

    /// Whether a grant of `access` needs the broker. A Landlock rule belongs to an inode and has no
    /// exceptions, so it cannot cover a missing path, a file that is replaced, or a tree with a hole.
    fn needs_file_broker(&self, access: FileAccess, needs: &Needs) -> bool {
        let granted: Vec<&Path> = list_rule_paths(&self.allow, access).collect();
        // The store is the one write-denied path with write grants inside it: the cell's own directories.
        let is_store = |denied: &Path| {
            list_rule_paths(&self.deny, FileAccess::Write).any(|path| path == denied)
                && self.list_write_paths().any(|path| path.starts_with(denied))
        };
        let (stores, holes): (Vec<&Path>, Vec<&Path>) =
            list_rule_paths(&self.deny, access).partition(|denied| is_store(denied));
        let is_inside = |path: &Path, trees: &[&Path]| trees.iter().any(|tree| path != *tree && path.starts_with(tree));
        let is_unstable = |path: &Path| {
            !is_inside(path, &stores)
                && !is_inside(path, &granted)
                && path.metadata().ok().is_none_or(|metadata| metadata.is_file())
                && !is_preset_path(path, needs)
        };
        holes.into_iter().any(|hole| is_inside(hole, &granted)) || granted.iter().copied().any(is_unstable)
    }

    pub fn to_kernel(&self, needs: &Needs) -> KernelRules {
        let holes =
            [FileAccess::Read, FileAccess::Write, FileAccess::Execute].map(|access| self.list_holes(access, needs));
        let [brokered_reads, brokered_writes] =
            [FileAccess::Read, FileAccess::Write].map(|access| self.needs_file_broker(access, needs));
        let mut files = BTreeSet::new();
        for (tree, access) in self.list_required_files(needs) {
            // The kernel sees through links such as /bin, so the holes must be cut from the real tree.
            let may_have_holes = access == FileAccess::Execute || brokered_reads || brokered_writes;
            let tree = if may_have_holes { tree.canonicalize().unwrap_or(tree) } else { tree };
            let mut parts = Vec::new();
            carve(tree, &holes[access as usize], &mut parts);
            files.extend(parts.into_iter().map(|part| (part, access)));
        }

        let internet = || self.net_scopes().filter(|scope| !matches!(scope.hosts, Hosts::Unix(_)));
        let connect: Option<BTreeSet<u16>> = internet().map(|scope| scope.port).collect();
        let support = needs.proxy_ports.iter().copied().chain([53]);
        KernelRules {
            files,
            connect: connect.filter(|_| !self.reaches_public()).map(|ports| ports.into_iter().chain(support).collect()),
            bind: internet().filter(|scope| scope.is_private()).map(|scope| scope.port).collect(),
            internet: self.reaches_public() || internet().next().is_some(),
            unix_sockets: self.net_scopes().any(|scope| matches!(scope.hosts, Hosts::Unix(_))),
            subprocesses: self.may_run(),
            native: self.has(Service::Native),
            browser: self.may_run() && self.has_preset(Preset::BROWSER),
            private_addresses: internet().any(NetScope::is_private) || !self.trusted_names.is_empty(),
            host_names: self.net_scopes().chain(super::scopes(&self.deny)).any(has_host_name),
            brokered_reads,
            brokered_writes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_grants_that_landlock_cannot_express_need_the_broker() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        fs::create_dir(root.join("work")).unwrap();
        fs::write(root.join("work/file"), "").unwrap();
        let parse = |texts: &str| -> Permissions {
            texts.split_whitespace().map(|text| text.replace('@', root.to_str().unwrap()).parse().unwrap()).collect()
        };
        // The flags are `brokered_reads`, `brokered_writes` and `needs_broker`.
        for (allow, deny, expected) in [
            ("read:@/work write:@/work net net:example.com", "read:@/other", [false, false, false]),
            ("read:@/work read:@/work/file read:@/work/missing", "", [false, false, false]),
            ("read:@ write:@/store/missing", "read:@/store write:@/store", [false, false, false]),
            ("read:@ read:@/work/plugin", "read:@/work", [true, false, true]),
            ("read:@/.gitconfig", "", [false, false, false]),
            ("read:@/work write:@/work", "read:@/work/.env", [true, false, true]),
            ("read:@/work write:@/work", "write:@/work/.git", [false, true, true]),
            ("read:@/work/file", "", [true, false, true]),
            ("write:@/work/missing", "", [false, true, true]),
            ("net:127.0.0.1:80", "", [false, false, true]),
            ("run:true", "", [false, false, true]),
        ] {
            let grants = Grants { allow: parse(allow), deny: parse(deny), ..Grants::default() };
            let rules = grants.to_kernel(&Needs { home: Some(&root), ..Needs::default() });
            let flags = [rules.brokered_reads, rules.brokered_writes, rules.needs_broker()];
            assert_eq!(flags, expected, "{allow:?} without {deny:?}");
        }
    }
}
