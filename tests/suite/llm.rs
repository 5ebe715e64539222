//! Replies of an OpenAI-compatible endpoint that are incomplete, unusually shaped or retried.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use plugcell::ErrorCode::{LimitExceeded, Unavailable};
use plugcell::services::{Llm, LlmReply, LlmRequest, OpenAi};
use serde_json::{Value, json};

use crate::support::{Server, World, assert_contains, fixture, respond};

const DONE: &str = "data: [DONE]\n\n";

fn format_event(delta: &Value, finish_reason: Option<&str>) -> String {
    format!("data: {}\n\n", json!({ "choices": [{ "delta": delta, "finish_reason": finish_reason }] }))
}

fn format_completion(message: &Value, finish_reason: Option<&str>) -> String {
    json!({ "choices": [{ "message": message, "finish_reason": finish_reason }] }).to_string()
}

fn respond_with_answer() -> Vec<u8> {
    respond(200, &[], format_completion(&json!({ "content": "answer" }), Some("stop")))
}

/// Starts an endpoint that replies with `message`, streamed if the request asks for that.
fn start_endpoint(message: Value, finish_reason: &'static str) -> Server {
    Server::start(move |request| {
        let body = if request.body.contains("\"stream\":true") {
            [format_event(&message, None), format_event(&json!({}), Some(finish_reason)), DONE.to_owned()].concat()
        } else {
            format_completion(&message, Some(finish_reason))
        };
        respond(200, &[], body)
    })
}

async fn request_reply(server: &Server, is_streamed: bool) -> plugcell::Result<LlmReply> {
    let llm = OpenAi::new(&server.url("/v1"), "m").key("s3cret");
    let request = LlmRequest { max_tokens: Some(50), ..LlmRequest::default() };
    if !is_streamed {
        return llm.complete(request).await;
    }
    let chunks = Mutex::new(String::new());
    let reply = llm.stream(request, &|text: &str| chunks.lock().unwrap().push_str(text)).await?;
    assert_eq!(*chunks.lock().unwrap(), reply.content);
    Ok(reply)
}

async fn stream_body(body: String) -> plugcell::Result<LlmReply> {
    request_reply(&Server::start(move |_| respond(200, &[], &body)), true).await
}

#[tokio::test]
async fn an_incomplete_reply_is_an_error_with_the_partial_text() {
    let partial = json!({ "content": "part" });
    for (message, finish_reason, code, expected) in [
        (partial.clone(), "length", LimitExceeded, ["part", "length"]),
        (json!({ "content": null, "reasoning_content": "hm" }), "MAX_TOKENS", LimitExceeded, ["", "length"]),
        (partial.clone(), "content_filter", Unavailable, ["part", "content_filter"]),
        (partial.clone(), "error", Unavailable, ["part", "error"]),
        (partial.clone(), "abort", Unavailable, ["part", "abort"]),
        (json!({ "refusal": "no" }), "stop", Unavailable, ["", "refusal"]),
        (json!({ "content": [{ "type": "refusal", "refusal": "no" }] }), "stop", Unavailable, ["", "refusal"]),
    ] {
        let server = start_endpoint(message, finish_reason);
        for is_streamed in [false, true] {
            let error = request_reply(&server, is_streamed).await.unwrap_err();
            assert_eq!(error.code, code, "{error:?}");
            assert_eq!(error.value, Some(json!({ "content": expected[0], "finishReason": expected[1] })));
        }
    }
}

#[test]
fn a_truncated_reply_fails_the_plugins_call() {
    let (world, digest) = (World::new(), fixture("allternit/digest"));
    let url = start_endpoint(json!({ "content": "part" }), "length").url("/v1");
    for stream in ["stream=false", "stream=true"] {
        let arguments = ["call", "--llm-url", &url, "--llm-model", "m", &digest, "execute", "text=a", stream];
        world.run(&arguments).fails(1, "truncated");
    }
}

#[tokio::test]
async fn only_the_text_parts_of_list_shaped_content_are_the_answer() {
    let thinking = json!({ "type": "thinking", "thinking": [{ "type": "text", "text": "hm" }] });
    let parts = json!([thinking, { "type": "text", "text": "an" }, { "type": "text", "text": "swer" }]);
    let server = start_endpoint(json!({ "content": parts }), "stop");
    for is_streamed in [false, true] {
        assert_eq!(request_reply(&server, is_streamed).await.unwrap().content, "answer");
    }
}

#[tokio::test]
async fn a_stream_needs_a_finish_reason_or_done_and_no_error_event() {
    let delta = json!({ "content": "part" });
    assert_eq!(stream_body(format_event(&delta, Some("stop"))).await.unwrap().content, "part");
    let error_event = "data: {\"error\":{\"message\":\"key s3cret was revoked\"}}\n\n";
    for (ending, expected) in [
        (String::new(), "without a finish reason"),
        ("data: {\"choices\":[{\"del".to_owned(), "not JSON"),
        (error_event.to_owned(), "key *** was revoked"),
        (format!("{error_event}{DONE}"), "key *** was revoked"),
    ] {
        let error = stream_body([format_event(&delta, None), ending].concat()).await.unwrap_err();
        assert_contains(&error.message, expected);
        assert_eq!(error.value, Some(json!({ "content": "part", "finishReason": "error" })));
    }
    assert_contains(&stream_body(DONE.to_owned()).await.unwrap_err().message, "no choices");
}

#[tokio::test]
async fn the_query_of_a_base_url_follows_the_path() {
    let server = Server::start(|_| respond_with_answer());
    OpenAi::new(&server.url("/v1/?api-version=1"), "m").complete(LlmRequest::default()).await.unwrap();
    assert_eq!(server.seen()[0].path, "/v1/chat/completions?api-version=1");
}

#[tokio::test]
async fn only_transient_failures_are_retried_and_at_most_twice() {
    for (status, retry_after, failure_count, is_ok, request_count) in
        [(429, "0", 2, true, 3), (503, "0", 3, false, 3), (429, "3600", 1, false, 1), (401, "0", 1, false, 1)]
    {
        let counter = AtomicUsize::new(0);
        let server = Server::start(move |_| {
            let is_failure = counter.fetch_add(1, Ordering::Relaxed) < failure_count;
            if is_failure { respond(status, &[("retry-after", retry_after)], "{}") } else { respond_with_answer() }
        });
        assert_eq!(request_reply(&server, false).await.is_ok(), is_ok, "{status}");
        assert_eq!(server.seen().len(), request_count, "{status}");
    }
}

#[tokio::test]
async fn a_reasoning_model_gets_max_completion_tokens() {
    let server = Server::start(|request| {
        let is_legacy = request.body.contains("\"max_tokens\"");
        if is_legacy { respond(400, &[], "Use 'max_completion_tokens' instead.") } else { respond_with_answer() }
    });
    request_reply(&server, false).await.unwrap();
    assert_contains(&server.seen()[1].body, "\"max_completion_tokens\":50");
}
