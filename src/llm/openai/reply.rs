//! Parses the body of a chat completion, which is either server-sent events or one JSON document.

use bytes::BytesMut;
use serde_json::{Value, json};

use super::create_error;
use crate::error::{ErrorCode, Result};
use crate::llm::{LlmReply, OnChunk};

/// The finish reasons of a complete reply, as compatible servers spell them. Any other is a failure.
const SUCCESS_REASONS: [&str; 8] =
    ["stop", "stop_sequence", "end_turn", "eos", "eos_token", "complete", "tool_calls", "function_call"];
/// The finish reasons of a reply that was truncated at a token limit.
const LENGTH_REASONS: [&str; 3] = ["length", "max_tokens", "model_length"];

/// Builds a reply from the bytes of a response body.
pub(super) struct ReplyParser<'a> {
    on_chunk: OnChunk<'a>,
    /// The incomplete last line.
    buffer: BytesMut,
    /// The lines so far, or `None` once an event has shown that the body is a stream.
    document: Option<Vec<u8>>,
    reply: LlmReply,
    refusal: String,
    finish_reason: Option<String>,
    error: Option<String>,
    has_choice: bool,
    is_done: bool,
}

impl<'a> ReplyParser<'a> {
    /// `model` is reported unless the response names one. `on_chunk` receives each non-empty piece of text.
    pub(super) fn new(model: String, on_chunk: OnChunk<'a>) -> Self {
        Self {
            on_chunk,
            buffer: BytesMut::new(),
            document: Some(Vec::new()),
            reply: LlmReply { model, ..LlmReply::default() },
            refusal: String::new(),
            finish_reason: None,
            error: None,
            has_choice: false,
            is_done: false,
        }
    }

    /// Whether no further bytes can change the result.
    pub(super) fn is_done(&self) -> bool {
        self.is_done || self.error.is_some()
    }

    pub(super) fn push_bytes(&mut self, bytes: &[u8]) {
        let mut search_start = self.buffer.len();
        self.buffer.extend_from_slice(bytes);
        while !self.is_done()
            && let Some(index) = memchr::memchr(b'\n', &self.buffer[search_start..])
        {
            let line = self.buffer.split_to(search_start + index + 1);
            self.parse_line(&line);
            search_start = 0;
        }
    }

    /// Handles the end of the body.
    pub(super) fn end_body(&mut self) {
        self.push_bytes(b"\n");
        match self.document.take() {
            Some(document) => self.parse_event(&document),
            None if self.is_done() => {}
            None => self.abort_body("the stream ended without a finish reason or [DONE]".to_owned()),
        }
        self.is_done = true;
    }

    /// Handles a body that was cut short by `cause`. After a finish reason, only the token counts can be missing.
    pub(super) fn abort_body(&mut self, cause: String) {
        if self.finish_reason.is_none() {
            self.error = Some(cause);
        }
        self.is_done = true;
    }

    fn parse_line(&mut self, line: &[u8]) {
        let Some(data) = line.strip_prefix(b"data:") else {
            if let Some(document) = &mut self.document {
                document.extend_from_slice(line);
            }
            return;
        };
        self.document = None;
        match data.trim_ascii() {
            b"" => {}
            b"[DONE]" => self.is_done = true,
            event => self.parse_event(event),
        }
    }

    /// Adds a whole completion, or one event of a stream, to the reply.
    fn parse_event(&mut self, json: &[u8]) {
        let Ok(event) = serde_json::from_slice::<Value>(json) else {
            self.error = Some(format!("the response is not JSON: {}", String::from_utf8_lossy(json).trim()));
            return;
        };
        let choice = &event["choices"][0];
        let message = choice.get("delta").filter(|delta| delta.is_object()).unwrap_or(&choice["message"]);
        self.has_choice |= choice.is_object();
        self.push_content(&message["content"]);
        self.refusal.push_str(message["refusal"].as_str().unwrap_or_default());
        if let Some(reason) = choice["finish_reason"].as_str().filter(|reason| !reason.is_empty()) {
            self.finish_reason = Some(reason.to_lowercase());
        }
        if let Some(error) = [&event["error"], &choice["error"]].into_iter().find(|error| !error.is_null()) {
            self.error = Some(error["message"].as_str().map_or_else(|| error.to_string(), str::to_owned));
        } else if !event["choices"].is_array() && event["usage"].is_null() {
            self.error = Some(format!("the response is not a chat completion: {event}"));
        }
        if let Some(model) = event["model"].as_str().filter(|model| !model.is_empty()) {
            model.clone_into(&mut self.reply.model);
        }
        self.reply.tokens_in = event["usage"]["prompt_tokens"].as_u64().or(self.reply.tokens_in);
        self.reply.tokens_out = event["usage"]["completion_tokens"].as_u64().or(self.reply.tokens_out);
    }

    /// `content` is a string or a list of parts. Parts of other types, such as `thinking`, are not the answer.
    fn push_content(&mut self, content: &Value) {
        match content {
            Value::String(text) if !text.is_empty() => {
                self.reply.content.push_str(text);
                (self.on_chunk)(text);
            }
            Value::Array(parts) => parts.iter().for_each(|part| self.push_content(part)),
            part => match part["type"].as_str() {
                Some("text" | "output_text") => self.push_content(&part["text"]),
                Some("refusal") => self.refusal.push_str(part["refusal"].as_str().unwrap_or_default()),
                _ => {}
            },
        }
    }

    /// Returns the finish reason and the description of a reply that is not a success.
    fn find_failure(&self) -> Option<(&str, String)> {
        if let Some(error) = &self.error {
            return Some(("error", error.clone()));
        }
        if !self.refusal.is_empty() {
            return Some(("refusal", format!("the model refused: {}", self.refusal)));
        }
        match self.finish_reason.as_deref() {
            _ if !self.has_choice => Some(("error", "the response has no choices".to_owned())),
            Some(reason) if LENGTH_REASONS.contains(&reason) => {
                Some(("length", "the reply was truncated at maxTokens or at the model's length limit".to_owned()))
            }
            Some(reason) if !SUCCESS_REASONS.contains(&reason) => {
                Some((reason, format!("the reply is incomplete: its finish reason is \"{reason}\"")))
            }
            _ => None,
        }
    }

    /// Returns the reply, or an error that has the partial text in its `value` and `key` masked in its message.
    pub(super) fn into_result(self, key: Option<&str>) -> Result<LlmReply> {
        let Some((reason, cause)) = self.find_failure() else { return Ok(self.reply) };
        let code = if reason == "length" { ErrorCode::LimitExceeded } else { ErrorCode::Unavailable };
        let value = json!({ "content": self.reply.content, "finishReason": reason });
        Err(create_error(code, &cause, key).with_value(value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reply_is_independent_of_chunk_boundaries() {
        let stream = ": comment\r\n\r\ndata: {\"choices\":[{\"delta\":{\"content\":\"绿\"}}]}\r\n\r\n\
            data:{\"choices\":[{\"delta\":{\"content\":\"茶\"},\"finish_reason\":\"stop\"}]}";
        let document = "{\n\"choices\": [{\"message\": {\"content\": \"绿茶\"}}]\n}";
        for body in [stream, document] {
            for chunk_size in 1..=body.len() {
                let mut parser = ReplyParser::new(String::new(), &|_: &str| {});
                body.as_bytes().chunks(chunk_size).for_each(|chunk| parser.push_bytes(chunk));
                parser.end_body();
                assert_eq!(parser.into_result(None).unwrap().content, "绿茶");
            }
        }
    }
}
