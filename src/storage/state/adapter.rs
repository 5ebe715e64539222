//! Adapts an embedder's [`State`] to [`StateBackend`].
//!
//! That trait cannot report changes, so sessions see each other's writes only within this process.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::Value;

use super::index::StateIndex;
use super::{State, StateBackend, StateChanges, StateSession, StateWrite};
use crate::error::{Error, ErrorCode, Result};
use crate::store::files::LOCK_TIMEOUT;

pub(crate) fn adapt_state(state: impl State) -> Arc<dyn StateBackend> {
    Arc::new(StateAdapter { state: Arc::new(state), plugins: Mutex::default() })
}

struct StateAdapter {
    state: Arc<dyn State>,
    plugins: Mutex<HashMap<String, Weak<PluginState>>>,
}

/// What the sessions of one plugin share. There are several while a replaced cell drains.
struct PluginState {
    key: String,
    /// Held during each use of the `State`, which is promised one write at a time.
    lock: tokio::sync::Mutex<()>,
    /// Increases before each write.
    generation: AtomicU64,
}

impl StateBackend for StateAdapter {
    fn open(&self, plugin_key: &str, max_size: usize) -> Arc<dyn StateSession> {
        let mut plugins = self.plugins.lock();
        let plugin = plugins.get(plugin_key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let key = plugin_key.to_owned();
            Arc::new(PluginState { key, lock: tokio::sync::Mutex::default(), generation: AtomicU64::new(1) })
        });
        plugins.insert(plugin_key.to_owned(), Arc::downgrade(&plugin));
        Arc::new(AdaptedSession {
            state: Arc::clone(&self.state),
            plugin,
            index: Mutex::new(StateIndex::new(max_size)),
            generation: AtomicU64::new(0),
        })
    }
}

struct AdaptedSession {
    state: Arc<dyn State>,
    plugin: Arc<PluginState>,
    index: Mutex<StateIndex>,
    /// The plugin's generation that `index` reflects.
    generation: AtomicU64,
}

impl AdaptedSession {
    async fn lock_plugin(&self) -> Result<tokio::sync::MutexGuard<'_, ()>> {
        tokio::time::timeout(LOCK_TIMEOUT, self.plugin.lock.lock()).await.map_err(|_| {
            let message = format!("timed out after {LOCK_TIMEOUT:?} waiting for the state of \"{}\"", self.plugin.key);
            Error::new(ErrorCode::Storage, message)
        })
    }

    /// Locks the plugin's state, and brings `index` up to date.
    async fn lock_and_refresh(&self) -> Result<tokio::sync::MutexGuard<'_, ()>> {
        let guard = self.lock_plugin().await?;
        let generation = self.plugin.generation.load(Ordering::SeqCst);
        if self.generation.load(Ordering::SeqCst) != generation {
            let values = self.state.load(&self.plugin.key).await?;
            let texts: Vec<(String, String)> =
                values.into_iter().map(|(key, value)| (key, value.to_string())).collect();
            self.index.lock().apply_snapshot(texts.iter().map(|(key, json)| (key.clone(), json.as_str())).collect());
            self.generation.store(generation, Ordering::SeqCst);
        }
        Ok(guard)
    }

    async fn store_write(&self, write: &StateWrite) -> Result<()> {
        let _guard = self.lock_and_refresh().await?;
        let checked: Result<()> = self.index.lock().check_writes(std::slice::from_ref(write)).into_iter().collect();
        checked?;
        let value = write.json.as_deref().map(serde_json::from_str::<Value>).transpose();
        let value = value.map_err(|cause| Error::new(ErrorCode::InvalidInput, cause))?;
        // If `set` fails or is cancelled, its effect is unknown, so this session stays behind too and reloads.
        let generation = self.plugin.generation.fetch_add(1, Ordering::SeqCst) + 1;
        self.state.set(&self.plugin.key, &write.key, value).await?;
        self.index.lock().record_write(write);
        self.generation.store(generation, Ordering::SeqCst);
        Ok(())
    }
}

#[async_trait]
impl StateSession for AdaptedSession {
    fn is_stale(&self) -> bool {
        self.generation.load(Ordering::SeqCst) != self.plugin.generation.load(Ordering::SeqCst)
            || self.index.lock().has_changes()
    }

    async fn read_changes(&self) -> Result<StateChanges> {
        let _guard = self.lock_and_refresh().await?;
        let changes = self.index.lock().take_changes();
        Ok(changes)
    }

    async fn write(&self, writes: Vec<StateWrite>) -> Vec<Result<()>> {
        let mut results = Vec::with_capacity(writes.len());
        for write in &writes {
            results.push(self.store_write(write).await);
        }
        results
    }

    async fn close(&self) {
        let Ok(_guard) = self.lock_plugin().await else { return };
        if let Err(error) = self.state.close(&self.plugin.key).await {
            tracing::warn!("closing the state of \"{}\" failed: {error}", self.plugin.key);
        }
    }
}
