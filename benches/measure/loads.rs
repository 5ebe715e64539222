//! What a plugin costs to load, and to keep.

use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use plugcell::{Host, HostBuilder};
use serde_json::json;

use crate::stage::{CLOCK, SMALL, Sample, Stage, Times, stay_idle, warm_memory};
use crate::{Result, processes};

/// Long enough for the host to replace its spare cell.
const BETWEEN_LOADS: Duration = Duration::from_millis(10);

/// From asking for a plugin until its cell has been forked, and until its code runs, by the cell's own clock.
pub async fn start(count: usize) -> Result {
    let stage = Stage::new()?;
    let plugins = stage.copies(&CLOCK, "plugin", count)?;
    let mut figures = json!({});
    // The second round has warm caches.
    for _ in 0..2 {
        warm_for(count);
        let (host, _) = stage.start(stage.host().spares(0), &CLOCK).await?;
        let mut times: [Times; 2] = Default::default();
        for path in &plugins {
            let asked = SystemTime::UNIX_EPOCH.elapsed()?;
            let moments: [f64; 2] = host.load(path).await?.call("run", ()).parse().await?;
            for (times, ms) in times.iter_mut().zip(moments) {
                times.0.push(Duration::from_secs_f64(ms / 1e3) - asked);
            }
        }
        host.shutdown().await?;
        figures = json!({ "forked_ms": times[0].median_ms(), "running_ms": times[1].median_ms() });
    }
    Ok(figures)
}

pub async fn on_demand(sample: &Sample, count: usize) -> Result {
    cold_and_warm(sample, count, |host| host.spares(0), Duration::ZERO).await
}

pub async fn from_spare(count: usize) -> Result {
    cold_and_warm(&SMALL, count, |host| host, BETWEEN_LOADS).await
}

/// Loads the same plugins in two hosts. The second finds their compile caches in the store.
async fn cold_and_warm(sample: &Sample, count: usize, set: fn(HostBuilder) -> HostBuilder, pause: Duration) -> Result {
    let stage = Stage::new()?;
    let plugins = stage.copies(sample, "plugin", count)?;
    let mut figures = json!({});
    for cache in ["cold", "warm"] {
        warm_for(count);
        let (host, _) = stage.start(set(stage.host()), sample).await?;
        figures[cache] = load_each(&host, sample, &plugins, pause).await?;
        host.shutdown().await?;
    }
    Ok(figures)
}

async fn load_each(host: &Host, sample: &Sample, plugins: &[PathBuf], pause: Duration) -> Result {
    let (mut loads, mut calls) = (Times::default(), Times::default());
    for path in plugins {
        std::thread::sleep(pause);
        let plugin = loads.add(host.load(path)).await?;
        calls.add(plugin.call("run", (sample.input)())).await?;
    }
    Ok(json!({
        "load_ms": loads.median_ms(),
        "mean_load_ms": loads.mean_ms(),
        "first_load_ms": crate::stage::ms(loads.0[0]),
        "first_call_ms": calls.median_ms(),
    }))
}

/// Loads a second with no pause, on default settings and warm caches.
pub async fn rate(count: usize) -> Result {
    let stage = Stage::new()?;
    let plugins = stage.copies(&SMALL, "plugin", count)?;
    let mut figures = json!({});
    for (figure, batch) in [("cold_per_s", 1), ("per_s", 1), ("side_by_side_per_s", count)] {
        warm_for(count);
        let (host, _) = stage.start(stage.host(), &SMALL).await?;
        let start = Instant::now();
        for batch in plugins.chunks(batch) {
            for (_, result) in host.load_all(batch.iter().map(|path| host.load(path))).await {
                result?;
            }
        }
        figures[figure] = (count as f64 / start.elapsed().as_secs_f64()).into();
        host.shutdown().await?;
    }
    Ok(figures)
}

/// What each further plugin adds to a host that has one, when all have answered and then idled.
pub async fn memory(count: usize) -> Result {
    let stage = Stage::new()?;
    let plugins = stage.copies(&SMALL, "plugin", count)?;
    let (host, _) = stage.start(stage.host(), &SMALL).await?;
    let before = processes::measure_footprint();
    load_each(&host, &SMALL, &plugins, Duration::ZERO).await?;
    let fresh = processes::measure_footprint();
    stay_idle().await?;
    let idle = processes::measure_footprint();
    let tables: f64 =
        processes::list_process_tree().into_iter().map(|pid| processes::read_mib(pid, "status", "VmPTE:")).sum();
    host.shutdown().await?;
    Ok(json!({
        "each_mib": (idle - before) / count as f64,
        "fresh_each_mib": (fresh - before) / count as f64,
        "page_tables_each_mib": tables / count as f64,
        "total_mib": idle,
    }))
}

/// `benches/run` warms as much for each peer.
fn warm_for(plugins: usize) {
    warm_memory(512.max(3 * plugins));
}
