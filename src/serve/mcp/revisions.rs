//! What older revisions of the protocol lack.

use indexmap::IndexMap;
use rmcp::model::ProtocolVersion;
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

type Members<'a> = IndexMap<String, &'a RawValue>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Block {
    #[serde(rename = "type")]
    kind: String,
    name: Option<String>,
    uri: Option<String>,
    mime_type: Option<String>,
}

/// Whether `revision` predates 2025-06-18, which removed batches and added resource links.
pub(super) fn is_early_revision(revision: &ProtocolVersion) -> bool {
    revision.as_str() < ProtocolVersion::V_2025_06_18.as_str()
}

/// Returns the result of a tool or a prompt with text in place of the content blocks that `revision` lacks.
/// Returns `None` if `result_json` has no such block.
pub(super) fn downgrade_result(result_json: &str, revision: &ProtocolVersion) -> Option<String> {
    if !is_early_revision(revision) || !["\"audio\"", "\"resource_link\""].iter().any(|kind| result_json.contains(kind))
    {
        return None;
    }
    let mut result: Members<'_> = serde_json::from_str(result_json).ok()?;
    let (key, items) = ["content", "messages"].into_iter().find_map(|key| Some((key, *result.get(key)?)))?;
    let downgrade_item = |item: &RawValue| {
        if key == "content" {
            return to_raw_value(&downgrade_block(item, revision)?).ok();
        }
        let mut message: Members<'_> = serde_json::from_str(item.get()).ok()?;
        let block = to_raw_value(&downgrade_block(message.get("content")?, revision)?).ok()?;
        message.insert("content".to_owned(), &block);
        to_raw_value(&message).ok()
    };
    let items: Vec<&RawValue> = serde_json::from_str(items.get()).ok()?;
    let items: Vec<_> = items.into_iter().map(|item| downgrade_item(item).unwrap_or_else(|| item.to_owned())).collect();
    let items = to_raw_value(&items).ok()?;
    result.insert(key.to_owned(), &items);
    serde_json::to_string(&result).ok()
}

fn downgrade_block(block: &RawValue, revision: &ProtocolVersion) -> Option<Value> {
    let Block { kind, name, uri, mime_type } = serde_json::from_str(block.get()).ok()?;
    let text = match kind.as_str() {
        "resource_link" => format!("[{}]({})", name.unwrap_or_default(), uri.unwrap_or_default()),
        "audio" if *revision == ProtocolVersion::V_2024_11_05 => {
            format!("[{} omitted: MCP 2024-11-05 has no audio content]", mime_type.as_deref().unwrap_or("audio"))
        }
        _ => return None,
    };
    Some(json!({ "type": "text", "text": text }))
}
