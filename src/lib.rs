//! Runs JavaScript and TypeScript agent plugins unchanged, each in its own V8 isolate, in a
//! confined process that can touch only what the plugin was granted.
//!
//! ```no_run
//! use plugcell::Host;
//! use serde_json::json;
//!
//! fn main() -> plugcell::Result<()> {
//!     plugcell::init(); // first in main, before the async runtime starts
//!     run()
//! }
//!
//! #[tokio::main]
//! async fn run() -> plugcell::Result<()> {
//!     let host = Host::builder().build().await?;
//!     let plugin = host.load("plugins/weather").allow_env(["WEATHER_KEY"]).await?;
//!     let forecast = plugin.call("get_weather", json!({ "city": "Oslo" })).await?;
//!     println!("{}", forecast.text());
//!     host.shutdown().await
//! }
//! ```
//!
//! # The nouns
//!
//! - A [`Host`] is the trusted side, and never runs plugin code. [`HostBuilder`] replaces its
//!   [`services`], and sets its [`Limits`] and [`Policy`].
//! - A [`Plugin`] runs in a *cell*: a process forked from a warm V8 isolate. A cell that crashes
//!   or hangs fails its own calls, and the next call starts another.
//! - A [`Permission`] is something that a plugin may touch. [`Load`] says who grants what.
//! - An [`Error`] has an [`ErrorCode`] to match on, whether the host or the plugin failed.
//!
//! ```no_run
//! # async fn example(plugin: plugcell::Plugin) {
//! use plugcell::ErrorCode;
//!
//! match plugin.call("search", "rust").timeout(std::time::Duration::from_secs(5)).await {
//!     Ok(output) => println!("{}", output.value),
//!     Err(error) if error.code == ErrorCode::Timeout => println!("too slow"),
//!     Err(error) => eprintln!("{error}"),
//! }
//! # }
//! ```
//!
//! # In tests
//!
//! Cells run in a second copy of your program, which [`init`] takes over. A test has no `main` to
//! call that from, so name a program that does with [`HostBuilder::program`]: `plugcell` itself,
//! or your own as `env!("CARGO_BIN_EXE_<name>")`.

#![deny(missing_docs, unsafe_code)]
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports, reason = "parts of the store serve only commands"))]

#[cfg(not(target_os = "linux"))]
compile_error!("plugcell runs on Linux only");

#[cfg(feature = "cli")]
mod author;
mod cell;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod compile;
#[allow(unsafe_code)]
mod confine;
mod dialect;
mod digest;
mod embedded;
mod error;
mod grants;
mod host;
pub mod install;
mod json;
mod limits;
mod llm;
mod manifest;
mod net;
mod protocol;
mod secrets;
#[cfg(feature = "serve")]
pub mod serve;
pub mod services;
mod storage;
mod store;
mod time;
mod transport;

pub use crate::cell::init;
pub use crate::dialect::clarkos::{AgentState, Counters};
pub use crate::error::{Error, ErrorCode, Failure, Result};
pub use crate::grants::{Hosts, NetScope, Permission, Permissions, Preset, Service};
pub use crate::host::{
    Approval, Approver, Audit, Call, Description, Event, Host, HostBuilder, Load, McpClient, Plugin, Policy,
    PromptSection, Skill, Status, Tick, ToolCall,
};
pub use crate::limits::Limits;
pub use crate::manifest::{Panel, Setting};
pub use crate::protocol::Dialect;
pub use crate::protocol::catalog::{Catalog, Command, Parameter, Provider, Tool};
pub use crate::protocol::mcp::{McpCatalog, McpError};
pub use crate::protocol::output::{Content, Output, Progress, result_to_json};
