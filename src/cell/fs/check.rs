//! Checks a file operation against the grants and the list of protected files.

use std::cell::RefCell;
use std::ffi::c_int;
use std::path::{Path, PathBuf};

use deno_runtime::deno_fs::OpenOptions;
use deno_runtime::deno_io::fs::{FsError, FsResult};
use deno_runtime::deno_permissions::{CheckedPath, PermissionCheckError, PermissionDeniedError, PermissionState};

use super::links::{check_relocated_links, lock_shared};
use crate::cell::CELL;
use crate::cell::denial::parse_access;
use crate::cell::protected::resolve_write_target;
use crate::grants::Permission;
use crate::grants::directories::resolve_real_path;
use crate::protocol::spec::SYSTEM_CERTIFICATES;

/// Every cell may read and write it.
pub(in crate::cell) const NULL_DEVICE: &str = "/dev/null";
/// Every cell may read it.
pub(in crate::cell) const RANDOM_DEVICE: &str = "/dev/urandom";

thread_local! {
    static LAST_DENIAL: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Deno's description of the access that was last denied here. Most operations' errors omit it.
pub(in crate::cell) fn get_last_denial() -> Option<String> {
    LAST_DENIAL.with_borrow(Clone::clone)
}

/// Makes `error`, which another thread created, this thread's last denial if it is one.
pub(super) fn remember_denial(error: &FsError) {
    if let FsError::PermissionCheck(PermissionCheckError::PermissionDenied(denied)) = error {
        LAST_DENIAL.set(Some(denied.access.clone()));
    }
}

/// What an operation does with a path. `Link` variants act on a link itself, not on its target.
#[derive(Clone, Copy)]
pub(super) enum Usage {
    Read,
    Write,
    ReadLink,
    WriteLink,
}

/// Returns the real path that an operation on `path` acts on.
pub(super) fn resolve_operand(path: &CheckedPath, usage: Usage) -> PathBuf {
    match (usage, path.parent().zip(path.file_name())) {
        (Usage::Write, _) => resolve_write_target(path),
        (Usage::ReadLink | Usage::WriteLink, Some((directory, name))) => resolve_real_path(directory).join(name),
        _ => resolve_real_path(path),
    }
}

/// Creates Deno's own error for a denied `read` or `write`, which `denial::explain` records and rewords.
pub(super) fn create_denial(name: &'static str, path: &Path) -> FsError {
    create_named_denial(name, format!("{name} access to \"{}\"", path.display()))
}

/// As [`create_denial`], for an `access` in any words.
pub(super) fn create_named_denial(name: &'static str, access: String) -> FsError {
    LAST_DENIAL.set(Some(access.clone()));
    let denied = PermissionDeniedError { access, name, custom_message: None, state: PermissionState::Denied };
    FsError::PermissionCheck(denied.into())
}

pub(super) fn check_path(path: &CheckedPath, usage: Usage) -> FsResult<()> {
    let real = resolve_operand(path, usage);
    let is_write = matches!(usage, Usage::Write | Usage::WriteLink);
    let (name, access) = match is_write {
        true => ("write", Permission::Write(Some(real.clone()))),
        false => ("read", Permission::Read(Some(real.clone()))),
    };
    let cell =
        CELL.get().filter(|cell| cell.grants.load().allows(&access)).ok_or_else(|| create_denial(name, &real))?;
    let spellings: [&Path; 2] = [path, &real];
    if let Some(protected) = spellings.into_iter().find(|spelling| is_write && cell.is_protected(spelling)) {
        return Err(create_denial(name, protected));
    }
    cell.record_access(|| access);
    Ok(())
}

pub(super) fn opens_for_writing(options: &OpenOptions) -> bool {
    options.write || options.append || options.truncate || options.create || options.create_new
}

/// Whether `path` is open to the cell with no grant.
fn is_public_file(path: &Path, is_write: bool) -> bool {
    // Some clients read the system's bundle themselves. The operator's own files could contain keys too.
    let is_system_bundle = || {
        CELL.get().is_some_and(|cell| cell.spec.certificates.iter().any(|file| file == path))
            && SYSTEM_CERTIFICATES.iter().any(|bundle| resolve_real_path(Path::new(bundle)) == path)
    };
    path == Path::new(NULL_DEVICE) || !is_write && (path == Path::new(RANDOM_DEVICE) || is_system_bundle())
}

/// Calls `open` if SQLite may open `path`, and otherwise records the denial. `ATTACH` and `VACUUM INTO` name
/// files that Deno never sees.
pub(in crate::cell) fn open_for_sqlite(path: &Path, is_write: bool, open: &dyn Fn() -> c_int) -> Option<c_int> {
    let _lock = lock_shared();
    // SQLite opens a directory only to sync it.
    if is_write || !path.is_dir() {
        let path = CheckedPath::unsafe_new(std::path::absolute(path).ok()?.into());
        let options = OpenOptions { write: is_write, ..OpenOptions::read() };
        if check_open(&path, &options).is_err() {
            let access = get_last_denial().and_then(|description| parse_access(&description))?;
            CELL.get()?.record_denial(access);
            return None;
        }
    }
    Some(open())
}

pub(super) fn check_open(path: &CheckedPath, options: &OpenOptions) -> FsResult<()> {
    let is_write = opens_for_writing(options);
    if is_public_file(path, is_write) {
        return Ok(());
    }
    if options.read || !is_write {
        check_path(path, Usage::Read)?;
    }
    if is_write { check_path(path, Usage::Write) } else { Ok(()) }
}

/// Checks a write to each of `roots`, and to each entry of `source`, if that is a directory, under each root.
fn check_tree(source: &Path, roots: &[&CheckedPath], usage: Usage) -> FsResult<()> {
    roots.iter().try_for_each(|root| check_path(root, usage))?;
    let Some(cell) = CELL.get().filter(|_| source.is_dir() && !source.is_symlink()) else { return Ok(()) };
    let mut spellings: Vec<PathBuf> =
        roots.iter().flat_map(|root| [root.to_path_buf(), resolve_operand(root, usage)]).collect();
    spellings.dedup();
    match cell.find_protected_in_tree(source, &spellings)? {
        Some(protected) => Err(create_denial("write", &protected)),
        None => Ok(()),
    }
}

pub(super) fn check_remove(path: &CheckedPath, recursive: bool) -> FsResult<()> {
    match recursive && !path.is_symlink() {
        true => check_tree(path, &[path], Usage::WriteLink),
        false => check_path(path, Usage::WriteLink),
    }
}

pub(super) fn check_rename(from: &CheckedPath, to: &CheckedPath) -> FsResult<()> {
    check_tree(from, &[from, to], Usage::WriteLink)?;
    check_relocated_links(from, to)
}

/// A hard link to a symbolic link is another symbolic link.
pub(super) fn check_hard_link(from: &CheckedPath, to: &CheckedPath) -> FsResult<()> {
    check_path(from, Usage::Write)?;
    check_path(from, Usage::WriteLink)?;
    check_path(to, Usage::WriteLink)?;
    if from.is_symlink() { check_relocated_links(from, to) } else { Ok(()) }
}

pub(super) fn check_recursive_copy(from: &CheckedPath, to: &CheckedPath) -> FsResult<()> {
    check_path(from, Usage::Read)?;
    check_tree(&resolve_real_path(from), &[to], Usage::Write)?;
    check_relocated_links(from, to)
}

/// A watch follows links, and the kernel does not check their targets.
pub(in crate::cell) fn check_watch(path: &Path, recursive: bool) -> FsResult<()> {
    let check_target =
        |path: &Path| check_path(&CheckedPath::unsafe_new(std::path::absolute(path)?.into()), Usage::Read);
    check_target(path)?;
    let tree = walkdir::WalkDir::new(path).follow_links(true).max_depth(if recursive { usize::MAX } else { 0 });
    tree.into_iter()
        .flatten()
        .filter(|entry| entry.path_is_symlink() && entry.file_type().is_dir())
        // The watch skips a directory that it cannot open.
        .filter(|link| std::fs::File::open(link.path()).is_ok())
        .try_for_each(|link| check_target(link.path()))
}
