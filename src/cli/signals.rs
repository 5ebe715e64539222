//! Stopping a command: the first signal starts its clean-up, and the second ends the process.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Once};
use std::task::Poll;
use std::time::Duration;

use libc::{SIGHUP, SIGINT, SIGTERM, c_int};
use signal_hook::flag;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::task::AbortOnDropHandle;

use super::print;
use crate::error::{Error, ErrorCode, Result};
use crate::host::Host;

/// How long clean-up runs before the operator is told about it.
const SLOW_CLEANUP: Duration = Duration::from_secs(1);

/// The process's signal handlers. Until they are installed, the first signal ends the process.
static HANDLERS: LazyLock<Handlers> = LazyLock::new(Handlers::install);

struct Handlers {
    signals: Vec<c_int>,
    has_received: Arc<AtomicBool>,
}

impl Handlers {
    /// The second signal exits inside its handler, so it works even if the runtime is blocked.
    fn install() -> Self {
        let has_received = Arc::new(AtomicBool::new(false));
        let mut signals = vec![SIGINT, SIGTERM, SIGHUP];
        // `nohup` ignores SIGHUP so that the command outlives its terminal.
        signals.retain(|&number| number != SIGHUP || !is_ignored(number));
        for &number in &signals {
            // Actions run in the order of registration. Only a forbidden signal fails to register.
            let _ = flag::register_conditional_shutdown(number, 128 + number, Arc::clone(&has_received));
            let _ = flag::register(number, Arc::clone(&has_received));
        }
        Self { signals, has_received }
    }
}

fn is_ignored(number: c_int) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & (1 << (number - 1)) != 0)
}

/// Resolves once the process has received SIGINT, SIGTERM or SIGHUP.
pub(super) async fn wait_for_stop_signal() {
    let mut listeners: Vec<_> =
        HANDLERS.signals.iter().filter_map(|&number| signal(SignalKind::from_raw(number)).ok()).collect();
    std::future::poll_fn(|context| {
        let is_signalled = listeners.iter_mut().any(|listener| listener.poll_recv(context).is_ready());
        if is_signalled || HANDLERS.has_received.load(Ordering::SeqCst) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    tokio::spawn(report_slow_cleanup());
}

/// Drops `work` at the first signal, which lets it undo what it has begun.
pub(super) async fn run_until_interrupted<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        () = wait_for_stop_signal() => Err(Error::new(ErrorCode::Cancelled, "interrupted")),
        result = work => result,
    }
}

/// Unloads the plugins of `host`, and says so on stderr if that is slow.
pub(super) async fn shut_down(host: &Host) -> Result<()> {
    let _report = AbortOnDropHandle::new(tokio::spawn(report_slow_cleanup()));
    host.shutdown().await
}

async fn report_slow_cleanup() {
    static REPORT: Once = Once::new();
    tokio::time::sleep(SLOW_CLEANUP).await;
    REPORT.call_once(|| print::note("Waiting for calls and clean-up to finish. A second Ctrl-C or signal skips this."));
}
