//! Grants what an MCP server was denied, while it stays loaded.

use tokio::time::Instant;

use super::Plugin;
use super::telemetry::Remedy;
use crate::error::Result;
use crate::grants::Permissions;
use crate::store::files::run_blocking;
use crate::store::record::Record;

impl Plugin {
    /// Whether this version of an MCP server has been denied an access that a grant could allow.
    pub(crate) fn has_grantable_denial(&self) -> bool {
        self.entry.get_instance().logger.denials.lock().has_grantable_denial()
    }

    /// The denials since `start` that probably caused the failure `message` of an MCP server, with their grants.
    pub(crate) fn find_remedy(&self, message: &str, start: Instant) -> Option<Remedy> {
        self.entry.get_instance().logger.find_remedy(message, start)
    }

    /// Whether a user has declined all of `grants` since the plugin was last loaded.
    pub(crate) fn was_declined(&self, grants: &Permissions) -> bool {
        self.entry.get_instance().logger.denials.lock().was_declined(grants)
    }

    /// Remembers that a user declined `grants`.
    pub(crate) fn record_declined(&self, grants: &Permissions) {
        self.entry.get_instance().logger.denials.lock().record_declined(grants);
    }

    /// Stores `grants` as `plugcell permissions --grant` does, and replaces the plugin's cell.
    pub(crate) async fn add_grants(&self, grants: Permissions) -> Result<()> {
        let path = self.entry.get_instance().dir.record();
        run_blocking(move || Record::update(&path, |record| record.granted.extend(grants))).await?;
        self.apply_store_changes().await.map(drop)
    }
}
