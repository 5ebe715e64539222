//! One request that runs a plugin's code, with the client that made it.

use std::sync::Arc;

use rmcp::model::ProtocolVersion;
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer};
use serde_json::{Map, Value};
use uuid::Uuid;

use super::caller::{Caller, Channel};
use super::exchange::{EventSender, Exchange, Outcome, Resumption};
use super::revisions::downgrade_result;
use super::router::ClientRouter;
use super::servers::{Forward, select_forwarded_meta};
use super::session::Session;
use super::to_protocol_error;
use crate::error::Result;
use crate::host::Call;
use crate::protocol::output::RawOutput;
use crate::serve::call_stream::Backlog;

pub(super) struct Request<'a> {
    pub router: &'a ClientRouter,
    pub session: &'a Arc<Session>,
    pub backlog: &'a Backlog,
    pub context: &'a RequestContext<RoleServer>,
}

/// What connects a [`Call`] to the client of a request.
pub(super) struct CallBinding {
    pub caller: Arc<Caller>,
    /// `None` if the request has no progress token.
    progress: Option<EventSender>,
    meta: Map<String, Value>,
    /// Keeps one client from receiving the requests that another's call causes. `None` for an exclusive client.
    session_id: Option<String>,
}

impl CallBinding {
    pub fn bind_call(&self, mut call: Call, is_server: bool) -> Call {
        if let Some(events) = self.progress.clone() {
            call = call.on_progress(move |progress| events.send_progress(progress));
        }
        if !is_server {
            return call;
        }
        call = call.mcp_client(Arc::<Caller>::clone(&self.caller)).mcp_meta(self.meta.clone());
        self.session_id.iter().fold(call, |call, id| call.session(id.as_str()))
    }
}

impl Request<'_> {
    pub fn get_revision(&self) -> ProtocolVersion {
        self.context.protocol_version().unwrap_or_default()
    }

    /// Starts the future that `create_work` returns. `subject` identifies the request if it is repeated.
    pub fn start_exchange<F: Future<Output = Result<RawOutput>> + Send + 'static>(
        &self,
        subject: String,
        create_work: impl FnOnce(CallBinding) -> F,
    ) -> Exchange {
        let Self { router, session, context, .. } = *self;
        let has_handshake = self.get_revision().has_initialize();
        Exchange::start(subject, self.backlog, |events, sender| {
            let channel = match has_handshake {
                true => Channel::Session {
                    session: Arc::clone(session),
                    peer: context.peer.clone(),
                    request_id: Some(context.id.clone()),
                },
                false => Channel::Results { sender, log_level: context.meta.log_level() },
            };
            let capabilities = context.client_capabilities().unwrap_or_default();
            create_work(CallBinding {
                progress: context.meta.get_progress_token().map(|_| events.clone()),
                caller: Arc::new(Caller { capabilities, channel, events: Some(events) }),
                meta: select_forwarded_meta(&context.meta),
                session_id: (!router.is_exclusive).then(|| session.id.get_or_init(Uuid::new_v4).to_string()),
            })
        })
    }

    /// Sends `forward` to its server, and returns the JSON text of the result.
    pub async fn forward(&self, forward: Forward, resumption: Resumption) -> Result<Outcome<String>, ErrorData> {
        let Forward { plugin, method, params } = forward;
        let subject = format!("{method} {} {} {}", plugin.name(), params["name"], params["uri"]);
        let exchange = match self.router.suspended.resume(&subject, resumption)? {
            Some(exchange) => exchange,
            None => self.start_exchange(subject, |binding| {
                binding.bind_call(plugin.request_mcp(&*method, params), true).into_raw()
            }),
        };
        Ok(match exchange.run(self.router, self.context).await? {
            Outcome::InputRequired(result) => Outcome::InputRequired(result),
            Outcome::Done(result) => {
                let json = String::from(Box::<str>::from(result.map_err(to_protocol_error)?.value));
                Outcome::Done(downgrade_result(&json, &self.get_revision()).unwrap_or(json))
            }
        })
    }

    /// Forwards a request whose result cannot be `input_required`.
    pub async fn forward_without_input(&self, forward: Forward) -> Result<String, ErrorData> {
        let Forward { plugin, method, params } = forward;
        let call = plugin.request_mcp(&*method, params).mcp_meta(select_forwarded_meta(&self.context.meta));
        let output = self.backlog.limit_result(call.into_raw().await).map_err(to_protocol_error)?;
        Ok(Box::<str>::from(output.value).into())
    }
}
