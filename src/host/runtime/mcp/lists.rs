//! Reads a server's tools, prompts, resources and templates, and reads them again when they change.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::client::McpContext;
use super::connection::{Connection, create_malformed_error, create_params};
use super::pipes::parse_bounded;
use super::router::ChangeCounts;
use crate::error::{Error, ErrorCode, Result};
use crate::host::runtime::create_timeout_error;
use crate::limits::format_size;
use crate::protocol::mcp::McpCatalog;

/// Bytes of one list, over all its pages.
const MAX_LIST_SIZE: usize = 16 << 20;
const MAX_PAGES: usize = 1000;
/// Listing resources can query a remote service, which must not hold up the tools.
const SECONDARY_LIST_TIMEOUT: Duration = Duration::from_secs(3);
/// How long after a start from a cached catalog that is verified. The first call goes before it.
const VERIFICATION_DELAY: Duration = Duration::from_millis(500);
/// The pause between two listings, for a server that keeps announcing changes.
const LISTING_INTERVAL: Duration = Duration::from_millis(20);
/// How long a result waits for the lists that its call has changed.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(1);

/// Called with each catalog that has been read, and whether it is that of a server that has just started.
pub(crate) type OnCatalog = Box<dyn Fn(McpCatalog, bool) + Send + Sync>;

pub(super) struct ListReader {
    connection: Arc<Connection>,
    on_catalog: OnCatalog,
    timeout: Duration,
    /// The changes that the published catalog reflects.
    listed_counts: watch::Sender<ChangeCounts>,
}

impl ListReader {
    pub fn new(connection: Arc<Connection>, on_catalog: OnCatalog, timeout: Duration) -> Self {
        Self { connection, on_catalog, timeout, listed_counts: watch::Sender::default() }
    }

    fn get_change_counts(&self) -> ChangeCounts {
        *self.connection.router.change_counts.borrow()
    }

    /// Fills `catalog`, and publishes it as that of a new server.
    pub async fn read_all(&self, catalog: &mut McpCatalog) -> Result<()> {
        self.read_lists(catalog, true, true).await?;
        // Some servers add tools as soon as they know the client's capabilities.
        if self.get_change_counts() != *self.listed_counts.borrow() {
            self.read_lists(catalog, false, true).await?;
        }
        Ok(())
    }

    /// Keeps `catalog` current. With `is_cached`, it has not been read from this process yet.
    pub async fn follow_changes(&self, mut catalog: McpCatalog, mut is_cached: bool) {
        let mut changes = self.connection.router.change_counts.subscribe();
        loop {
            let listed_counts = *self.listed_counts.borrow();
            let delay = if is_cached { VERIFICATION_DELAY } else { Duration::MAX };
            let has_changed = timeout(delay, changes.wait_for(|counts| *counts != listed_counts)).await.is_ok();
            if let Err(error) = self.read_lists(&mut catalog, std::mem::take(&mut is_cached), !has_changed).await
                && !matches!(error.code, ErrorCode::Cancelled | ErrorCode::Crashed)
            {
                self.connection.router.logger.warn_within_rate(format!("its tools cannot be listed: {error}"));
            }
            sleep(LISTING_INTERVAL).await;
        }
    }

    /// Waits until the catalog has the changes announced so far, so that a caller can use a tool that its call added.
    pub async fn wait_for_changes(&self) {
        let announced = self.get_change_counts();
        if announced != *self.listed_counts.borrow() {
            let is_current = |listed: &ChangeCounts| listed.iter().zip(&announced).all(|(listed, due)| listed >= due);
            let _ = timeout(CHANGE_TIMEOUT, self.listed_counts.subscribe().wait_for(is_current)).await.is_ok();
        }
    }

    /// Reads the lists that have changed, or with `includes_all` each. One that cannot be read stays as it was, which
    /// is an error only for the tools.
    async fn read_lists(&self, catalog: &mut McpCatalog, includes_all: bool, is_initial: bool) -> Result<()> {
        let (counts, listed_counts) = (self.get_change_counts(), *self.listed_counts.borrow());
        let [has_tools, has_prompts, has_resources] =
            ["tools", "prompts", "resources"].map(|name| catalog.capabilities.get(name).is_some());
        let is_due = |index: usize| includes_all || counts[index] != listed_counts[index];
        let short_timeout = SECONDARY_LIST_TIMEOUT.min(self.timeout);
        let (tools, prompts, resources, templates) = tokio::join!(
            self.read_list_if(is_due(0), "tools/list", "tools", if has_tools { self.timeout } else { short_timeout }),
            self.read_list_if(is_due(1) && has_prompts, "prompts/list", "prompts", short_timeout),
            self.read_list_if(is_due(2) && has_resources, "resources/list", "resources", short_timeout),
            self.read_list_if(
                is_due(2) && has_resources,
                "resources/templates/list",
                "resourceTemplates",
                short_timeout
            ),
        );
        let result = match &tools {
            Err(error) if has_tools || error.code == ErrorCode::Crashed => Err(error.clone()),
            _ => Ok(()),
        };
        for (list, items) in [
            (&mut catalog.tools, tools),
            (&mut catalog.prompts, prompts),
            (&mut catalog.resources, resources),
            (&mut catalog.resource_templates, templates),
        ] {
            if let Ok(Some(items)) = items {
                *list = items;
            }
        }
        catalog.tools.retain(|tool| tool["name"].is_string());
        if result.is_ok() {
            (self.on_catalog)(catalog.clone(), is_initial);
        }
        self.listed_counts.send_replace(counts);
        result
    }

    async fn read_list_if(&self, is_due: bool, method: &str, key: &str, limit: Duration) -> Result<Option<Vec<Value>>> {
        if !is_due {
            return Ok(None);
        }
        let items = timeout(limit, self.read_pages(method, key)).await;
        items.map_err(|_| create_timeout_error(&self.connection.router.logger.get_name(), &method, limit))?.map(Some)
    }

    async fn read_pages(&self, method: &str, key: &str) -> Result<Vec<Value>> {
        let (mut items, mut params, mut size) = (Vec::new(), json!({}), 0);
        for _ in 0..MAX_PAGES {
            let json = self.connection.request(method, create_params(&params), &McpContext::default()).await?;
            size += json.len();
            if size > MAX_LIST_SIZE {
                break;
            }
            let mut page: Value = parse_bounded(&json).map_err(|cause| create_malformed_error(method, cause))?;
            if let Some(Value::Array(page_items)) = page.get_mut(key) {
                items.extend(page_items.drain(..).filter(Value::is_object));
            }
            match page["nextCursor"].as_str() {
                Some(cursor) if !cursor.is_empty() && params["cursor"] != cursor => params["cursor"] = cursor.into(),
                _ => return Ok(items),
            }
        }
        let message = format!("{method} has more than {MAX_PAGES} pages or {}", format_size(MAX_LIST_SIZE));
        Err(Error::new(ErrorCode::LimitExceeded, message))
    }
}
