//! Where a cell may put a symbolic link, and the lock that keeps links still between a check and its operation.

use std::path::{Component, Path, PathBuf};

use deno_runtime::deno_io::fs::FsResult;
use deno_runtime::deno_permissions::CheckedPath;
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use walkdir::WalkDir;

use super::check::{Usage, check_path, create_denial, create_named_denial, resolve_operand};
use crate::cell::CELL;
use crate::cell::protected::resolve_write_target;
use crate::grants::Permission;

/// Landlock knows neither metadata nor protected files, so without this a second thread could replace a
/// directory with a link after the check.
static LINK_LOCK: RwLock<()> = RwLock::new(());

/// Held by an operation that resolves a path, from its check until it ends.
pub(in crate::cell) fn lock_shared() -> RwLockReadGuard<'static, ()> {
    LINK_LOCK.read()
}

/// Held by an operation that can put a link at a path.
pub(super) fn lock_exclusive() -> RwLockWriteGuard<'static, ()> {
    LINK_LOCK.write()
}

/// Checks that a link may be at the real path `link`. It must not stand in for a directory with protected
/// files, or redirect a grant or a denial, which the next cell resolves anew.
fn check_location(link: &Path) -> FsResult<()> {
    let Some(cell) = CELL.get() else { return Err(create_denial("write", link)) };
    if let Some(protected) = cell.find_protected_child(link) {
        return Err(create_denial("write", &protected));
    }
    let grants = cell.grants.load();
    match grants.allow.iter().chain(&grants.deny).filter_map(Permission::path).any(|path| path.starts_with(link)) {
        true => {
            Err(create_named_denial("write", format!("a symbolic link at {}, which a grant names", link.display())))
        }
        false => Ok(()),
    }
}

/// Checks that `target` leads into the grants from the real path `link`, since other programs follow links too.
fn check_target(target: &Path, link: &Path) -> FsResult<()> {
    let components = target.components();
    // What such a `..` leads to would change with the link before it.
    if components.skip_while(|part| !matches!(part, Component::Normal(_))).any(|part| part == Component::ParentDir) {
        return Err(create_named_denial("write", format!("a symbolic link to {}, with .. inside", target.display())));
    }
    let real_target = resolve_write_target(&link.parent().unwrap_or(link).join(target));
    let accesses = [Permission::Read(Some(real_target.clone())), Permission::Write(Some(real_target.clone()))];
    match CELL.get().is_some_and(|cell| accesses.iter().any(|access| cell.grants.load().allows(access))) {
        true => Ok(()),
        false => Err(create_denial("read", &real_target)),
    }
}

/// Checks the location of `link`, both as it is written and as it resolves. Returns its real path.
fn check_both_locations(root: &CheckedPath, relative_path: &Path) -> FsResult<PathBuf> {
    // `join` would add a slash for an empty path.
    let append = |root: &Path| root.iter().chain(relative_path).collect::<PathBuf>();
    let real_link = append(&resolve_operand(root, Usage::WriteLink));
    check_location(&append(root))?;
    check_location(&real_link).map(|()| real_link)
}

pub(super) fn check_symlink(target: &Path, link: &CheckedPath) -> FsResult<()> {
    check_path(link, Usage::WriteLink)?;
    check_target(target, &check_both_locations(link, Path::new(""))?)
}

/// Checks each link in `source`, or `source` itself, for the path that it would have under `destination`.
pub(super) fn check_relocated_links(source: &Path, destination: &CheckedPath) -> FsResult<()> {
    if !source.is_symlink() && !source.is_dir() {
        return Ok(());
    }
    for entry in WalkDir::new(source).follow_root_links(false) {
        let entry = entry.map_err(std::io::Error::from)?;
        if entry.file_type().is_symlink() {
            let link = check_both_locations(destination, entry.relative_path())?;
            let target = entry.path().read_link()?;
            // Any other link keeps its target.
            if target.components().filter(|part| *part == Component::ParentDir).count() >= entry.depth()
                && target.is_relative()
            {
                check_target(&target, &link)?;
            }
        }
    }
    Ok(())
}
