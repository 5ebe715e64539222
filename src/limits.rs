//! How much one plugin may use.

use std::time::Duration;

use serde::{Deserialize, Serialize};

const MIB: usize = 1 << 20;

/// The limits of one plugin. Not limited: CPU time between calls, and the size of the files in
/// the plugin's own directories.
///
/// ```
/// let mut limits = plugcell::Limits::default();
/// limits.call_timeout = std::time::Duration::from_secs(600);
/// ```
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Limits {
    /// The deadline of one call, with its queueing, its hooks and any restart. 30 seconds.
    pub call_timeout: Duration,
    /// The deadline of each of evaluation, activation and clean-up. Downloads do not count. 30 seconds.
    pub load_timeout: Duration,
    /// The deadline of a gate, an observer or an event's listener. 5 seconds.
    pub hook_timeout: Duration,
    /// Bytes of heap, buffers and WebAssembly memory, together with the memory of its subprocesses. 512 MiB.
    pub memory: usize,
    /// Subprocesses alive at once. 64.
    pub subprocesses: usize,
    /// Bytes of one input or result. 64 MiB.
    pub message_size: usize,
    /// Levels of nesting in one input or result, at most [`Limits::MAX_NESTING`]. 100.
    pub nesting: usize,
    /// Bytes of stored state. 64 MiB.
    pub state_size: usize,
    /// Log records and lines of output a second, at 4 KiB each on average. The rest are dropped,
    /// with a warning; audit records never are. 2,000.
    pub log_rate: u32,
    /// Calls running at once; further ones wait, or are refused at once if they could not finish in time. 256.
    pub calls_in_flight: usize,
}

impl Limits {
    /// The deepest nesting that can be allowed.
    pub const MAX_NESTING: usize = 120;
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            call_timeout: Duration::from_secs(30),
            load_timeout: Duration::from_secs(30),
            hook_timeout: Duration::from_secs(5),
            memory: 512 * MIB,
            subprocesses: 64,
            message_size: 64 * MIB,
            nesting: 100,
            state_size: 64 * MIB,
            log_rate: 2000,
            calls_in_flight: 256,
        }
    }
}

/// `bytes` in the largest unit that fits.
pub(crate) fn format_size(bytes: usize) -> String {
    match bytes {
        _ if bytes >= MIB => format!("{} MiB", (bytes + MIB / 2) / MIB),
        _ if bytes >= 1024 => format!("{} KiB", (bytes + 512) / 1024),
        _ => format!("{bytes} bytes"),
    }
}
