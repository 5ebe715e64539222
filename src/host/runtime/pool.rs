//! Work done ahead of a load: cells forked and waiting, and modules evaluated in the template.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::template::{Process, Template};

/// How many cells evaluate one of the program's own modules for themselves, before the template does.
pub(crate) const PRELOAD_THRESHOLD: usize = 2;
const REFILL_DELAY: Duration = Duration::from_millis(1);

/// The template, and its forks that no plugin has yet.
pub(crate) struct CellPool {
    template: Template,
    is_confined: bool,
    spare_count: usize,
    spares: Mutex<VecDeque<Process>>,
    /// How many cells have evaluated each of the program's own modules for themselves.
    module_uses: Mutex<HashMap<String, usize>>,
}

impl CellPool {
    pub fn new(template: Template, is_confined: bool, spare_count: usize) -> Self {
        let pool = Self { template, is_confined, spare_count, spares: Mutex::default(), module_uses: Mutex::default() };
        pool.fill_to(spare_count);
        pool
    }

    pub fn get_template_pid(&self) -> Option<u32> {
        self.template.get_pid()
    }

    pub fn take_process(&self, threaded: bool) -> io::Result<Process> {
        let mut spares = self.spares.lock();
        spares.retain(|spare| !spare.handle.has_exited());
        spares.pop_front_if(|_| !threaded).map_or_else(|| self.template.fork(threaded, self.is_confined, false), Ok)
    }

    /// A cell with pipes of its own on descriptors 0 and 1, which no spare has.
    pub fn fork_with_stdio(&self, threaded: bool) -> io::Result<Process> {
        self.template.fork(threaded, self.is_confined, true)
    }

    /// Called as a load begins, so that its cell starts while the host reads its files.
    pub fn prefork(&self) {
        self.fill_to(1);
    }

    /// Called once a load is done. The fork waits a little, so as not to compete with the first call.
    pub fn schedule_refill(self: &Arc<Self>) {
        let pool = Arc::downgrade(self);
        tokio::spawn(async move {
            tokio::time::sleep(REFILL_DELAY).await;
            pool.upgrade().inspect(|pool| pool.fill_to(pool.spare_count));
        });
    }

    fn fill_to(&self, count: usize) {
        let mut spares = self.spares.lock();
        let missing_count = count.saturating_sub(spares.len());
        spares.extend((0..missing_count).map_while(|_| self.template.fork(false, self.is_confined, false).ok()));
    }

    /// Counts a cell's use of `modules`, and has the template evaluate those that are common.
    pub fn count_module_uses(&self, modules: Vec<String>) {
        for module in modules.into_iter().filter(|module| crate::embedded::is_warmable(module)) {
            let mut uses = self.module_uses.lock();
            let count = uses.entry(module.clone()).or_default();
            *count += 1;
            if *count == PRELOAD_THRESHOLD {
                self.template.preload(module);
                self.spares.lock().clear();
            }
        }
    }
}
