//! One call of a tool or a command, about to be made.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::pipeline::{CallOptions, CallResult, Input, Parsed, Pipeline, Target};
use super::registry::PluginEntry;
use super::{Host, McpClient};
use crate::error::Result;
use crate::protocol::output::{Output, Progress, RawOutput};

pub(super) enum Work {
    Tool(Arc<PluginEntry>, Result<Input<'static>>),
    /// A tool of the plugin with this name, which may still be loading.
    NamedTool(String, Input<'static>),
    Command(Arc<PluginEntry>, Vec<String>),
    /// An MCP request other than a tool call, with its parameters.
    McpRequest(Arc<PluginEntry>, Value),
}

/// A call about to be made. Awaiting it makes the call, and dropping that future cancels it: the
/// plugin's `abortSignal` fires. If the call goes on regardless, its cell is replaced at its
/// deadline, or as soon as it stops responding. Other calls in that cell still finish.
#[must_use = "nothing is called until this is awaited"]
pub struct Call {
    host: Host,
    name: String,
    work: Work,
    options: CallOptions,
}

impl Call {
    pub(super) fn new(host: Host, name: String, work: Work) -> Self {
        Self { host, name, work, options: CallOptions::default() }
    }

    /// Uses this deadline instead of the plugin's.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// Says which of the agent's sessions the call belongs to.
    pub fn session(mut self, id: impl Into<String>) -> Self {
        self.options.session = Some(id.into());
        self
    }

    /// Receives the call's progress, in order and before its result. It should not block.
    pub fn on_progress(mut self, receive: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.options.on_progress = Some(Arc::new(receive));
        self
    }

    /// Says who answers an MCP server's requests, and receives its log messages, during the call.
    pub fn mcp_client(mut self, client: Arc<dyn McpClient>) -> Self {
        self.options.mcp_client = Some(client);
        self
    }

    /// Sets the `_meta` of the request to an MCP server, apart from its progress token.
    pub fn mcp_meta(mut self, meta: Map<String, Value>) -> Self {
        self.options.mcp_meta = meta;
        self
    }

    /// Makes the call, and reads what the plugin returned as a `T`. For a large result this is
    /// quicker than a [`Value`]. With `Box<RawValue>`, the result stays JSON text.
    pub async fn parse<T: DeserializeOwned + Send>(self) -> Result<T> {
        self.run().await.map(|Parsed(value)| value)
    }

    /// Makes the call, and leaves its value as JSON text.
    pub(crate) async fn into_raw(self) -> Result<RawOutput> {
        self.run().await
    }

    async fn run<R: CallResult>(self) -> Result<R> {
        let Self { host, name, work, mut options } = self;
        let pipeline = &host.services.pipeline;
        let (target, input) = match work {
            Work::Tool(entry, input) => (Target::Plugin(entry), input?),
            Work::NamedTool(plugin, input) => (pipeline.find_target(&plugin, &mut options).await?, input),
            Work::McpRequest(entry, params) => {
                return Box::pin(Pipeline::request_mcp(&entry, &name, params, options)).await;
            }
            Work::Command(entry, argv) => return Box::pin(Pipeline::run_command(&entry, &name, argv, options)).await,
        };
        pipeline.call_tool(target, name, input, options).await
    }
}

impl IntoFuture for Call {
    type Output = Result<Output>;
    type IntoFuture = BoxFuture<'static, Result<Output>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}
