//! Applies the memory limit to a cell and its subprocesses together.

use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::cgroup::MemoryCgroup;
use super::processes::Subprocesses;
use super::{BrokerConfig, sys};
use crate::confine::{get_memory_ceiling, process_tree};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(50);
/// Sampling goes on for this long without a subprocess, since a fork takes effect after it is allowed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// The interval without a subprocess, in a cell that `RLIMIT_DATA` does not bound.
const IDLE_SAMPLE_INTERVAL: Duration = Duration::from_millis(250);

/// Samples anonymous and shared memory while the cell has subprocesses.
pub(super) struct MemoryMonitor {
    limit: usize,
    /// A hard ceiling between samples, where one is available.
    cgroup: Option<MemoryCgroup>,
    /// `None` while there is nothing to sample.
    next_sample: Option<Instant>,
    last_activity: Instant,
    /// Whether the cell is sampled without subprocesses too. An addon can map shared memory, which
    /// `RLIMIT_DATA` does not count, and a browser needs that limit raised.
    is_continuous: bool,
}

impl MemoryMonitor {
    pub fn new(config: &BrokerConfig) -> Self {
        let limit = config.limits.memory;
        let create_cgroup = || MemoryCgroup::create(Pid::from_raw(config.cell_pid), get_memory_ceiling(limit));
        let cgroup = config.rules.runs_native_code().then(create_cgroup).flatten();
        let (now, is_continuous) = (Instant::now(), config.rules.native || config.rules.browser);
        Self { limit, cgroup, next_sample: is_continuous.then_some(now), last_activity: now, is_continuous }
    }

    pub fn start_sampling(&mut self) {
        self.last_activity = Instant::now();
        self.next_sample.get_or_insert(self.last_activity + SAMPLE_INTERVAL);
    }

    /// The milliseconds until the next sample, if there will be one.
    pub fn get_timeout_ms(&self) -> Option<u16> {
        self.next_sample.map(|time| time.saturating_duration_since(Instant::now()).as_millis() as u16 + 1)
    }

    /// Takes a sample if one is due, and returns whether it is over the limit.
    pub fn is_limit_exceeded(&mut self, subprocesses: &Subprocesses) -> bool {
        let now = Instant::now();
        if self.next_sample.is_none_or(|time| now < time) {
            return false;
        }
        let mut processes = subprocesses.list();
        let has_subprocesses = !processes.is_empty();
        if has_subprocesses {
            self.last_activity = now;
        }
        processes.push(subprocesses.cell);
        let is_over = |read: fn(Pid) -> usize| processes.iter().copied().map(read).sum::<usize>() > self.limit;
        // Resident sizes are cheap to read, but count a shared page once for each process. Proportional
        // sizes are read twice, because an exit during a reading moves shares between processes.
        let is_exceeded = (has_subprocesses || self.is_continuous)
            && is_over(read_resident_size)
            && (0..2).all(|_| is_over(read_proportional_size));
        let interval = (now - self.last_activity < IDLE_TIMEOUT).then_some(SAMPLE_INTERVAL);
        let interval = interval.or(self.is_continuous.then_some(IDLE_SAMPLE_INTERVAL));
        self.next_sample = interval.map(|interval| Instant::now() + interval);
        is_exceeded || self.cgroup.as_ref().is_some_and(MemoryCgroup::has_oom_kill)
    }
}

fn read_resident_size(pid: Pid) -> usize {
    read_size(pid, "status", ["RssAnon", "RssShmem"]).unwrap_or(0)
}

fn read_proportional_size(pid: Pid) -> usize {
    if process_tree::get_parent(pid).is_some_and(|parent| sys::shares_address_space(pid, parent)) {
        return 0;
    }
    read_size(pid, "smaps_rollup", ["Pss_Anon", "Pss_Shmem"]).unwrap_or_else(|| read_resident_size(pid))
}

/// The sum of `fields`, in bytes, from the `/proc` file `file_name` of `pid`.
fn read_size(pid: Pid, file_name: &str, fields: [&str; 2]) -> Option<usize> {
    let read_thread = |thread: Pid| sum_fields(&process_tree::read_proc_file(thread, file_name)?, fields);
    // A main thread that has exited shows no memory, while the other threads still use it.
    read_thread(pid).or_else(|| process_tree::list_threads(pid).find_map(read_thread))
}

fn sum_fields(text: &str, fields: [&str; 2]) -> Option<usize> {
    let parse_field = |name: &str| Some(process_tree::find_field(text, name)?.parse::<usize>().ok()? * 1024);
    fields.into_iter().map(parse_field).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_backed_pages_are_not_counted() {
        let status = "Name:\tdd\nRssAnon:\t     100 kB\nRssFile:\t    5000 kB\nRssShmem:\t       4 kB\n";
        assert_eq!(sum_fields(status, ["RssAnon", "RssShmem"]), Some(104 * 1024));
        assert_eq!(sum_fields("Name:\tzombie\n", ["RssAnon", "RssShmem"]), None);
    }

    #[test]
    fn both_sizes_include_memory_that_was_written() {
        let block = std::hint::black_box(vec![1_u8; 16 << 20]);
        assert!(read_resident_size(Pid::this()) >= block.len());
        // A test that forks at this moment shares the block.
        assert!(read_proportional_size(Pid::this()) >= block.len() / 4);
    }
}
