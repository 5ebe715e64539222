//! Memory accounting for Workers.
//!
//! V8 maps a writable code range for each isolate. All of it counts against `RLIMIT_DATA`, although
//! little is ever resident, and V8 aborts if the mapping fails.

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use parking_lot::Mutex;

use crate::confine::{fatal, raw};

/// V8's minimum, to which it rounds a smaller size up.
pub(super) const CODE_RANGE_SIZE: usize = 64 << 20;
/// An upper bound on the heap and native memory that an isolate allocates before it has an out-of-memory handler.
const STARTUP_SIZE: usize = 32 << 20;

/// Raises the soft `RLIMIT_DATA` by [`CODE_RANGE_SIZE`] while it lives, if the hard limit allows that.
struct CodeRangeAllowance {
    is_applied: bool,
}

impl CodeRangeAllowance {
    fn acquire() -> Self {
        Self { is_applied: adjust_data_limit(CODE_RANGE_SIZE as i64).is_ok() }
    }
}

impl Drop for CodeRangeAllowance {
    fn drop(&mut self) {
        if self.is_applied {
            // Lowering a soft limit cannot fail.
            let _ = adjust_data_limit(-(CODE_RANGE_SIZE as i64));
        }
    }
}

/// Adds `delta` bytes to the soft `RLIMIT_DATA`.
fn adjust_data_limit(delta: i64) -> nix::Result<()> {
    static ADJUSTMENT_LOCK: Mutex<()> = Mutex::new(());
    let _guard = ADJUSTMENT_LOCK.lock();
    let (soft_limit, hard_limit) = getrlimit(Resource::RLIMIT_DATA)?;
    setrlimit(Resource::RLIMIT_DATA, soft_limit.saturating_add_signed(delta), hard_limit)
}

/// Makes room for the isolate of the calling Worker thread, until that thread ends. Exits with
/// [`fatal::OUT_OF_MEMORY`] if the isolate would not fit in the memory limit.
pub(super) fn reserve_isolate_memory() {
    thread_local! {
        static ALLOWANCE: CodeRangeAllowance = CodeRangeAllowance::acquire();
    }
    ALLOWANCE.with(|_| {});
    let mut probe = Vec::<u8>::new();
    if probe.try_reserve_exact(CODE_RANGE_SIZE + STARTUP_SIZE).is_err() {
        raw::exit(fatal::OUT_OF_MEMORY);
    }
    // An unused allocation could be optimized away.
    drop(std::hint::black_box(probe));
}
