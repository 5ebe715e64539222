//! The parts of a Git repository that lie outside the workspace, which `preset:git` gives to subprocesses.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;

use super::kernel::{FileAccess, Needs};
use super::{Grants, Permission};

/// The most that is read of a pointer file or a submodule's configuration.
const MAX_FILE_SIZE: u64 = 64 << 10;

/// Reads a regular file. The plugin may have replaced it with a FIFO, so this never blocks.
fn read_small_file(path: &Path) -> Option<String> {
    let file = File::options().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path).ok()?;
    file.metadata().ok().filter(|metadata| metadata.is_file())?;
    std::io::read_to_string(file.take(MAX_FILE_SIZE)).ok()
}

impl Grants {
    /// The directory with the objects and refs of the working tree at `root`.
    ///
    /// A subprocess can write any `.git` file in the workspace. So the directory that such a file names counts
    /// only if the plugin cannot write it, and it names this working tree in turn.
    fn find_common_directory(&self, root: &Path) -> Option<PathBuf> {
        let entry = root.join(".git");
        if entry.symlink_metadata().ok()?.is_dir() {
            return Some(entry);
        }
        let directory = root.join(read_small_file(&entry)?.strip_prefix("gitdir:")?.trim()).canonicalize().ok()?;
        if self.allows(&Permission::Write(Some(directory.clone()))) {
            return None;
        }
        let points_to =
            |text: &str, expected: &Path| directory.join(text.trim()).canonicalize().is_ok_and(|real| real == expected);
        if let Some(pointer) = read_small_file(&directory.join("gitdir")) {
            let worktrees = directory.parent().filter(|parent| parent.ends_with("worktrees"))?;
            return worktrees.parent().filter(|_| points_to(&pointer, &entry)).map(Path::to_owned);
        }
        let config = read_small_file(&directory.join("config"))?;
        let is_submodule =
            config.lines().filter_map(|line| line.trim().strip_prefix("worktree =")).any(|path| points_to(path, root));
        is_submodule.then_some(directory)
    }

    /// The rules that give the workspace's repository the same access as the workspace has.
    pub(super) fn list_repository_files(&self, needs: &Needs) -> Option<Vec<(PathBuf, FileAccess)>> {
        let workspace = needs.workspace.filter(|workspace| self.allows_read(workspace))?;
        let root = workspace.ancestors().find(|directory| directory.join(".git").symlink_metadata().is_ok())?;
        // A repository of the whole home contains the user's private files.
        if needs.home.is_some_and(|home| home.starts_with(root)) {
            return None;
        }
        let common = self.find_common_directory(root).filter(|common| common.join("objects").is_dir())?;
        let parents = workspace.ancestors().skip(1).take_while(|directory| directory.starts_with(root));
        let settings = parents
            .flat_map(|directory| {
                [".git", ".gitattributes", ".gitignore", ".gitmodules"].map(|name| directory.join(name))
            })
            .filter(|path| !path.is_symlink());
        let readable = settings.chain([common.clone()]).filter(|path| !path.starts_with(workspace));
        let mut files: Vec<_> = readable
            .filter(|path| !self.denies(&Permission::Read(Some(path.clone()))))
            .map(|path| (path, FileAccess::Read))
            .collect();
        if self.allows(&Permission::Write(Some(workspace.to_owned())))
            && !common.starts_with(workspace)
            && !self.denies(&Permission::Write(Some(common.clone())))
        {
            files.push((common, FileAccess::Write));
        }
        Some(files)
    }
}
