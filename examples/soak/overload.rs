//! Offers a plugin twice the calls that it can serve, and checks that the excess is shed and the rest succeeds.

use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use plugcell::{ErrorCode, Limits, Output, Plugin};
use tokio::task::JoinSet;

use crate::usage::{Steps, check_flat_usage};
use crate::{Result, create_host, write_plugin};

const PLUGIN: &str = r#"
export default { capabilities: {
  sleep: (ms) => new Promise((resolve) => setTimeout(resolve, ms, ms)),
  spin(ms) { for (const end = performance.now() + ms; performance.now() < end;); return ms; },
} };"#;

const CALL_TIMEOUT: Duration = Duration::from_secs(1);
/// This many concurrent callers saturate either workload, with no call near its deadline.
const SATURATING_CALLER_COUNT: usize = 8;
/// Each of them makes this many calls to measure the capacity.
const CALLS_PER_CALLER: usize = 20;

/// A tool, and what limits its throughput.
pub struct Workload {
    name: &'static str,
    tool: &'static str,
    call_ms: u32,
    /// How many calls make progress at once.
    parallelism: u32,
    calls_in_flight: usize,
}

pub const SLOT_BOUND: Workload =
    Workload { name: "slot-bound", tool: "sleep", call_ms: 50, parallelism: 8, calls_in_flight: 8 };
pub const CPU_BOUND: Workload =
    Workload { name: "CPU-bound", tool: "spin", call_ms: 10, parallelism: 1, calls_in_flight: 256 };

#[derive(Default)]
struct Statistics {
    success_count: u32,
    shed_count: u32,
    timeout_count: u32,
    /// From the first call of each period of overload until its last result.
    elapsed: Duration,
}

impl Statistics {
    /// Counts `result`. Any error but a shed call or a timeout is returned.
    fn record_result(&mut self, result: plugcell::Result<Output>) -> Result {
        match result {
            Ok(_) => self.success_count += 1,
            Err(error) if error.code == ErrorCode::Unavailable => {
                assert!(error.retry_after_ms.is_some(), "a shed call has no retry_after_ms: {error}");
                self.shed_count += 1;
            }
            Err(error) if error.code == ErrorCode::Timeout => self.timeout_count += 1,
            Err(error) => return Err(error.context("a call failed under overload").into()),
        }
        Ok(())
    }
}

/// Fails if the goodput is below `min_goodput_ratio` times the plugin's measured capacity.
pub async fn overload_plugin(directory: &Path, workload: &Workload, seconds: Steps, min_goodput_ratio: f64) -> Result {
    let (host, mut limits) = (create_host(directory).await?, Limits::default());
    limits.calls_in_flight = workload.calls_in_flight;
    let plugin = host.load(write_plugin(directory, "overloaded.js", PLUGIN)?).limits(limits).await?;
    let capacity = measure_capacity(&plugin, workload).await?;
    // The nominal capacity is an upper bound, so a slow measurement cannot lower the load.
    let offered_rate = 2 * workload.parallelism * 1000 / workload.call_ms;

    let mut statistics = Statistics::default();
    let offer_load = async |period: Range<usize>| -> Result {
        let (start, mut calls) = (Instant::now(), JoinSet::new());
        // Missed ticks come in a burst, so the load does not depend on the results.
        let mut arrivals = tokio::time::interval(Duration::from_secs(1) / offered_rate);
        for _ in 0..period.len() * offered_rate as usize {
            arrivals.tick().await;
            calls.spawn(plugin.call(workload.tool, workload.call_ms).timeout(CALL_TIMEOUT).into_future());
            while let Some(result) = calls.try_join_next() {
                statistics.record_result(result?)?;
            }
        }
        while let Some(result) = calls.join_next().await {
            statistics.record_result(result?)?;
        }
        statistics.elapsed += start.elapsed();
        Ok(())
    };
    check_flat_usage(&format!("seconds of {} overload", workload.name), seconds, 1, offer_load).await?;

    let Statistics { success_count, shed_count, timeout_count, elapsed } = statistics;
    let goodput = f64::from(success_count) / elapsed.as_secs_f64();
    let ratio = goodput / capacity;
    println!(
        "  offered {offered_rate}/s, capacity {capacity:.0}/s, goodput {goodput:.0}/s ({:.0}%); \
         {shed_count} shed, {timeout_count} timed out",
        ratio * 100.0
    );
    assert!(shed_count > 0, "no call was shed at twice the capacity");
    assert!(ratio >= min_goodput_ratio, "goodput is {ratio:.2} of the capacity; expected at least {min_goodput_ratio}");
    Ok(host.shutdown().await?)
}

/// Returns the calls a second that `plugin` serves when each caller waits for its last result.
async fn measure_capacity(plugin: &Plugin, workload: &Workload) -> Result<f64> {
    let start = Instant::now();
    try_join_all((0..SATURATING_CALLER_COUNT).map(|_| call_in_sequence(plugin, workload))).await?;
    Ok((SATURATING_CALLER_COUNT * CALLS_PER_CALLER) as f64 / start.elapsed().as_secs_f64())
}

async fn call_in_sequence(plugin: &Plugin, workload: &Workload) -> Result {
    for _ in 0..CALLS_PER_CALLER {
        plugin.call(workload.tool, workload.call_ms).await?;
    }
    Ok(())
}
