//! What a call reports: its progress, and its result.

use std::borrow::Cow;

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::error::{Error, ErrorCode, Result};

/// A part of a result that text cannot carry.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Content {
    /// Text between other parts.
    Text {
        /// The text.
        text: String,
    },
    /// A picture.
    Image {
        /// Its bytes, in base64.
        data: String,
        /// Its media type.
        #[serde(rename = "mimeType")]
        mime_type: String,
    },
    /// A block of another kind that MCP defines, such as audio or a resource.
    #[serde(untagged)]
    Other(Value),
}

/// What a call gave.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Output {
    /// What the plugin returned.
    pub value: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    /// The result in parts, if it has any that text cannot carry.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub content: Vec<Content>,
}

impl Output {
    /// What a model should read.
    pub fn text(&self) -> Cow<'_, str> {
        match (&self.text, &self.value) {
            (Some(text), _) | (None, Value::String(text)) => text.into(),
            (None, value) => value.to_string().into(),
        }
    }
}

impl From<Value> for Output {
    fn from(value: Value) -> Self {
        Self { value, ..Self::default() }
    }
}

/// A call's result as `--json` prints it, and as the servers send it.
pub fn result_to_json(result: Result<Output>) -> Value {
    match result {
        Ok(output) => {
            let text = output.text().into_owned();
            let mut json = json!({ "ok": true });
            json["value"] = output.value;
            json["text"] = text.into();
            if !output.content.is_empty() {
                json["content"] = json!(output.content);
            }
            json
        }
        Err(error) => {
            let mut failure = error.into_failure();
            let value = failure.value.take();
            let mut json = json!({ "ok": false, "error": failure });
            if let Some(value) = value {
                json["value"] = value;
            }
            json
        }
    }
}

/// An [`Output`] whose value stays JSON text. A tree of `Value`s can take forty times the memory.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct RawOutput {
    #[serde(default = "create_null")]
    pub value: Box<RawValue>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub content: Vec<Content>,
}

pub(crate) fn create_null() -> Box<RawValue> {
    RawValue::NULL.to_owned()
}

impl RawOutput {
    /// What a model should read.
    pub fn text(&self) -> Cow<'_, str> {
        match (&self.text, self.value.get()) {
            (Some(text), _) => text.into(),
            (None, json) if json.starts_with('"') => serde_json::from_str::<String>(json).unwrap_or_default().into(),
            (None, json) => json.into(),
        }
    }

    pub fn parse_value<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(self.value.get())
            .map_err(|cause| Error::new(ErrorCode::PluginError, format!("the result cannot be read: {cause}")))
    }

    pub fn into_output(self) -> Result<Output> {
        Ok(Output { value: self.parse_value()?, text: self.text, content: self.content })
    }
}

impl From<&Value> for RawOutput {
    fn from(value: &Value) -> Self {
        let value = serde_json::value::to_raw_value(value).expect("every Value is JSON");
        Self { value, text: None, content: Vec::new() }
    }
}

/// Serializes a call's result in the shape of [`result_to_json`].
pub(crate) struct CallReport(pub Result<RawOutput>);

impl Serialize for CallReport {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let output = match &self.0 {
            Ok(output) => output,
            Err(error) => return result_to_json(Err(error.clone())).serialize(serializer),
        };
        let mut members = serializer.serialize_map(None)?;
        members.serialize_entry("ok", &true)?;
        members.serialize_entry("value", &output.value)?;
        match (&output.text, output.value.get().starts_with('"')) {
            (None, true) => members.serialize_entry("text", &output.value)?,
            _ => members.serialize_entry("text", &output.text())?,
        }
        if !output.content.is_empty() {
            members.serialize_entry("content", &output.content)?;
        }
        members.end()
    }
}

/// A report from a running call.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Progress {
    /// How far it has come.
    Progress {
        /// Grows with each report.
        progress: f64,
        /// What `progress` will reach, where known.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        #[cfg_attr(test, ts(optional))]
        total: Option<f64>,
        /// What it is doing.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        #[cfg_attr(test, ts(optional))]
        message: Option<String>,
    },
    /// A piece of streamed text.
    Chunk {
        /// The piece.
        text: String,
    },
    /// Something to show the user.
    Ui {
        /// `markdown`, `code`, `image`, `chart`, `table`, `panel`, `form` or `clear`.
        kind: String,
        /// What to show.
        #[serde(default)]
        #[cfg_attr(test, ts(type = "unknown"))]
        data: Value,
    },
}
