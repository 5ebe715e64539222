//! The author's loop: scaffolding, tests, checks and bundles.

pub(crate) mod bundle;
pub(crate) mod check;
mod graph;
pub(crate) mod inspector;
mod manifest;
pub(crate) mod pack;
pub(crate) mod scaffold;
mod scratch;
pub(crate) mod test;

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

pub(crate) use self::scratch::Operator;
use crate::error::{AtPath, Result};
use crate::grants::directories::resolve_real_path;

/// Replaces one of the author's files whole or not at all. It keeps its mode, and a link stays a link.
pub(crate) fn save(path: &Path, contents: &[u8]) -> Result<()> {
    let target = resolve_real_path(&std::path::absolute(path).at(path)?);
    let directory = target.parent().unwrap_or(&target);
    fs::create_dir_all(directory).at(directory)?;
    let existing = target.metadata().ok();
    if existing.as_ref().is_some_and(|found| !found.is_file()) {
        return fs::write(path, contents).at(path);
    }
    let mode = existing.map_or_else(|| fs::Permissions::from_mode(0o666), |found| found.permissions());
    let mut file = tempfile::Builder::new().prefix(".new-").permissions(mode).tempfile_in(directory).at(path)?;
    file.write_all(contents).at(path)?;
    file.persist(&target).at(path).map(drop)
}

/// A path as the author would type it.
pub(crate) fn shown(path: &Path) -> String {
    let here = std::env::current_dir().unwrap_or_default();
    let relative = path.strip_prefix(here).ok().filter(|relative| !relative.as_os_str().is_empty());
    relative.unwrap_or(path).display().to_string()
}

/// A plugin's name, as part of a file's.
fn file_stem(name: &str) -> String {
    let keep = |c: char| if c.is_alphanumeric() || matches!(c, '.' | '_') { c } else { '-' };
    name.chars().map(keep).collect::<String>().trim_start_matches(['-', '.']).to_owned()
}
