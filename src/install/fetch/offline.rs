//! Without a registry, an `npm:` or `jsr:` source runs from a download of the same package under another range.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use deno_semver::Version;

use super::copy::copy_directory;
use crate::dialect::Package;
use crate::error::{AtPath, Result};
use crate::store::remote::request::Request;
use crate::store::{PluginDir, Store, VersionDir, files};

/// In the directory of a download, the file that has the `name@version` that a registry gave for it.
/// A download from any other source has none, whatever its `package.json` claims.
const RELEASE_FILE: &str = "release";

/// Records that `package`, which is to be stored in `downloads`, came from a registry for `request`.
pub(super) fn record_release(downloads: &Path, request: &Request, package: &Package) -> Result<()> {
    let (path, version) = (downloads.join(RELEASE_FILE), package.manifest.version.as_deref().unwrap_or_default());
    fs::write(&path, format!("{}@{version}", request.name)).at(&path)
}

/// Returns the directory of the plugin whose download is the highest version that `request` accepts.
/// Any version stands for the tag `latest`.
pub(super) fn find_download(store: &Store, request: &Request) -> Option<PluginDir> {
    let read_version = |directory: &PluginDir| {
        let downloads = directory.downloads();
        let id = fs::read_to_string(downloads.join(RELEASE_FILE)).ok()?;
        let version = Version::parse_from_npm(id.strip_prefix(&request.name)?.strip_prefix('@')?).ok()?;
        let is_accepted = request.accepts(&version) || request.range.tag() == Some("latest");
        (is_accepted && downloads.join(super::FIRST_DOWNLOAD).is_dir()).then_some(version)
    };
    let directories = fs::read_dir(store.plugins()).ok()?.flatten().map(|entry| PluginDir::at(entry.path()));
    let versions = directories.filter_map(|directory| Some((read_version(&directory)?, directory)));
    versions.max_by(|a, b| a.0.cmp(&b.0)).map(|(_, directory)| directory)
}

/// Copies the code of `from` to the directory `code` in `scratch`, and its packages to `to` unless that has its own.
pub(super) async fn copy_download(from: PluginDir, to: PluginDir, scratch: PathBuf) -> Result<()> {
    let (source, target) = (VersionDir::unversioned(&from), VersionDir::unversioned(&to));
    let _lock = files::lock_when_free(&source.modules()).await?;
    files::run_blocking(move || {
        files::remove(&scratch)?;
        copy_directory(&from.downloads().join(super::FIRST_DOWNLOAD), &scratch.join("code"), &scratch)?;
        if !source.lock_file().exists() || target.lock_file().exists() {
            return Ok(());
        }
        let modules = scratch.join("modules");
        copy_directory(&source.modules(), &modules, &scratch)?;
        files::remove(&target.modules())?;
        fs::rename(&modules, target.modules()).at(&modules)?;
        if let Ok(hoisted) = fs::read_link(source.node_modules()) {
            files::remove(&target.node_modules())?;
            symlink(hoisted, target.node_modules()).at(target.root())?;
        }
        files::replace(&target.lock_file(), &fs::read(source.lock_file()).at(source.root())?)
    })
    .await
}
