//! Checks that repeating an operation leaks no memory, descriptors or processes.

use std::fmt;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::{Result, processes};

/// How much memory may grow after the warm-up.
const MAX_GROWTH_MIB: f64 = 5.0;
/// How much more the total may grow for each cell that serves traffic, since V8 sizes its heap by the allocation rate.
const MAX_HEAP_GROWTH_MIB: f64 = 32.0;
/// How long replaced cells may take to exit.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(20);

/// How many steps a scenario runs. The `total` includes the `warm_up`.
#[derive(Clone, Copy)]
pub struct Steps {
    pub warm_up: usize,
    pub total: usize,
}

/// What the host, the template and the cells use.
pub struct Usage {
    /// The anonymous memory of the host alone.
    host_mib: f64,
    total_mib: f64,
    descriptor_count: usize,
    process_count: usize,
}

impl Usage {
    /// Waits a second first, for the cells that are starting or exiting.
    pub async fn measure_when_idle() -> Self {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let pids = processes::list_process_tree();
        Self {
            host_mib: processes::read_mib(std::process::id(), "smaps_rollup", "Anonymous:"),
            total_mib: processes::measure_footprint(),
            descriptor_count: pids.iter().map(|pid| processes::list_entries(*pid, "fd").len()).sum(),
            process_count: pids.len(),
        }
    }

    /// Names the first resource that has grown too much since `baseline`.
    fn find_leak(&self, baseline: &Self, busy_cell_count: u32) -> Option<&'static str> {
        let max_total_growth_mib = MAX_GROWTH_MIB + MAX_HEAP_GROWTH_MIB * f64::from(busy_cell_count);
        let checks = [
            ("processes", self.process_count > baseline.process_count),
            ("descriptors", self.descriptor_count > baseline.descriptor_count),
            ("host memory", self.host_mib > baseline.host_mib + MAX_GROWTH_MIB),
            ("memory", self.total_mib > baseline.total_mib + max_total_growth_mib),
        ];
        checks.into_iter().find_map(|(resource, has_grown)| has_grown.then_some(resource))
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host_mib, total_mib, descriptor_count, process_count } = self;
        write!(f, "{total_mib:.0} MiB (host {host_mib:.1}), {descriptor_count} descriptors, {process_count} processes")
    }
}

/// Calls `run_steps` with the warm-up's steps and then with the rest, and fails if the rest leaks.
///
/// `unit` names the steps, in the plural. `busy_cell_count` is the number of cells that serve traffic meanwhile.
pub async fn check_flat_usage(
    unit: &str,
    steps: Steps,
    busy_cell_count: u32,
    mut run_steps: impl AsyncFnMut(Range<usize>) -> Result,
) -> Result {
    let (start, Steps { warm_up, total }) = (Instant::now(), steps);
    run_steps(0..warm_up).await?;
    let baseline = Usage::measure_when_idle().await;
    run_steps(warm_up..total).await?;
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    loop {
        let usage = Usage::measure_when_idle().await;
        let summary = format!("{baseline} after {warm_up}; {usage} after all");
        let Some(resource) = usage.find_leak(&baseline, busy_cell_count) else {
            println!("{total} {unit}: {summary} ({:.1?})", start.elapsed());
            return Ok(());
        };
        assert!(Instant::now() < deadline, "{total} {unit} leaked {resource}: {summary}");
    }
}
