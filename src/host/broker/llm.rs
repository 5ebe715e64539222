//! Routes a plugin's use of the language model: to the embedder's service, or to another plugin's provider.

use serde_json::json;

use crate::error::{Error, ErrorCode, Result};
use crate::grants::Service;
use crate::host::pipeline::{Origin, Pipeline};
use crate::host::registry::{PluginEntry, PluginInstance};
use crate::host::runtime::{OnProgress, decode_small_reply};
use crate::host::supervisor::{Deadline, Request};
use crate::llm::{LlmReply, LlmRequest};
use crate::protocol::output::Progress;

/// With `on_chunk`, the text arrives there in pieces first.
pub(super) async fn complete(
    pipeline: &Pipeline,
    caller: &PluginInstance,
    origin: Origin,
    request: LlmRequest,
    on_chunk: Option<OnProgress>,
) -> Result<LlmReply> {
    let hooks = pipeline.registry.get_hooks();
    let has_listeners = |event| !hooks.list_listeners(event, None).is_empty();
    if has_listeners("llm:pre-call") {
        pipeline
            .emit("llm:pre-call", &json!({ "plugin": origin.name, "request": request }), Some(origin.clone()))
            .await;
    }
    let named = hooks.providers.iter().find(|(provider, _)| Some(&provider.name) == request.provider.as_ref());
    let reply = match (named, &pipeline.registry.llm, on_chunk) {
        (None, Some(llm), None) => llm.complete(request).await?,
        (None, Some(llm), Some(on_chunk)) => {
            llm.stream(request, &move |text| on_chunk(Progress::Chunk { text: text.to_owned() })).await?
        }
        (named, _, on_chunk) => {
            let (provider, entry) =
                named.or_else(|| hooks.find_default_provider()).ok_or_else(create_unconfigured_error)?;
            let callee = entry.get_instance();
            if callee.located.key != caller.located.key
                && !callee.has_service(Service::Calls)
                && !caller.permissions.share_exposure(&callee.permissions).await?
            {
                callee.permissions.require(Service::Calls)?;
            }
            let request = LlmRequest { provider: Some(provider.name.clone()), ..request };
            ask_provider(entry, request, Deadline::after(caller.limits.call_timeout), on_chunk).await?
        }
    };
    if has_listeners("llm:post-call") {
        pipeline.emit("llm:post-call", &json!({ "plugin": origin.name, "reply": reply }), Some(origin)).await;
    }
    Ok(reply)
}

async fn ask_provider(
    entry: &PluginEntry,
    request: LlmRequest,
    deadline: Deadline,
    on_progress: Option<OnProgress>,
) -> Result<LlmReply> {
    let mut body = json!(request);
    body["stream"] = on_progress.is_some().into();
    let request = Request {
        method: "complete",
        body: Box::new(body),
        activity: &"its completion",
        deadline,
        timeout: deadline.timeout,
        on_progress,
        mcp: None,
    };
    let reply = entry.supervisor.request(request).await.and_then(|frame| decode_small_reply(&entry.name, &frame));
    // The error goes to another plugin.
    reply.map_err(|error| entry.get_instance().logger.masker.mask_error(error))
}

fn create_unconfigured_error() -> Error {
    Error::new(ErrorCode::Unavailable, "no LLM is configured").with_help(
        "set PLUGCELL_LLM_URL, PLUGCELL_LLM_MODEL and PLUGCELL_LLM_KEY for an OpenAI-compatible endpoint, \
         load a plugin that provides one and let it see prompts with --yes or --allow=calls, or in Rust call HostBuilder::llm",
    )
}
