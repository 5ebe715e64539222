//! The files that a granted program needs, in the layouts of system packages and version managers.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::kernel::FileAccess::{self, Execute};
use super::kernel::Needs;
use super::{Grants, Permission};

type FileRules = Vec<(PathBuf, FileAccess)>;

/// Where the system's programs are.
const SYSTEM_DIRECTORIES: [&str; 6] = ["/bin", "/sbin", "/usr", "/opt", "/nix/store", "/snap"];
/// What the shell scripts of version managers and browser launchers call before they start the program.
const LAUNCHER_UTILITIES: &str =
    "awk basename bash cat cut dirname env expr grep head ls readlink realpath sed sort tail tr uname";

pub(crate) fn find_program(name: &str, search_path: &[PathBuf]) -> Option<PathBuf> {
    if name.contains('/') {
        return Some(name.into());
    }
    search_path.iter().map(|directory| directory.join(name)).find(|path| path.is_file())
}

fn is_system_path(path: &Path) -> bool {
    SYSTEM_DIRECTORIES.iter().any(|directory| path.starts_with(directory))
}

/// The real path of `path`, if that is an executable file. A link to any other file must not make it readable.
fn resolve_executable(path: &Path) -> Option<PathBuf> {
    let is_executable = |metadata: fs::Metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0;
    path.canonicalize().ok().filter(|real| real.metadata().is_ok_and(is_executable))
}

fn list_entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The program that a script's first line names, looking through `env`.
fn read_interpreters(script: &Path) -> Vec<String> {
    let mut head = [0; 256];
    let length = File::open(script).and_then(|mut file| file.read(&mut head)).unwrap_or(0);
    let head = String::from_utf8_lossy(&head[..length]);
    let line = head.strip_prefix("#!").and_then(|rest| rest.lines().next()).unwrap_or_default();
    let count = if line.contains("/env ") { 2 } else { 1 };
    line.split_whitespace().filter(|word| !word.starts_with('-')).take(count).map(str::to_owned).collect()
}

/// What the programs in `prefix/bin` read. In the home and `~/.local`, such directories contain the user's data.
fn list_libraries(prefix: &Path, needs: &Needs) -> FileRules {
    if Some(prefix) == needs.home || prefix.ends_with(".local") {
        return Vec::new();
    }
    ["lib", "share", "pyvenv.cfg"].map(|name| (prefix.join(name), FileAccess::Read)).into()
}

/// The rules for the real path `program` and for the rest of its installation.
fn list_installation_files(program: &Path, needs: &Needs) -> FileRules {
    let mut files = vec![(program.to_owned(), Execute)];
    if let (Some(prefix), Some(name)) = (program.parent().and_then(Path::parent), program.file_name())
        && Some(prefix) != needs.home
    {
        // Helpers, as in `git-core`.
        let helpers = format!("{}-core", name.display());
        files.extend(["lib", "libexec"].map(|directory| (prefix.join(directory).join(&helpers), Execute)));
        files.extend(list_libraries(prefix, needs));
    }
    // An npm package or a Homebrew formula runs its own files, and reads the others in the same tree.
    let is_tree = |directory: &&Path| directory.ends_with("node_modules") || directory.ends_with("Cellar");
    if let Some(tree) = program.ancestors().filter(is_tree).last() {
        let is_scope = |path: &Path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"@"));
        let package = program.ancestors().take_while(|path| *path != tree).filter(|path| !is_scope(path)).last();
        files.push((tree.to_owned(), FileAccess::Read));
        files.extend(package.map(|package| (package.to_owned(), Execute)));
    }
    files
}

/// The directory of the version manager whose shims are in `directory`: pyenv, rbenv, asdf, mise, Volta or rustup.
fn find_manager_root(directory: &Path, needs: &Needs) -> Option<PathBuf> {
    let parent = directory.parent()?;
    let root = match directory.file_name()?.to_str()? {
        "shims" => parent.to_owned(),
        "bin" if directory.join("volta-shim").exists() => parent.to_owned(),
        // Cargo's own directory contains registry credentials.
        "bin" if directory.join("rustup").exists() => needs.home?.join(".rustup"),
        _ => return None,
    };
    let root = root.canonicalize().ok()?;
    let is_shared = [".local", ".local/share", ".config"].iter().any(|name| root.ends_with(name));
    (!is_shared && needs.home.is_none_or(|home| !home.starts_with(&root))).then_some(root)
}

/// The rules for a shim named `name`: its manager's own programs, and each installed version of that one program.
fn list_shim_files(root: &Path, name: &Path, needs: &Needs) -> FileRules {
    let mut files = vec![(root.to_owned(), FileAccess::Read)];
    files.extend(["bin", "libexec", "plugins"].map(|directory| (root.join(directory), Execute)));
    let by_tool = ["installs", "tools/image"].into_iter().flat_map(|directory| list_entries(&root.join(directory)));
    let collections = by_tool.chain(["versions", "toolchains"].map(|directory| root.join(directory)));
    for version in collections.flat_map(|collection| list_entries(&collection)) {
        files.extend(list_program_files(&version.join("bin").join(name), needs));
        // A script among these names the interpreter of its own version through `PATH`.
        files.extend(resolve_executable(&version.join("bin/node")).map(|node| (node, Execute)));
    }
    files.extend(list_launcher_utilities(needs));
    files
}

/// The rules for the program at `path`, and for its interpreter if it is a script.
fn list_program_files(path: &Path, needs: &Needs) -> FileRules {
    let Some(program) = resolve_executable(path) else { return Vec::new() };
    let interpreters = read_interpreters(&program);
    let interpreters =
        interpreters.iter().filter_map(|name| resolve_executable(&find_program(name, needs.search_path)?));
    interpreters.chain([program]).flat_map(|real| list_installation_files(&real, needs)).collect()
}

pub(super) fn list_launcher_utilities(needs: &Needs) -> FileRules {
    let directories: Vec<PathBuf> = needs.search_path.iter().filter(|path| is_system_path(path)).cloned().collect();
    let find_utility = |name| resolve_executable(&find_program(name, &directories)?);
    LAUNCHER_UTILITIES.split(' ').filter_map(find_utility).map(|utility| (utility, Execute)).collect()
}

impl Grants {
    /// Whether the plugin could have put a link or a shim in `directory`.
    fn may_write_directory(&self, directory: &Path) -> bool {
        directory.canonicalize().is_ok_and(|real| self.allows(&Permission::Write(Some(real))))
            || self.allows(&Permission::Write(Some(directory.to_owned())))
    }

    fn list_named_program_files(&self, name: &str, needs: &Needs) -> FileRules {
        let Some(path) = find_program(name, needs.search_path).filter(|path| path.is_file()) else { return Vec::new() };
        let mut files = list_program_files(&path, needs);
        let interpreters = read_interpreters(&path);
        let interpreters = interpreters.iter().filter_map(|name| find_program(name, needs.search_path));
        for candidate in interpreters.chain([path]) {
            if let (Some(directory), Some(name)) = (candidate.parent(), candidate.file_name())
                && let Some(root) = find_manager_root(directory, needs)
                && !self.may_write_directory(directory)
            {
                files.extend(list_shim_files(&root, Path::new(name), needs));
            }
        }
        files
    }

    /// The rules for every program in `directory`, an entry of `PATH`.
    fn list_search_directory_files(&self, directory: &Path, needs: &Needs) -> FileRules {
        let mut files = vec![(directory.to_owned(), Execute)];
        let prefix = directory.parent().filter(|_| directory.ends_with("bin"));
        files.extend(prefix.into_iter().flat_map(|prefix| list_libraries(prefix, needs)));
        if !is_system_path(directory) && !self.may_write_directory(directory) {
            files.extend(find_manager_root(directory, needs).map(|root| (root, Execute)));
            let links = list_entries(directory).filter(|entry| entry.is_symlink());
            files.extend(links.flat_map(|link| list_program_files(&link, needs)));
        }
        files
    }

    /// The rules for the programs that the run grants allow.
    pub(super) fn list_runnable_files(&self, needs: &Needs) -> FileRules {
        let mut files: FileRules = match self.programs() {
            Some(names) => {
                let names = names.into_iter().chain(["/bin/sh"]);
                names.flat_map(|name| self.list_named_program_files(name, needs)).collect()
            }
            None => {
                let is_not_home = |directory: &&PathBuf| needs.home.is_none_or(|home| !home.starts_with(directory));
                let directories = needs.search_path.iter().filter(is_not_home);
                let files = directories.flat_map(|directory| self.list_search_directory_files(directory, needs));
                files.chain(SYSTEM_DIRECTORIES.map(|directory| (directory.into(), Execute))).collect()
            }
        };
        files.retain(|(path, _)| !self.denies(&Permission::Read(Some(path.clone()))));
        files
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_link_on_path_adds_rules_only_for_an_executable_in_an_unwritable_directory() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        fs::create_dir(root.join("links")).unwrap();
        for (name, mode) in [("tool", 0o755), ("key", 0o600)] {
            fs::write(root.join(name), "").unwrap();
            fs::set_permissions(root.join(name), fs::Permissions::from_mode(mode)).unwrap();
            symlink(root.join(name), root.join("links").join(name)).unwrap();
        }
        let search_path = [root.join("links")];
        let has_rule = |extra_grant: Option<Permission>, name: &str| {
            let allow = extra_grant.into_iter().chain([Permission::Run(None)]).collect();
            let needs = Needs { search_path: &search_path, ..Needs::default() };
            Grants { allow, ..Grants::default() }.list_runnable_files(&needs).contains(&(root.join(name), Execute))
        };
        assert!(has_rule(None, "tool"));
        assert!(!has_rule(None, "key"));
        assert!(!has_rule(Some(Permission::Write(Some(root.join("links")))), "tool"));
    }
}
