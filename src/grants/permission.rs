//! One permission, its spellings, and when one includes another.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::net::NetScope;
use super::presets::Preset;
use crate::error::{Error, ErrorCode};

/// A set of permissions.
pub type Permissions = BTreeSet<Permission>;

/// Something that a plugin may be allowed, or one thing that it tried.
///
/// As text: `net`, `net:example.com`, `fetch:https://example.com/v1`, `read`, `read:/data`,
/// `write:out`, `env:NAME`, `env:AWS_*`, `run:git`, `preset:git`, or a [`Service`].
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS), ts(type = "string"))]
#[serde(into = "String", try_from = "String")]
pub enum Permission {
    /// With no scope, every public address.
    Net(Option<NetScope>),
    /// A tree of files; with no scope, the workspace.
    Read(Option<PathBuf>),
    /// A tree of files; with no scope, the workspace.
    Write(Option<PathBuf>),
    /// A variable, or a prefix and `*`; with no scope, all of them.
    Env(Option<String>),
    /// A program by name or path; with no scope, any.
    Run(Option<String>),
    /// What a known program needs of the user's own files.
    Preset(Preset),
    /// One of the host's services.
    Service(Service),
}

/// A service of the host that a plugin needs a grant for.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Service {
    /// `memory:read`: reading the agent's memory.
    MemoryRead,
    /// `memory:write`, or `memory`: changing it, and reading it.
    MemoryWrite,
    /// `llm`: using the language model.
    Llm,
    /// `tools`: calling other plugins' tools.
    Tools,
    /// `calls`: seeing, changing and vetoing other plugins' calls, and seeing the agent's sessions.
    Calls,
    /// `agent`: sending to and steering the agent, answering approvals, and changing the tick's state.
    Agent,
    /// `native`: loading Node-API addons, which only the kernel and the syscall broker confine.
    Native,
}

impl Service {
    pub(crate) const ALL: [Self; 7] =
        [Self::MemoryRead, Self::MemoryWrite, Self::Llm, Self::Tools, Self::Calls, Self::Agent, Self::Native];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::MemoryRead => "memory:read",
            Self::MemoryWrite => "memory:write",
            Self::Llm => "llm",
            Self::Tools => "tools",
            Self::Calls => "calls",
            Self::Agent => "agent",
            Self::Native => "native",
        }
    }

    fn deed(self) -> &'static str {
        match self {
            Self::MemoryRead => "read the agent's memory",
            Self::MemoryWrite => "change the agent's memory",
            Self::Llm => "use the language model",
            Self::Tools => "call other plugins' tools",
            Self::Calls => "see and change other plugins' calls",
            Self::Agent => "steer the agent",
            Self::Native => "load native addons",
        }
    }
}

impl Permission {
    /// Whether everything that `other` stands for is within this. Paths are compared as they are
    /// written, so both must be absolute and free of links.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            _ if self == other => true,
            (Self::Net(None), Self::Net(Some(scope))) => !scope.is_private(),
            (Self::Net(Some(ours)), Self::Net(Some(theirs))) => ours.covers(theirs),
            (Self::Read(Some(tree)), Self::Read(Some(path))) | (Self::Write(Some(tree)), Self::Write(Some(path))) => {
                path.starts_with(tree)
            }
            (Self::Env(None), Self::Env(_)) | (Self::Run(None), Self::Run(_)) => true,
            (Self::Env(Some(pattern)), Self::Env(Some(name))) => {
                pattern.strip_suffix('*').is_some_and(|prefix| name.starts_with(prefix))
            }
            (Self::Service(Service::MemoryWrite), Self::Service(Service::MemoryRead)) => true,
            _ => false,
        }
    }

    /// The same without a URL's path, which is what help suggests to grant.
    pub(super) fn to_origin(&self) -> Self {
        match self {
            Self::Net(Some(scope)) => Self::Net(Some(scope.origin())),
            other => other.clone(),
        }
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        match self {
            Self::Read(path) | Self::Write(path) => path.as_deref(),
            _ => None,
        }
    }

    /// What comes before the colon, and what comes after it.
    fn parts(&self) -> (&'static str, Option<String>) {
        let shown = |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string());
        match self {
            Self::Net(scope) => ("net", scope.as_ref().map(NetScope::to_string)),
            Self::Read(path) => ("read", shown(path)),
            Self::Write(path) => ("write", shown(path)),
            Self::Env(name) => ("env", name.clone()),
            Self::Run(program) => ("run", program.clone()),
            Self::Preset(preset) => ("preset", Some(preset.name().to_owned())),
            Self::Service(service) => (service.name(), None),
        }
    }

    /// What it lets a plugin do, to follow "may".
    pub fn deed(&self) -> String {
        let (kind, scope) = self.parts();
        match (self, scope) {
            (Self::Net(Some(NetScope { secure: Some(_), .. })), Some(url)) => format!("fetch {url}"),
            (Self::Net(_), Some(address)) => format!("use the address {address}"),
            (Self::Net(_), None) => "use any public address".to_owned(),
            (Self::Env(_), Some(name)) => format!("read the environment variable {name}"),
            (Self::Env(_), None) => "read every environment variable".to_owned(),
            (Self::Run(_), None) => "run any program".to_owned(),
            (Self::Preset(preset), _) if *preset == Preset::BROWSER => "run Chromium or Chrome".to_owned(),
            (Self::Preset(preset), _) => format!("use your {} settings and credentials", preset.name()),
            (Self::Service(service), _) => service.deed().to_owned(),
            (_, Some(scope)) => format!("{kind} {scope}"),
            (_, None) => format!("{kind} the workspace"),
        }
    }

    /// The command-line flag that grants it.
    pub fn flag(&self) -> String {
        match (self, self.parts()) {
            (Self::Service(_) | Self::Preset(_), _) => format!("--allow={self}"),
            (_, (kind, Some(scope))) => format!("--allow-{kind}={scope}"),
            (_, (kind, None)) => format!("--allow-{kind}"),
        }
    }

    /// The list under `permissions` in a manifest that declares it, and its entry there.
    pub fn manifest_entry(&self) -> (&'static str, String) {
        let (_, scope) = self.parts();
        match self {
            Self::Net(None) => ("network", "fetch".to_owned()),
            Self::Net(_) => ("network", self.to_string()),
            Self::Read(_) | Self::Write(_) => ("filesystem", self.to_string()),
            Self::Env(_) => ("env", scope.unwrap_or_else(|| "*".to_owned())),
            Self::Run(_) => ("run", scope.unwrap_or_else(|| "*".to_owned())),
            Self::Preset(_) | Self::Service(_) => ("services", self.to_string()),
        }
    }
}

impl FromStr for Permission {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |why: String| Error::new(ErrorCode::InvalidInput, why);
        let text = text.trim();
        let name = if text == "memory" { "memory:write" } else { text };
        if let Some(service) = Service::ALL.into_iter().find(|service| service.name() == name) {
            return Ok(Self::Service(service));
        }
        let (kind, scope) = match text.split_once(':') {
            Some((_, scope)) if scope.is_empty() || scope.contains('\0') => {
                return Err(invalid(format!("the permission {text:?} has no valid scope after its colon")));
            }
            Some((kind, scope)) => (kind, Some(scope).filter(|scope| *scope != "*")),
            None => (text, None),
        };
        let tree = || scope.map(|path| PathBuf::from(path.trim_end_matches("/**").trim_end_matches("/*")));
        Ok(match kind {
            "net" | "fetch" => Self::Net(scope.map(str::parse).transpose().map_err(invalid)?),
            "read" => Self::Read(tree()),
            "write" => Self::Write(tree()),
            "env" => Self::Env(scope.map(str::to_owned)),
            "run" => Self::Run(scope.map(str::to_owned)),
            "preset" => Self::Preset(scope.unwrap_or_default().parse().map_err(invalid)?),
            _ => {
                return Err(invalid(format!("\"{text}\" is not a permission")).with_help(
                    "write net, read, write, env or run, each alone or with a colon and a scope; preset:NAME; \
                     or one of memory, memory:read, llm, tools, calls, agent, native",
                ));
            }
        })
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, self.parts()) {
            (Self::Net(Some(scope @ NetScope { secure: Some(_), .. })), _) => write!(f, "fetch:{scope}"),
            (_, (kind, Some(scope))) => write!(f, "{kind}:{scope}"),
            (_, (kind, None)) => f.write_str(kind),
        }
    }
}

impl From<Service> for Permission {
    fn from(service: Service) -> Self {
        Self::Service(service)
    }
}

impl From<Permission> for String {
    fn from(permission: Permission) -> Self {
        permission.to_string()
    }
}

impl TryFrom<String> for Permission {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}
