//! npm packages on disk, where Node's resolution finds each one's own dependencies.
//!
//! A package is stored in `modules/npm/<name>@<version>/node_modules/<name>`, beside links to those that
//! it needs. That directory appears whole or not at all. `modules/npm/node_modules` links to one version of every
//! package, so that an undeclared import is found as in npm's flat layout. Links are relative, so the tree can be moved.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::ModuleCache;
use super::dependencies::supports_platform;
use super::lock::Release;
use super::project::read_package_json;
use super::registry::Registries;
use crate::error::{AtPath, Result};
use crate::store::version::{MODULES, NODE_MODULES};
use crate::store::{VersionDir, archive, files};

const TREE_DIRECTORY: &str = "npm";

#[derive(Clone)]
pub(super) struct PackageTree {
    root: PathBuf,
    version_root: PathBuf,
}

/// A package in a temporary directory, which is deleted unless the package is added to the tree.
pub(super) struct Unpacked {
    temp: TempDir,
    name: String,
    pub supports_platform: bool,
}

impl Unpacked {
    pub fn get_directory(&self) -> PathBuf {
        self.temp.path().join(NODE_MODULES).join(&self.name)
    }
}

/// `<name>@<version>/node_modules/<name>`.
fn get_relative_path(id: &str) -> PathBuf {
    let name = id.rsplit_once('@').map_or(id, |(name, _)| name);
    Path::new(&id.replace('/', "+")).join(NODE_MODULES).join(name)
}

/// Makes `link` a link to `target`, unless it is one already.
fn replace_link(link: &Path, target: &Path) -> Result<()> {
    if symlink(target, link).is_ok() || fs::read_link(link).is_ok_and(|current| current == target) {
        return Ok(());
    }
    link.parent().map(fs::create_dir_all).transpose().at(link)?;
    files::remove(link)?;
    symlink(target, link).at(link)
}

/// Links `path` in `directory` to the package `id`. `directory` is `depth` levels below the tree's root.
fn link_package(directory: &Path, depth: usize, path: &Path, id: &str) -> Result<()> {
    let to_root: PathBuf = std::iter::repeat_n("..", depth + path.components().count() - 1).collect();
    replace_link(&directory.join(path), &to_root.join(get_relative_path(id)))
}

impl PackageTree {
    pub fn new(version: &VersionDir) -> Self {
        Self { root: version.modules().join(TREE_DIRECTORY), version_root: version.root().to_owned() }
    }

    pub fn get_directory(&self, id: &str) -> PathBuf {
        self.root.join(get_relative_path(id))
    }

    fn get_scratch_directory(&self) -> PathBuf {
        self.root.join(".new")
    }

    /// Exists from the start of a download of the plugin's listed packages until all the required ones are locked.
    pub fn get_incomplete_marker(&self) -> PathBuf {
        self.root.with_added_extension("incomplete")
    }

    pub fn is_complete(&self) -> bool {
        self.root.is_dir() && !self.get_incomplete_marker().exists()
    }

    /// The locked packages that these ids need, themselves included, and that are not on disk.
    pub fn find_missing<'a>(&self, locked: &'a BTreeMap<String, Release>, mut ids: Vec<&'a String>) -> Vec<Release> {
        let (mut seen, mut missing) = (BTreeSet::new(), Vec::new());
        while let Some(id) = ids.pop() {
            if let Some(release) = locked.get(id).filter(|_| seen.insert(id)) {
                ids.extend(release.dependencies.values());
                missing.extend((!self.get_directory(id).is_dir()).then(|| release.clone()));
            }
        }
        missing
    }

    /// Downloads, verifies and unpacks `release`. No script of it runs.
    pub async fn download_release(
        &self,
        registries: &Registries<'_>,
        cache: &ModuleCache,
        release: Release,
    ) -> Result<Unpacked> {
        // The permit also bounds the number of tarballs in memory.
        let _permit = cache.downloads.acquire().await;
        let (tarball, scratch) = (registries.fetch_tarball(&release).await?, self.get_scratch_directory());
        files::run_blocking(move || {
            files::create_private_dir(&scratch)?;
            let temp = tempfile::tempdir_in(&scratch).at(&scratch)?;
            let directory = temp.path().join(NODE_MODULES).join(&release.name);
            archive::unpack_package(&tarball, &directory).map_err(|error| error.context(release.id()))?;
            let package_json = read_package_json(&directory);
            archive::mark_bins_executable(&directory, &package_json);
            Ok(Unpacked { temp, name: release.name, supports_platform: supports_platform(&package_json) })
        })
        .await
    }

    /// Moves `packages` into the tree, and links `hoisted`, which maps names to ids.
    /// With `is_shared_with_code`, the plugin's own code finds those links too.
    pub fn add_packages(
        &self,
        packages: Vec<(Release, Unpacked)>,
        hoisted: &BTreeMap<String, String>,
        is_shared_with_code: bool,
    ) -> Result<()> {
        files::create_private_dir(&self.root)?;
        for (release, unpacked) in packages {
            for (alias, id) in &release.dependencies {
                let mut path = Path::new(NODE_MODULES).join(alias);
                // Another version of the package itself can only be nested in it.
                if *alias == release.name {
                    path = path.join(NODE_MODULES).join(alias);
                }
                if *id != release.id() || *alias != release.name {
                    link_package(unpacked.temp.path(), 1, &path, id)?;
                }
            }
            let destination = self.root.join(release.id().replace('/', "+"));
            // What a killed process left here is in no lock file.
            files::remove(&destination)?;
            fs::rename(unpacked.temp.path(), &destination).at(&destination)?;
        }
        for (alias, id) in hoisted {
            link_package(&self.root, 0, &Path::new(NODE_MODULES).join(alias), id)?;
        }
        if is_shared_with_code && !hoisted.is_empty() {
            let target = Path::new(MODULES).join(TREE_DIRECTORY).join(NODE_MODULES);
            replace_link(&self.version_root.join(NODE_MODULES), &target)?;
        }
        files::remove(&self.get_scratch_directory())
    }
}
