//! Opens files and changes directory entries where a grant allows it and Landlock cannot.
//!
//! This only adds to Landlock: any other call continues in the kernel, where Landlock decides it. The exception
//! is a write by a cell that may load addons. Landlock would let it change protected files, so none continues.

use std::ffi::OsStr;
use std::fs::DirBuilder;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt};
use std::path::Path;
use std::thread;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, FcntlArg, OFlag, RenameFlags, fcntl, openat, renameat2};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::stat::{Mode, SFlag, mkdirat, mknodat};
use nix::unistd::{UnlinkatFlags, linkat, symlinkat, truncate, unlinkat};

use super::caller::{Caller, LIVENESS_INTERVAL_MS};
use super::file_policy::{Decision, find_write_denial_beneath};
use super::paths::{CallerPath, DirectoryEntry, PinnedFile};
use super::syscall::{FileCall, PathArgument};
use super::{Broker, Reply};
use crate::confine::landlock::REFER_ABI;
use crate::grants::Permission;
use crate::grants::directories::resolve_real_path;
use crate::grants::kernel::FileAccess;

/// Why the broker did not perform a call.
enum Failure {
    /// The arguments do not resolve, or the call is denied. The kernel would find that too.
    LeftToKernel(Errno),
    /// The call fails with this error.
    Final(Errno),
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::LeftToKernel(errno)
    }
}

type Outcome = Result<Reply, Failure>;

impl Broker {
    pub(super) fn handle_file_call(&self, caller: &Caller, call: FileCall) -> nix::Result<Reply> {
        let is_read = matches!(call, FileCall::Open { flags, .. } if is_read_only(OFlag::from_bits_retain(flags)));
        let is_native_write = !is_read && self.is_native_caller(caller);
        let handler = FileCallHandler { broker: self, caller, is_native_write };
        // Only the broker moves files if Landlock would let one move onto a path whose reads are
        // brokered, or if Landlock is too old to allow a move between directories.
        let is_exclusive = matches!(call, FileCall::Link { .. } | FileCall::Rename { .. })
            && (self.config.rules.brokered_reads || self.config.abi < REFER_ABI);
        let outcome = match call {
            FileCall::Open { path, flags, mode } => handler.open(path, OFlag::from_bits_retain(flags), mode),
            FileCall::Truncate { path, length } => handler.truncate(path, length),
            FileCall::MakeDirectory { path, mode } => handler.make_directory(path, mode),
            FileCall::MakeNode { path, mode } => handler.make_node(path, mode),
            FileCall::Symlink { target, path } => handler.make_symlink(target, path),
            FileCall::Unlink { path, flags } => handler.unlink(path, flags),
            FileCall::Link { source, destination, flags } => handler.link(source, destination, flags, is_exclusive),
            FileCall::Rename { source, destination, flags } => handler.rename(source, destination, flags, is_exclusive),
        };
        match outcome {
            Ok(Reply::Continue) if is_native_write => Err(Errno::EACCES),
            Ok(reply) => Ok(reply),
            Err(Failure::LeftToKernel(_)) if !is_exclusive && !is_native_write => Ok(Reply::Continue),
            Err(Failure::LeftToKernel(errno) | Failure::Final(errno)) => Err(errno),
        }
    }

    /// Copies a path out of `caller`. With `AT_EMPTY_PATH` in `flags`, an empty one names its directory descriptor.
    /// `/dev/shm/NAME` is redirected to the cell's private directory, unless a grant names it.
    pub(super) fn read_path(&self, caller: &Caller, argument: PathArgument, flags: i32) -> nix::Result<CallerPath> {
        let text = caller.read_string(argument.address)?;
        if text.is_empty() && flags & libc::AT_EMPTY_PATH == 0 {
            return Err(Errno::ENOENT);
        }
        let path = Path::new(OsStr::from_bytes(text.to_bytes()));
        if path.parent() == Some(Path::new("/dev/shm"))
            && let Some(name) = path.file_name()
            && !self.config.grants.allow.iter().filter_map(Permission::path).any(|granted| path.starts_with(granted))
        {
            let _ = DirBuilder::new().mode(0o700).create(&self.shm_directory);
            return Ok(CallerPath::redirect_to(self.shm_directory.join(name)));
        }
        CallerPath::new(caller, argument.directory, path)
    }
}

struct FileCallHandler<'a> {
    broker: &'a Broker,
    caller: &'a Caller,
    /// Whether the call is a write by a cell that may load addons.
    is_native_write: bool,
}

impl FileCallHandler<'_> {
    fn open(&self, path: PathArgument, flags: OFlag, mode: u32) -> Outcome {
        let path = self.broker.read_path(self.caller, path, 0)?;
        if let Some(result) = self.open_virtual_file(&path, flags) {
            return result.map_err(Failure::Final);
        }
        let is_exclusive = flags.contains(OFlag::O_CREAT | OFlag::O_EXCL);
        let follows_symlink = !is_exclusive && !flags.contains(OFlag::O_NOFOLLOW);
        match path.pin_file(follows_symlink) {
            Ok(_) if is_exclusive => Err(Failure::Final(Errno::EEXIST)),
            Ok(file) => self.open_existing_file(file, flags, mode, path.is_redirected),
            Err(Errno::ENOENT) if flags.contains(OFlag::O_CREAT) => {
                let entry = self.pin_new_entry(&path)?;
                let entry = if follows_symlink { entry.follow_symlinks()? } else { entry };
                let decision = self.decide_open(flags, &entry.path, &entry.parent.path, true)?;
                perform_if_needed(decision, path.is_redirected, || {
                    let (name, mode) = (Path::new(&entry.name), self.caller.apply_umask(mode)?);
                    let file = open_without_blocking(&entry.parent, name, flags | OFlag::O_NOFOLLOW, mode)?;
                    Ok(to_reply(file, flags))
                })
            }
            Err(errno) => Err(errno.into()),
        }
    }

    /// Answers the calls that do not open the file at `path` in the ordinary way.
    fn open_virtual_file(&self, path: &CallerPath, flags: OFlag) -> Option<nix::Result<Reply>> {
        let config = &self.broker.config;
        if !is_read_only(flags) {
            return self.broker.open_child_path(path.as_absolute()?);
        }
        if !config.rules.browser {
            return None;
        }
        let entry = self.broker.open_proc_entry(self.caller, &path.to_absolute().ok()?);
        let is_decided_by_landlock = !(config.rules.brokered_reads || config.audit || path.is_redirected);
        entry.map(|file| Ok(to_reply(file?, flags))).or(is_decided_by_landlock.then_some(Ok(Reply::Continue)))
    }

    fn open_existing_file(&self, file: PinnedFile, flags: OFlag, mode: u32, is_redirected: bool) -> Outcome {
        let decision = self.decide_open(flags, &file.path, &file.path, false)?;
        let (file_type, flags) = (file.metadata.file_type(), flags.difference(OFlag::O_NOFOLLOW));
        // Landlock restricts the `ioctl`s on a device only if the caller opened it.
        if !(file_type.is_file() || file_type.is_dir() || file_type.is_fifo() || file.path == Path::new("/dev/null")) {
            return Ok(Reply::Continue);
        }
        perform_if_needed(decision, is_redirected, || {
            if file_type.is_fifo() && !flags.contains(OFlag::O_NONBLOCK) {
                return Ok(Reply::defer(move |_, caller| open_fifo(caller, &file, flags)));
            }
            let mode = if flags.contains(OFlag::O_TMPFILE) { self.caller.apply_umask(mode)? } else { Mode::empty() };
            Ok(to_reply(open_without_blocking(AT_FDCWD, &file.get_magic_link(), flags, mode)?, flags))
        })
    }

    fn decide_open(&self, flags: OFlag, path: &Path, checked_path: &Path, creates: bool) -> Result<Decision, Failure> {
        let access_mode = flags & OFlag::O_ACCMODE;
        let mut decision = Decision::Implicit;
        if creates || access_mode != OFlag::O_RDONLY || flags.contains(OFlag::O_TRUNC) {
            decision = self.decide_access(FileAccess::Write, path, checked_path)?;
        }
        if access_mode != OFlag::O_WRONLY && decision != Decision::Denied {
            decision = decision.max(self.decide_access(FileAccess::Read, path, checked_path)?);
        }
        Ok(decision)
    }

    fn truncate(&self, path: PathArgument, length: i64) -> Outcome {
        let path = self.broker.read_path(self.caller, path, 0)?;
        let file = path.pin_file(true)?;
        let decision = self.decide_access(FileAccess::Write, &file.path, &file.path)?;
        perform_if_needed(decision, path.is_redirected, || {
            truncate(&file.get_magic_link(), length).map(|()| Reply::SUCCESS)
        })
    }

    fn make_directory(&self, path: PathArgument, mode: u32) -> Outcome {
        let (entry, is_redirected) = self.read_new_entry(path)?;
        let grants = self.broker.grants.load();
        // A grant of a missing directory includes creating the directories above it.
        let leads_to_grant = grants.list_write_paths().any(|granted| granted.starts_with(&entry.path));
        let decision = if leads_to_grant { Decision::Uncovered } else { self.decide_entry(&entry)? };
        perform_if_needed(decision, is_redirected, || {
            mkdirat(&entry.parent, entry.name.as_os_str(), self.caller.apply_umask(mode)?).map(|()| Reply::SUCCESS)
        })
    }

    fn make_node(&self, path: PathArgument, mode: u32) -> Outcome {
        let kind = mode & libc::S_IFMT;
        if ![0, libc::S_IFREG, libc::S_IFIFO].contains(&kind) {
            return Ok(Reply::Continue);
        }
        let (entry, is_redirected) = self.read_new_entry(path)?;
        perform_if_needed(self.decide_entry(&entry)?, is_redirected, || {
            let (kind, mode) = (SFlag::from_bits_truncate(kind), self.caller.apply_umask(mode)?);
            mknodat(&entry.parent, entry.name.as_os_str(), kind, mode, 0).map(|()| Reply::SUCCESS)
        })
    }

    fn make_symlink(&self, target: u64, path: PathArgument) -> Outcome {
        let target = self.caller.read_string(target)?;
        let (entry, is_redirected) = self.read_new_entry(path)?;
        if self.is_native_write {
            self.broker.check_unprotected(&entry.path, true)?;
        }
        if let Some(denial) = find_write_denial_beneath(&self.broker.grants.load(), &entry.path) {
            self.broker.report_access(denial.clone(), false);
            return Err(Failure::Final(Errno::EACCES));
        }
        perform_if_needed(self.decide_entry(&entry)?, is_redirected, || {
            symlinkat(target.as_c_str(), &entry.parent, entry.name.as_os_str()).map(|()| Reply::SUCCESS)
        })
    }

    fn unlink(&self, path: PathArgument, flags: i32) -> Outcome {
        let flags = match flags {
            0 => UnlinkatFlags::NoRemoveDir,
            libc::AT_REMOVEDIR => UnlinkatFlags::RemoveDir,
            _ => return Err(Errno::EINVAL.into()),
        };
        let (entry, is_redirected) = self.read_existing_entry(path)?;
        perform_if_needed(self.decide_entry(&entry)?, is_redirected, || {
            unlinkat(&entry.parent, entry.name.as_os_str(), flags).map(|()| Reply::SUCCESS)
        })
    }

    fn link(&self, source: PathArgument, destination: PathArgument, flags: i32, is_exclusive: bool) -> Outcome {
        let source = self.broker.read_path(self.caller, source, flags)?;
        let file = source.pin_file(flags & libc::AT_SYMLINK_FOLLOW != 0)?;
        let (entry, is_redirected) = self.read_new_entry(destination)?;
        // The new name is writable, so the file must be writable already.
        let source_directory = file.path.parent().unwrap_or(&file.path);
        let decision = self.decide_access(FileAccess::Write, &file.path, source_directory)?;
        let decision = decision.max(self.decide_entry(&entry)?);
        perform_if_needed(decision, is_exclusive || is_redirected || source.is_redirected, || {
            self.check_relocation(&file.path, &entry.path)?;
            let (magic_link, name) = (file.get_magic_link(), entry.name.as_os_str());
            linkat(AT_FDCWD, &magic_link, &entry.parent, name, AtFlags::AT_SYMLINK_FOLLOW).map(|()| Reply::SUCCESS)
        })
    }

    fn rename(&self, source: PathArgument, destination: PathArgument, flags: u32, is_exclusive: bool) -> Outcome {
        if flags & !(libc::RENAME_NOREPLACE | libc::RENAME_EXCHANGE) != 0 {
            return Err(Errno::EINVAL.into());
        }
        let (source, is_redirected) = self.read_existing_entry(source)?;
        let destination_path = self.broker.read_path(self.caller, destination, 0)?;
        let destination = self.pin_new_entry(&destination_path)?;
        let decision = self.decide_entry(&source)?.max(self.decide_entry(&destination)?);
        perform_if_needed(decision, is_exclusive || is_redirected || destination_path.is_redirected, || {
            self.check_relocation(&source.path, &destination.path)?;
            if flags & libc::RENAME_EXCHANGE != 0 {
                self.check_relocation(&destination.path, &source.path)?;
            }
            let (old_name, new_name) = (source.name.as_os_str(), destination.name.as_os_str());
            renameat2(&source.parent, old_name, &destination.parent, new_name, RenameFlags::from_bits_truncate(flags))
                .map(|()| Reply::SUCCESS)
        })
    }

    /// The entry that `path` names, which must exist, and whether it was redirected.
    fn read_existing_entry(&self, path: PathArgument) -> Result<(DirectoryEntry, bool), Failure> {
        let path = self.broker.read_path(self.caller, path, 0)?;
        let entry = path.pin_entry()?;
        if entry.exists() { Ok((entry, path.is_redirected)) } else { Err(Errno::ENOENT.into()) }
    }

    /// The entry that `path` names, which must not exist, and whether it was redirected.
    fn read_new_entry(&self, path: PathArgument) -> Result<(DirectoryEntry, bool), Failure> {
        let path = self.broker.read_path(self.caller, path, 0)?;
        let entry = self.pin_new_entry(&path)?;
        if entry.exists() { Err(Failure::Final(Errno::EEXIST)) } else { Ok((entry, path.is_redirected)) }
    }

    /// Pins the parent of an entry that is about to be created. If the entry lies beneath a granted
    /// path that is missing, that path is evidently meant as a directory, and is created first.
    fn pin_new_entry(&self, path: &CallerPath) -> nix::Result<DirectoryEntry> {
        match path.pin_entry() {
            Err(Errno::ENOENT) => {}
            result => return result,
        }
        let (real_path, grants) = (resolve_real_path(&path.to_absolute()?), self.broker.grants.load());
        let parent = real_path.parent().ok_or(Errno::ENOENT)?;
        let granted = grants.list_write_paths().filter(|granted| parent.starts_with(granted)).max();
        let deepest_grant = granted.ok_or(Errno::ENOENT)?;
        let missing: Vec<&Path> = deepest_grant.ancestors().take_while(|ancestor| !ancestor.exists()).collect();
        for directory in missing.into_iter().rev() {
            let entry = DirectoryEntry::open(AT_FDCWD, directory)?;
            if entry.path != directory {
                return Err(Errno::ENOENT);
            }
            mkdirat(&entry.parent, entry.name.as_os_str(), self.caller.apply_umask(0o777)?)?;
        }
        path.pin_entry()
    }

    fn decide_entry(&self, entry: &DirectoryEntry) -> Result<Decision, Failure> {
        self.decide_access(FileAccess::Write, &entry.path, &entry.parent.path)
    }

    fn decide_access(&self, access: FileAccess, path: &Path, checked_path: &Path) -> Result<Decision, Failure> {
        let decision = self.broker.decide_access(self.caller, access, path, checked_path).map_err(Failure::Final)?;
        Ok(if self.is_native_write { decision.max(Decision::Uncovered) } else { decision })
    }

    fn check_relocation(&self, source: &Path, destination: &Path) -> nix::Result<()> {
        if self.is_native_write {
            self.broker.check_unprotected_move(source, destination)?;
        }
        self.broker.check_relocation(source, destination)
    }
}

fn is_read_only(flags: OFlag) -> bool {
    !flags.intersects(OFlag::O_ACCMODE | OFlag::O_CREAT | OFlag::O_TRUNC)
}

/// Runs `operation` if the call is allowed, and either Landlock would refuse it or `is_forced` is set.
fn perform_if_needed(decision: Decision, is_forced: bool, operation: impl FnOnce() -> nix::Result<Reply>) -> Outcome {
    match decision {
        Decision::Denied => Err(Errno::EACCES.into()),
        Decision::Implicit | Decision::Covered if !is_forced => Ok(Reply::Continue),
        _ => operation().map_err(Failure::Final),
    }
}

/// Opens `path` with `flags`, but never waits for a FIFO's other end or for a lease.
fn open_without_blocking(directory: impl AsFd, path: &Path, flags: OFlag, mode: Mode) -> nix::Result<OwnedFd> {
    let file = openat(directory, path, flags | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC, mode)?;
    fcntl(&file, FcntlArg::F_SETFL(flags))?;
    Ok(file)
}

/// Opens `fifo` once its other end is in use, or gives up when `caller` does.
fn open_fifo(caller: &Caller, fifo: &PinnedFile, flags: OFlag) -> nix::Result<Reply> {
    let file = loop {
        match open_without_blocking(AT_FDCWD, &fifo.get_magic_link(), flags, Mode::empty()) {
            Err(Errno::ENXIO) => thread::sleep(Duration::from_millis(LIVENESS_INTERVAL_MS.into())),
            result => break result?,
        }
        caller.check_pending()?;
    };
    // Until there has been a writer, a read would report the end of the file.
    let is_readable = || poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)], LIVENESS_INTERVAL_MS) == Ok(1);
    while flags & OFlag::O_ACCMODE == OFlag::O_RDONLY && !is_readable() {
        caller.check_pending()?;
    }
    Ok(to_reply(file, flags))
}

fn to_reply(file: OwnedFd, flags: OFlag) -> Reply {
    Reply::Descriptor { file, close_on_exec: flags.contains(OFlag::O_CLOEXEC) }
}
