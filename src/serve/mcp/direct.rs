//! A fast path for the most common request. rmcp takes longer over a call than the host and the cell
//! together, so one that needs nothing of it (no progress, logs or `_meta`) is answered from here.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rmcp::model::{JsonRpcResponse, JsonRpcVersion2_0, ProtocolVersion, RequestId, ServerJsonRpcMessage};
use serde::Deserialize;
use serde_json::{Map, Value};
use tokio::task::AbortHandle;
use tokio_util::task::TaskTracker;

use super::consent::{call_server, call_with_consent};
use super::handler::Handler;
use super::results::convert_tool_result;
use crate::protocol::output::RawOutput;
use crate::serve::budget::Reservation;
use crate::serve::lines::LineWriter;

type PendingCall = BoxFuture<'static, crate::Result<RawOutput>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request<'a> {
    #[serde(rename = "jsonrpc")]
    _version: JsonRpcVersion2_0,
    id: RequestId,
    method: &'a str,
    #[serde(borrow)]
    params: Params<'a>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Params<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(default)]
    arguments: Map<String, Value>,
}

pub(super) struct DirectCalls {
    handler: Arc<Handler>,
    writer: Arc<LineWriter>,
    running: Mutex<HashMap<RequestId, AbortHandle>>,
    tasks: TaskTracker,
}

impl DirectCalls {
    pub fn new(handler: Arc<Handler>, writer: Arc<LineWriter>) -> Arc<Self> {
        Arc::new(Self { handler, writer, running: Mutex::default(), tasks: TaskTracker::new() })
    }

    /// Starts the call in `line`, and keeps `reservation` until it ends. Returns the reservation if
    /// the line is any other message, which is then left to rmcp.
    pub fn try_start(self: &Arc<Self>, line: &[u8], reservation: Reservation) -> Result<(), Reservation> {
        let Some((id, call, is_server, revision)) = self.prepare_call(line) else { return Err(reservation) };
        let (calls, key) = (Arc::clone(self), id.clone());
        let respond = async move {
            let result = convert_tool_result(calls.writer.backlog.limit_result(call.await), is_server, &revision);
            calls.running.lock().remove(&id);
            drop(reservation);
            match result {
                Ok(result) => calls.writer.send(&JsonRpcResponse { jsonrpc: JsonRpcVersion2_0, id, result }),
                Err(error) => calls.writer.send(&ServerJsonRpcMessage::error(error, Some(id))),
            }
        };
        // Locked before the spawn, so that the task cannot remove its entry before it is inserted.
        let mut running = self.running.lock();
        running.insert(key, self.tasks.spawn(respond).abort_handle());
        Ok(())
    }

    /// Returns the request's id, its call, whether that is a server's, and the client's revision.
    fn prepare_call(&self, line: &[u8]) -> Option<(RequestId, PendingCall, bool, ProtocolVersion)> {
        let (directory, caller, revision) = self.handler.get_direct_context()?;
        let Request { id, params, .. } =
            serde_json::from_slice(line).ok().filter(|request: &Request| request.method == "tools/call")?;
        let (tool, arguments) = (Arc::clone(directory.get_table().get(&params.name)?), Value::from(params.arguments));
        let is_server = tool.get_server_definition().is_some();
        let call: PendingCall = if is_server {
            let (directory, caller) = (directory.clone(), Arc::clone(caller));
            Box::pin(async move {
                let run_call = |arguments: Value| directory.prepare_call(&tool, arguments).into_raw().boxed();
                let (host, plugin) = (directory.host(), tool.plugin.as_str());
                match caller.can_elicit() {
                    true => call_with_consent(host, plugin, &caller, || run_call(arguments.clone())).await,
                    false => call_server(host, plugin, run_call(arguments)).await,
                }
            })
        } else {
            directory.prepare_call(&tool, arguments).into_raw().boxed()
        };
        Some((id, call, is_server, revision.clone()))
    }

    /// Waits until every running call has sent its response.
    pub async fn wait_until_idle(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    pub fn cancel(&self, id: &RequestId) {
        self.running.lock().remove(id).inspect(AbortHandle::abort);
    }

    pub fn cancel_all(&self) {
        self.running.lock().drain().for_each(|(_, call)| call.abort());
    }
}
