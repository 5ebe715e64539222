//! What a call costs.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use plugcell::Plugin;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::stage::{COMPUTE, SMALL, Stage, Times, stay_idle};
use crate::{Result, processes};

/// A series of round trips ends early after this long.
const LONGEST_SERIES: Duration = Duration::from_secs(2);

async fn series(plugin: Plugin, count: usize, pause: Duration) -> Result {
    let (mut times, start) = (Times::default(), Instant::now());
    while times.0.len() < count && start.elapsed() < LONGEST_SERIES {
        thread::sleep(pause);
        times.add(plugin.call("run", "a")).await?;
    }
    Ok(json!({ "us": times.median_ms() * 1e3, "mean_us": times.mean_ms() * 1e3 }))
}

pub async fn round_trips(count: usize) -> Result {
    let stage = Stage::new()?;
    let (host, plugin) = stage.start(stage.host(), &SMALL).await?;
    let series = |pause| series(plugin.clone(), count, Duration::from_millis(pause));
    series(0).await?;
    let mut figures = json!({
        "back_to_back": series(0).await?,
        "in_a_task": tokio::spawn(series(0)).await??,
        "apart": series(1).await?,
    });

    let busy = Arc::new(AtomicBool::new(true));
    for _ in 0..thread::available_parallelism()?.get() {
        let busy = Arc::clone(&busy);
        thread::spawn(move || {
            while busy.load(Relaxed) {
                std::hint::black_box(());
            }
        });
    }
    figures["busy"] = series(0).await?;
    busy.store(false, Relaxed);
    host.shutdown().await?;
    Ok(figures)
}

/// CPU time of the host, the template and the cells, from a second after a burst of calls.
pub async fn idle(seconds: usize) -> Result {
    let stage = Stage::new()?;
    let (host, plugin) = stage.start(stage.host(), &SMALL).await?;
    series(plugin, 1000, Duration::ZERO).await?;
    thread::sleep(Duration::from_secs(1));
    // This thread only measures.
    let threads = processes::list_process_tree().into_iter().flat_map(|pid| processes::list_entries(pid, "task"));
    let threads: Vec<u32> = threads.filter(|id| *id != std::process::id()).collect();
    let before: Vec<_> = threads.iter().map(cpu_ns).collect();
    thread::sleep(Duration::from_secs(seconds as u64));
    let used: u64 = threads.iter().zip(before).filter_map(|(id, before)| Some(cpu_ns(id)? - before?)).sum();
    host.shutdown().await?;
    Ok(json!({ "cpu_ms_per_s": used as f64 / 1e6 / seconds as f64 }))
}

fn cpu_ns(thread: &u32) -> Option<u64> {
    std::fs::read_to_string(format!("/proc/{thread}/schedstat")).ok()?.split(' ').next()?.parse().ok()
}

pub async fn worn(calls: usize) -> Result {
    let stage = Stage::new()?;
    let (host, plugin) = stage.start(stage.host(), &SMALL).await?;
    for _ in 0..calls {
        plugin.call("run", "a").await?;
    }
    let cell = plugin.status().pid.ok_or("the cell has ended")?;
    let mib = |key| processes::read_mib(cell.cast_unsigned(), "smaps_rollup", key);
    stay_idle().await?;
    // The clean pages are the program's own code, which the next cell to run it shares.
    let figures = json!({ "dirty_mib": mib("Private_Dirty"), "clean_mib": mib("Private_Clean") });
    host.shutdown().await?;
    Ok(figures)
}

#[derive(PartialEq, Deserialize, Serialize)]
struct Row {
    id: usize,
    name: String,
    tags: Vec<String>,
    done: bool,
}

/// A value of about this size there and back. Objects go from Rust's own types to the same, and then
/// as `Value`s. Bytes pay for base64 on both sides.
pub async fn large(mb: usize) -> Result {
    let stage = Stage::new()?;
    let (host, plugin) = stage.start(stage.host(), &SMALL).await?;
    let row = |id| json!({ "id": id, "name": format!("row {id}"), "tags": ["a", "b"], "done": false });
    let objects: Value = (0..mb * 17_000).map(row).collect();
    let string = Value::from("lorem ipsum dolor s\n".repeat(mb * 50_000));
    let bytes: Vec<u8> = (0..mb * 1_000_000).map(|n| n as u8).collect();
    let rows = Vec::<Row>::deserialize(&objects)?;

    let mut times: [Times; 4] = Default::default();
    for _ in 0..(20 / mb).max(5) {
        for (value, times) in [&objects, &string].into_iter().zip(&mut times) {
            assert!(times.add(plugin.call("echo", value.clone())).await?.value == *value);
        }
        let trip = async {
            let output = plugin.call("bytes", BASE64_STANDARD.encode(&bytes)).await?;
            Ok(BASE64_STANDARD.decode(&*output.text()))
        };
        assert!(times[2].add(trip).await?? == bytes);
        let trip = async {
            plugin.call_json("echo", serde_json::to_string(&rows).unwrap_or_default()).parse::<Vec<Row>>().await
        };
        assert!(times[3].add(trip).await? == rows);
    }
    host.shutdown().await?;
    let [values, string, bytes, objects] = times.map(|times| times.median_ms());
    Ok(json!({ "objects_ms": objects, "values_ms": values, "string_ms": string, "bytes_ms": bytes }))
}

pub async fn compute(threaded: bool, rounds: usize) -> Result {
    let stage = Stage::new()?;
    let host = stage.host().build().await?;
    let load = host.load(&stage.copies(&COMPUTE, "compute", 1)?[0]);
    let plugin = if threaded { load.threaded() } else { load }.await?;
    let mut figures = json!({});
    for kind in ["json", "numeric", "jit", "collection"] {
        let mut times = Times::default();
        for seed in 0..rounds {
            times.add(plugin.call("run", json!({ "kind": kind, "seed": seed }))).await?;
        }
        figures[format!("{kind}_ms")] = times.median_ms().into();
    }
    host.shutdown().await?;
    Ok(figures)
}
