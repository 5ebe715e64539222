//! Plugins' state and settings, and the agent's memory: each a trait with a backend in the store.

mod config;
mod memory;
mod search;
pub(crate) mod settings;
mod sqlite;
mod state;

use std::sync::Arc;

pub use self::config::Config;
use self::config::FileConfig;
pub use self::memory::{Memory, MemoryEntry, MemoryOrder, MemoryQuery};
pub use self::sqlite::SqliteMemory;
use self::state::FileState;
pub use self::state::State;
pub(crate) use self::state::{StateBackend, StateChanges, StateSession, StateWrite, adapt_state};
use crate::store::Store;

/// The backends through which the host, the installer and the CLI reach stored data.
#[derive(Clone)]
pub(crate) struct Storage {
    pub state: Arc<dyn StateBackend>,
    pub config: Arc<dyn Config>,
    pub memory: Arc<dyn Memory>,
}

impl Storage {
    /// The default backends, which keep their files in `store`. Performs no I/O.
    pub fn new(store: &Store) -> Self {
        Self {
            state: Arc::new(FileState::new(store.clone())),
            config: Arc::new(FileConfig::new(store.config_file())),
            memory: Arc::new(SqliteMemory::new(store.memory_file())),
        }
    }
}
