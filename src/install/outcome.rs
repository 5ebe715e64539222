//! What an installer reports while it works, and when it has finished.

use std::fmt;

use serde::Serialize;

use super::changes::ToolChange;
use super::fetch::Source;
use crate::error::Error;
use crate::grants::Permissions;

/// Progress of an [`Installer`](super::Installer).
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
#[non_exhaustive]
pub enum InstallEvent {
    /// Information for the operator.
    Note {
        /// One or more lines of text.
        message: String,
    },
    /// A problem that does not stop the operation.
    Warning {
        /// What went wrong.
        message: String,
    },
    /// A plugin needs consent. It is sent before the decision, even with `accept_all`.
    PermissionRequest {
        /// The plugin's name.
        plugin: String,
        /// The permissions that are not yet accepted. It may be empty at a first install.
        permissions: Permissions,
    },
    /// A new version of an MCP server differs in its tools. It is sent before the decision, even with `accept_all`.
    ToolChanges {
        /// The server's name.
        plugin: String,
        /// The differences from the installed version.
        changes: Vec<ToolChange>,
    },
    /// A download started or advanced. Both counts are increments.
    Download {
        /// The last segment of its URL.
        file: String,
        /// Additional bytes to expect.
        expected_bytes: u64,
        /// Bytes that have just arrived.
        received_bytes: u64,
    },
}

/// What an install or an update did.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum InstallStatus {
    /// The plugin was not installed before.
    Installed,
    /// It replaced an installed version.
    Updated,
    /// The source has the files that are installed.
    Unchanged,
    /// The source has other files, and `check_only` left them uninstalled.
    Outdated,
}

/// What is known of a manifest's `signature`.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SignatureStatus {
    /// It was not verified, and proves nothing about the publisher.
    Unverified,
}

/// The result of an [`Install`](super::Install).
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct InstallOutcome {
    /// The name that the plugin is installed under.
    pub name: String,
    /// The version that the source has.
    pub version: String,
    /// The source, without credentials.
    pub source: String,
    /// What was done.
    pub status: InstallStatus,
    /// Present if the manifest has a `signature`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signature: Option<SignatureStatus>,
    /// How the tools of an MCP server differ from those of the version that was installed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_changes: Vec<ToolChange>,
    /// Why an MCP server did not start. It is installed, so that it can be given settings and grants.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_error: Option<Error>,
}

impl InstallOutcome {
    pub(super) fn new(name: &str, version: &str, source: &Source, status: InstallStatus) -> Self {
        let (name, version, source) = (name.to_owned(), version.to_owned(), source.to_string());
        Self { name, version, source, status, signature: None, tool_changes: Vec::new(), start_error: None }
    }
}

impl fmt::Display for InstallOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, version, source, status, .. } = self;
        match status {
            InstallStatus::Installed => write!(f, "Installed {name} {version}"),
            InstallStatus::Updated => write!(f, "Updated {name} to {version}"),
            InstallStatus::Unchanged => write!(f, "{name} {version} is up to date"),
            InstallStatus::Outdated => write!(f, "{name} can be updated to {version} from {source}"),
        }
    }
}

/// The result of a [`Remove`](super::Remove).
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "status", rename = "removed")]
#[non_exhaustive]
pub struct RemoveOutcome {
    /// The name, path or source that was removed.
    pub name: String,
    /// Whether its settings and data were deleted too.
    pub purged: bool,
}

impl fmt::Display for RemoveOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self { name, purged: true } => write!(f, "Removed {name}, with its settings and data"),
            Self { name, purged: false } => write!(f, "Removed {name}; its settings and data are kept (see --purge)"),
        }
    }
}
