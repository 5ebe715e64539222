//! The services that a client supplies: each is a request to it.

use std::sync::Arc;

use async_trait::async_trait;
use serde_json::{Value, json};

use super::params::Params;
use super::peer::Peer;
use crate::error::{Error, ErrorCode, Result};
use crate::grants::Permissions;
use crate::host::{Approval, Approver, Host, HostBuilder, Policy, ToolCall};
use crate::llm::{Llm, LlmReply, LlmRequest, OnChunk};
use crate::protocol::catalog::Tool;
use crate::protocol::output::Progress;
use crate::protocol::schema;
use crate::storage::{Memory, MemoryEntry, MemoryQuery};

/// What the client declared in `initialize`.
#[derive(Clone, Default)]
pub(super) struct ClientCapabilities {
    pub events: bool,
    memory: bool,
    /// The name of its default model.
    llm: Option<String>,
    policy: bool,
    approve: bool,
    consent: bool,
}

impl ClientCapabilities {
    pub fn parse(params: &mut Params) -> Result<Self> {
        Ok(Self {
            events: params.or_default("events")?,
            memory: params.or_default("memory")?,
            llm: params.optional("llm")?,
            policy: params.or_default("policy")?,
            approve: params.or_default("approve")?,
            consent: params.or_default("consent")?,
        })
    }

    pub fn add_services(&self, mut builder: HostBuilder, peer: &Arc<Peer>) -> HostBuilder {
        let client = || Client(Arc::clone(peer));
        if self.memory {
            builder = builder.memory(client());
        }
        if let Some(model) = self.llm.clone() {
            builder = builder.llm(ClientLlm { model, peer: Arc::clone(peer) });
        }
        if self.policy {
            builder = builder.policy(client());
        }
        if self.approve { builder.approver(client()) } else { builder }
    }

    /// Creates a blocking prompt that asks the client for consent, or refuses if the client does not
    /// support that. The terminal cannot be asked, because standard input carries the protocol.
    pub fn create_consent_prompt(&self, peer: &Arc<Peer>) -> impl Fn(&str, &Permissions) -> bool + Send + Sync + use<> {
        let (can_ask, peer, runtime) = (self.consent, Arc::clone(peer), tokio::runtime::Handle::current());
        move |plugin: &str, permissions: &Permissions| {
            let deeds: Vec<String> = permissions.iter().map(|permission| permission.deed()).collect();
            let params = json!({ "plugin": plugin, "permissions": permissions, "deeds": deeds });
            can_ask && runtime.block_on(peer.request::<bool>("consent", params)).unwrap_or(false)
        }
    }
}

/// Adds a tool that the client runs.
pub(super) fn add_tool(host: &Host, peer: &Arc<Peer>, mut params: Params) -> Result<()> {
    let (name, description): (String, String) = (params.required("name")?, params.or_default("description")?);
    let input_schema = params.optional("inputSchema")?.unwrap_or_else(|| json!({}));
    let invalid = |cause| Error::new(ErrorCode::InvalidInput, format!("addTool: \"inputSchema\": {cause}"));
    schema::compile(&input_schema).map_err(invalid)?;
    let peer = Arc::clone(peer);
    host.add_tool(Tool::new(&name, description, input_schema), move |input| {
        let (peer, mut params) = (Arc::clone(&peer), json!({ "tool": name }));
        params["input"] = input;
        async move { peer.request::<Value>("tool.call", params).await }
    });
    Ok(())
}

struct Client(Arc<Peer>);

#[async_trait]
impl Memory for Client {
    async fn find(&self, query: MemoryQuery) -> Result<Vec<MemoryEntry>> {
        self.0.request("memory.find", json!(query)).await
    }

    async fn get(&self, id: &str) -> Result<Option<MemoryEntry>> {
        self.0.request("memory.get", json!({ "id": id })).await
    }

    async fn put(&self, entry: MemoryEntry) -> Result<MemoryEntry> {
        self.0.request("memory.put", json!(entry)).await
    }

    async fn delete(&self, id: &str) -> Result<bool> {
        self.0.request("memory.delete", json!({ "id": id })).await
    }
}

#[async_trait]
impl Policy for Client {
    /// Anything but `true` refuses, so a policy that breaks lets nothing through.
    async fn check(&self, call: &ToolCall) -> Result<(), String> {
        match self.0.request::<Value>("policy", json!(call)).await {
            Ok(Value::Bool(true)) => Ok(()),
            Ok(Value::String(reason)) => Err(reason),
            Ok(other) => Err(format!("its policy answered {other}")),
            Err(error) => Err(format!("its policy failed: {error}")),
        }
    }
}

#[async_trait]
impl Approver for Client {
    async fn approve(&self, request: &Approval) -> bool {
        self.0.request("approve", json!(request)).await.unwrap_or(false)
    }
}

struct ClientLlm {
    model: String,
    peer: Arc<Peer>,
}

impl ClientLlm {
    async fn request_completion(&self, request: LlmRequest, on_chunk: Option<OnChunk<'_>>) -> Result<LlmReply> {
        let model = request.model.clone().unwrap_or_else(|| self.model.clone());
        let mut params = json!(LlmRequest { model: Some(model.clone()), ..request });
        params["stream"] = on_chunk.is_some().into();
        let mut has_streamed = false;
        let forward = |progress: Progress| {
            if let (Progress::Chunk { text }, Some(on_chunk)) = (progress, on_chunk) {
                has_streamed = true;
                on_chunk(&text);
            }
        };
        let reply: LlmReply = self.peer.request_with_progress("llm.complete", params, forward).await?;
        if let Some(on_chunk) = on_chunk.filter(|_| !has_streamed) {
            on_chunk(&reply.content);
        }
        Ok(if reply.model.is_empty() { LlmReply { model, ..reply } } else { reply })
    }
}

#[async_trait]
impl Llm for ClientLlm {
    fn model(&self) -> String {
        self.model.clone()
    }

    async fn complete(&self, request: LlmRequest) -> Result<LlmReply> {
        self.request_completion(request, None).await
    }

    async fn stream(&self, request: LlmRequest, on_chunk: OnChunk<'_>) -> Result<LlmReply> {
        self.request_completion(request, Some(on_chunk)).await
    }
}
