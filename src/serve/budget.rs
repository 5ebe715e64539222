//! Accounting for the memory that clients make the server use.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::Notify;

use crate::error::{Error, ErrorCode};

/// The delay that a client is asked to wait before it repeats a rejected request.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// A byte counter with a limit. Callers check [`ByteBudget::is_full`] before they reserve, so one
/// message of any size fits into an empty budget.
pub(super) struct ByteBudget {
    limit: usize,
    used: AtomicUsize,
    has_capacity: Notify,
    parent: Option<Arc<Self>>,
}

impl ByteBudget {
    /// Creates a budget of `limit` bytes whose reservations also count against `parent`.
    pub fn new(limit: usize, parent: Option<&Arc<Self>>) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0), has_capacity: Notify::new(), parent: parent.cloned() })
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    pub fn is_full(&self) -> bool {
        self.used() >= self.limit
    }

    /// Counts `size` bytes until the reservation is dropped, even if that exceeds the limit.
    pub fn reserve(self: &Arc<Self>, size: usize) -> Reservation {
        let mut reservation = Reservation { budget: Arc::clone(self), size: 0 };
        reservation.resize(size);
        reservation
    }

    /// Reserves `size` bytes unless the budget is full.
    pub fn try_reserve(self: &Arc<Self>, size: usize) -> Option<Reservation> {
        (!self.is_full()).then(|| self.reserve(size))
    }

    /// Waits until the budget is not full.
    pub async fn wait_for_capacity(&self) {
        while self.is_full() {
            // Created before the second check, so that a release between the two is not missed.
            let released = self.has_capacity.notified();
            if self.is_full() {
                released.await;
            }
        }
    }

    fn replace(&self, old_size: usize, new_size: usize) {
        if new_size >= old_size {
            self.used.fetch_add(new_size - old_size, SeqCst);
        } else if self.used.fetch_sub(old_size - new_size, SeqCst) >= self.limit && !self.is_full() {
            self.has_capacity.notify_waiters();
        }
        if let Some(parent) = &self.parent {
            parent.replace(old_size, new_size);
        }
    }
}

/// Bytes that count against a [`ByteBudget`] until this is dropped.
pub(super) struct Reservation {
    budget: Arc<ByteBudget>,
    size: usize,
}

impl Reservation {
    pub fn resize(&mut self, size: usize) {
        self.budget.replace(std::mem::replace(&mut self.size, size), size);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// Creates the retryable error for a request that was rejected before it ran.
pub(super) fn create_overload_error(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Unavailable, message).with_retry_after(RETRY_DELAY)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn an_empty_budget_accepts_one_oversized_reservation() {
        let budget = ByteBudget::new(10, None);
        let reservation = budget.try_reserve(100);
        assert!(reservation.is_some() && budget.try_reserve(1).is_none());
        drop(reservation);
        assert_eq!(budget.used(), 0);
    }

    #[test]
    fn releasing_a_child_reservation_wakes_the_parent_s_waiters() {
        let parent = ByteBudget::new(10, None);
        let mut reservation = ByteBudget::new(100, Some(&parent)).reserve(20);
        let mut waiter = Box::pin(parent.wait_for_capacity());
        reservation.resize(10);
        assert!(waiter.as_mut().now_or_never().is_none());
        reservation.resize(9);
        assert!(waiter.now_or_never().is_some());
    }
}
