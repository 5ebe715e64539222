//! Holds a server's first request until it has the roots that it asked for as it started.
//!
//! A client that starts a server itself answers `roots/list` long before its first call. A lazy start would send that
//! call first, and the server would run it without roots.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use serde_json::Value;
use tokio::sync::{OnceCell, watch};
use tokio::time::{Instant, sleep_until, timeout};

use super::connection::Connection;

pub(super) const ROOTS_METHOD: &str = "roots/list";
const PING_TIMEOUT: Duration = Duration::from_secs(1);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(5);
/// Servers check their roots asynchronously, and do not say when they have finished.
const VALIDATION_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Default)]
struct RequestState {
    pending_count: usize,
    last_response_time: Option<Instant>,
}

#[derive(Default)]
pub(super) struct RootsBarrier {
    /// Whether the handshake told the server that it may ask for roots.
    is_enabled: AtomicBool,
    state: watch::Sender<RequestState>,
    passed: OnceCell<()>,
}

/// A `roots/list` request, which is pending until this is dropped.
pub(super) struct PendingRootsRequest(watch::Sender<RequestState>);

impl Drop for PendingRootsRequest {
    fn drop(&mut self) {
        self.0.send_modify(|state| {
            state.pending_count -= 1;
            state.last_response_time = Some(Instant::now());
        });
    }
}

impl RootsBarrier {
    pub fn enable(&self) {
        self.is_enabled.store(true, Relaxed);
    }

    /// Call it as the request is read, so that it is in order with responses.
    pub fn track_request(&self) -> Arc<PendingRootsRequest> {
        self.state.send_modify(|state| state.pending_count += 1);
        Arc::new(PendingRootsRequest(self.state.clone()))
    }

    /// Returns at once after the first time.
    pub async fn wait_for_roots(&self, connection: &Connection) {
        if self.is_enabled.load(Relaxed) && !self.passed.initialized() {
            Box::pin(self.passed.get_or_init(|| self.synchronize(connection))).await;
        }
    }

    async fn synchronize(&self, connection: &Connection) {
        // A request that `notifications/initialized` causes precedes the response to this.
        let _ = timeout(PING_TIMEOUT, connection.request_value("ping", &Value::Null)).await;
        let mut receiver = self.state.subscribe();
        let _ = timeout(RESPONSE_TIMEOUT, receiver.wait_for(|state| state.pending_count == 0)).await.is_ok();
        let deadline = receiver.borrow().last_response_time.map(|time| time + VALIDATION_DELAY);
        if let Some(deadline) = deadline {
            sleep_until(deadline).await;
        }
    }
}
