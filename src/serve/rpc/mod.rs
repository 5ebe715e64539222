//! The whole host API as JSON-RPC 2.0, in both directions, one message to a line.
//! `docs/rpc.md` describes the protocol.

mod install;
mod load_options;
mod message;
pub(crate) mod methods;
pub(crate) mod params;
mod peer;
mod services;
mod session;
mod startup;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::task::AbortOnDropHandle;

use self::message::read_message;
use self::session::Session;
use crate::error::{Error, Result};
use crate::host::{Host, HostBuilder, Load};
use crate::limits::Limits;
use crate::serve::lines::{LineReader, RequestLimiter};

/// Bytes allowed in a line besides the largest input.
const ENVELOPE_SIZE: usize = 64 << 10;
/// How long an interrupted server waits for the client to read the last messages.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// The choices of whoever starts the server. The client's are added to them.
#[async_trait]
pub trait Operator: Send + Sync + 'static {
    /// The host, before the client's services are added.
    fn builder(&self) -> HostBuilder;

    /// The limits of each plugin that the client does not give its own.
    fn limits(&self) -> Limits;

    /// Whether plugins get their sensitive permissions without the client's consent.
    fn accepts_all(&self) -> bool;

    /// The plugins to load before the first request is served.
    async fn first_loads(&self, host: &Host) -> Result<Vec<Load>>;

    /// Whether [`Operator::first_loads`] are the store's enabled plugins. If so, a plugin that is
    /// installed or enabled later is loaded too.
    fn serves_enabled_plugins(&self) -> bool {
        false
    }

    /// Called with a description of each change to the store that the server has applied.
    fn report_change(&self, _description: &str) {}

    /// Called when one of the first loads fails. The other plugins are served.
    fn report(&self, source: &str, error: &Error);

    /// Adds grants and settings to a load that the client asked for.
    fn apply(&self, load: Load) -> Result<Load>;
}

/// Serves one client until it asks for `shutdown`, its input ends and every request is answered,
/// its output breaks, or `stop` resolves. Then the plugins clean up.
pub async fn serve(
    operator: impl Operator,
    input: impl AsyncRead + Send + Unpin + 'static,
    output: impl AsyncWrite + Send + Unpin + 'static,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let limit = operator.limits().message_size.saturating_add(ENVELOPE_SIZE);
    let session = Arc::new(Session::new(Arc::new(operator)));
    let reader = LineReader::new(input, limit);
    let _reading = AbortOnDropHandle::new(tokio::spawn(read_messages(Arc::clone(&session), reader)));
    let writing = AbortOnDropHandle::new(tokio::spawn(write_messages(Arc::clone(&session), output)));

    let mut result = Ok(());
    let finish = async {
        session.ending.cancelled().await;
        result = session.finish().await;
        session.peer.writer.closed.cancel();
        let _ = writing.await;
    };
    let interrupt = async {
        stop.await;
        session.disconnect();
        session.peer.writer.closed.cancelled().await;
        tokio::time::sleep(FLUSH_TIMEOUT).await;
    };
    tokio::select! {
        () = finish => {}
        () = interrupt => {}
    }
    result
}

async fn read_messages(session: Arc<Session>, mut reader: LineReader<impl AsyncRead + Unpin>) {
    let limiter = RequestLimiter::default();
    while let Some(message) = read_message(&mut reader, &limiter).await {
        session.handle_message(message);
        session.peer.writer.backlog.total.wait_for_capacity().await;
    }
    session.peer.disconnected.cancel();
    session.requests.close();
    session.requests.wait().await;
    session.ending.cancel();
}

async fn write_messages(session: Arc<Session>, output: impl AsyncWrite + Unpin) {
    session.peer.writer.write_to(output, || session.disconnect()).await;
}
