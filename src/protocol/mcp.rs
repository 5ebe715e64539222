//! What an MCP server lists and returns, kept as the JSON that it sent.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::output::{Content, RawOutput};
use crate::error::{Error, ErrorCode, Result};
use crate::json::scan_punctuation;

pub(crate) const CALL_METHOD: &str = "tools/call";
/// The [`name`](crate::Failure::name) of an error that stands for a JSON-RPC error.
const ERROR_NAME: &str = "McpError";
/// Parsed, a value takes up to 150 bytes.
const MAX_CONTENT_VALUES: usize = 1_000_000;

/// An MCP server's answer to the handshake, and every page of its lists.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct McpCatalog {
    /// The protocol revision that the server chose.
    pub protocol_version: String,
    /// Its name, version and the like.
    pub server_info: Value,
    /// The features that it declares.
    pub capabilities: Value,
    /// Its instructions for the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instructions: Option<String>,
    /// Its tools, with the same indices as [`Catalog::tools`](crate::Catalog::tools).
    pub tools: Vec<Value>,
    /// Its prompts.
    pub prompts: Vec<Value>,
    /// Its resources.
    pub resources: Vec<Value>,
    /// Its resource templates.
    pub resource_templates: Vec<Value>,
}

/// A JSON-RPC error, from an MCP server or for one.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, thiserror::Error)]
#[error("{message}")]
pub struct McpError {
    /// The JSON-RPC error code.
    pub code: i64,
    /// What went wrong.
    pub message: String,
    /// Further details.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<Value>,
}

impl McpError {
    pub(crate) const METHOD_NOT_FOUND: i64 = -32601;
    const INVALID_PARAMS: i64 = -32602;

    /// An error without `data`.
    pub fn new(code: i64, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), data: None }
    }

    /// The error for a request whose `method` is not supported.
    pub fn method_not_found(method: &str) -> Self {
        Self::new(Self::METHOD_NOT_FOUND, format!("method not found: {method}"))
    }

    /// The JSON-RPC error that `error` stands for, if an MCP server answered with one.
    pub fn from_error(error: &Error) -> Option<Self> {
        let cause = error.cause.as_ref().filter(|_| error.name.as_deref() == Some(ERROR_NAME))?;
        Some(Self { code: cause["code"].as_i64()?, message: error.message.clone(), data: cause.get("data").cloned() })
    }
}

impl From<McpError> for Error {
    fn from(McpError { code, message, data }: McpError) -> Self {
        let error_code = match code {
            McpError::METHOD_NOT_FOUND => ErrorCode::NotFound,
            McpError::INVALID_PARAMS => ErrorCode::InvalidInput,
            _ => ErrorCode::PluginError,
        };
        let (mut failure, mut cause) = (Self::new(error_code, message).into_failure(), json!({ "code": code }));
        if let Some(data) = data {
            cause["data"] = data;
        }
        (failure.name, failure.cause) = (Some(ERROR_NAME.to_owned()), Some(cause));
        failure.into()
    }
}

/// The members of a `tools/call` result that the pipeline reads.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ToolResult<'a> {
    #[serde(borrow)]
    content: Option<Vec<&'a RawValue>>,
    #[serde(borrow)]
    structured_content: Option<&'a RawValue>,
    is_error: Option<bool>,
}

#[derive(Deserialize)]
struct BlockText<'a> {
    #[serde(borrow, rename = "type")]
    kind: Cow<'a, str>,
    #[serde(borrow)]
    text: Cow<'a, str>,
}

/// A tool's result as hooks and models read it.
pub(crate) struct ResultView {
    /// The text blocks, a line break between each two, or else the structured content as JSON.
    pub text: String,
    /// Every block, if any of them is not text.
    pub content: Vec<Content>,
    pub is_error: bool,
}

impl ResultView {
    pub fn parse(json: &str) -> serde_json::Result<Self> {
        let ToolResult { content, structured_content, is_error } = serde_json::from_str(json)?;
        let blocks = content.unwrap_or_default();
        let count_values = |block: &&RawValue| scan_punctuation(block.get().as_bytes()).count();
        if json.len() > MAX_CONTENT_VALUES && blocks.iter().map(count_values).sum::<usize>() > MAX_CONTENT_VALUES {
            return Err(serde::de::Error::custom(format!("its content has more than {MAX_CONTENT_VALUES} values")));
        }
        let texts: Vec<_> = blocks
            .iter()
            .filter_map(|block| serde_json::from_str::<BlockText>(block.get()).ok())
            .filter_map(|block| (block.kind == "text").then_some(block.text))
            .collect();
        let content = match texts.len() == blocks.len() {
            true => Vec::new(),
            false => blocks.iter().map(|block| serde_json::from_str(block.get())).collect::<Result<_, _>>()?,
        };
        let text = match structured_content {
            Some(structured) if blocks.is_empty() => structured.get().to_owned(),
            _ => texts.join("\n"),
        };
        Ok(Self { text, content, is_error: is_error == Some(true) })
    }
}

/// The result that an MCP client gets for a call of an MCP server's tool, or `None` for a failure that is not the
/// server's own result. It is the server's JSON unless a hook has changed the text or the content.
pub(crate) fn to_mcp_result(result: &Result<RawOutput>) -> Option<Cow<'_, RawValue>> {
    let rebuilt = match result {
        Ok(output) => {
            let view = ResultView::parse(output.value.get()).ok().filter(|view| !view.is_error);
            let matches =
                |view: &ResultView| output.text.as_ref() == Some(&view.text) && output.content == view.content;
            if view.as_ref().is_some_and(matches) {
                return Some(Cow::Borrowed(&output.value));
            }
            rebuild_result(output, view.as_ref())
        }
        Err(error) => {
            let mut result = error.value.clone()?;
            ResultView::parse(&result.to_string()).ok().filter(|view| view.is_error && view.text == error.message)?;
            if let (Some(help), Some(blocks)) = (&error.help, result.get_mut("content").and_then(Value::as_array_mut)) {
                blocks.push(json!(Content::Text { text: help.clone() }));
            }
            result
        }
    };
    to_raw_value(&rebuilt).ok().map(Cow::Owned)
}

/// Builds a result from what a hook left in `output`. `view` is that of the output's value.
fn rebuild_result(output: &RawOutput, view: Option<&ResultView>) -> Value {
    let text = output.text();
    let mut result = match output.content.is_empty() {
        true => json!({ "content": [{ "type": "text", "text": text }] }),
        false => json!({ "content": output.content }),
    };
    let is_only_extended = view.is_some_and(|view| {
        text.contains(&view.text) && view.content.iter().all(|block| output.content.contains(block))
    });
    // A client requires structured content of a tool that has an output schema.
    let value = is_only_extended.then(|| output.parse_value::<Value>().ok()).flatten();
    let kept = value.and_then(|mut value| value.get_mut("structuredContent").map(Value::take));
    let structured = kept.or_else(|| serde_json::from_str(&text).ok().filter(Value::is_object));
    if let Some(structured) = structured {
        result["structuredContent"] = structured;
    }
    result
}
