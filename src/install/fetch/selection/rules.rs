//! The author's rules for which files belong to a plugin: `files` in `package.json`, `.npmignore` and `.gitignore`.
//!
//! Both kinds of rule apply. An ignore file does not exclude a path that the author has named elsewhere, nor
//! the directories above it, because build output such as `dist/` is usually ignored and still has to ship.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde_json::Value;

use super::is_always_excluded;
use crate::dialect::Package;
use crate::error::{AtPath, Error, Result};
use crate::json::read_object;

/// As in npm, the first that exists in a directory replaces the other.
const IGNORE_FILES: [&str; 2] = [".npmignore", ".gitignore"];
/// As in npm, these are included without being listed in `files`.
const IMPLICIT_FILES: [&str; 3] = ["[Rr][Ee][Aa][Dd][Mm][Ee]*", "LICEN[CS]E*", "licen[cs]e*"];

/// Returns the files and links of `package` that its rules include, outside `node_modules` and `store`.
/// The ignore files do not exclude the directories that contain its entry or one of `panels`.
pub(super) fn list_included_files(package: &Package, panels: &[PathBuf], store: &Path) -> Result<BTreeSet<PathBuf>> {
    let root = &package.root;
    let mut named_paths = [panels, std::slice::from_ref(&package.entry)].concat();
    let file_list = FileList::read(root)?;
    named_paths.extend(file_list.iter().flat_map(|list| list.literal_prefixes.iter().cloned()));
    let mut walker = Walker { store, named_paths, matchers: read_parent_matchers(root)?, paths: BTreeSet::new() };
    walker.visit_directory(root)?;
    walker.paths.retain(|path| file_list.as_ref().is_none_or(|list| list.contains(path)));
    Ok(walker.paths)
}

/// The `files` of a `package.json`.
struct FileList {
    included: Gitignore,
    /// The patterns that start with `!`.
    excluded: Gitignore,
    /// The part of each included pattern before its first wildcard, as an absolute path.
    literal_prefixes: Vec<PathBuf>,
}

impl FileList {
    fn read(root: &Path) -> Result<Option<Self>> {
        let path = root.join("package.json");
        let Some(Value::Array(patterns)) = read_object(&path)?.and_then(|mut json| json.remove("files")) else {
            return Ok(None);
        };
        let (mut included, mut excluded) = (GitignoreBuilder::new(root), GitignoreBuilder::new(root));
        let mut literal_prefixes = Vec::new();
        for pattern in patterns.iter().filter_map(Value::as_str).chain(IMPLICIT_FILES) {
            if let Some(pattern) = pattern.strip_prefix('!') {
                excluded.add_line(None, pattern.trim_start_matches("./")).at(&path)?;
                continue;
            }
            let segments: Vec<&str> = pattern.split('/').filter(|segment| !matches!(*segment, "" | ".")).collect();
            let anchored = if segments.is_empty() { "/*".to_owned() } else { format!("/{}", segments.join("/")) };
            included.add_line(None, &anchored).at(&path)?;
            let prefix: PathBuf =
                segments.iter().take_while(|segment| !segment.contains(['*', '?', '[', '{'])).collect();
            literal_prefixes.push(root.join(prefix));
        }
        Ok(Some(Self {
            included: included.build().at(&path)?,
            excluded: excluded.build().at(&path)?,
            literal_prefixes,
        }))
    }

    fn contains(&self, file: &Path) -> bool {
        let matches = |patterns: &Gitignore| patterns.matched_path_or_any_parents(file, false).is_ignore();
        matches(&self.included) && !matches(&self.excluded)
    }
}

/// Reads the ignore file of `directory`. As git does, it skips invalid patterns.
fn read_matcher(directory: &Path) -> Result<Gitignore> {
    let Some(path) = IGNORE_FILES.iter().map(|name| directory.join(name)).find(|path| path.is_file()) else {
        return Ok(Gitignore::empty());
    };
    let mut builder = GitignoreBuilder::new(directory);
    match builder.add(&path) {
        Some(cause) if cause.is_io() => Err(Error::storage(&path, cause)),
        _ => builder.build().at(&path),
    }
}

/// Reads the ignore files above `root` in its repository, the outermost first.
fn read_parent_matchers(root: &Path) -> Result<Vec<Gitignore>> {
    let height = root.ancestors().position(|directory| directory.join(".git").exists()).unwrap_or(0);
    let parents: Vec<&Path> = root.ancestors().skip(1).take(height).collect();
    parents.into_iter().rev().map(read_matcher).collect()
}

struct Walker<'a> {
    store: &'a Path,
    /// The paths that no ignore file excludes, nor their ancestors.
    named_paths: Vec<PathBuf>,
    /// The ignore files that apply in the current directory, the outermost first.
    matchers: Vec<Gitignore>,
    paths: BTreeSet<PathBuf>,
}

impl Walker<'_> {
    fn visit_directory(&mut self, directory: &Path) -> Result<()> {
        self.matchers.push(read_matcher(directory)?);
        for entry in fs::read_dir(directory).at(directory)? {
            let entry = entry.at(directory)?;
            let (path, file_type) = (entry.path(), entry.file_type().at(directory)?);
            let is_excluded = is_always_excluded(&path) || path.ends_with("node_modules") || path == self.store;
            if is_excluded || self.is_ignored(&path, file_type.is_dir()) {
                continue;
            }
            if file_type.is_dir() {
                self.visit_directory(&path)?;
            } else if file_type.is_file() || file_type.is_symlink() {
                self.paths.insert(path);
            }
        }
        self.matchers.pop();
        Ok(())
    }

    fn is_named(&self, path: &Path) -> bool {
        self.named_paths.iter().any(|named| named.starts_with(path))
    }

    fn is_ignored(&self, path: &Path, is_directory: bool) -> bool {
        let decide = |matcher: &Gitignore| match matcher.matched(path, is_directory) {
            Match::None => None,
            Match::Whitelist(_) => Some(false),
            Match::Ignore(glob) => {
                // `dist/*` and `dist/**` are other spellings of `dist/`.
                let directory = glob.original().strip_suffix("/*").or_else(|| glob.original().strip_suffix("/**"));
                let directory = directory.map(|name| name.trim_start_matches('/')).filter(|name| !name.is_empty());
                directory.is_none_or(|name| !self.is_named(&matcher.path().join(name))).then_some(true)
            }
        };
        !self.is_named(path) && self.matchers.iter().rev().find_map(decide).unwrap_or(false)
    }
}
