//! The messages that the host, the template and cells exchange, apart from how they are framed.

mod arguments;
pub(crate) mod catalog;
mod dialect;
pub(crate) mod log;
pub(crate) mod mcp;
pub(crate) mod output;
pub(crate) mod schema;
pub(crate) mod spec;

use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};

pub use self::dialect::Dialect;

/// The path by which a process executes its own program.
pub(crate) const OWN_PROGRAM: &str = "/proc/self/exe";
/// The first argument of the template's process.
pub(crate) const TEMPLATE_FLAG: &str = "--plugcell-template";
/// A host and its template must have the same.
pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The request that opens a debugger's session, and the notices that carry its messages.
pub(crate) const DEBUGGER_METHOD: &str = "debugger";
/// The notice at which a cell evaluates its entry as the main module.
pub(crate) const MAIN_METHOD: &str = "main";

/// How a cell's process ended.
#[derive(Clone, Debug, Eq, PartialEq, Deserialize, Serialize)]
pub(crate) enum Exit {
    Code(i32),
    Signal(i32),
    OutOfMemory,
    /// It never started, or its template is gone.
    Lost(String),
}

/// Whether this process has called [`init`](crate::init), and so can be executed again as a template.
pub(crate) static INITIALIZED: AtomicBool = AtomicBool::new(false);

pub(crate) fn is_initialized() -> bool {
    INITIALIZED.load(Ordering::Relaxed)
}
