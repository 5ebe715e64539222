//! Enables, disables and configures installed plugins, and runs their hooks for those steps.

use super::Installer;
use super::select::{derive_dependency_options, select_dependencies};
use crate::error::Result;
use crate::host::{Host, Load, LoadOptions, Plugin};
use crate::json::Object;
use crate::storage::Storage;
use crate::storage::settings::set_as_operator;
use crate::store::Store;
use crate::store::record::Record;

/// A temporary host, in which one plugin and its dependencies run lifecycle hooks.
pub(super) struct HookSession {
    pub host: Host,
    installer: Installer,
    options: LoadOptions,
}

impl HookSession {
    /// Loads the installed plugins in `dependencies`, and then `load`, which is the plugin `name`.
    pub async fn start(&self, name: &str, dependencies: Vec<String>, load: Load) -> Result<Plugin> {
        let options = derive_dependency_options(&self.options);
        let mut loads = Vec::new();
        for dependency in select_dependencies(self.host.store(), dependencies, [name.to_owned()].into())? {
            loads.push(self.host.load(dependency).with_options(options.clone()));
        }
        for (dependency, result) in self.host.load_all(loads).await {
            result.map_err(|error| error.context(dependency))?;
        }
        load.await
    }

    /// Loads the installed version of the plugin `name`, after its dependencies.
    pub async fn start_installed(&self, name: &str) -> Result<Plugin> {
        let dependencies = self.host.store().installation(name)?.dependencies.into_keys().collect();
        self.start(name, dependencies, self.host.load(name).with_options(self.options.clone())).await
    }

    /// Unloads the plugins. Their hooks have run by now, so a failure is only a warning.
    pub async fn close(self) {
        if let Err(error) = self.host.shutdown().await {
            self.installer.send_warning(format!("clean-up failed: {error}"));
        }
    }
}

impl Installer {
    /// Lets servers load the plugin `name` when none is named. It stays disabled if its hooks fail.
    pub async fn enable(&self, name: &str) -> Result<()> {
        if self.store().record_of(name)?.enabled {
            return Ok(());
        }
        self.run_hook(name, "enable").await.map_err(|error| error.context(format!("\"{name}\" stays disabled")))?;
        Record::update(&self.store().plugin(name).record(), |record| record.enabled = true)
    }

    /// Stops servers from loading the plugin `name` unless it is named. A failure of its hooks is a warning.
    pub async fn disable(&self, name: &str) -> Result<()> {
        if self.store().record_of(name)?.enabled {
            Record::update(&self.store().plugin(name).record(), |record| record.enabled = false)?;
            self.report_hook_failure(name, self.run_hook(name, "disable").await);
        }
        for (dependent, _) in self.store().dependents(name)? {
            self.send_warning(format!("\"{dependent}\" needs it, and will not load without it"));
        }
        Ok(())
    }

    /// Stores `changes` and runs the config hook of the plugin `name`. If it starts with its old
    /// settings and not with the new ones, nothing is stored.
    pub(crate) async fn configure(&self, name: &str, changes: Object) -> Result<()> {
        let session = self.create_session(self.options.clone());
        let result = match session.start_installed(name).await {
            Ok(plugin) => plugin.configure(changes).await,
            // A plugin that does not start may need exactly these settings.
            Err(error) => {
                self.report_hook_failure(name, Err(error));
                store_settings(self.store(), self.host.storage(), name, &changes).await
            }
        };
        session.close().await;
        result
    }

    pub(super) fn create_session(&self, options: LoadOptions) -> HookSession {
        HookSession { host: self.host.create_sibling(), installer: self.clone(), options }
    }

    async fn run_hook(&self, name: &str, step: &str) -> Result<()> {
        let session = self.create_session(self.options.clone());
        let result = async { session.start_installed(name).await?.lifecycle(step).await }.await;
        session.close().await;
        result
    }

    /// For steps that proceed whatever the hooks do, so that a broken plugin can be disabled, configured and removed.
    pub(super) fn report_hook_failure(&self, name: &str, result: Result<()>) {
        if let Err(error) = result {
            self.send_warning(format!("the hooks of \"{name}\" failed: {error}"));
        }
    }
}

/// Whether a change to the settings of `key` must start it: it is installed, and is enabled or has a config hook.
pub(crate) fn needs_start_to_configure(store: &Store, key: &str) -> bool {
    store.installation(key).is_ok_and(|installation| {
        installation.hooks.iter().any(|hook| hook == "config:change")
            || store.record_of(key).is_ok_and(|record| record.enabled)
    })
}

/// Stores `changes` as the operator's settings for the plugin `key`. A null value removes its setting.
pub(crate) async fn store_settings(store: &Store, storage: &Storage, key: &str, changes: &Object) -> Result<()> {
    let dir = store.plugin(key);
    for (setting, value) in changes {
        let value = (!value.is_null()).then(|| value.clone());
        set_as_operator(&*storage.config, key, &dir, setting, value).await?;
    }
    Ok(())
}
