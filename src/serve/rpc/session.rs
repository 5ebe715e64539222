//! One client's requests, from its first to the host's shutdown.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::load_options::apply_load_options;
use super::message::{Incoming, RpcError, RpcErrorCode};
use super::methods::{self, CallRequest};
use super::params::Params;
use super::peer::{ClientReply, Peer};
use super::services::{self, ClientCapabilities};
use super::startup::{RunningHost, add_consent};
use super::{Operator, install};
use crate::error::{Error, ErrorCode, Result};
use crate::host::{Call, Host, Load};
use crate::protocol::output::{CallReport, RawOutput};
use crate::serve::budget::Reservation;
use crate::serve::call_stream::{CallEvent, CallStream};

pub(super) struct Session {
    operator: Arc<dyn Operator>,
    pub peer: Arc<Peer>,
    /// Set by the first request, because a host's services are fixed when it is built.
    capabilities: OnceLock<ClientCapabilities>,
    host: OnceCell<Result<RunningHost>>,
    pub requests: TaskTracker,
    /// The calls that are running, by their requests' ids.
    calls: Mutex<HashMap<Value, CancellationToken>>,
    /// Cancelling it rejects further requests, and cancels the running calls.
    pub ending: CancellationToken,
    /// The id of `shutdown`, which is answered last.
    shutdown_id: OnceLock<Value>,
}

impl Session {
    pub fn new(operator: Arc<dyn Operator>) -> Self {
        Self {
            operator,
            peer: Arc::default(),
            capabilities: OnceLock::new(),
            host: OnceCell::new(),
            requests: TaskTracker::new(),
            calls: Mutex::default(),
            ending: CancellationToken::new(),
            shutdown_id: OnceLock::new(),
        }
    }

    /// Never waits, so that the client's responses are read while its requests run.
    pub fn handle_message(self: &Arc<Self>, message: Incoming) {
        match message {
            Incoming::Response { id, result } => self.peer.deliver(&id, ClientReply::Done(result)),
            Incoming::Malformed { id, error } => self.peer.reject(Some(&id), error),
            Incoming::Request { id, method, params, admission } => {
                let error = match Params::for_method(&method, params) {
                    Ok(params) => self.dispatch(id.as_ref(), params, admission).err().map(RpcError::from),
                    Err(error) if error.code == ErrorCode::NotFound => {
                        Some(RpcError::new(RpcErrorCode::MethodNotFound, error))
                    }
                    Err(error) => Some(RpcError::from(error)),
                };
                if let Some(error) = error {
                    self.peer.reject(id.as_ref(), error);
                }
            }
        }
    }

    /// `cancel`, `progress` and `shutdown` complete at once, so they ignore `admission`.
    fn dispatch(
        self: &Arc<Self>,
        id: Option<&Value>,
        mut params: Params,
        admission: Result<Reservation>,
    ) -> Result<()> {
        match params.owner {
            "cancel" => {
                let call = self.calls.lock().get(&params.required::<Value>("id")?).cloned();
                call.iter().for_each(CancellationToken::cancel);
                self.peer.respond(id, Ok(call.is_some()));
            }
            "progress" => {
                self.peer.deliver(&params.required("id")?, ClientReply::Progress(params.required("progress")?));
                self.peer.respond(id, Ok(Value::Null));
            }
            _ if self.ending.is_cancelled() => {
                return Err(Error::new(ErrorCode::Cancelled, "the host is shutting down"));
            }
            "shutdown" => {
                if let Some(id) = id {
                    self.shutdown_id.get_or_init(|| id.clone());
                }
                self.ending.cancel();
            }
            "initialize" => {
                let too_late = |_| Error::new(ErrorCode::InvalidInput, "\"initialize\" can only be the first request");
                self.capabilities.set(ClientCapabilities::parse(&mut params)?).map_err(too_late)?;
                self.spawn_request(id, admission?, |session| async move {
                    Ok(session.get_host().await?.initialize_result.clone())
                });
            }
            "call" | "run" => {
                let (request, reports_progress) =
                    (CallRequest::parse(&mut params)?, params.or_default::<bool>("progress")?);
                let (reservation, cancelled, call_id) = (admission?, self.register_call(id)?, id.cloned());
                self.spawn_request(id, reservation, move |session| async move {
                    let progress_id = call_id.as_ref().filter(|_| reports_progress);
                    let report = session.run_call(request, progress_id, &cancelled).await;
                    if let Some(id) = &call_id {
                        session.calls.lock().remove(id);
                    }
                    report
                });
            }
            _ => self.spawn_request(id, admission?, |session| async move { session.call_method(params).await }),
        }
        Ok(())
    }

    fn get_capabilities(&self) -> &ClientCapabilities {
        self.capabilities.get_or_init(ClientCapabilities::default)
    }

    /// Runs `handler` in a task that keeps `reservation`, and responds to `id` with its result.
    fn spawn_request<T, F>(
        self: &Arc<Self>,
        id: Option<&Value>,
        reservation: Reservation,
        handler: impl FnOnce(Arc<Self>) -> F,
    ) where
        T: Serialize + Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        // Fixes the capabilities, so that a later `initialize` is rejected.
        self.get_capabilities();
        let (peer, id, response) = (Arc::clone(&self.peer), id.cloned(), handler(Arc::clone(self)));
        self.requests.spawn(async move {
            let result = response.await;
            drop(reservation);
            peer.respond(id.as_ref(), result);
        });
    }

    fn register_call(&self, id: Option<&Value>) -> Result<CancellationToken> {
        let cancelled = self.ending.child_token();
        let Some(id) = id else { return Ok(cancelled) };
        match self.calls.lock().entry(id.clone()) {
            Entry::Vacant(entry) => Ok(entry.insert(cancelled).clone()),
            Entry::Occupied(_) => {
                Err(Error::new(ErrorCode::InvalidInput, format!("a call with the id {id} is running")))
            }
        }
    }

    /// Runs a `call` or a `run`, and reports its progress under `progress_id` if that is given.
    async fn run_call(
        &self,
        request: CallRequest,
        progress_id: Option<&Value>,
        cancelled: &CancellationToken,
    ) -> Result<CallReport> {
        let directory = &self.get_host().await?.directory;
        let result = async {
            let call = request.prepare_call(directory).await?;
            match progress_id {
                Some(id) => self.stream_call(call, id).await,
                None => self.peer.writer.backlog.limit_result(call.into_raw().await),
            }
        };
        Ok(CallReport(tokio::select! {
            biased;
            () = cancelled.cancelled() => Err(Error::new(ErrorCode::Cancelled, "the call was cancelled")),
            result = result => result,
        }))
    }

    async fn stream_call(&self, call: Call, id: &Value) -> Result<RawOutput> {
        let mut events = CallStream::start(call, true, &self.peer.writer.backlog);
        loop {
            match events.next_event().await {
                CallEvent::Progress(progress) => {
                    self.peer.writer.queued.wait_for_capacity().await;
                    self.peer.notify("progress", &json!({ "id": id, "progress": progress }));
                }
                CallEvent::Done(result) => return result,
            }
        }
    }

    async fn call_method(&self, mut params: Params) -> Result<Value> {
        let directory = &self.get_host().await?.directory;
        let host = directory.host();
        match params.owner {
            "load" => Ok(json!(self.prepare_load(host, params)?.await?.describe())),
            "loadAll" => {
                let plugins = params.required::<Vec<Value>>("plugins")?.into_iter();
                let loads = plugins.map(|params| self.prepare_load(host, Params::for_method("load", params)?));
                let loads = loads.collect::<Result<Vec<_>>>()?;
                Ok(methods::summarize_loads(host.load_all(loads).await))
            }
            "install" | "update" | "remove" | "enable" | "disable" | "installed" => {
                let prompt = self.get_capabilities().create_consent_prompt(&self.peer);
                Box::pin(install::call_store_method(host, params, self.operator.accepts_all(), prompt)).await
            }
            "tools" => Ok(methods::list_model_tools(directory)),
            "addTool" => services::add_tool(host, &self.peer, params).map(|()| Value::Null),
            _ => methods::call_host_method(host, params).await,
        }
    }

    fn prepare_load(&self, host: &Host, mut params: Params) -> Result<Load> {
        let load = self.operator.apply(host.load(params.required::<String>("source")?))?;
        let load = add_consent(load, &*self.operator, self.get_capabilities(), &self.peer);
        apply_load_options(load, params, &self.operator.limits())
    }

    /// Starts the host on first use.
    async fn get_host(&self) -> Result<&RunningHost> {
        let start =
            || Box::pin(RunningHost::start(&self.operator, self.get_capabilities().clone(), &self.peer, &self.ending));
        let host = self.host.get_or_init(start).await.as_ref().map_err(Error::clone)?;
        host.guard_consent.clone().map(|()| host)
    }

    /// Ends the session without waiting for any response from the client.
    pub fn disconnect(&self) {
        self.peer.disconnected.cancel();
        self.ending.cancel();
    }

    /// Lets the plugins clean up, which may still need the client's services.
    pub async fn finish(&self) -> Result<()> {
        self.requests.close();
        self.requests.wait().await;
        let result = match self.host.get() {
            Some(Ok(host)) => host.shut_down().await,
            Some(Err(error)) => Err(error.clone()),
            None => Ok(()),
        };
        self.peer.respond(self.shutdown_id.get(), result.clone());
        result
    }
}
