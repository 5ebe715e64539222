//! The dialect of MCP servers: programs that speak the protocol on standard input and output.

mod detection;
mod settings;

pub(super) use self::detection::{detect_in_package, is_bundle_manifest, is_server_script};
pub(crate) use self::settings::ServerSettings;
use super::descriptor::Descriptor;
use crate::protocol::Dialect;

pub(super) static DESCRIPTOR: Descriptor = Descriptor::new(Dialect::Mcp);
