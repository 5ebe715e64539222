//! The language model that plugins may use.

mod openai;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub use self::openai::OpenAi;
use crate::error::Result;

/// One turn of a conversation.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct LlmMessage {
    /// `user`, `assistant` or `system`.
    pub role: String,
    /// What was said.
    pub content: String,
}

/// What a plugin asks of the model. What it leaves out is the service's to choose.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS), ts(optional_fields))]
#[serde(default, rename_all = "camelCase")]
pub struct LlmRequest {
    /// The conversation so far.
    pub messages: Vec<LlmMessage>,
    /// A plugin's provider, by name, to use instead of the host's own service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider: Option<String>,
    /// Which model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The system prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub system: Option<String>,
    /// The longest reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<u32>,
    /// The sampling temperature.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f64>,
    /// The nucleus of sampling.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_p: Option<f64>,
    /// Texts that end the reply.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(test, ts(as = "Option<Vec<String>>"))]
    pub stop: Vec<String>,
}

/// The model's whole answer.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS), ts(optional_fields))]
#[serde(default, rename_all = "camelCase")]
pub struct LlmReply {
    /// Its text.
    pub content: String,
    /// The model that gave it.
    pub model: String,
    /// Tokens read, where known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_in: Option<u64>,
    /// Tokens written, where known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_out: Option<u64>,
}

/// Receives each piece of a reply as it is written.
pub type OnChunk<'a> = &'a (dyn for<'text> Fn(&'text str) + Send + Sync);

/// A language model. There is no default; [`OpenAi`] is ready to use.
#[async_trait]
pub trait Llm: Send + Sync + 'static {
    /// The model that answers when a request names none.
    fn model(&self) -> String;

    /// Answers a request.
    async fn complete(&self, request: LlmRequest) -> Result<LlmReply>;

    /// Answers a request piece by piece. By default there is one piece.
    async fn stream(&self, request: LlmRequest, on_chunk: OnChunk<'_>) -> Result<LlmReply> {
        let reply = self.complete(request).await?;
        on_chunk(&reply.content);
        Ok(reply)
    }
}
