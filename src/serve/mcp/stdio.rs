//! One client on standard input and output.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rmcp::service::{RunningService, ServerInitializeError};
use rmcp::{RoleServer, ServiceExt};
use tokio::sync::SetOnce;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use url::Url;

use super::direct::DirectCalls;
use super::handler::Handler;
use super::router::ClientRouter;
use super::transport::LineTransport;
use crate::error::{Error, ErrorCode, Result};
use crate::host::Host;
use crate::serve::lines::{LineReader, LineWriter, RequestLimiter};
use crate::serve::{Directory, stdio};

/// How long a client gets to name its roots.
const ROOTS_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a client that has closed its end gets to read the last messages.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// `None` if the client left before it asked for anything.
type Session = Result<Option<RunningService<RoleServer, Arc<Handler>>>>;

/// The MCP client that started this process. The handshake needs no host, so it goes on while the
/// host starts, and can tell which workspace to start it with.
pub struct Stdio {
    directory: Arc<SetOnce<Directory>>,
    handler: Arc<Handler>,
    closing: CancellationToken,
    direct_calls: Arc<DirectCalls>,
    handshake: JoinHandle<Session>,
    session: Option<Session>,
    writer: Arc<LineWriter>,
    writer_task: JoinHandle<()>,
}

impl Stdio {
    /// Starts to read messages of up to `max_message` bytes. Requests for tools wait for [`Stdio::serve`].
    pub fn accept(max_message: usize) -> Self {
        let client = Self::accept_deferred(max_message);
        client.handler.handshake_released.cancel();
        client
    }

    /// Like [`Stdio::accept`], but answers the handshake only in [`Stdio::serve`], so that it has the capabilities
    /// and instructions of the host's MCP servers. Call [`Stdio::connect`] before loading those.
    pub fn accept_deferred(max_message: usize) -> Self {
        let (directory, closing) = (Arc::new(SetOnce::new()), CancellationToken::new());
        let ((input, output), writer) = (stdio::open(), Arc::new(LineWriter::default()));
        let (router, session) = (ClientRouter::new(true), super::session::Session::with_writer(Arc::clone(&writer)));
        let backlog = writer.backlog.clone();
        let handler = Arc::new(Handler::new(Arc::clone(&directory), router, session, backlog, closing.clone()));
        handler.router.add_session(&handler.session);
        let direct_calls = DirectCalls::new(Arc::clone(&handler), Arc::clone(&writer));
        let transport = LineTransport {
            reader: LineReader::new(input, max_message),
            writer: Arc::clone(&writer),
            limiter: RequestLimiter::default(),
            direct_calls: Arc::clone(&direct_calls),
            handler: Arc::clone(&handler),
            closing: closing.clone(),
            queued_messages: Default::default(),
            batches: Vec::new(),
        };
        let writer_task = tokio::spawn({
            let writer = Arc::clone(&writer);
            async move { writer.write_to(output, || {}).await }
        });
        let service = Arc::clone(&handler);
        let handshake = tokio::spawn(async move {
            match service.serve(transport).await {
                Ok(running) => Ok(Some(running)),
                Err(ServerInitializeError::ConnectionClosed(_)) => Ok(None),
                Err(ServerInitializeError::ExpectedInitializeRequest(_)) => {
                    Err(Error::new(ErrorCode::InvalidInput, "the MCP client sent a response before any request"))
                }
                Err(cause) => Err(Error::new(ErrorCode::InvalidInput, format!("the MCP handshake failed: {cause}"))),
            }
        });
        Self { directory, handler, closing, direct_calls, handshake, session: None, writer, writer_task }
    }

    async fn take_session(&mut self) -> Session {
        match self.session.take() {
            Some(session) => session,
            None => (&mut self.handshake).await.map_err(|cause| Error::new(ErrorCode::Unavailable, cause))?,
        }
    }

    /// Returns when the client has sent its first request, or has closed its end.
    async fn wait_for_profile(&self) {
        self.closing.run_until_cancelled(self.handler.router.has_profile.wait()).await;
    }

    /// Waits for the client's first request, and makes it the client of the MCP servers that `host` starts from then on.
    pub async fn connect(&self, host: &Host) {
        self.wait_for_profile().await;
        host.set_mcp_client(Arc::<ClientRouter>::clone(&self.handler.router));
    }

    /// Waits for the handshake, and gives the first of the client's roots that is a directory.
    /// Clients of 2026-07-28 cannot be asked. A deferred handshake is answered now if the client can be.
    pub async fn root(&mut self) -> Option<PathBuf> {
        self.wait_for_profile().await;
        self.handler
            .router
            .get_profile()
            .filter(|client| client.has_handshake && client.capabilities.roots.is_some())?;
        self.handler.handshake_released.cancel();
        let session = self.take_session().await;
        let running = self.session.insert(session).as_ref().ok()?.as_ref()?;
        let ask = async {
            running.service().session.peer.wait().await;
            running.peer().list_roots().await
        };
        let roots = timeout(ROOTS_TIMEOUT, ask).await.ok()?.ok()?.roots;
        roots.iter().filter_map(|root| Url::parse(&root.uri).ok()?.to_file_path().ok()).find(|path| path.is_dir())
    }

    /// Serves a [`Host`](crate::Host), or a [`Directory`] of one, until the client closes its end.
    /// Calls that are running then get five seconds to finish.
    pub async fn serve(mut self, directory: impl Into<Directory>) -> Result<()> {
        let directory: Directory = directory.into();
        directory.host().set_mcp_client(Arc::<ClientRouter>::clone(&self.handler.router));
        let _ = self.directory.set(directory);
        let session = self.take_session().await;
        let result = match session {
            Ok(Some(running)) => {
                running.waiting().await.map(drop).map_err(|cause| Error::new(ErrorCode::Unavailable, cause))
            }
            ended => ended.map(drop),
        };
        // A client that has gone is not an error.
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        let _ = timeout_at(deadline, self.direct_calls.wait_until_idle()).await;
        self.direct_calls.cancel_all();
        self.writer.closed.cancel();
        let _ = timeout_at(deadline, self.writer_task).await;
        result
    }
}
