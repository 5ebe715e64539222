//! Keeps a plugin's npm packages, its lock file and its `package.json` in agreement.

use std::path::PathBuf;

use futures_util::future::try_join_all;

use super::dependencies::{Dependency, DependencyKind};
use super::lock::{Entries, Release};
use super::project::Project;
use super::request::Request;
use super::resolve::{self, Context, Resolution};
use super::tree::{PackageTree, Unpacked};
use super::{Importer, ModuleCache, Remote};
use crate::error::{Error, ErrorCode, Result};
use crate::store::files;

impl Remote {
    /// Locks every package that the plugin lists and lacks, since it may import one only once it runs.
    /// Returns the errors of the required ones that could not be downloaded.
    pub async fn fetch_dependencies(&self, importer: Importer<'_>) -> Result<Vec<Error>> {
        let (project, tree) = (Project::read(&importer), PackageTree::new(importer.version));
        let mut errors = project.errors.clone();
        if project.dependencies.is_empty() || tree.is_complete() {
            return Ok(errors);
        }
        let cache = self.get_cache(importer.version);
        let _resolution_guard = cache.resolution.lock().await;
        let _process_lock = files::lock_when_free(&importer.version.modules()).await?;
        if !tree.is_complete() {
            for (_, error) in self.update_tree(importer, &cache, &project, None).await? {
                if !matches!(error.code, ErrorCode::NotFound | ErrorCode::Unavailable | ErrorCode::InvalidInput) {
                    return Err(error);
                }
                errors.push(error);
            }
        }
        Ok(errors)
    }

    /// Downloads the listed packages of a plugin whose code is in the store, so that its cell finds them all as
    /// Node would. A failure is left for the import of that package to report.
    pub async fn prefetch_dependencies(&self, importer: Importer<'_>) {
        let Importer { package, version, .. } = importer;
        if package.root.starts_with(version.root()) && !PackageTree::new(version).is_complete() {
            let _ = self.fetch_dependencies(Importer { running: version.is_installed(), ..importer }).await;
        }
    }

    /// Returns the directory of the package for `request`, after downloading it and its dependencies if necessary.
    pub(super) async fn fetch_package(&self, importer: Importer<'_>, request: &Request) -> Result<PathBuf> {
        let (cache, tree, key) =
            (self.get_cache(importer.version), PackageTree::new(importer.version), request.to_string());
        // The package's directory if it is locked, and whether all that it needs is on disk.
        let find_locked = || -> Result<Option<(PathBuf, bool)>> {
            let mut lock = cache.lock.lock();
            let Entries { requests, packages, .. } = lock.read()?;
            // A running plugin may use any locked version, without adding to the lock file.
            let find_matching =
                || resolve::find_highest(packages, request).filter(|_| importer.running).map(Release::id);
            let id = requests.get(&key).cloned().or_else(find_matching);
            Ok(id.map(|id| (tree.get_directory(&id), tree.find_missing(packages, vec![&id]).is_empty())))
        };
        if let Some((directory, true)) = find_locked()? {
            return Ok(directory);
        }
        let _resolution_guard = cache.resolution.lock().await;
        let _process_lock = files::lock_when_free(&importer.version.modules()).await?;
        let locked = find_locked()?;
        if let Some((directory, true)) = locked {
            return Ok(directory);
        }
        let project = Project::read(&importer);
        let failures = self.update_tree(importer, &cache, &project, locked.is_none().then_some(request)).await?;
        if let Some((_, error)) = failures.into_iter().find(|(failed, _)| failed.request.to_string() == key) {
            return Err(error);
        }
        let create_removed_error = || Error::storage(&importer.version.lock_file(), "it was removed during a download");
        Ok(find_locked()?.ok_or_else(create_removed_error)?.0)
    }

    /// Restores the locked packages, and adds `request`. Unless the plugin is running it also adds all that the plugin
    /// lists, which its packages may import undeclared. Returns the required dependencies that failed.
    /// The caller has the locks of the tree.
    async fn update_tree(
        &self,
        importer: Importer<'_>,
        cache: &ModuleCache,
        project: &Project,
        request: Option<&Request>,
    ) -> Result<Vec<(Dependency, Error)>> {
        let tree = PackageTree::new(importer.version);
        let mut locked = cache.lock.lock().read()?.clone();
        let mut dependencies = project.dependencies.clone();
        if importer.running {
            dependencies.retain(|dependency| locked.requests.contains_key(&dependency.request.to_string()));
        }
        if let Some(request) = request {
            let (alias, request) = (request.name.clone(), request.clone());
            dependencies.push(Dependency { alias, request, kind: DependencyKind::Required });
        }
        let marker = tree.get_incomplete_marker();
        let is_completing = !importer.running || !tree.is_complete() && importer.version.is_installed();
        if is_completing {
            files::open_private(&marker)?;
        }

        let mut packages = self.download_missing(importer, cache, &tree, &locked).await?;
        let registries = self.read_registries(Some(importer))?;
        let context = Context { registries: &registries, cache, tree: &tree, locked: &locked };
        let (overrides, pins) = (project.get_overrides(), project.read_pins(&importer.package.root));
        let Resolution { mut requests, packages: added, failures } =
            resolve::resolve(context, dependencies, overrides, pins).await?;
        requests.retain(|key, _| !locked.requests.contains_key(key));
        let releases = added.iter().map(|(release, _)| (release.id(), release.clone())).collect();
        let new = Entries { requests, packages: releases, ..Entries::default() };
        packages.extend(added);
        locked.merge(new.clone());

        let hoisted = project.select_hoisted(&locked);
        let is_shared_with_code = project.is_stored && !project.dependencies.is_empty();
        files::run_blocking(move || tree.add_packages(packages, &hoisted, is_shared_with_code)).await?;
        if !new.requests.is_empty() {
            cache.lock.lock().append(new)?;
        }
        let is_listed = |failed: &Dependency| project.dependencies.iter().any(|listed| listed.alias == failed.alias);
        if is_completing && !failures.iter().any(|(failed, _)| is_listed(failed)) {
            files::remove(&marker)?;
        }
        Ok(failures)
    }

    /// Downloads the packages of `locked` that are not in `tree`.
    async fn download_missing(
        &self,
        importer: Importer<'_>,
        cache: &ModuleCache,
        tree: &PackageTree,
        locked: &Entries,
    ) -> Result<Vec<(Release, Unpacked)>> {
        let missing = tree.find_missing(&locked.packages, locked.requests.values().collect());
        if missing.is_empty() {
            return Ok(Vec::new());
        }
        let registries = self.read_registries(Some(Importer { running: false, ..importer }))?;
        let mut downloads = Vec::new();
        for release in &missing {
            downloads.push(tree.download_release(&registries, cache, release.clone()));
        }
        let unpacked = try_join_all(downloads).await?;
        Ok(missing.into_iter().zip(unpacked).collect())
    }
}
