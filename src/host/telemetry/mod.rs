//! Logs, the audit trail and events: what the host reports about its plugins.

mod audit;
mod denial;
mod events;
mod history;
mod logger;
mod sink;

pub(crate) use self::denial::{derive_grants, find_grantable_parent, format_grant_command, is_probe, remove_covered};
pub use self::events::{Audit, Event};
pub(crate) use self::history::Remedy;
pub(crate) use self::logger::{GrantTarget, PluginLogger};
pub(crate) use self::sink::{EventSink, TracingLog};
