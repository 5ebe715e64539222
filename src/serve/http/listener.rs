//! Accepts connections, limits their number, and rejects those of other users.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::Router;
use axum::http::{Request, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::future::{self, Either};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::sys::resource::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::IO_TIMEOUT;
use super::client_stream::ClientStream;
use super::peer_uid::find_peer_uid;
use super::response::HttpError;
use crate::net::OwnerOnlyMarker;
use crate::serve::budget::{ByteBudget, create_overload_error};

/// Connections that may wait to be accepted.
const LISTEN_BACKLOG: u32 = 4096;
const MAX_CONNECTIONS: usize = 4096;
const MAX_HEADER_SIZE: usize = 64 << 10;
/// Bytes of output that may be queued for all clients together.
const MAX_UNSENT_SIZE: usize = 256 << 20;
/// How long a connection that is told to close may take to complete its first request header.
const FIRST_REQUEST_GRACE_PERIOD: Duration = Duration::from_millis(100);
/// How long the listener waits for a connection to close when it has no slot or no file descriptor.
const ACCEPT_DELAY: Duration = Duration::from_millis(250);

/// A bound TCP port that serves HTTP/1.
pub(crate) struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    /// Present if only this process's user may connect. It keeps cells from connecting.
    owner_only: Option<OwnerOnlyMarker>,
    /// The output that clients have not read yet.
    pub(super) unsent: Arc<ByteBudget>,
}

impl Listener {
    /// Binds `address`. If `is_owner_only` is true, it must be a loopback address.
    pub fn bind(address: SocketAddr, is_owner_only: bool) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let address = socket.local_addr()?;
        // Acquired before `listen`, so that no cell can connect first.
        let owner_only = is_owner_only.then(|| OwnerOnlyMarker::acquire(address)).transpose()?;
        let unsent = ByteBudget::new(MAX_UNSENT_SIZE, None);
        Ok(Self { socket: socket.listen(LISTEN_BACKLOG)?, address, owner_only, unsent })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves `router` until `closing` is cancelled and the running requests have finished.
    /// Dropping the future closes every connection that has not been upgraded.
    pub async fn serve(self, router: Router, closing: CancellationToken) {
        let mut connections = JoinSet::new();
        closing.run_until_cancelled(self.accept_connections(router, &closing, &mut connections)).await;
        drop(self);
        while connections.join_next().await.is_some() {}
    }

    async fn accept_connections(&self, router: Router, closing: &CancellationToken, connections: &mut JoinSet<()>) {
        let max_connections = get_max_connections();
        let (slots, mut close_idle) = (Arc::new(Semaphore::new(max_connections)), closing.child_token());
        loop {
            let (stream, peer) = match self.socket.accept().await {
                Ok(accepted) => accepted,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(_) => {
                    sleep(ACCEPT_DELAY).await;
                    continue;
                }
            };
            while connections.try_join_next().is_some() {}
            if slots.available_permits() == 0 {
                std::mem::replace(&mut close_idle, closing.child_token()).cancel();
            }
            let permit = timeout(ACCEPT_DELAY, Arc::clone(&slots).acquire_owned()).await.ok().and_then(Result::ok);
            let rejection = if permit.is_some() {
                self.check_owner(&stream, peer).err()
            } else {
                let error =
                    create_overload_error(format!("the server is at its limit of {max_connections} connections"));
                Some(HttpError::from(error))
            };
            let stream = ClientStream::new(stream, Arc::clone(&self.unsent), permit);
            connections.spawn(serve_connection(stream, router.clone(), rejection, close_idle.clone()));
        }
    }

    fn check_owner(&self, stream: &TcpStream, peer: SocketAddr) -> Result<(), HttpError> {
        if self.owner_only.is_none() {
            return Ok(());
        }
        let own_uid = nix::unistd::geteuid().as_raw();
        let cause = match stream.local_addr().and_then(|local| find_peer_uid(peer, local)) {
            Ok(Some(uid)) if uid == own_uid => return Ok(()),
            Ok(Some(uid)) => format!("this connection is from uid {uid}"),
            Ok(None) => "no local process owns this connection".to_owned(),
            Err(error) => format!("the kernel did not report this connection's owner: {error}"),
        };
        let message = format!("without a token, only the server's own user may connect, and {cause}");
        Err(HttpError::new(StatusCode::FORBIDDEN, message)
            .with_help("connect as that user, or start the server with PLUGCELL_TOKEN and send that token"))
    }
}

/// Leaves a quarter of the process's file descriptors to cells and files.
fn get_max_connections() -> usize {
    let descriptor_limit = getrlimit(Resource::RLIMIT_NOFILE).ok().and_then(|(soft, _)| usize::try_from(soft).ok());
    descriptor_limit.map_or(MAX_CONNECTIONS, |limit| MAX_CONNECTIONS.min(limit / 4 * 3))
}

/// Serves the requests on `stream`, or answers the first with `rejection`. Once `close_idle` is
/// cancelled, the connection closes as soon as no request is running on it.
async fn serve_connection(
    stream: ClientStream,
    router: Router,
    rejection: Option<HttpError>,
    close_idle: CancellationToken,
) {
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IO_TIMEOUT).max_header_size(MAX_HEADER_SIZE);
    builder.keep_alive(rejection.is_none());

    let has_request = Arc::new(AtomicBool::new(false));
    let service = service_fn({
        let (has_request, read_counter) = (Arc::clone(&has_request), stream.read_counter.clone());
        let router = TowerToHyperService::new(router);
        move |mut request: Request<Incoming>| {
            has_request.store(true, Relaxed);
            request.extensions_mut().insert(read_counter.clone());
            match &rejection {
                Some(error) => Either::Left(future::ok::<Response, Infallible>(error.clone().into_response())),
                None => Either::Right(router.call(request)),
            }
        }
    });
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
    tokio::select! {
        _ = connection.as_mut() => return,
        () = close_idle.cancelled() => {}
    }
    // hyper's graceful shutdown would wait for the rest of an incomplete first header.
    if !has_request.load(Relaxed) {
        let has_closed = timeout(FIRST_REQUEST_GRACE_PERIOD, connection.as_mut()).await.is_ok();
        if has_closed || !has_request.load(Relaxed) {
            return;
        }
    }
    connection.as_mut().graceful_shutdown();
    let _ = connection.await;
}
