//! Refuses at once a call that could not finish in time, so that the calls that are admitted do.
//!
//! A plugin has two capacities: its number of concurrent calls, and its one thread. For each, the
//! recent past predicts how long a new call would take.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout_at};

use super::Deadline;
use super::worker::Worker;
use crate::error::{Error, ErrorCode, Result};

const MAX_QUEUED: usize = 1 << 16;
/// A prediction must fit the remaining time with this factor to spare.
const SAFETY_FACTOR: f64 = 1.25;
/// With fewer requests in a process, its thread is not measured.
const MIN_BACKLOG: usize = 3;
/// A measurement of the thread lasts at least this long, and this many replies.
const MIN_WINDOW: Duration = Duration::from_millis(100);
const MIN_WINDOW_REPLIES: u64 = 3;
/// The share of a window for which a thread must have run to count as saturated.
const SATURATION: f64 = 0.8;

pub(super) struct Admission {
    slots: Semaphore,
    capacity: usize,
    queued_count: AtomicUsize,
    /// A moving average of how long a call keeps its slot.
    service_nanos: AtomicU64,
    thread_load: Mutex<Option<ThreadLoad>>,
}

/// The start of the current window, and the result of the last.
struct ThreadLoad {
    start: Instant,
    busy_time: Duration,
    reply_count: u64,
    /// The time between replies, if the thread was saturated.
    reply_interval: Option<Duration>,
}

/// One of the plugin's concurrent calls.
pub(super) struct Permit<'a> {
    admission: &'a Admission,
    pub start: Instant,
    _slot: SemaphorePermit<'a>,
}

impl Admission {
    pub fn new(capacity: usize) -> Self {
        let capacity = capacity.clamp(1, 1 << 20);
        let (queued_count, service_nanos, thread_load) = Default::default();
        Self { slots: Semaphore::new(capacity), capacity, queued_count, service_nanos, thread_load }
    }

    fn get_service_time(&self) -> Duration {
        Duration::from_nanos(self.service_nanos.load(Relaxed))
    }

    pub async fn admit(&self, plugin: &str, deadline: Deadline) -> Result<Permit<'_>> {
        match self.slots.try_acquire() {
            Ok(slot) => Ok(Permit { admission: self, start: Instant::now(), _slot: slot }),
            Err(_) => Box::pin(self.wait_for_slot(plugin, deadline)).await,
        }
    }

    async fn wait_for_slot(&self, plugin: &str, deadline: Deadline) -> Result<Permit<'_>> {
        let queued = QueuedCall::new(&self.queued_count);
        let predict_wait = || self.get_service_time().mul_f64(queued.position as f64 / self.capacity as f64);
        let fits = |time: Duration| Instant::now() + time.mul_f64(SAFETY_FACTOR) < deadline.instant;
        if queued.position <= MAX_QUEUED
            && fits(predict_wait() + self.get_service_time())
            && let Ok(Ok(slot)) = timeout_at(deadline.instant - self.get_service_time(), self.slots.acquire()).await
            // With a slot to spare, no other call loses by this one's chance.
            && (fits(self.get_service_time()) || self.queued_count.load(Relaxed) == 1)
        {
            return Ok(Permit { admission: self, start: Instant::now(), _slot: slot });
        }
        let cause = format!("it runs {} calls at once, and others are waiting", self.capacity);
        Err(create_overload_error(plugin, &cause, predict_wait())
            .with_help("retry later, or raise the limit with --max-calls"))
    }

    /// Fails if the worker's thread is saturated, and has more work than fits before `deadline`.
    pub fn check_saturation(&self, plugin: &str, worker: &Worker, deadline: Deadline) -> Result<()> {
        let backlog = worker.get_lease_count();
        let Some(mut load) = (backlog >= MIN_BACKLOG).then(|| self.thread_load.try_lock()).flatten() else {
            return Ok(());
        };
        let (now, busy_time, reply_count) =
            (Instant::now(), worker.runtime.get_busy_time(), worker.reply_count.load(Relaxed));
        let restart = |reply_interval| ThreadLoad { start: now, busy_time, reply_count, reply_interval };
        let load = load.get_or_insert_with(|| restart(None));
        let (elapsed, replies) = (now - load.start, reply_count.checked_sub(load.reply_count));
        match replies.zip(busy_time.checked_sub(load.busy_time)) {
            Some((replies @ MIN_WINDOW_REPLIES.., busy)) if elapsed >= MIN_WINDOW => {
                *load = restart((busy >= elapsed.mul_f64(SATURATION)).then(|| elapsed.div_f64(replies as f64)));
            }
            // The last window says nothing of a new process, or after a pause.
            Some(_) if elapsed < deadline.timeout => {}
            _ => *load = restart(None),
        }
        // Calls that share the thread can all end together, so each may wait for those that follow it too.
        match load.reply_interval.map(|interval| interval * backlog as u32) {
            Some(wait) if now + wait * 2 > deadline.instant => {
                let cause = format!("its thread is busy with {} calls", backlog - 1);
                Err(create_overload_error(plugin, &cause, wait)
                    .with_help("retry later, or allow more time with --timeout"))
            }
            _ => Ok(()),
        }
    }
}

impl Permit<'_> {
    /// Frees the slot. Only a call that `was_answered` tells how long calls take.
    pub fn release(self, was_answered: bool) {
        let average = &self.admission.service_nanos;
        // The average matters only under load.
        if was_answered && self.admission.slots.available_permits() < self.admission.capacity.div_ceil(2) {
            let (sample, before) = (self.start.elapsed().as_nanos() as u64, average.load(Relaxed));
            average.store(if before == 0 { sample } else { before - before / 4 + sample / 4 }, Relaxed);
        }
    }
}

struct QueuedCall<'a> {
    count: &'a AtomicUsize,
    /// From 1.
    position: usize,
}

impl<'a> QueuedCall<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        Self { count, position: count.fetch_add(1, Relaxed) + 1 }
    }
}

impl Drop for QueuedCall<'_> {
    fn drop(&mut self) {
        self.count.fetch_sub(1, Relaxed);
    }
}

fn create_overload_error(plugin: &str, cause: &str, retry_after: Duration) -> Error {
    let message = format!("plugin \"{plugin}\" is overloaded, and the call did not run: {cause}");
    Error::new(ErrorCode::Unavailable, message).with_retry_after(retry_after)
}
