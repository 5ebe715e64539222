//! Changing a loaded plugin: its files, its settings and its grants.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Map, Value, json};

use super::Plugin;
use super::broker::limit_storage_time;
use super::launcher::{CellLauncher, create_instance, evaluate, read_record};
use super::pipeline::HookContext;
use super::registry::PluginInstance;
use crate::error::Result;
use crate::json::Object;
use crate::storage::settings::{set_as_operator, type_value, validate_value};

/// Who changes a setting. Only a URL from the operator grants its origin.
#[derive(Clone, Copy)]
enum Author {
    Operator,
    #[cfg(feature = "serve")]
    Plugin,
}

impl Plugin {
    /// Reads its files again and replaces it, keeping its state. Running calls finish in the old
    /// version. If the new version fails to load, the old one stays.
    pub async fn reload(&self) -> Result<()> {
        let _reloading = self.entry.reloading.lock().await;
        self.replace_instance().await
    }

    async fn replace_instance(&self) -> Result<()> {
        let (services, old) = (&self.host.services, self.entry.get_instance());
        let located = old.source.locate(&services.resources.store)?;
        let instance = create_instance(services, (&old.source, &old.options), located, old.load_id).await?;
        let mcp_state = old.mcp_state.lock().clone();
        *instance.mcp_state.lock() = mcp_state;
        drop(old);
        let cell = evaluate(services, &instance, false).await?;
        instance.logger.set_name(Arc::clone(&self.entry.name));
        services.registry.check_dependencies(&instance)?;
        let (current, evaluated) = (Arc::clone(&self.entry.instance), Mutex::new(Some(cell)));
        self.entry
            .supervisor
            .replace(Arc::new(CellLauncher { services: Arc::downgrade(services), instance, current, evaluated }))
            .await
    }

    /// Stores settings, or removes those that are null. Plugins read their settings as they start, so
    /// this reloads it, and then tells it of each change. If it fails to start so, the old settings stay.
    pub async fn configure(&self, changes: Map<String, Value>) -> Result<()> {
        let described = self.entry.get_instance().get_package().manifest.settings.clone();
        let validate = |(key, value): (String, Value)| {
            validate_value(&described, &key, type_value(&described, &key, &value)).map(|value| (key, value))
        };
        let changes: Object = changes.into_iter().map(validate).collect::<Result<_>>()?;
        self.change_settings(&changes, Author::Operator).await?;
        if self.catalog().hooks.iter().any(|hook| hook == "config:change") {
            for (key, value) in changes {
                HookContext::default()
                    .notify(&self.entry, "config:change", &json!({ "key": key, "value": value }))
                    .await;
            }
        }
        Ok(())
    }

    /// Stores settings on the plugin's own behalf, so that a URL among them grants it nothing, and reloads it.
    #[cfg(feature = "serve")]
    pub(crate) async fn configure_as_itself(&self, changes: Map<String, Value>) -> Result<()> {
        self.change_settings(&changes, Author::Plugin).await
    }

    async fn change_settings(&self, changes: &Object, author: Author) -> Result<()> {
        let _reloading = self.entry.reloading.lock().await;
        let (instance, config) = (self.entry.get_instance(), &*self.host.storage().config);
        let (key, timeout, before) =
            (&instance.located.key, instance.limits.load_timeout, self.load_stored_settings(&instance).await?);
        let store_changes = async {
            for (setting, value) in changes {
                match author {
                    Author::Operator => {
                        set_as_operator(
                            config,
                            key,
                            &instance.dir,
                            setting,
                            Some(value.clone()).filter(|value| !value.is_null()),
                        )
                        .await?
                    }
                    #[cfg(feature = "serve")]
                    Author::Plugin => {
                        crate::storage::settings::set_as_plugin(config, key, &instance.dir, setting, value.clone())
                            .await?
                    }
                }
            }
            Result::<()>::Ok(())
        };
        let result = async {
            limit_storage_time(timeout, store_changes).await??;
            self.replace_instance().await
        };
        let Err(error) = result.await else { return Ok(()) };
        for setting in changes.keys() {
            limit_storage_time(timeout, config.set(key, setting, before.get(setting).cloned())).await??;
        }
        Err(error)
    }

    pub(super) async fn load_stored_settings(&self, instance: &PluginInstance) -> Result<Object> {
        limit_storage_time(instance.limits.load_timeout, self.host.storage().config.load(&instance.located.key)).await?
    }

    /// Follows what the operator has changed in the store: grants at once, and the rest by a reload. Says whether it reloaded.
    pub(crate) async fn apply_store_changes(&self) -> Result<bool> {
        let first = self.entry.get_instance();
        let needs_new_cell = self.apply_stored_grants(&first).await?;
        let _reloading = self.entry.reloading.lock().await;
        // A reload that was running may have read the store before the change.
        let instance = self.entry.get_instance();
        let needs_new_cell =
            if Arc::ptr_eq(&first, &instance) { needs_new_cell } else { self.apply_stored_grants(&instance).await? };
        let needs_reload =
            needs_new_cell || self.has_new_version(&instance) || self.have_settings_changed(&instance).await?;
        drop((first, instance));
        if needs_reload {
            self.replace_instance().await?;
        }
        Ok(needs_reload)
    }

    /// Says whether the kernel's rules for its cell are out of date.
    async fn apply_stored_grants(&self, instance: &PluginInstance) -> Result<bool> {
        let (services, before) = (&self.host.services, Arc::clone(&instance.permissions.get()));
        let record = read_record(services, &instance.located)?;
        // Settings that cannot be read must not hold up a revocation.
        let settings = match self.load_stored_settings(instance).await {
            Ok(settings) => settings,
            Err(_) => instance.known_settings.lock().await.values.clone(),
        };
        instance.permissions.apply_record(record, &settings)?;
        let after = Arc::clone(&instance.permissions.get());
        let needs_new_cell = before.differs_in_cell(&after);
        if needs_new_cell {
            instance.list_cells().iter().for_each(|cell| cell.narrow_grants(after.effective.clone()));
        }
        if before.effective != after.effective || before.resolution.withheld != after.resolution.withheld {
            services.registry.send_surroundings(instance);
            services.registry.publish_change(&self.entry.name);
        }
        Ok(needs_new_cell)
    }

    fn has_new_version(&self, instance: &PluginInstance) -> bool {
        let running = &instance.located.version;
        running.is_installed()
            && instance.source.locate(self.host.store()).is_ok_and(|located| located.version.root() != running.root())
    }

    async fn have_settings_changed(&self, instance: &PluginInstance) -> Result<bool> {
        let known = instance.known_settings.lock().await;
        let stored = self.load_stored_settings(instance).await?;
        Ok(stored
            .keys()
            .chain(known.values.keys())
            .any(|key| stored.get(key) != known.values.get(key) && !known.startup_keys.contains(key)))
    }
}
