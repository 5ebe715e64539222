//! A client for any endpoint that implements OpenAI's chat completions.

mod reply;

use std::sync::OnceLock;
use std::time::Duration;

use async_trait::async_trait;
use reqwest::header::RETRY_AFTER;
use reqwest::{Response, StatusCode};
use serde_json::{Value, json};

use self::reply::ReplyParser;
use super::{Llm, LlmReply, LlmRequest, OnChunk};
use crate::error::{Error, ErrorCode, Result};

const MAX_RETRIES: u32 = 2;
/// Doubles with each retry. It applies if the response has no `Retry-After`.
const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(500);
/// A longer `Retry-After` is reported to the caller instead of awaited.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);
/// The name of `max_tokens` for reasoning models. Many other servers ignore it, so it is sent only on demand.
const MAX_COMPLETION_TOKENS: &str = "max_completion_tokens";

/// An OpenAI-compatible endpoint. Its key stays in the host.
///
/// A request that cannot connect, or gets the status 408, 429 or 5xx, is retried twice. A reply that ends in an error,
/// a length limit, a content filter or a refusal is an error, whose `value` is `{content, finishReason}`.
pub struct OpenAi {
    url: String,
    model: String,
    key: Option<String>,
    client: OnceLock<reqwest::Result<reqwest::Client>>,
}

/// A failed attempt to send a request.
struct AttemptFailure {
    message: String,
    is_transient: bool,
    rejects_max_tokens: bool,
    retry_after: Option<Duration>,
}

impl OpenAi {
    /// `base_url` is what comes before `/chat/completions`, such as `http://localhost:11434/v1`. It may have a query.
    pub fn new(base_url: &str, model: impl Into<String>) -> Self {
        let (base, query) = base_url.split_at(base_url.find('?').unwrap_or(base_url.len()));
        let url = format!("{}/chat/completions{query}", base.trim_end_matches('/'));
        Self { url, model: model.into(), key: None, client: OnceLock::new() }
    }

    /// Sends `key` as the bearer token.
    #[must_use]
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.key = Some(key.into()).filter(|key| !key.is_empty());
        self
    }

    fn build_body(&self, request: LlmRequest, is_streamed: bool) -> Value {
        let system = request.system.map(|content| json!({ "role": "system", "content": content }));
        let messages: Vec<Value> =
            system.into_iter().chain(request.messages.iter().map(|message| json!(message))).collect();
        let mut body = json!({
            "model": request.model.as_deref().unwrap_or(&self.model),
            "messages": messages,
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "stop": Some(request.stop).filter(|stop| !stop.is_empty()),
            "stream": is_streamed.then_some(true),
            "stream_options": is_streamed.then(|| json!({ "include_usage": true })),
        });
        body.as_object_mut().expect("built as an object").retain(|_, value| !value.is_null());
        body
    }

    async fn send_once(&self, client: &reqwest::Client, body: &Value) -> Result<Response, AttemptFailure> {
        let post = self.key.iter().fold(client.post(&self.url), reqwest::RequestBuilder::bearer_auth);
        let response = post.json(body).send().await.map_err(|cause| AttemptFailure {
            is_transient: cause.is_connect(),
            message: describe_transport_error(cause),
            rejects_max_tokens: false,
            retry_after: None,
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let header = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
        let retry_after = header.and_then(|seconds| Duration::try_from_secs_f64(seconds.parse().ok()?).ok());
        let text = response.text().await.unwrap_or_default();
        Err(AttemptFailure {
            message: format!("{status}: {text}"),
            is_transient: status.is_server_error()
                || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status),
            rejects_max_tokens: status == StatusCode::BAD_REQUEST && text.contains(MAX_COMPLETION_TOKENS),
            retry_after,
        })
    }

    async fn send_with_retries(&self, mut body: Value) -> Result<Response> {
        let key = self.key.as_deref();
        let client = self.client.get_or_init(|| crate::net::build_http_client(|builder| builder));
        let client = client.as_ref().map_err(|cause| create_error(ErrorCode::Unavailable, &cause.to_string(), key))?;
        let mut retry_count = 0;
        loop {
            let failure = match self.send_once(client, &body).await {
                Ok(response) => return Ok(response),
                Err(failure) => failure,
            };
            if failure.rejects_max_tokens
                && let Some(limit) = body.as_object_mut().and_then(|fields| fields.remove("max_tokens"))
            {
                body[MAX_COMPLETION_TOKENS] = limit;
                continue;
            }
            let delay = failure.retry_after.unwrap_or(INITIAL_RETRY_DELAY * (1_u32 << retry_count));
            if !failure.is_transient || retry_count == MAX_RETRIES || delay > MAX_RETRY_DELAY {
                let error = create_error(ErrorCode::Unavailable, &failure.message, key);
                return Err(failure.retry_after.into_iter().fold(error, Error::with_retry_after));
            }
            retry_count += 1;
            tokio::time::sleep(delay).await;
        }
    }

    async fn request_reply(&self, request: LlmRequest, is_streamed: bool, on_chunk: OnChunk<'_>) -> Result<LlmReply> {
        let model = request.model.clone().unwrap_or_else(|| self.model.clone());
        let mut response = self.send_with_retries(self.build_body(request, is_streamed)).await?;
        let mut parser = ReplyParser::new(model, on_chunk);
        while !parser.is_done() {
            match response.chunk().await {
                Ok(Some(bytes)) => parser.push_bytes(&bytes),
                Ok(None) => parser.end_body(),
                Err(cause) => parser.abort_body(describe_transport_error(cause)),
            }
        }
        parser.into_result(self.key.as_deref())
    }
}

/// Includes the causes, such as a certificate error, but not the URL, whose query may be a credential.
fn describe_transport_error(error: reqwest::Error) -> String {
    format!("{:#}", anyhow::Error::from(error.without_url()))
}

/// Masks `key` in `cause`: the error goes to a plugin, and some servers quote the key that they reject.
fn create_error(code: ErrorCode, cause: &str, key: Option<&str>) -> Error {
    let cause = key.map_or_else(|| cause.to_owned(), |key| cause.replace(key, "***"));
    Error::new(code, format!("the LLM endpoint failed: {cause:.500}"))
}

#[async_trait]
impl Llm for OpenAi {
    fn model(&self) -> String {
        self.model.clone()
    }

    async fn complete(&self, request: LlmRequest) -> Result<LlmReply> {
        self.request_reply(request, false, &|_: &str| {}).await
    }

    async fn stream(&self, request: LlmRequest, on_chunk: OnChunk<'_>) -> Result<LlmReply> {
        self.request_reply(request, true, on_chunk).await
    }
}
