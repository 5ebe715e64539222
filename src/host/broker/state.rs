//! Keeps a cell's mirror of its plugin's state in step with what is stored.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use tokio::time::timeout;

use crate::error::{Error, ErrorCode, Result};
use crate::host::runtime::cell::Cell;
use crate::storage::{StateChanges, StateSession, StateWrite};
use crate::transport::body::Plain;

pub(super) struct StateMirror {
    session: Arc<dyn StateSession>,
    timeout: Duration,
    /// Held from reading changes until they are sent, which keeps them in order.
    sending: tokio::sync::Mutex<()>,
    /// Changes that have been read and not yet sent no longer show in the session.
    unsent_count: AtomicUsize,
}

impl StateMirror {
    pub fn new(session: Arc<dyn StateSession>, timeout: Duration) -> Self {
        Self { session, timeout, sending: tokio::sync::Mutex::default(), unsent_count: AtomicUsize::new(0) }
    }

    pub fn is_stale(&self) -> bool {
        self.session.is_stale() || self.unsent_count.load(SeqCst) > 0
    }

    /// Sends the cell what others have changed, at first the whole state. Dropping the future could lose those changes.
    pub async fn send_changes(&self, cell: &Cell) -> Result<()> {
        self.unsent_count.fetch_add(1, SeqCst);
        let _sending = self.sending.lock().await;
        let changes = limit_storage_time(self.timeout, self.session.read_changes()).await.flatten();
        let result = changes.map(|changes: StateChanges| {
            if !changes.is_empty() {
                cell.send_notice("state", &Plain(changes));
            }
        });
        self.unsent_count.fetch_sub(1, SeqCst);
        result
    }

    /// Stores `writes` as one commit, and gives a result for each.
    pub async fn write(&self, cell: &Cell, writes: Vec<StateWrite>) -> Vec<Result<()>> {
        let count = writes.len();
        let results = limit_storage_time(self.timeout, self.session.write(writes)).await;
        // A write that lost to another process's is retried on that one's value. A failure here shows at the next call.
        if self.is_stale() {
            let _ = self.send_changes(cell).await;
        }
        results.unwrap_or_else(|error| vec![Err(error); count])
    }

    pub async fn close(&self) {
        let _ = timeout(self.timeout, self.session.close()).await;
    }
}

/// Awaits a storage backend, which may be the embedder's, for at most `limit`.
pub(crate) async fn limit_storage_time<T>(limit: Duration, operation: impl Future<Output = T>) -> Result<T> {
    timeout(limit, operation).await.map_err(|_| {
        let message = format!(
            "storage did not answer within {}, so a write may or may not be stored",
            humantime::format_duration(limit)
        );
        Error::new(ErrorCode::Timeout, message).with_help("allow more time with --timeout")
    })
}
