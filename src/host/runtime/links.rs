//! The symbolic links that the host keeps for cells: a short `TMPDIR`, and a `node` that is this program.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;
use sha2::{Digest, Sha256};

use crate::digest::to_hex;
use crate::protocol::spec::CHILD_PROGRAM_NAME;

/// A Unix socket's path has at most 107 bytes, and Chromium puts one 45 bytes below `TMPDIR`.
const MAX_TEMP_PATH_LENGTH: usize = 62;

fn hash_path(path: &Path) -> String {
    to_hex(&Sha256::digest(path.as_os_str().as_encoded_bytes())[..8])
}

fn points_to(link: &Path, target: &Path) -> bool {
    link.read_link().is_ok_and(|found| found == target)
}

/// Returns whether `link` now points to `target`. Another process may be creating the same link.
fn create_link(link: &Path, target: &Path) -> bool {
    symlink(target, link).is_ok() || points_to(link, target)
}

/// Creates `directory` if it is missing, and returns whether only this user can change it.
fn ensure_private_directory(directory: &Path) -> bool {
    let read_metadata = || directory.symlink_metadata();
    let metadata = read_metadata().or_else(|_| {
        let _ = DirBuilder::new().mode(0o700).create(directory);
        read_metadata()
    });
    metadata.is_ok_and(|found| found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0)
}

fn remove_dangling_links(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if fs::exists(entry.path()).is_ok_and(|exists| !exists) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Returns a short link to `temp_directory`, if its path is too long for Unix sockets and a link can be created.
pub(super) fn create_temp_alias(temp_directory: &Path) -> Option<PathBuf> {
    if temp_directory.as_os_str().len() <= MAX_TEMP_PATH_LENGTH {
        return None;
    }
    let variables = ["XDG_RUNTIME_DIR", "TMPDIR"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    variables.chain(["/tmp".into()]).filter(|base| base.is_absolute()).find_map(|base| {
        let directory = base.join(format!("plugcell-{}", geteuid()));
        let link = directory.join(hash_path(temp_directory));
        if link.as_os_str().len() > MAX_TEMP_PATH_LENGTH || !ensure_private_directory(&directory) {
            return None;
        }
        let is_ready = points_to(&link, temp_directory) || {
            remove_dangling_links(&directory);
            create_link(&link, temp_directory)
        };
        is_ready.then_some(link)
    })
}

/// The path of the link to `program` that cells have as `process.execPath`. No plugin can write there.
pub(super) fn get_node_link(store: &Path, program: &Path) -> PathBuf {
    store.join("data/bin").join(hash_path(program)).join(CHILD_PROGRAM_NAME)
}

/// Creates `link` to `program`, and returns whether it exists. In a read-only store it may not.
pub(super) fn create_node_link(link: &Path, program: &Path) -> bool {
    points_to(link, program)
        || link.parent().is_some_and(|directory| crate::store::files::create_private_dir(directory).is_ok())
            && create_link(link, program)
}
