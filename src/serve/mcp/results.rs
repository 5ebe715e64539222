//! A call's output as an MCP result.
//!
//! Some clients show a model only `structuredContent` when a result has it. So it is sent only when
//! the text block is the same JSON. Otherwise it would hide rendered text, or reveal what was redacted.

use rmcp::ErrorData;
use rmcp::model::{CallToolResult, ContentBlock, ProtocolVersion};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::revisions::{downgrade_result, is_early_revision};
use super::{format_error, to_protocol_error};
use crate::McpError;
use crate::error::Result;
use crate::protocol::mcp::to_mcp_result;
use crate::protocol::output::RawOutput;
use crate::protocol::output::result_to_json;
use crate::serve::call_stream::measure_json;

/// Bytes of JSON above which a value is sent as text only. rmcp takes `structuredContent` as a
/// `Value`, which costs up to 40 times its text.
const MAX_STRUCTURED_SIZE: usize = 1 << 20;

/// A value that is an MCP result already, as a tool ported from an MCP server returns.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct NativeResult<'a> {
    content: Vec<ContentBlock>,
    #[serde(borrow)]
    structured_content: Option<&'a RawValue>,
    is_error: Option<bool>,
    #[serde(rename = "_meta")]
    _meta: Option<IgnoredAny>,
}

impl<'a> NativeResult<'a> {
    /// Returns `None` if `output` has its own text, which takes precedence over its value.
    fn parse(output: &'a RawOutput) -> Option<Self> {
        let json = Some(output.value.get()).filter(|json| json.starts_with('{') && is_text_the_value(output))?;
        serde_json::from_str::<Self>(json).ok().filter(|result| !result.content.is_empty())
    }

    fn into_result(mut self) -> CallToolResult {
        let structured = self.structured_content.and_then(parse_structured);
        if let Some(json) = self.structured_content.filter(|json| json.get().len() > MAX_STRUCTURED_SIZE) {
            self.content.push(ContentBlock::text(json.get()));
        }
        let create = if self.is_error == Some(true) { CallToolResult::error } else { CallToolResult::success };
        attach_structured(create(self.content), structured)
    }
}

/// Whether the text that a model reads is the JSON of the output's value, however it is formatted.
fn is_text_the_value(output: &RawOutput) -> bool {
    let Some(text) = output.text.as_deref().filter(|text| *text != output.value.get()) else { return true };
    text.len() <= MAX_STRUCTURED_SIZE
        && serde_json::from_str::<Value>(text).is_ok_and(|parsed| parse_structured(&output.value) == Some(parsed))
}

fn parse_structured(json: &RawValue) -> Option<Value> {
    let json = Some(json.get()).filter(|json| json.starts_with('{') && json.len() <= MAX_STRUCTURED_SIZE)?;
    serde_json::from_str(json).ok()
}

fn attach_structured(mut result: CallToolResult, structured: Option<Value>) -> CallToolResult {
    result.structured_content = structured;
    result
}

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum ToolResult {
    Typed(CallToolResult),
    Json(Box<RawValue>),
}

/// Converts the result of a tool call for a client of `revision`. `is_server` says that an MCP server has the tool.
pub(super) fn convert_tool_result(
    result: Result<RawOutput>,
    is_server: bool,
    revision: &ProtocolVersion,
) -> Result<ToolResult, ErrorData> {
    let server_json = is_server.then(|| to_mcp_result(&result)).flatten().map(std::borrow::Cow::into_owned);
    let converted = match (server_json, result) {
        (Some(json), _) => ToolResult::Json(json),
        // With help it is a denial, which the model should read.
        (None, Err(error)) if is_server && error.help.is_none() && McpError::from_error(&error).is_some() => {
            return Err(to_protocol_error(error));
        }
        (None, result) => {
            let mut typed = convert_result(result);
            // A client checks structured content against the server's output schema.
            typed.structured_content.take_if(|_| is_server);
            typed.result_type.take_if(|_| revision.has_initialize());
            ToolResult::Typed(typed)
        }
    };
    let json = is_early_revision(revision).then(|| serde_json::to_string(&converted).ok()).flatten();
    let downgraded = json.and_then(|json| RawValue::from_string(downgrade_result(&json, revision)?).ok());
    Ok(downgraded.map_or(converted, ToolResult::Json))
}

/// Converts the result of a call. A failure has `plugcell call --json`'s report as its structured content.
pub(super) fn convert_result(result: Result<RawOutput>) -> CallToolResult {
    let output = match result {
        Ok(output) => output,
        Err(error) => {
            let result = CallToolResult::error(vec![ContentBlock::text(format_error(&error))]);
            let is_small = measure_json(&error) <= MAX_STRUCTURED_SIZE;
            return attach_structured(result, is_small.then(|| result_to_json(Err(error))));
        }
    };
    if !output.content.is_empty() {
        let parts = output.content.iter().map(|part| json!(part));
        let blocks =
            parts.map(|part| ContentBlock::deserialize(&part).unwrap_or_else(|_| ContentBlock::text(part.to_string())));
        return CallToolResult::success(blocks.collect());
    }
    if let Some(native) = NativeResult::parse(&output) {
        return native.into_result();
    }
    let structured = is_text_the_value(&output).then(|| parse_structured(&output.value)).flatten();
    attach_structured(CallToolResult::success(vec![ContentBlock::text(output.text())]), structured)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn convert(value: &Value, text: Option<&str>) -> Value {
        let value = serde_json::value::to_raw_value(value).unwrap();
        json!(convert_result(Ok(RawOutput { value, text: text.map(str::to_owned), content: Vec::new() })))
    }

    #[test]
    fn structured_content_is_sent_only_if_the_text_is_the_same_json() {
        let value = json!({ "token": "sk-1" });
        for text in [None, Some(r#"{"token":"sk-1"}"#), Some("{\n  \"token\": \"sk-1\"\n}")] {
            assert_eq!(convert(&value, text)["structuredContent"], value);
        }
        for text in [r#"{"token":"[redacted]"}"#, "one token", ""] {
            assert!(!convert(&value, Some(text)).to_string().contains("sk-1"), "{text}");
        }
    }

    #[test]
    fn a_native_result_is_passed_on_unless_its_text_was_replaced() {
        let value = json!({ "content": [{ "type": "text", "text": "sk-1" }], "isError": true, "_meta": {} });
        let result = convert(&value, None);
        assert_eq!((&result["content"], &result["isError"]), (&value["content"], &value["isError"]));
        assert!(!convert(&value, Some("[redacted]")).to_string().contains("sk-1"));
    }

    #[test]
    fn a_large_value_is_sent_as_text_only() {
        let value = json!({ "text": "x".repeat(MAX_STRUCTURED_SIZE) });
        let result = convert(&value, None);
        assert!(result.get("structuredContent").is_none());
        assert!(result["content"][0]["text"].as_str() == Some(value.to_string().as_str()));
    }
}
