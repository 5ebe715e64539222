//! A host with a throwaway store, so that the author's tools leave a plugin's real data alone.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use tempfile::TempDir;

use crate::dialect::Package;
use crate::error::{AtPath, Result};
use crate::grants::Permissions;
use crate::host::{Description, Host, HostBuilder, Load};
use crate::protocol::Dialect;
use crate::store::{Located, Store, VersionDir, files};

/// What the person at the command line has chosen.
pub(crate) trait Operator {
    fn store(&self) -> Result<Store>;

    /// A host whose workspace is this directory, unless they named another.
    fn builder(&self, workspace: &Path) -> HostBuilder;

    /// Applies their grants and settings. `record` is where their consent is remembered.
    fn apply(&self, load: Load, record: PathBuf) -> Result<Load>;

    /// Loads the other plugins that they named.
    async fn load_others(&self, host: &Host) -> Result<()>;
}

pub(super) struct Scratch<'a, O> {
    pub host: Host,
    operator: &'a O,
    real: Store,
    /// Where the real store has the operator's decisions about the plugin.
    record: PathBuf,
    /// The directory in the throwaway store of each plugin whose downloads were restored, by key.
    versions: Mutex<HashMap<String, VersionDir>>,
    _directory: TempDir,
}

impl<'a, O: Operator> Scratch<'a, O> {
    pub async fn start(
        operator: &'a O,
        package: &Package,
        adjust: impl FnOnce(HostBuilder) -> HostBuilder,
    ) -> Result<Self> {
        // No grant may contain a store, so one in the temp directory would cost plugins their access to that.
        let real = operator.store()?;
        files::create_private_dir(real.root())?;
        let directory = tempfile::Builder::new().prefix("scratch-").tempdir_in(real.root()).at(real.root())?;
        let host = adjust(operator.builder(&package.root)).home(directory.path()).spares(0).build().await?;
        operator.load_others(&host).await?;
        let record = real.plugin(&Located::by_path(&real, package.clone()).key).record();
        Ok(Self { host, operator, real, record, versions: Mutex::default(), _directory: directory })
    }

    /// Where the downloads of the plugin with `key` are kept between runs, so that only the first needs the network.
    fn get_download_cache(&self, key: &str) -> VersionDir {
        VersionDir::unversioned(&Store::new(self.real.root().join("downloads")).plugin(key))
    }

    /// Moves the cached downloads of `located` into the throwaway store, until [`Self::stop`].
    pub fn restore_downloads(&self, located: &Located) {
        if self.versions.lock().insert(located.key.clone(), located.version.clone()).is_none() {
            move_downloads(&self.get_download_cache(&located.key), &located.version);
        }
    }

    /// Gives `package` its key and directory in the throwaway store.
    pub fn locate(&self, package: Package) -> Located {
        Located::by_path(self.host.store(), package)
    }

    /// A load with the grants that the plugin would have if it were run from its path.
    pub fn load(&self, mut located: Located) -> Result<Load> {
        self.restore_downloads(&located);
        located.package.manifest.dependencies.retain(|name, _| self.host.plugin(name).is_ok());
        self.operator.apply(self.host.load_located(located), self.record.clone())
    }

    /// Evaluates a plugin with neither network nor data. Returns its dialect and its code's permissions.
    pub async fn survey(&self, package: &Package) -> Result<(Option<Dialect>, Permissions)> {
        self.load(self.locate(package.clone()))?.describe_only().survey().await
    }

    /// Starts a plugin with neither network nor data, to learn what it offers, and unloads it again.
    pub async fn describe(&self, located: Located) -> Result<Description> {
        let plugin = self.load(located)?.describe_only().await?;
        let description = plugin.describe();
        plugin.unload().await.map(|()| description)
    }

    pub async fn stop(self) -> Result<()> {
        let stopped = self.host.shutdown().await;
        for (key, version) in self.versions.lock().iter() {
            move_downloads(version, &self.get_download_cache(key));
        }
        stopped
    }
}

/// Moves downloaded modules and their lock file. A failure costs only another download.
fn move_downloads(from: &VersionDir, to: &VersionDir) {
    if from.lock_file().exists() && files::create_private_dir(to.root()).is_ok() {
        let _ = fs::rename(from.modules(), to.modules()).and_then(|()| fs::rename(from.lock_file(), to.lock_file()));
    }
}
