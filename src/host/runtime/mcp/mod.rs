//! An MCP server as a [`PluginRuntime`]: a cell that runs it as the main module, and a client on its standard streams.

mod client;
mod connection;
mod lists;
mod pipes;
mod requests;
mod roots;
mod router;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

pub use self::client::McpClient;
pub(crate) use self::client::{ClientSlot, ClientState, McpContext};
use self::connection::{Connection, create_notification};
use self::lists::{ListReader, OnCatalog};
use self::requests::{Requests, create_immediate_reply};
use self::router::Router;
use super::cell::Cell;
use super::{CancelReason, OnProgress, PendingReply, PluginRuntime, add_timeout, create_timeout_error};
use crate::error::{Error, ErrorCode, Result};
use crate::host::telemetry::PluginLogger;
use crate::protocol::MAIN_METHOD;
use crate::protocol::mcp::McpCatalog;
use crate::transport::body::Body;
use crate::transport::frame::Frame;

/// How long a server has to exit once its standard input is closed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct ServerConfig {
    pub logger: Arc<PluginLogger>,
    pub host_client: Arc<ClientSlot>,
    /// The client's, for the handshake.
    pub capabilities: Value,
    pub client_state: Arc<Mutex<ClientState>>,
    /// The catalog of an earlier process, which spares this one the listing before its first call.
    pub known_catalog: Option<Arc<McpCatalog>>,
    pub on_catalog: OnCatalog,
    /// How long it runs without a request: before the first, and after one.
    pub unused_timeout: Option<Duration>,
    pub idle_timeout: Option<Duration>,
}

pub(crate) struct McpServer {
    cell: Arc<Cell>,
    connection: Arc<Connection>,
    lists: Arc<ListReader>,
    requests: Arc<Requests>,
    capabilities: Value,
    known_catalog: Option<Arc<McpCatalog>>,
    unused_timeout: Option<Duration>,
    idle_timeout: Option<Duration>,
    has_started: AtomicBool,
}

impl McpServer {
    /// Connects to `cell`, whose entry has been prepared. No code of the server's runs before its activation.
    pub fn new(cell: Arc<Cell>, config: ServerConfig) -> Result<Self> {
        let create_error = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorCode::Unavailable, format!("cannot connect to the server: {cause}"))
        };
        let pipes = cell.take_stdio().ok_or_else(|| create_error(&"its cell has no pipes"))?;
        let router = Arc::new(Router::new(config.logger, config.host_client));
        let connection = Connection::open(Arc::clone(&cell), pipes, router, config.client_state);
        let connection = Arc::new(connection.map_err(|cause| create_error(&cause))?);
        let lists = Arc::new(ListReader::new(Arc::clone(&connection), config.on_catalog, cell.limits.load_timeout));
        Ok(Self {
            requests: Arc::new(Requests::new(Arc::clone(&connection), Arc::clone(&lists), cell.limits.message_size)),
            cell,
            connection,
            lists,
            capabilities: config.capabilities,
            known_catalog: config.known_catalog,
            unused_timeout: config.unused_timeout,
            idle_timeout: config.idle_timeout,
            has_started: AtomicBool::new(false),
        })
    }

    async fn start(&self) -> Result<()> {
        self.cell.send_notice(MAIN_METHOD, &Value::Null);
        let mut catalog = self.shake_hands().await?;
        let known = self
            .known_catalog
            .as_deref()
            .filter(|known| (&known.server_info, &known.capabilities) == (&catalog.server_info, &catalog.capabilities));
        match known {
            Some(known) => catalog = McpCatalog { instructions: catalog.instructions, ..known.clone() },
            None => self.lists.read_all(&mut catalog).await?,
        }
        let _ = timeout(self.cell.limits.hook_timeout, self.restore_client_state()).await;
        self.requests.mark_started();
        let (lists, cell, is_cached) = (Arc::clone(&self.lists), Arc::clone(&self.cell), known.is_some());
        tokio::spawn(async move {
            tokio::select! {
                () = lists.follow_changes(catalog, is_cached) => {}
                _ = cell.wait() => {}
            }
        });
        Ok(())
    }

    /// The time that the server's downloads take does not count against its load timeout.
    async fn shake_hands(&self) -> Result<McpCatalog> {
        let load_timeout = self.cell.limits.load_timeout;
        let (mut handshake, mut remaining) =
            (Box::pin(self.connection.shake_hands(self.capabilities.clone())), load_timeout);
        while !remaining.is_zero() {
            if let Ok(result) = timeout(remaining, &mut handshake).await {
                return result;
            }
            remaining = std::mem::take(&mut *self.cell.download_time.lock().await);
        }
        let error = create_timeout_error(&self.connection.router.logger.get_name(), &"the MCP handshake", load_timeout);
        Err(error.with_help("it may need an argument that selects stdio; or allow more time with --load-timeout"))
    }

    async fn restore_client_state(&self) {
        if self.connection.is_stateless() {
            return self.requests.listen_for_changes();
        }
        let ClientState { log_level, subscriptions } = self.connection.client_state.lock().clone();
        if let Some(level) = log_level {
            let _ = self.connection.request_value("logging/setLevel", &json!({ "level": level })).await;
        }
        for uri in subscriptions {
            let _ = self.connection.request_value("resources/subscribe", &json!({ "uri": uri })).await;
        }
    }

    /// Adds what the server last wrote to standard error, which is where it says why it cannot start.
    async fn explain_failed_start(&self, error: Error, start: Instant) -> Error {
        self.cell.unload();
        self.cell.wait().await;
        let code = match error.code {
            code @ (ErrorCode::Timeout | ErrorCode::OutOfMemory | ErrorCode::LimitExceeded | ErrorCode::Cancelled) => {
                code
            }
            _ => ErrorCode::LoadFailed,
        };
        let logger = &self.connection.router.logger;
        let mut message = match error.code {
            ErrorCode::Crashed => format!("{error} as it started"),
            _ if code == ErrorCode::LoadFailed => format!("plugin \"{}\" did not start: {error}", logger.get_name()),
            _ => error.to_string(),
        };
        if let Some(output) = self.cell.get_last_output() {
            message = format!("{message}; its stderr ends with:\n{output}");
        }
        let mut failure = Error::new(ErrorCode::PluginError, message).into_failure();
        failure.help.clone_from(&error.help);
        logger.explain_error(failure.into(), start).with_code(code)
    }
}

#[async_trait]
impl PluginRuntime for McpServer {
    async fn activate(&self) -> Result<()> {
        if self.has_started.swap(true, Relaxed) {
            return Err(Error::new(ErrorCode::Unavailable, "an MCP server that has been stopped needs a new process"));
        }
        let start = Instant::now();
        match self.start().await {
            Ok(()) => Ok(()),
            Err(error) => Err(self.explain_failed_start(error, start).await),
        }
    }

    async fn deactivate(&self) {
        self.cell.expect_exit();
        self.connection.close_stdin();
        if timeout(EXIT_TIMEOUT, self.cell.wait()).await.is_err() {
            self.cell.unload();
        }
    }

    /// A server has no lifecycle hooks. The supervisor's probe is answered here too, because a server that is only
    /// busy must keep its state: [`Self::cancel`] tests whether it responds.
    fn enqueue(&self, method: &str, _: &dyn Body, _: Option<OnProgress>) -> Result<PendingReply> {
        match method {
            "ping" | "lifecycle" => Ok(create_immediate_reply()),
            _ => Err(Error::new(ErrorCode::NotFound, format!("an MCP server does not take the request \"{method}\""))),
        }
    }

    fn enqueue_mcp(
        &self,
        method: &str,
        body: &dyn Body,
        on_progress: Option<OnProgress>,
        context: McpContext,
    ) -> Result<PendingReply> {
        self.requests.start(method, body, on_progress, context)
    }

    fn notify_mcp(&self, method: &str, params: Value) {
        self.connection.post(create_notification(method, params));
    }

    fn flush(&self, pending: &mut PendingReply, _: bool) -> Option<Frame> {
        pending.try_take()
    }

    fn cancel(&self, id: u32, _: CancelReason) {
        self.requests.cancel(id);
    }

    fn stop(&self, cause: Error) {
        self.cell.stop(cause);
    }

    async fn wait(&self) -> Error {
        self.cell.wait().await
    }

    fn is_alive(&self) -> bool {
        self.cell.is_alive()
    }

    fn get_pid(&self) -> Option<i32> {
        self.cell.get_pid()
    }

    fn get_busy_time(&self) -> Duration {
        self.cell.get_busy_time()
    }

    fn get_idle_deadline(&self) -> Option<Instant> {
        let (has_been_used, mut idle_since) = self.requests.get_usage();
        let timeout = if has_been_used { self.idle_timeout } else { self.unused_timeout }?;
        // A subscriber is waiting for notifications.
        if !self.connection.client_state.lock().subscriptions.is_empty() {
            idle_since = Instant::now();
        }
        Some(add_timeout(idle_since, timeout))
    }
}
