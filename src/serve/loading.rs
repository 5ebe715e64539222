//! Serving while plugins are still loading.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tokio::time::timeout;

use crate::error::{ErrorCode, Result};
use crate::host::{Host, Load, LoadResult, Plugin};

/// The longest wait for a load before a lookup is repeated, or before the load counts as pending.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Starts `loads` and waits for [`Host::wait_for_startup`]. Returns the results so far, and a fused
/// stream of the results of the loads that are still pending.
pub(super) async fn start_plugins(host: &Host, loads: Vec<Load>) -> (Vec<LoadResult>, BoxStream<'static, LoadResult>) {
    let (mut finished, mut pending) = (Vec::new(), host.start_loading(loads).fuse().boxed());
    host.wait_for_startup().await;
    while let Ok(Some(result)) = timeout(POLL_INTERVAL, pending.next()).await {
        finished.push(result);
    }
    (finished, pending)
}

/// Calls `look_up` again for as long as it fails with `NotFound` and a plugin is loading.
pub(super) async fn retry_while_loading<T>(host: &Host, look_up: impl Fn() -> Result<T>) -> Result<T> {
    let mut is_loading = true;
    loop {
        match look_up() {
            Err(error) if is_loading && error.code == ErrorCode::NotFound => {}
            result => return result,
        }
        // The timeout covers a load that finished between the lookup and the start of the wait.
        is_loading = Box::pin(timeout(POLL_INTERVAL, host.wait_for_load())).await.unwrap_or(true);
    }
}

/// Returns the plugin `name`, and waits for it if it may still be loading.
pub(super) async fn find_plugin(host: &Host, name: &str) -> Result<Plugin> {
    retry_while_loading(host, || host.plugin(name)).await
}
