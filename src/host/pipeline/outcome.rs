//! The forms in which a call's result is read, and the one in which hooks see it.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::error::{Error, ErrorCode, Result};
use crate::protocol::output::{Content, Output, RawOutput, create_null};
use crate::transport::body;
use crate::transport::frame::Frame;

/// What a caller wants of a call: read from the cell's reply, or converted from an output that hooks have seen.
pub(crate) trait CallResult: Sized + Send {
    fn from_frame(frame: &Frame) -> serde_json::Result<Self>;

    fn from_raw(output: RawOutput) -> Result<Self>;
}

impl CallResult for Output {
    fn from_frame(frame: &Frame) -> serde_json::Result<Self> {
        body::decode(frame)
    }

    fn from_raw(output: RawOutput) -> Result<Self> {
        output.into_output()
    }
}

impl CallResult for RawOutput {
    fn from_frame(frame: &Frame) -> serde_json::Result<Self> {
        serde_json::from_slice(&body::to_json_text(frame)?)
    }

    fn from_raw(output: RawOutput) -> Result<Self> {
        Ok(output)
    }
}

/// Only what the plugin returned, as a `T`.
pub(crate) struct Parsed<T>(pub T);

impl<T: DeserializeOwned + Send> CallResult for Parsed<T> {
    fn from_frame(frame: &Frame) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Reply<T> {
            value: Option<T>,
        }
        body::decode(frame).and_then(|Reply { value }| value.map_or_else(|| serde_json::from_str("null"), Ok)).map(Self)
    }

    fn from_raw(output: RawOutput) -> Result<Self> {
        output.parse_value().map(Self)
    }
}

/// A result as hooks and other plugins see it.
#[derive(Deserialize, Serialize)]
pub(crate) struct Outcome {
    ok: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Error>,
    #[serde(default = "create_null")]
    value: Box<RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    content: Vec<Content>,
}

impl Outcome {
    /// Reads a hook's reply, which is null to leave things as they are.
    pub(super) fn from_frame(frame: &Frame) -> serde_json::Result<Option<Self>> {
        serde_json::from_slice(&body::to_json_text(frame)?)
    }

    pub(super) fn is_ok(&self) -> bool {
        self.ok
    }

    pub(super) fn has_error_code(&self, code: ErrorCode) -> bool {
        self.error.as_ref().is_some_and(|error| error.code == code)
    }

    /// Takes a reviewer's `replacement`. A value that it kept while it removed text would undo a redaction.
    pub(super) fn apply_review(&mut self, mut replacement: Self) {
        let keeps_text = replacement.text == self.text
            || self.text.as_deref().zip(replacement.text.as_deref()).is_some_and(|(old, new)| new.contains(old));
        let keeps_content = self.content.iter().all(|block| replacement.content.contains(block));
        if !keeps_text && !replacement.content.is_empty() && replacement.content == self.content {
            // Text blocks and embedded resources repeat what the text had.
            replacement.content.retain(|block| matches!(block, Content::Image { .. }));
            replacement.content.splice(..0, replacement.text.clone().map(|text| Content::Text { text }));
        }
        if let Some(original) = &self.error {
            replacement.error = replacement.error.map(|error| remove_unreviewed_fields(error, original));
        }
        if replacement.ok && !(keeps_text && keeps_content) && replacement.value.get() == self.value.get() {
            replacement.value = RawOutput::from(&replacement.text.as_deref().into()).value;
        }
        *self = replacement;
    }

    pub(super) fn into_result(self) -> Result<RawOutput> {
        match self {
            Self { ok: true, value, text, content, .. } => Ok(RawOutput { value, text, content }),
            Self { error, .. } => {
                Err(error.unwrap_or_else(|| Error::new(ErrorCode::PluginError, "a hook failed the call")))
            }
        }
    }
}

/// If a reviewer has removed text from the message of `original`, drops the members of `error` that it left as they were.
fn remove_unreviewed_fields(error: Error, original: &Error) -> Error {
    if error.message.contains(&original.message) {
        return error;
    }
    let mut failure = error.into_failure();
    failure.value.take_if(|value| original.value.as_ref() == Some(value));
    failure.cause.take_if(|cause| original.cause.as_ref() == Some(cause));
    failure.into()
}

impl From<Result<RawOutput>> for Outcome {
    fn from(result: Result<RawOutput>) -> Self {
        match result {
            Ok(RawOutput { value, text, content }) => Self { ok: true, error: None, value, text, content },
            Err(error) => Self { ok: false, error: Some(error), value: create_null(), text: None, content: Vec::new() },
        }
    }
}
