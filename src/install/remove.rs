//! Uninstalls a plugin, and on request deletes its settings and data.

use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep};

use super::Installer;
use super::fetch::Source;
use super::outcome::RemoveOutcome;
use crate::error::{Error, ErrorCode, Result};
use crate::store::PluginDir;
use crate::store::installed::check_name;
use crate::store::swap::InstallLock;

/// How long a purge waits for running servers to unload the plugin, which may write its state once more.
const LEASE_TIMEOUT: Duration = Duration::from_secs(5);
const LEASE_POLL_INTERVAL: Duration = Duration::from_millis(25);

/// The removal of a plugin. Awaiting it runs it. A failure of the plugin's hooks is only a warning.
#[must_use = "nothing is removed until this is awaited"]
pub struct Remove {
    installer: Installer,
    name: String,
    purge: bool,
    force: bool,
}

impl Remove {
    pub(super) fn new(installer: Installer, name: String) -> Self {
        Self { installer, name, purge: false, force: false }
    }

    /// Deletes its settings, state, data and audit trail too. The name may then also be that of a
    /// removed plugin, a path or an install source.
    pub fn purge(mut self) -> Self {
        self.purge = true;
        self
    }

    /// Removes it even if other plugins need it.
    pub fn force(mut self) -> Self {
        self.force = true;
        self
    }

    async fn run(self) -> Result<RemoveOutcome> {
        let lock = self.installer.lock_installs().await?;
        let key = if self.purge && !self.installer.store().is_installed(&self.name)? {
            self.find_data_key()?
        } else {
            self.uninstall(&lock).await?;
            self.name.clone()
        };
        if self.purge {
            self.delete_data(&lock, &key).await?;
        }
        Ok(RemoveOutcome { name: self.name, purged: self.purge })
    }

    async fn uninstall(&self, lock: &InstallLock) -> Result<()> {
        let (store, name) = (self.installer.store(), &self.name);
        let record = match store.record_of(name) {
            Ok(record) => Some(record),
            Err(error) if error.code == ErrorCode::NotFound => return Err(error),
            // A damaged record is deleted with the rest.
            Err(_) if self.purge => None,
            Err(error) => return Err(error.with_help("repair that file, or delete the plugin's data too with --purge")),
        };
        let dependents: Vec<String> = store.dependents(name)?.into_iter().map(|(dependent, _)| dependent).collect();
        if !dependents.is_empty() && !self.force {
            let message = format!("\"{name}\" is needed by {}", dependents.join(", "));
            return Err(Error::new(ErrorCode::InvalidInput, message).with_help("remove those first, or pass --force"));
        }
        let Some(record) = record else { return Ok(()) };
        self.installer.report_hook_failure(name, self.run_hooks(record.enabled).await);
        let dir = store.plugin(name);
        lock.uninstall(&dir, |record| {
            record.accepted.clear();
            record.granted.clear();
        })?;
        if let Err(error) = lock.collect_garbage(&dir) {
            self.installer.send_warning(format!("some of its files could not be deleted: {error}"));
        }
        Ok(())
    }

    async fn run_hooks(&self, is_enabled: bool) -> Result<()> {
        let session = self.installer.create_session(self.installer.options.clone());
        let result = async {
            let plugin = session.start_installed(&self.name).await?;
            let disabled = if is_enabled { plugin.lifecycle("disable").await } else { Ok(()) };
            disabled.and(plugin.unload_to_uninstall().await)
        };
        let result = result.await;
        session.close().await;
        result
    }

    async fn delete_data(&self, lock: &InstallLock, key: &str) -> Result<()> {
        let (dir, config) = (self.installer.store().plugin(key), &self.installer.host.storage().config);
        if !wait_for_leases(lock, &dir).await {
            self.installer.send_warning(format!("another process still runs \"{key}\", and may write new data"));
        }
        for (setting, _) in config.load(key).await? {
            config.set(key, &setting, None).await?;
        }
        lock.discard(dir.root())
    }

    /// The key of a plugin that is not installed, and has data in the store.
    fn find_data_key(&self) -> Result<String> {
        let store = self.installer.store();
        match Source::parse(&self.name)? {
            _ if check_name(&self.name).is_ok() && store.plugin(&self.name).root().is_dir() => Ok(self.name.clone()),
            source if source.is_path() => Ok(store.locate(self.name.as_ref())?.key),
            source => Ok(source.key()),
        }
    }
}

/// Returns `false` if a version in `dir` is still leased after [`LEASE_TIMEOUT`].
async fn wait_for_leases(lock: &InstallLock, dir: &PluginDir) -> bool {
    let deadline = Instant::now() + LEASE_TIMEOUT;
    while matches!(lock.collect_garbage(dir), Ok(false)) {
        if Instant::now() >= deadline {
            return false;
        }
        sleep(LEASE_POLL_INTERVAL).await;
    }
    true
}

impl IntoFuture for Remove {
    type Output = Result<RemoveOutcome>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}
