//! A host over HTTP: MCP, REST, server-sent events, WebSocket and the web console, on one port.
//!
//! ```no_run
//! # async fn example(host: plugcell::Host) -> plugcell::Result<()> {
//! use plugcell::serve::http::{Options, Server};
//!
//! let server = Server::bind(host, Options::default())?;
//! println!("{}", server.url());
//! server.run(async { drop(tokio::signal::ctrl_c().await) }).await
//! # }
//! ```

mod allternit;
mod batch;
mod client_stream;
mod guard;
pub(crate) mod listener;
mod metrics;
mod openapi;
mod peer_uid;
pub(super) mod response;
mod routes;
mod upload;
mod websocket;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::middleware::from_fn_with_state;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use self::guard::Guard;
use self::listener::Listener;
use self::metrics::Metrics;
use super::budget::ByteBudget;
use super::{Directory, mcp, ui};
use crate::error::{Error, ErrorCode, Result};

/// The port of Allternit's own HTTP adapter.
pub const DEFAULT_PORT: u16 = 3000;
/// The timeout for receiving a request's header, for receiving its body, and for a blocked write.
const IO_TIMEOUT: Duration = Duration::from_secs(30);
/// The timeout for a client that makes no progress while a server-wide total is at its limit.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);

/// Where a [`Server`] listens, and which clients it accepts.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    /// `127.0.0.1:3000` by default. Port 0 takes a free one.
    pub address: SocketAddr,
    /// The bearer token that every request must send. An address other than loopback needs one.
    /// Without one, only processes of the same user can connect, and no cell can.
    pub token: Option<String>,
    /// Names that the `Host` header may have, besides `localhost` and IP addresses.
    pub hosts: Vec<String>,
    /// Origins of other web pages that may call the server, such as `https://app.example.com`.
    pub origins: Vec<String>,
    /// Bytes of one request body or WebSocket message. 50 MiB.
    pub max_body: usize,
    /// How long running requests get to finish once the server is told to stop. 30 seconds.
    pub drain: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            address: (Ipv4Addr::LOCALHOST, DEFAULT_PORT).into(),
            token: None,
            hosts: Vec::new(),
            origins: Vec::new(),
            max_body: 50 << 20,
            drain: Duration::from_secs(30),
        }
    }
}

/// The state that every route shares.
struct App {
    directory: Directory,
    options: Options,
    metrics: Metrics,
    /// The inputs of running requests.
    uploads: Arc<ByteBudget>,
    /// The output that clients have not read yet.
    unsent: Arc<ByteBudget>,
    /// Cancelled when the server starts to drain.
    closing: CancellationToken,
    /// The listener does not track a connection once it is upgraded.
    websockets: TaskTracker,
}

/// A server that has bound its port, and serves requests once it is run.
pub struct Server {
    listener: Listener,
    router: Router,
    app: Arc<App>,
    /// Ends MCP's sessions when it is dropped.
    sessions: DropGuard,
}

impl Server {
    /// Binds the port for a [`Host`](crate::Host), or for a [`Directory`] of one, on the current runtime.
    pub fn bind(directory: impl Into<Directory>, mut options: Options) -> Result<Self> {
        let guard = Guard::new(&options)?;
        let listener = Listener::bind(options.address, options.token.is_none()).map_err(|cause| {
            Error::new(ErrorCode::Unavailable, format!("cannot listen on {}: {cause}", options.address))
                .with_help("name another port with --port; 0 takes a free one")
        })?;
        options.address = listener.address();
        let app = Arc::new(App {
            directory: directory.into(),
            metrics: Metrics::new(),
            uploads: ByteBudget::new(upload::MAX_TOTAL_SIZE.max(options.max_body.saturating_mul(2)), None),
            unsent: Arc::clone(&listener.unsent),
            closing: CancellationToken::new(),
            websockets: TaskTracker::new(),
            options,
        });
        let sessions = CancellationToken::new();
        let router = build_router(&app, guard, sessions.clone());
        Ok(Self { listener, router, app, sessions: sessions.drop_guard() })
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.app.options.address
    }

    /// The URL of the console, which is also the base URL of every route.
    pub fn url(&self) -> String {
        format!("http://{}", self.address())
    }

    /// Serves until `stop` resolves. Then it takes no more requests, and lets running ones finish.
    /// The host is left running.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        let Self { listener, router, app, sessions: _sessions } = self;
        let drained = async {
            listener.serve(router, app.closing.clone()).await;
            app.websockets.close();
            app.websockets.wait().await;
        };
        let deadline = async {
            stop.await;
            app.closing.cancel();
            tokio::time::sleep(app.options.drain).await;
        };
        tokio::select! {
            () = drained => Ok(()),
            () = deadline => Ok(()),
        }
    }
}

/// A request passes through the layers from the last to the first.
fn build_router(app: &Arc<App>, guard: Guard, sessions: CancellationToken) -> Router {
    let (directory, unsent) = (&app.directory, &app.unsent);
    routes::build_router()
        .with_state(Arc::clone(app))
        .merge(mcp::build_router(directory.clone(), Arc::clone(unsent), app.closing.clone(), sessions))
        .merge(ui::build_router(directory.clone(), Arc::clone(unsent)))
        .fallback(routes::reject_path)
        .layer(DefaultBodyLimit::disable())
        .layer(from_fn_with_state(Arc::clone(app), upload::buffer_body))
        .layer(from_fn_with_state(Arc::clone(app), websocket::intercept_upgrade))
        .layer(from_fn_with_state(Arc::new(guard), guard::check_request))
        .layer(from_fn_with_state(Arc::clone(app), metrics::record_request))
        .layer(from_fn_with_state(app.closing.clone(), response::end_event_streams))
        // Without this, axum applies the state to a route again for every request.
        .with_state(())
}
