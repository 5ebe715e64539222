//! Files that other programs execute or trust. A write grant covers one only if it names it.

use std::path::{Path, PathBuf};

use super::{Grants, Permission};

/// Names that are protected in any directory, with everything under them.
#[rustfmt::skip]
const PROTECTED_NAMES: &[&str] = &[
    // Git and its hook managers.
    ".gitconfig", ".githooks", ".husky", ".huskyrc", ".lefthook", ".lefthook-local", ".pre-commit-config.yaml",
    ".pre-commit-config.yml",
    // Shells, and the tools that they run on a change of directory.
    ".bash_aliases", ".bash_login", ".bash_logout", ".bash_profile", ".bashrc", ".cshrc", ".direnv", ".envrc", ".kshrc",
    ".mise.local.toml", ".mise.toml", ".profile", ".ssh", ".tcshrc", ".zlogin", ".zlogout", ".zprofile", ".zshenv",
    ".zshrc", "mise.local.toml", "mise.toml",
    // Editors and development containers.
    ".devcontainer", ".devcontainer.json", ".dir-locals.el", ".exrc", ".fleet", ".helix", ".nvim.lua", ".nvimrc",
    ".run", ".vimrc", ".zed",
    // Agents.
    ".aider.conf.yml", ".amazonq", ".claude", ".claude.json", ".codex", ".continue", ".cursor", ".gemini", ".junie",
    ".kilocode", ".kiro", ".mcp.json", ".opencode", ".qwen", ".roo", ".windsurf", "opencode.json", "opencode.jsonc",
    // Package managers.
    ".npmrc", ".pnpmfile.cjs", ".pnpmfile.mjs", ".yarnrc", ".yarnrc.yml",
];

/// Whether `name` is one of Lefthook's configuration files, such as `.lefthook-local.toml`.
fn is_lefthook_config(name: &str) -> bool {
    matches!(
        name.trim_start_matches('.').split_once('.'),
        Some(("lefthook" | "lefthook-local", "yml" | "yaml" | "toml" | "json" | "jsonc"))
    )
}

/// Returns the length of the protected entry that starts `components`, which are relative to a Git directory.
fn match_git_entry(components: &[&str]) -> Option<usize> {
    match components {
        ["hooks" | "config" | "config.worktree" | "commondir" | "gitdir", ..] => Some(1),
        ["rebase-merge", "git-rebase-todo", ..] | ["sequencer", "todo", ..] => Some(2),
        ["worktrees", _, rest @ ..] => Some(2 + match_git_entry(rest)?),
        // A submodule's name may contain slashes, so its Git directory may start at any depth.
        ["modules", _, ..] => (2..components.len())
            .take_while(|&index| !matches!(components[index..], ["refs", "heads" | "remotes" | "tags", ..]))
            .find_map(|index| Some(index + match_git_entry(&components[index..])?)),
        _ => None,
    }
}

/// Returns the length of the protected entry that starts `components`, which are in lower case.
fn match_entry(components: &[&str]) -> Option<usize> {
    match components {
        // As a file or a replaced directory, it selects the repository's configuration.
        [".git"] => Some(1),
        [".vscode", "tasks.json" | "launch.json" | "settings.json" | "mcp.json", ..]
        | [".idea", "runconfigurations" | "tools" | "workspace.xml" | "tasks.xml", ..]
        | [".idea", "startuptasks.xml" | "watchertasks.xml" | "externaldependencies.xml", ..]
        | [".cargo", "config" | "config.toml", ..]
        | [".config", "autostart" | "direnv" | "fish" | "git" | "mise" | "systemd", ..]
        | [".github", "hooks", ..] => Some(2),
        [name, rest @ ..] if name.ends_with(".git") => Some(1 + match_git_entry(rest)?),
        [name, ..]
            if PROTECTED_NAMES.contains(name) || name.ends_with(".code-workspace") || is_lefthook_config(name) =>
        {
            Some(1)
        }
        _ => None,
    }
}

/// Returns the number of components of the innermost protected entry that is `path` or contains it.
fn find_entry_depth(path: &Path) -> Option<usize> {
    // A case-insensitive file system also folds characters such as U+017F, whose upper case is `S`.
    let folded = path.to_string_lossy().to_uppercase().to_lowercase();
    let components: Vec<&str> = Path::new(&folded).iter().filter_map(|component| component.to_str()).collect();
    (0..components.len()).filter_map(|index| Some(index + match_entry(&components[index..])?)).max()
}

/// Returns the paths under `directory` that are protected only because of the name of `directory` or of its
/// parents. The list covers each such entry of [`match_entry`] and [`match_git_entry`].
pub(crate) fn list_dependent_children(directory: &Path) -> Vec<PathBuf> {
    let names = "tasks.json launch.json settings.json mcp.json runconfigurations tools workspace.xml tasks.xml \
        startuptasks.xml watchertasks.xml externaldependencies.xml config config.toml autostart direnv fish git mise \
        systemd hooks config.worktree commondir gitdir git-rebase-todo todo name/config";
    names.split_whitespace().map(|name| directory.join(name)).collect()
}

impl Grants {
    /// Whether the absolute `path` is or lies in a protected entry that no write grant names. A grant
    /// names an entry if it covers `path`, and its own path is that entry or lies under it.
    pub fn is_protected(&self, path: &Path) -> bool {
        find_entry_depth(path).is_some_and(|entry_depth| {
            !self.allow.iter().any(|rule| {
                matches!(rule, Permission::Write(Some(root))
                    if path.starts_with(root) && root.iter().count() >= entry_depth)
            })
        })
    }

    /// Whether entries of the directory `path` are protected because of its name, as in `.vscode`.
    pub fn has_protected_children(&self, path: &Path) -> bool {
        list_dependent_children(path).iter().any(|child| self.is_protected(child))
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use crate::grants::{Grants, Permission};

    fn is_protected(path: &str, write_grants: &[&str]) -> bool {
        let allow = write_grants.iter().map(|root| Permission::Write(Some(root.into()))).collect();
        Grants { allow, ..Grants::default() }.is_protected(Path::new(path))
    }

    #[test]
    fn executed_and_trusted_files_are_protected_at_any_depth_and_in_any_case() {
        let paths = ".git .git/hooks .git/hooks/pre-commit .git/config .git/commondir .git/worktrees/a/config.worktree \
            .git/worktrees/a/rebase-merge/git-rebase-todo .git/modules/a/config .git/modules/libs/logs/hooks/x \
            .git/modules/a/modules/b/config bare.git/hooks/update .envrc .husky/_/h .lefthook-local.toml lefthook.yml \
            .vscode/tasks.json a.code-workspace .idea/runConfigurations/a.xml .claude/settings.json .cargo/config.toml \
            .z\u{17f}hrc";
        for path in paths.split_whitespace() {
            for variant in [format!("/w/{path}"), format!("/w/a/b/{}", path.to_uppercase())] {
                assert!(is_protected(&variant, &["/w"]), "{variant}");
            }
        }
    }

    #[test]
    fn similar_names_are_not_protected() {
        let paths = "hooks/use.ts config .gitignore .git/HEAD .git/index .git/refs/heads/config \
            .git/worktrees/config/HEAD .git/logs/refs/heads/hooks/a .git/modules/hooks/HEAD \
            .git/modules/a/refs/heads/config \
            .git/modules/a/logs/refs/remotes/origin/hooks .vscode .vscode/extensions.json .envrc.example lefthook.md";
        for path in paths.split_whitespace() {
            assert!(!is_protected(&format!("/w/{path}"), &["/w"]), "{path}");
        }
    }

    #[test]
    fn a_grant_unprotects_only_the_entry_that_it_names() {
        assert!(!is_protected("/w/.envrc", &["/w", "/w/.envrc"]));
        assert!(!is_protected("/w/.git/hooks/a", &["/w/.git/hooks"]));
        assert!(!is_protected("/w/.git/hooks/a", &["/w/.git/hooks/a"]));
        assert!(is_protected("/w/.git/hooks/b", &["/w", "/w/.git/hooks/a"]));
        assert!(is_protected("/w/.git/config", &["/w/.git"]));
        assert!(!is_protected("/w/.claude/worktrees/a/main.rs", &["/w/.claude/worktrees/a"]));
        assert!(is_protected("/w/.claude/worktrees/a/.envrc", &["/w/.claude/worktrees/a"]));
    }
}
