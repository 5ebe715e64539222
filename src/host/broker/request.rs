//! Every request that a cell can make, and the permission that each needs.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::Value;
use url::Url;

use crate::error::{Error, ErrorCode, Result};
use crate::grants::Service;
use crate::host::pipeline::Approval;
use crate::llm::LlmRequest;
use crate::storage::{MemoryEntry, MemoryQuery, StateWrite};
use crate::transport::body;
use crate::transport::frame::Frame;

/// A request's method, with its parameters.
#[derive(Debug, Deserialize)]
pub(crate) enum CellRequest {
    #[serde(rename = "state.write")]
    WriteState(StateWrite),
    #[serde(rename = "config.set")]
    SetConfig {
        key: String,
        #[serde(default)]
        value: Value,
    },
    #[serde(rename = "memory.find")]
    FindMemory(Box<MemoryQuery>),
    #[serde(rename = "memory.get")]
    GetMemory { id: String },
    /// With an `id`, replaces that entry or creates it.
    #[serde(rename = "memory.put")]
    PutMemory(MemoryEntry),
    #[serde(rename = "memory.delete")]
    DeleteMemory { id: String },
    /// With `stream`, each piece of text arrives as progress before the whole reply.
    #[serde(rename = "llm.complete")]
    Complete {
        #[serde(flatten)]
        request: LlmRequest,
        #[serde(default)]
        stream: bool,
    },
    /// Calls a tool through the whole pipeline. Without `plugin`, the earliest that has the tool.
    #[serde(rename = "tools.call")]
    CallTool {
        plugin: Option<String>,
        tool: String,
        #[serde(default)]
        input: Value,
        session: Option<String>,
    },
    /// Runs the rest of a call that the plugin is wrapping.
    #[serde(rename = "tools.next")]
    ContinueCall { id: String },
    #[serde(rename = "approval.request")]
    RequestApproval(Approval),
    #[serde(rename = "agent.state")]
    GetAgentState(()),
    #[serde(rename = "agent.tick")]
    Tick(()),
    /// Starts ticking at this interval, or with none stops.
    #[serde(rename = "agent.schedule", rename_all = "camelCase")]
    ScheduleTicks { interval_ms: Option<u64> },
    #[serde(rename = "agent.message")]
    SendMessage {
        session: String,
        kind: String,
        #[serde(default)]
        content: Value,
    },
    #[serde(rename = "modules.fetch")]
    FetchModules(Vec<String>),
    /// The loader's last request before the plugin's code runs: the local files that it imports.
    #[serde(rename = "modules.seal")]
    SealModules(Vec<PathBuf>),
    /// Which of the program's own modules the cell has evaluated.
    #[serde(rename = "modules.used")]
    ReportModules(Vec<String>),
    /// Makes a memory with these entries, and gives its index.
    #[serde(rename = "test.seed")]
    CreateTestMemory(Vec<MemoryEntry>),
    /// Makes the memory with this index the one that the cell sees.
    #[serde(rename = "test.recall")]
    SelectTestMemory(usize),
    /// Checks and records a URL as `fetch` would.
    #[serde(rename = "test.fetch")]
    CheckTestUrl(Url),
}

/// What a plugin needs to make a request.
#[derive(Debug, Eq, PartialEq)]
pub(super) enum Requirement {
    /// It concerns only the plugin's own data or calls.
    Nothing,
    Service(Service),
    /// What it needs depends on its target, so serving it checks that.
    PerTarget,
    /// Only a file that `plugcell test` runs may make it.
    TestFile,
}

impl CellRequest {
    pub(super) fn decode(frame: &Frame) -> Result<Self> {
        let method = String::from_utf8_lossy(&frame.method);
        let decode = || {
            let parameters = body::to_json_text(frame)?;
            body::check_value_count(&parameters)?;
            serde_json::from_slice(&[b"{", &*serde_json::to_vec(&method)?, b":", &parameters, b"}"].concat())
        };
        decode().map_err(|cause: serde_json::Error| match cause.to_string() {
            cause if cause.starts_with(&format!("unknown variant `{method}`")) => create_unknown_method_error(&method),
            cause => Error::new(ErrorCode::InvalidInput, format!("{method:.60}: {cause:.400}")),
        })
    }

    pub(super) fn get_requirement(&self) -> Requirement {
        match self {
            Self::FindMemory(_) | Self::GetMemory { .. } => Requirement::Service(Service::MemoryRead),
            Self::PutMemory(_) | Self::DeleteMemory { .. } => Requirement::Service(Service::MemoryWrite),
            Self::Complete { .. } => Requirement::Service(Service::Llm),
            Self::Tick(()) | Self::ScheduleTicks { .. } | Self::SendMessage { .. } => {
                Requirement::Service(Service::Agent)
            }
            Self::CallTool { .. } | Self::FetchModules(_) => Requirement::PerTarget,
            Self::CreateTestMemory(_) | Self::SelectTestMemory(_) | Self::CheckTestUrl(_) => Requirement::TestFile,
            Self::WriteState(_)
            | Self::SetConfig { .. }
            | Self::ContinueCall { .. }
            | Self::RequestApproval(_)
            | Self::GetAgentState(())
            | Self::SealModules(_)
            | Self::ReportModules(_) => Requirement::Nothing,
        }
    }

    /// Storage is served in order, so that unawaited writes land as they were made. The rest overlaps.
    pub(super) fn is_ordered(&self) -> bool {
        !matches!(
            self,
            Self::Complete { .. }
                | Self::CallTool { .. }
                | Self::ContinueCall { .. }
                | Self::RequestApproval(_)
                | Self::GetAgentState(())
                | Self::Tick(())
                | Self::FetchModules(_)
        )
    }
}

pub(super) fn create_unknown_method_error(method: &str) -> Error {
    Error::new(ErrorCode::NotFound, format!("the host has no service \"{method:.60}\""))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::frame::Kind;

    fn decode(method: &str, json: &str, texts: &[&'static str]) -> Result<CellRequest> {
        let texts = texts.iter().map(|text| text.as_bytes().into()).collect();
        CellRequest::decode(&Frame {
            kind: Kind::Request,
            id: 1,
            method: method.to_owned().into(),
            json: json.to_owned().into(),
            texts,
        })
    }

    #[test]
    fn each_service_request_names_its_grant() {
        for (method, json, expected) in [
            ("memory.find", "{}", Requirement::Service(Service::MemoryRead)),
            ("memory.get", r#"{"id":"a"}"#, Requirement::Service(Service::MemoryRead)),
            ("memory.put", r#"{"text":"a"}"#, Requirement::Service(Service::MemoryWrite)),
            ("memory.delete", r#"{"id":"a"}"#, Requirement::Service(Service::MemoryWrite)),
            ("llm.complete", r#"{"messages":[],"stream":true}"#, Requirement::Service(Service::Llm)),
            ("agent.tick", "null", Requirement::Service(Service::Agent)),
            ("agent.schedule", r#"{"intervalMs":null}"#, Requirement::Service(Service::Agent)),
            ("agent.message", r#"{"session":"s","kind":"send"}"#, Requirement::Service(Service::Agent)),
            ("tools.call", r#"{"tool":"t"}"#, Requirement::PerTarget),
            ("test.recall", "0", Requirement::TestFile),
        ] {
            assert_eq!(decode(method, json, &[]).unwrap().get_requirement(), expected, "{method}");
        }
    }

    #[test]
    fn neither_the_method_nor_the_parameters_can_name_another_request() {
        assert_eq!(decode(r#"agent.tick":null,"x"#, "null", &[]).unwrap_err().code, ErrorCode::NotFound);
        assert_eq!(decode("agent.state", r#"null,"agent.tick":null"#, &[]).unwrap_err().code, ErrorCode::InvalidInput);
    }

    #[test]
    fn a_long_string_replaces_its_mark_once_and_never_a_key_or_a_quotation() {
        let json = r#"{"key":"a\"\u00000","value":{"\u00000":"\u00000"}}"#;
        let CellRequest::SetConfig { key, value } = decode("config.set", json, &["long \"text\""]).unwrap() else {
            panic!()
        };
        assert_eq!((&*key, value), ("a\"\u{0}0", serde_json::json!({ "\u{0}0": "long \"text\"" })));
        decode("config.set", r#"{"key":"\u00000","value":"\u00000"}"#, &["once"]).unwrap_err();
    }
}
