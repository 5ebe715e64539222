//! Results that reach the client as a server wrote them.
//!
//! rmcp's handlers return typed results, which drop unknown members and reject unknown content. So a
//! handler returns an empty typed result whose `_meta` carries the JSON text, and each transport
//! substitutes that text before it writes the message.

use indexmap::IndexMap;
use memchr::memmem;
use rmcp::model::{MetaObject, RequestId};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

const META_KEY: &str = "plugcell/verbatim";
/// The members that rmcp adds to a result for the client's revision.
const REVISION_MEMBERS: [&str; 3] = ["resultType", "ttlMs", "cacheScope"];

type Members<'a> = IndexMap<String, &'a RawValue>;

#[derive(Deserialize, Serialize)]
struct Response<'a> {
    jsonrpc: &'a str,
    id: RequestId,
    #[serde(borrow)]
    result: Members<'a>,
}

#[derive(Deserialize)]
struct Carrier {
    #[serde(rename = "plugcell/verbatim")]
    json: String,
}

/// Returns the `_meta` of a typed result that stands for `result_json`.
pub(super) fn wrap_result(result_json: impl Into<String>) -> Option<MetaObject> {
    let mut meta = MetaObject::new();
    meta.insert(META_KEY.to_owned(), result_json.into().into());
    Some(meta)
}

/// Returns `message` with the result that it carries, on one line, or `None` if it carries none.
pub(super) fn unwrap_message(message: &[u8]) -> Option<Vec<u8>> {
    memmem::find(message, META_KEY.as_bytes())?;
    let Response { jsonrpc, id, result: typed } = serde_json::from_slice(message).ok()?;
    let Carrier { json } = serde_json::from_str(typed.get("_meta")?.get()).ok()?;
    let mut result: Members<'_> = serde_json::from_str(&json).unwrap_or_default();
    for (name, value) in typed.into_iter().filter(|(name, _)| REVISION_MEMBERS.contains(&name.as_str())) {
        result.entry(name).or_insert(value);
    }
    let mut unwrapped = serde_json::to_vec(&Response { jsonrpc, id, result }).ok()?;
    // In JSON text these bytes can only be whitespace, and they would end a server-sent event's line.
    unwrapped.iter_mut().filter(|byte| matches!(byte, b'\r' | b'\n')).for_each(|byte| *byte = b' ');
    Some(unwrapped)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_carried_text_replaces_the_typed_result() {
        let meta = wrap_result("{\"big\":12345678901234567890123,\"list\":[1,\r2]}");
        let result = json!({ "resultType": "complete", "content": [], "_meta": meta });
        let message = json!({ "jsonrpc": "2.0", "id": 1, "result": result }).to_string();
        let expected = r#"{"jsonrpc":"2.0","id":1,"result":{"big":12345678901234567890123,"list":[1, 2],"resultType":"complete"}}"#;
        assert_eq!(unwrap_message(message.as_bytes()).unwrap(), expected.as_bytes());
    }

    #[test]
    fn the_key_in_a_result_s_text_carries_nothing() {
        let message = json!({ "jsonrpc": "2.0", "id": 1, "result": { "content": [{ "text": META_KEY }] } });
        assert_eq!(unwrap_message(message.to_string().as_bytes()), None);
    }
}
