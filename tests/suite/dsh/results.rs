//! What hooks see of a result, and what callers get after a hook or a finalizer has changed it.

use plugcell::{ErrorCode, Host, Output, Tool, result_to_json};
use serde_json::json;

use super::get_fixture;
use crate::support::{World, assert_contains};

/// Loads the tools first, so that load order alone would run their finalizer before the redactor.
async fn create_host(world: &World) -> Host {
    let host = world.host().await;
    host.load(get_fixture("results.ts")).await.unwrap();
    host.load(get_fixture("redactor.ts")).accept_all().await.unwrap();
    host
}

async fn call_tool(host: &Host, tool: &str, mode: &str) -> plugcell::Result<Output> {
    host.call("results", tool, json!({ "mode": mode })).await
}

#[tokio::test]
async fn redacted_text_is_absent_from_every_field() {
    let world = World::new();
    let host = create_host(&world).await;
    for mode in ["content", "value", "wrap-content", "wrap-value"] {
        for tool in ["json", "prose", "blocks", "failing"] {
            if tool == "failing" && mode.ends_with("value") {
                continue;
            }
            let result = result_to_json(call_tool(&host, tool, mode).await).to_string();
            assert!(result.contains("[redacted]") && !result.contains("tok-123"), "{tool}, {mode}: {result}");
        }
    }
}

#[tokio::test]
async fn a_redacted_json_value_keeps_its_structure() {
    let world = World::new();
    let host = create_host(&world).await;
    host.add_tool(Tool::new("lookup", "Returns a token", json!({})), |_| async { Ok(json!({ "keys": ["tok-9"] })) });
    assert_eq!(call_tool(&host, "json", "content").await.unwrap().value, json!({ "token": "[redacted]", "count": 1 }));
    let output = host.call("host", "lookup", json!({ "mode": "content" })).await.unwrap();
    assert_eq!(output.value, json!({ "keys": ["[redacted]"] }));
}

#[tokio::test]
async fn a_hook_that_removes_nothing_keeps_the_value() {
    let world = World::new();
    let host = create_host(&world).await;
    for (mode, expected_text) in [("content", "2 rows"), ("append", "2 rows\nnote")] {
        let output = call_tool(&host, "public", mode).await.unwrap();
        assert_eq!(output.text(), expected_text);
        assert_eq!(output.value, json!({ "rows": [1, 2] }));
    }
}

#[tokio::test]
async fn a_hook_that_mutates_the_result_fails_the_call() {
    let world = World::new();
    let host = create_host(&world).await;
    assert_contains(&call_tool(&host, "prose", "mutate").await.unwrap_err().message, "read only");
}

#[tokio::test]
async fn a_hook_in_another_cell_sees_blocks_and_error_codes() {
    let world = World::new();
    let host = create_host(&world).await;
    assert_eq!(call_tool(&host, "blocks", "describe").await.unwrap().text(), "2 undefined");
    assert_eq!(call_tool(&host, "failing", "describe").await.unwrap_err().message, "1 AUTH_EXPIRED");
}

#[tokio::test]
async fn finalize_content_runs_after_other_plugins_reviewers_and_denials() {
    let world = World::new();
    let host = create_host(&world).await;
    assert_eq!(call_tool(&host, "finalized", "content").await.unwrap().text(), "ran([redacted])");
    let error = call_tool(&host, "finalized", "deny").await.unwrap_err();
    assert_eq!(error.code, ErrorCode::Vetoed);
    assert_eq!(error.message, "skipped(Error: plugin \"redactor\" refused \"finalized\": denied)");
}

#[test]
fn finalize_content_needs_no_grant_and_its_exception_fails_the_call() {
    let (world, plugin) = (World::new(), get_fixture("results.ts"));
    assert_eq!(world.call(&[&plugin, "finalized", "{}"])["text"], "ran(tok-123)");
    let result = world.call(&[&plugin, "finalized", r#"{"throws": true}"#]);
    assert_eq!(result["error"]["message"], "the finalizer failed");
}
