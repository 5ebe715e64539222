//! What only a test file may ask of the host: memories of its own, and the check of a request that it will answer itself.

use parking_lot::Mutex;
use url::Url;

use crate::error::{Error, ErrorCode, Result};
use crate::grants::{NetScope, Permission};
use crate::host::registry::PluginInstance;
use crate::storage::{Memory, MemoryEntry, SqliteMemory};
use crate::store::PluginDir;

/// The memories of a test file's harnesses. A plugin has none.
#[derive(Default)]
pub(super) struct TestMemories {
    all: Mutex<Vec<SqliteMemory>>,
    selected: Mutex<Option<SqliteMemory>>,
}

impl TestMemories {
    /// The one that replaces the host's.
    pub fn get_selected(&self) -> Option<SqliteMemory> {
        self.selected.lock().clone()
    }

    pub fn select(&self, index: usize) {
        *self.selected.lock() = self.all.lock().get(index).cloned();
    }

    /// Gives the new memory's index.
    pub async fn create(&self, dir: &PluginDir, entries: Vec<MemoryEntry>) -> Result<usize> {
        let memory = SqliteMemory::new(dir.root().join(format!("{}.sqlite", uuid::Uuid::new_v4())));
        if !entries.is_empty() {
            memory.put_all(entries).await?;
        }
        let mut all = self.all.lock();
        all.push(memory);
        Ok(all.len() - 1)
    }
}

pub(super) fn check_url(instance: &PluginInstance, url: &Url) -> Result<()> {
    let scope =
        NetScope::of_url(url).ok_or_else(|| Error::new(ErrorCode::InvalidInput, format!("{url} has no host")))?;
    instance.permissions.require(Permission::Net(Some(scope)))
}
