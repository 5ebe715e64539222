//! Loads that have begun and not ended, and guards that failed to load. Calls wait for a guard among
//! the first, and are refused while there is one of the second.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use super::dependencies::{DependencyNode, find_cycles};
use crate::error::{Error, ErrorCode, Result};

/// Loads count as stalled when none has finished for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct PendingLoad {
    pub name: String,
    /// Present once its code has been evaluated, from when `name` is final.
    pub dependencies: Option<Vec<String>>,
    /// Whether it is one of a set. Whoever awaits a single load knows when it has ended.
    pub is_in_set: bool,
    /// Whether it is, or may turn out to be, a guard of other plugins' calls.
    pub may_guard: bool,
    /// Its start-up's running calls of tools.
    pub startup_call_count: usize,
    /// Present once it is known to depend on itself.
    pub cycle_error: Option<Error>,
}

pub(crate) struct FailedGuard {
    pub name: String,
    pub key: String,
    pub error: Error,
}

#[derive(Default)]
struct Table {
    pending: BTreeMap<u64, PendingLoad>,
    failed_guards: Vec<FailedGuard>,
    finished_count: u64,
}

impl Table {
    /// A start-up that is waiting for a call cannot finish first, and nor can the loads that wait for it.
    fn find_blocking_guard(&self, is_from_plugin: bool) -> Option<&PendingLoad> {
        let mut earlier = self.pending.values().take_while(|load| !is_from_plugin || load.startup_call_count == 0);
        earlier.find(|load| load.may_guard)
    }

    fn may_provide(&self, name: &str) -> bool {
        self.pending.values().any(|load| load.name == name || load.dependencies.is_none())
    }

    fn mark_cycles(&mut self) {
        let to_node = |load: &PendingLoad| {
            Some(DependencyNode { name: load.name.clone(), dependencies: load.dependencies.clone()? })
        };
        let errors = find_cycles(&self.pending.values().map(to_node).collect::<Vec<_>>());
        for (load, error) in self.pending.values_mut().zip(errors) {
            load.cycle_error = load.cycle_error.take().or(error);
        }
    }
}

#[derive(Default)]
pub(crate) struct PendingLoads {
    table: watch::Sender<Table>,
    last_id: AtomicU64,
    /// Whether the table has any guard, so that a call need not lock it.
    has_guards: AtomicBool,
}

impl PendingLoads {
    fn modify(&self, change: impl FnOnce(&mut Table)) {
        self.table.send_modify(|table| {
            change(table);
            self.has_guards
                .store(!table.failed_guards.is_empty() || table.find_blocking_guard(false).is_some(), Release);
        });
    }

    /// Gives the load's id. Ids grow in the order in which loads begin.
    pub fn begin(&self, load: PendingLoad) -> u64 {
        let id = self.last_id.fetch_add(1, Relaxed);
        self.modify(|table| drop(table.pending.insert(id, load)));
        id
    }

    /// Does nothing once the load has finished.
    pub fn update(&self, id: u64, change: impl FnOnce(&mut PendingLoad)) {
        self.modify(|table| table.pending.get_mut(&id).map_or((), change));
    }

    /// Ends a load. A `failed_guard` replaces it in the same step, so that no call passes between.
    pub fn finish(&self, id: u64, failed_guard: Option<FailedGuard>) {
        self.modify(|table| {
            table.finished_count += u64::from(table.pending.remove(&id).is_some());
            if let Some(guard) = failed_guard {
                table.failed_guards.retain(|other| other.key != guard.key);
                table.failed_guards.push(guard);
            }
        });
    }

    /// Says whether there was one that `matches`.
    pub fn remove_failed_guard(&self, matches: impl Fn(&FailedGuard) -> bool) -> bool {
        let was_present = self.table.borrow().failed_guards.iter().any(&matches);
        if was_present {
            self.modify(|table| table.failed_guards.retain(|guard| !matches(guard)));
        }
        was_present
    }

    pub fn list_failed_guards(&self) -> Vec<(String, Error)> {
        self.table.borrow().failed_guards.iter().map(|guard| (guard.name.clone(), guard.error.clone())).collect()
    }

    pub fn has_guards(&self) -> bool {
        self.has_guards.load(Acquire)
    }

    /// The name of a guard that calls are waiting for.
    pub fn get_blocking_guard(&self) -> Option<String> {
        self.table.borrow().find_blocking_guard(false).map(|load| load.name.clone())
    }

    /// Waits until no guard is loading. Fails if one has failed.
    pub async fn wait_for_guards(&self, is_from_plugin: bool) -> Result<()> {
        self.wait_until(|table| !table.failed_guards.is_empty() || table.find_blocking_guard(is_from_plugin).is_none())
            .await;
        let table = self.table.borrow();
        let Some(FailedGuard { name, error, .. }) = table.failed_guards.first() else { return Ok(()) };
        Err(Error::new(ErrorCode::Vetoed, format!("plugin \"{name}\" guards this call, and failed to start: {error}"))
            .with_help(format!("fix that, or run without it: `plugcell disable {name}`")))
    }

    /// Waits until no pending load can turn out to be the plugin `name`, or `is_loaded` holds.
    pub async fn wait_for_plugin(&self, name: &str, is_loaded: impl Fn() -> bool) {
        self.wait_until(|table| is_loaded() || !table.may_provide(name)).await;
    }

    /// Waits until the load `id` has no dependency that is still loading. Fails if that can never be.
    pub async fn wait_for_dependencies(
        &self,
        id: u64,
        names: &[String],
        is_loaded: impl Fn(&str) -> bool,
    ) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        // The last member of a cycle to get here marks them all, before any of them leaves the table.
        self.modify(Table::mark_cycles);
        let mut error = None;
        self.wait_until(|table| {
            error = table.pending.get(&id).and_then(|load| load.cycle_error.clone());
            error.is_some() || names.iter().all(|name| is_loaded(name) || !table.may_provide(name))
        })
        .await;
        error.map_or(Ok(()), Err)
    }

    /// Waits for the loads before `id` that `matters` chooses, unless they stall or have dependencies to wait for.
    pub async fn wait_for_earlier(&self, id: u64, matters: impl Fn(&PendingLoad) -> bool) {
        let is_clear = |table: &Table| {
            let name = table.pending.get(&id).map(|load| &load.name);
            let depends_on_it =
                |load: &PendingLoad| load.dependencies.iter().flatten().any(|dependency| Some(dependency) == name);
            !table.pending.range(..id).any(|(_, load)| matters(load) && !depends_on_it(load))
        };
        self.wait_unless_stalled(is_clear).await;
    }

    /// Waits until no load is pending, or they stall.
    pub async fn wait_for_all(&self) {
        self.wait_unless_stalled(|table| table.pending.is_empty()).await;
    }

    /// Waits until one more load finishes. Says false at once if none is pending.
    pub async fn wait_for_next(&self) -> bool {
        let (is_pending, count) = {
            let table = self.table.borrow();
            (!table.pending.is_empty(), table.finished_count)
        };
        self.wait_until(|table| !is_pending || table.finished_count > count).await;
        is_pending
    }

    async fn wait_unless_stalled(&self, is_done: impl Fn(&Table) -> bool) {
        while !is_done(&self.table.borrow()) {
            let count = self.table.borrow().finished_count;
            if timeout(STALL_TIMEOUT, self.wait_until(|table| is_done(table) || table.finished_count > count))
                .await
                .is_err()
            {
                return;
            }
        }
    }

    async fn wait_until(&self, condition: impl FnMut(&Table) -> bool) {
        let _ = self.table.subscribe().wait_for(condition).await;
    }
}
