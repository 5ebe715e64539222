//! Classifies denied accesses, and formats the command that allows them.

use std::borrow::Cow;
use std::io::ErrorKind;
use std::path::Path;

use crate::grants::directories::BaseDirectories;
use crate::grants::resolve::cancels;
use crate::grants::{Permission, Permissions};

/// Trees and files that libraries read to identify the system.
const SYSTEM_PATHS: &str = "/proc /sys /.dockerenv /run/.containerenv /run/systemd /etc/os-release /usr/lib/os-release \
    /etc/lsb-release /etc/alpine-release /etc/debian_version /etc/machine-id /var/lib/dbus/machine-id /etc/wsl.conf \
    /usr/bin/ldd";

const TEMPORARY_FILE_WORDS: [&str; 6] = ["tmp", "temp", "lock", "journal", "wal", "shm"];
/// A word of a file's name with a digit and this many characters is taken for a timestamp or a random id.
const MIN_RANDOM_LENGTH: usize = 8;

/// Whether `access` is a read that code usually survives: of a missing file, a `.env` file, a
/// fact about the system, or a directory that a search passes on its way to the root.
pub(crate) fn is_probe(access: &Permission, directories: &BaseDirectories) -> bool {
    let Permission::Read(Some(path)) = access else { return false };
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_above = |directory: &Path| directory != path && directory.starts_with(path);
    name == ".env"
        || name.starts_with(".env.")
        || SYSTEM_PATHS.split(' ').any(|system| path.starts_with(system))
        || is_above(&directories.store)
        || directories.workspace.as_deref().is_some_and(is_above)
        || path.symlink_metadata().is_err_and(|cause| cause.kind() == ErrorKind::NotFound)
}

/// The grants that allow `access`. There are none if it is in `denied` or overlaps the store.
///
/// A URL's grant is its origin, and a temporary file's is its directory. A write's includes the read, without
/// which a file cannot be checked or updated.
pub(crate) fn derive_grants(access: &Permission, denied: &Permissions, directories: &BaseDirectories) -> Permissions {
    let overlaps_store = |path: &Path| directories.store.starts_with(path) || path.starts_with(&directories.store);
    let is_denied = |grant: &Permission| denied.iter().any(|denial| cancels(denial, grant));
    if access.path().is_some_and(overlaps_store) || is_denied(access) || access.to_string().contains(char::is_control) {
        return Permissions::new();
    }
    let grants = match access {
        Permission::Net(Some(scope)) => vec![Permission::Net(Some(scope.origin()))],
        Permission::Write(Some(path)) => {
            let directory = find_grantable_parent(path, directories).filter(|_| is_temporary_file(path));
            let tree = Some(directory.unwrap_or(path).to_owned());
            vec![Permission::Read(tree.clone()), Permission::Write(tree)]
        }
        _ => vec![access.clone()],
    };
    grants.into_iter().filter(|grant| !is_denied(grant)).collect()
}

/// Returns `grants` without the paths that lie in another of its trees.
pub(crate) fn remove_covered(grants: Permissions) -> Permissions {
    // Paths are ordered by component, so a tree directly precedes its contents.
    let mut grants: Vec<Permission> = grants.into_iter().collect();
    grants.dedup_by(|later, earlier| earlier.covers(later));
    grants.into_iter().collect()
}

/// The directory of `path`, unless it is too wide to propose: a top-level one, or one with the home or the store.
pub(crate) fn find_grantable_parent<'a>(path: &'a Path, directories: &BaseDirectories) -> Option<&'a Path> {
    path.parent().filter(|parent| parent.iter().count() > 2 && !directories.contains_home_or_store(parent))
}

/// Whether `path` does not exist, and is named like a file that accompanies another or gets a new name each time.
fn is_temporary_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_random = |word: &str| word.len() >= MIN_RANDOM_LENGTH && word.contains(|digit: char| digit.is_ascii_digit());
    let mut words = name.split(|character: char| !character.is_ascii_alphanumeric());
    words.any(|word| TEMPORARY_FILE_WORDS.contains(&word) || is_random(word)) && !path.exists()
}

/// The shell command that stores `grants` for `plugin`, which is a name, a path or an install source.
pub(crate) fn format_grant_command(plugin: &str, grants: &Permissions, directories: &BaseDirectories) -> String {
    let mut words = vec!["plugcell".to_owned(), "permissions".to_owned(), plugin.to_owned()];
    for grant in grants {
        // An unescaped comma would start another permission.
        words.extend(["--grant".to_owned(), grant.to_string().replace(',', "\\,")]);
    }
    if !directories.has_default_store() {
        words.extend(["--home".to_owned(), directories.store.display().to_string()]);
    }
    words.iter().map(|word| quote_word(word)).collect::<Vec<_>>().join(" ")
}

/// Quotes `word` for a POSIX shell, and for fish, where a backslash also escapes inside single quotes.
fn quote_word(word: &str) -> Cow<'_, str> {
    if !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"@+:./_-".contains(&byte)) {
        return word.into();
    }
    let mut quoted = String::from("'");
    for character in word.chars() {
        if matches!(character, '\'' | '\\') {
            quoted.extend(['\'', '\\', character, '\''])
        } else {
            quoted.push(character)
        }
    }
    (quoted + "'").into()
}

/// Whether `message` names `access`: in the words of its denial, or by its whole path.
pub(super) fn is_mentioned(access: &Permission, message: &str) -> bool {
    let is_whole = |text: &str| {
        let continues = |rest: &str| rest.starts_with(|next: char| next.is_alphanumeric() || "/_-".contains(next));
        message.match_indices(text).any(|(index, _)| !continues(&message[index + text.len()..]))
    };
    is_whole(&format!("may not {}", access.deed()))
        || access.path().filter(|path| path.parent().is_some()).and_then(Path::to_str).is_some_and(is_whole)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quoted_word_reaches_the_program_unchanged() {
        for word in ["read:/a b", "npm:a@^1 || 2", "read:/$(id)/`id`/'\"\\,;*", "~", ""] {
            let script = format!("printf %s {}", quote_word(word));
            let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(output.stdout, word.as_bytes());
        }
    }

    #[test]
    fn a_prefix_of_a_path_is_not_mentioned() {
        let access = Permission::Read(Some("/home/user".into()));
        assert!(is_mentioned(&access, "cannot open '/home/user'"));
        assert!(!is_mentioned(&access, "may not read /home/user/notes"));
    }
}
