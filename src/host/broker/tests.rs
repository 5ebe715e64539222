use bytes::Bytes;
use serde_json::{Value, json};

use super::request::{CellRequest, Requirement};
use crate::error::{ErrorCode, Result};
use crate::transport::frame::{Frame, Kind};

fn decode_request(method: &str, json: &str) -> Result<CellRequest> {
    let (method, json) = (Bytes::from(method.to_owned()), Bytes::from(json.to_owned()));
    CellRequest::decode(&Frame { kind: Kind::Request, id: 1, method, json, texts: Vec::new() })
}

/// The tests in `request.rs` cover the requests that need a service's grant.
#[test]
fn requests_without_a_service_grant_have_their_requirement_and_ordering() {
    for (method, json, requirement, is_ordered) in [
        ("state.write", r#"{"key":"a","json":"1"}"#, Requirement::Nothing, true),
        ("config.set", r#"{"key":"a"}"#, Requirement::Nothing, true),
        ("tools.call", r#"{"plugin":"p","tool":"t","input":{}}"#, Requirement::PerTarget, false),
        ("tools.next", r#"{"id":"a"}"#, Requirement::Nothing, false),
        ("approval.request", r#"{"tool":"t"}"#, Requirement::Nothing, false),
        ("agent.state", "null", Requirement::Nothing, false),
        ("modules.fetch", r#"["npm:a"]"#, Requirement::PerTarget, false),
        ("modules.seal", r#"["/plugin/mod.ts"]"#, Requirement::Nothing, true),
        ("modules.used", r#"["a"]"#, Requirement::Nothing, true),
        ("test.seed", r#"[{"text":"a"}]"#, Requirement::TestFile, true),
        ("test.fetch", r#""https://example.invalid/""#, Requirement::TestFile, true),
    ] {
        let request = decode_request(method, json).unwrap();
        assert_eq!((request.get_requirement(), request.is_ordered()), (requirement, is_ordered), "{method}");
    }
}

#[test]
fn parameters_are_decoded_with_their_defaults() {
    let request = decode_request("tools.call", r#"{"tool":"t"}"#).unwrap();
    assert!(matches!(request, CellRequest::CallTool { plugin: None, input: Value::Null, session: None, .. }));
    let request = decode_request("agent.schedule", r#"{"intervalMs":1500}"#).unwrap();
    assert!(matches!(request, CellRequest::ScheduleTicks { interval_ms: Some(1500) }));
    let request = decode_request("llm.complete", r#"{"maxTokens":7}"#).unwrap();
    assert!(matches!(request, CellRequest::Complete { request, stream: false } if request.max_tokens == Some(7)));
    let request = decode_request("state.write", r#"{"key":"a","baseRevision":3}"#).unwrap();
    assert!(
        matches!(request, CellRequest::WriteState(write) if write.json.is_none() && write.base_revision == Some(3))
    );
}

#[test]
fn unknown_methods_are_not_found_and_their_names_are_truncated() {
    for method in ["", "memory", "Memory.find", "memory.find ", "WriteState", "x".repeat(10_000).as_str()] {
        let error = decode_request(method, "{}").unwrap_err();
        assert_eq!(error.code, ErrorCode::NotFound, "{method:.60}");
        assert!(error.message.len() < 100, "{error}");
    }
}

#[test]
fn malformed_bodies_are_invalid_input() {
    let too_many_values = json!({ "key": "a", "value": vec![0; 1_100_000] }).to_string();
    for (method, json) in [
        ("memory.get", ""),
        ("memory.get", "{}"),
        ("memory.get", r#"{"id":1}"#),
        ("memory.get", r#"{"id":"a""#),
        ("memory.get", r#"{"id":"a"}}"#),
        ("memory.find", r#"{"order":"unknown"}"#),
        ("state.write", "null"),
        ("agent.tick", "{}"),
        ("agent.schedule", r#"{"intervalMs":-1}"#),
        ("test.fetch", r#""not a URL""#),
        ("config.set", too_many_values.as_str()),
    ] {
        let error = decode_request(method, json).err().unwrap_or_else(|| panic!("{method} accepted {json:.60}"));
        assert_eq!(error.code, ErrorCode::InvalidInput, "{method} {json:.60}");
        assert!(error.message.starts_with(method), "{error}");
    }
}
