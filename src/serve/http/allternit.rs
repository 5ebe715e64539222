//! Calls and their results in the shapes of Allternit's HTTP adapter, for plugins of any dialect.

use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::response::HttpError;
use crate::error::{Error, ErrorCode, Result};
use crate::host::Call;
use crate::protocol::output::Content;
use crate::protocol::output::RawOutput;
use crate::serve::Directory;

/// What a client asks for: the body of `/execute`, a job of a batch, or a WebSocket message.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "an object such as {\"inputs\": {}}")]
pub(super) struct Job {
    pub function: String,
    inputs: Option<Value>,
    options: Option<JobOptions>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "options such as {\"stream\": true}")]
struct JobOptions {
    stream: bool,
    /// The agent's session, for plugins that keep state for each.
    session: Option<String>,
}

impl Job {
    pub fn is_streamed(&self) -> bool {
        self.options.as_ref().is_some_and(|options| options.stream)
    }

    /// Looks up the job's function, among the tools of `plugin` if that is given.
    pub async fn prepare_call(self, directory: &Directory, plugin: Option<&str>) -> Result<Call> {
        let tool = directory.find_tool(plugin, &self.function).await?;
        let call = directory.prepare_call(&tool, self.inputs.unwrap_or_else(|| json!({})));
        Ok(self.options.and_then(|options| options.session).into_iter().fold(call, Call::session))
    }
}

/// `{success, content?, data?, artifacts?, error?, metadata?}`, with each member kept as JSON text.
/// An Allternit plugin returns this shape. Another plugin's value becomes its `data`.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct JobResult {
    success: bool,
    #[serde(default, deserialize_with = "deserialize_member")]
    content: Option<Box<RawValue>>,
    #[serde(default, deserialize_with = "deserialize_member")]
    data: Option<Box<RawValue>>,
    #[serde(default, deserialize_with = "deserialize_member")]
    artifacts: Option<Box<RawValue>>,
    #[serde(default, deserialize_with = "deserialize_member")]
    error: Option<Box<RawValue>>,
    #[serde(default, deserialize_with = "deserialize_member")]
    pub metadata: Option<Box<RawValue>>,
    /// Supplies `content`, `data` and `artifacts` during serialization, which avoids copying them.
    #[serde(skip)]
    output: Option<RawOutput>,
}

/// Unlike the default for `Option`, this keeps a member that is `null`.
fn deserialize_member<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Box::<RawValue>::deserialize(deserializer).map(Some)
}

fn is_object(json: &RawValue) -> bool {
    json.get().starts_with('{')
}

impl JobResult {
    /// Converts the result of a call. Fails unless the plugin returned a value.
    pub fn from_call(result: Result<RawOutput>) -> Result<Self> {
        let output = match result {
            Ok(output) => output,
            Err(error) => return Self::from_reported_failure(error),
        };
        Ok(Self::parse(&output.value).unwrap_or_else(|| Self {
            success: true,
            output: Some(output),
            ..Self::default()
        }))
    }

    fn from_reported_failure(error: Error) -> Result<Self> {
        let value = error.value.as_ref().filter(|_| error.code == ErrorCode::PluginError);
        let Some(value) = value.and_then(|value| to_raw_value(value).ok()) else { return Err(error) };
        let own_result = Self::parse(&value).filter(|result| result.error.as_deref().is_some_and(is_object));
        Ok(own_result.unwrap_or_else(|| Self {
            data: Some(value),
            error: to_raw_value(&HttpError::from(error).error).ok(),
            ..Self::default()
        }))
    }

    fn parse(value: &RawValue) -> Option<Self> {
        is_object(value).then(|| serde_json::from_str(value.get()).ok()).flatten()
    }
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "image")]
struct ImageArtifact<'a> {
    id: String,
    format: &'a str,
    content: &'a str,
}

fn list_images(output: &RawOutput) -> Vec<ImageArtifact<'_>> {
    let images = output.content.iter().enumerate().filter_map(|(index, part)| match part {
        Content::Image { data, mime_type } => {
            Some(ImageArtifact { id: format!("image-{index}"), format: mime_type, content: data })
        }
        _ => None,
    });
    images.collect()
}

impl Serialize for JobResult {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("success", &self.success)?;
        if let Some(output) = &self.output {
            map.serialize_entry("content", &output.text())?;
            map.serialize_entry("data", &output.value)?;
            let images = list_images(output);
            if !images.is_empty() {
                map.serialize_entry("artifacts", &images)?;
            }
        }
        let members = [
            ("content", &self.content),
            ("data", &self.data),
            ("artifacts", &self.artifacts),
            ("error", &self.error),
            ("metadata", &self.metadata),
        ];
        for (key, value) in members {
            if let Some(value) = value {
                map.serialize_entry(key, value)?;
            }
        }
        map.end()
    }
}
