//! Polling briefly instead of sleeping, when the other side has been answering quickly.
//!
//! Waking a sleeping process costs ten times what a small call does. Polling pays only while the
//! other side has a core of its own, so each miss doubles the number of waits that do not try it.
//! Hits wear that number down again, or the odd collection would keep it at its highest.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

/// The longest poll.
const WINDOW: Duration = Duration::from_micros(120);
/// How long a poll keeps its core.
const EAGER: Duration = Duration::from_micros(10);
/// A yield that takes longer has let something else run.
const SWITCH: Duration = Duration::from_micros(3);
/// A wait that slept for less than this might have been caught by polling.
const NEARLY: Duration = Duration::from_micros(200);
const MAX_BACKOFF: u32 = 4096;

static HAS_SPARE_CORE: LazyLock<bool> = LazyLock::new(|| crate::confine::raw::usable_cores() > 1);

#[derive(Debug)]
pub(crate) struct Spin {
    /// How many quick waits must pass before the next poll.
    rest: AtomicU32,
    backoff: AtomicU32,
    /// Whether the last wait was a short one.
    was_quick: AtomicBool,
    /// Whether the last answer came while this side had given its core away.
    shares_core: AtomicBool,
}

impl Default for Spin {
    fn default() -> Self {
        let (was_quick, shares_core) = Default::default();
        Self { rest: AtomicU32::new(2), backoff: AtomicU32::new(1), was_quick, shares_core }
    }
}

impl Spin {
    /// Tries `attempt` until it succeeds or the window closes, unless that is unlikely to pay.
    pub fn poll<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
        if self.rest.load(Relaxed) > 0 || !*HAS_SPARE_CORE {
            return None;
        }
        let (start, mut waited, mut found) = (Instant::now(), Duration::ZERO, attempt());
        let mut shares_core = self.shares_core.load(Relaxed);
        while found.is_none() && waited < WINDOW {
            // The other side may have been woken on this very core.
            let yields = shares_core || waited > EAGER;
            if yields {
                std::thread::yield_now();
            }
            let before = waited;
            (found, waited) = (attempt(), start.elapsed());
            shares_core = yields && waited - before > SWITCH;
        }
        self.shares_core.store(shares_core, Relaxed);
        if found.is_some() && waited < NEARLY {
            self.backoff.store((self.backoff.load(Relaxed) * 31 / 32).max(1), Relaxed);
        } else {
            // A yield that gave a busy core away costs as much as a hundred misses.
            let backoff = self.backoff.load(Relaxed) * if waited > NEARLY * 4 { 64 } else { 2 };
            self.backoff.store(backoff.min(MAX_BACKOFF), Relaxed);
            self.rest.store(backoff.min(MAX_BACKOFF) / 2, Relaxed);
        }
        self.was_quick.store(found.is_some(), Relaxed);
        found
    }

    /// Where polling does not pay and answers are still quick, has `wait` block for as long as a poll would.
    pub fn block_briefly<T>(&self, wait: impl FnOnce(Duration) -> Option<T>) -> Option<T> {
        let start = self.was_quick.load(Relaxed).then(Instant::now)?;
        wait(WINDOW).inspect(|_| self.learn(start.elapsed()))
    }

    /// Notes how long a wait took that ended in sleep.
    pub fn learn(&self, waited: Duration) {
        self.was_quick.store(waited < NEARLY, Relaxed);
        if waited < NEARLY {
            self.rest.store(self.rest.load(Relaxed).saturating_sub(1), Relaxed);
        }
    }
}
