//! Copies of a plugin's files that depend on nothing outside them, and their hash.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use super::selection::{self, NodeModules, RESOLUTION_FILES};
use crate::dialect::Package;
use crate::digest::to_hex;
use crate::error::{AtPath, Error, ErrorCode, Result};

/// Copies the selected files of `package` to the directory `to`. The directory `store` is left out.
pub(super) fn copy_package(package: &Package, store: &Path, to: &Path) -> Result<()> {
    for path in selection::select_files(package, store, NodeModules::Include)? {
        match selection::read_redacted(&path)? {
            Some(contents) => fs::write(prepare_destination(&path, &package.root, to)?, contents).at(to)?,
            None => copy_entry(&path, &package.root, to)?,
        }
    }
    Ok(())
}

/// Copies the directory `from`, a real path, without git's files and without the directory `except`.
pub(super) fn copy_directory(from: &Path, to: &Path, except: &Path) -> Result<()> {
    let is_included = |entry: &walkdir::DirEntry| entry.file_name() != ".git" && entry.path() != except;
    for entry in WalkDir::new(from).into_iter().filter_entry(is_included) {
        copy_entry(entry.at(from)?.path(), from, to)?;
    }
    Ok(())
}

/// Returns the path in `to` that corresponds to `path` in `from`, after creating its parent directory.
fn prepare_destination(path: &Path, from: &Path, to: &Path) -> Result<PathBuf> {
    let destination = to.join(path.strip_prefix(from).at(path)?);
    fs::create_dir_all(destination.parent().unwrap_or(to)).at(to)?;
    Ok(destination)
}

/// Copies `path` from the directory `from` to `to`: a file, a link within `from`, or a directory without its contents.
fn copy_entry(path: &Path, from: &Path, to: &Path) -> Result<()> {
    let (file_type, destination) =
        (path.symlink_metadata().at(path)?.file_type(), prepare_destination(path, from, to)?);
    if file_type.is_dir() {
        fs::create_dir_all(destination).at(to)?;
    } else if file_type.is_file() {
        fs::copy(path, destination).at(path)?;
    } else if let Some(target) = file_type.is_symlink().then(|| path.canonicalize().ok()).flatten() {
        let relative = path.strip_prefix(from).at(path)?;
        let to_root: PathBuf = relative.iter().skip(1).map(|_| "..").chain(["."]).collect();
        match target.strip_prefix(from) {
            Ok(target) => symlink(to_root.join(target), destination).at(path)?,
            // A package that is left out is downloaded, if it is imported.
            Err(_) if relative.iter().any(|name| name == "node_modules") => {}
            Err(_) => {
                let message = format!("\"{}\" is a link that leads outside the plugin's directory", relative.display());
                return Err(Error::new(ErrorCode::InvalidInput, message).with_help("put a copy of the file there"));
            }
        }
    }
    Ok(())
}

/// Copies a lone file with the modules that it imports, each npm package among them whole. Returns its path in `to`.
pub(crate) fn lone_file(package: &Package, imported: &[PathBuf], store: &Path, to: &Path) -> Result<PathBuf> {
    let mut queue: Vec<PathBuf> = imported.iter().filter(|file| !file.starts_with(store)).cloned().collect();
    let mut paths = BTreeSet::from([package.entry.clone()]);
    while let Some(file) = queue.pop() {
        let whole = find_npm_package(&file).unwrap_or(&file);
        if paths.insert(whole.to_owned()) && whole.is_dir() {
            queue.extend(selection::find_dependencies(whole).into_iter().filter(|path| !path.is_symlink()));
        }
    }
    let contains_all = |directory: &Path| paths.iter().all(|path| path.starts_with(directory));
    let top = package.entry.ancestors().skip(1).find(|directory| contains_all(directory)).unwrap_or(&package.root);
    let directories = package.entry.ancestors().skip(1).take_while(|directory| directory.starts_with(top));
    paths.extend(
        directories
            .flat_map(|directory| RESOLUTION_FILES.map(|name| directory.join(name)))
            .filter(|file| file.is_file()),
    );
    for path in &paths {
        let copy = prepare_destination(path, top, to)?;
        match path.is_dir() {
            true => copy_directory(path, &copy, store)?,
            false => drop(fs::copy(path, copy).at(path)?),
        }
    }
    package.entry.strip_prefix(top).map(Path::to_owned).at(top)
}

/// The outermost package that a path is part of. In a tree of links, as pnpm makes, that is all of `node_modules`.
fn find_npm_package(path: &Path) -> Option<&Path> {
    let packages = path.ancestors().filter(|directory| directory.ends_with("node_modules")).last()?;
    let depth = match path.strip_prefix(packages).ok()?.as_os_str().as_encoded_bytes().first() {
        Some(b'@') => 2,
        Some(b'.') | None => 0,
        Some(_) => 1,
    };
    path.ancestors().find(|directory| directory.ancestors().nth(depth) == Some(packages))
}

/// A hash of the names and contents of a directory's files.
pub(crate) fn digest(directory: &Path) -> Result<String> {
    let mut hash = Sha256::new();
    for entry in WalkDir::new(directory).sort_by_file_name() {
        let entry = entry.at(directory)?;
        let path = entry.path();
        let contents = match entry.file_type() {
            kind if kind.is_file() => fs::read(path).at(path)?,
            kind if kind.is_symlink() => fs::read_link(path).at(path)?.into_os_string().into_encoded_bytes(),
            _ => continue,
        };
        hash.update(Sha256::digest(path.strip_prefix(directory).at(path)?.as_os_str().as_encoded_bytes()));
        hash.update(Sha256::digest(contents));
    }
    Ok(format!("sha256:{}", to_hex(&hash.finalize())))
}
