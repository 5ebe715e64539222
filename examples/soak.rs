//! A soak test: kills during writes, reloads, overload, cancellations, live updates, and many plugins at once.
//!
//!     cargo run --release --example soak [-- --short]

#[path = "soak/durability.rs"]
mod durability;
#[path = "soak/overload.rs"]
mod overload;
#[path = "support/processes.rs"]
mod processes;
#[path = "soak/traffic.rs"]
mod traffic;
#[path = "soak/usage.rs"]
mod usage;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{env, fs};

use futures_util::future::try_join_all;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use plugcell::Host;
use tempfile::tempdir;

use crate::overload::Workload;
use crate::usage::{Steps, Usage, check_flat_usage};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// How much work each scenario does.
struct Plan {
    kill_count: usize,
    reloads: Steps,
    overload_workloads: &'static [Workload],
    overload_seconds: Steps,
    /// The least goodput under overload, as a share of the measured capacity.
    min_goodput_ratio: f64,
    cancellations: Steps,
    updates: Steps,
    plugin_count: usize,
    descriptor_limit: u64,
}

const FULL_PLAN: Plan = Plan {
    kill_count: 1000,
    reloads: Steps { warm_up: 1000, total: 10_000 },
    overload_workloads: &[overload::SLOT_BOUND, overload::CPU_BOUND],
    overload_seconds: Steps { warm_up: 10, total: 60 },
    min_goodput_ratio: 0.9,
    cancellations: Steps { warm_up: 5000, total: 50_000 },
    updates: Steps { warm_up: 100, total: 1000 },
    plugin_count: 1000,
    descriptor_limit: 1024,
};

/// This runs on shared cores, where a CPU-bound plugin has no stable capacity.
const SHORT_PLAN: Plan = Plan {
    kill_count: 50,
    reloads: Steps { warm_up: 30, total: 300 },
    overload_workloads: &[overload::SLOT_BOUND],
    overload_seconds: Steps { warm_up: 2, total: 4 },
    min_goodput_ratio: 0.5,
    cancellations: Steps { warm_up: 200, total: 600 },
    updates: Steps { warm_up: 8, total: 20 },
    plugin_count: 120,
    descriptor_limit: 128,
};

fn main() -> Result {
    plugcell::init();
    run()
}

#[tokio::main]
async fn run() -> Result {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let plan = match &arguments[..] {
        [] => FULL_PLAN,
        [flag] if flag == "--short" => SHORT_PLAN,
        [flag, directory] if flag == "--writer" => return durability::run_writer(Path::new(directory)).await,
        _ => return Err("usage: soak [--short]".into()),
    };
    durability::kill_during_writes(tempdir()?.path(), plan.kill_count)?;
    reload_plugin(tempdir()?.path(), plan.reloads).await?;
    for workload in plan.overload_workloads {
        overload::overload_plugin(tempdir()?.path(), workload, plan.overload_seconds, plan.min_goodput_ratio).await?;
    }
    traffic::cancel_calls(tempdir()?.path(), plan.cancellations).await?;
    traffic::update_plugin(tempdir()?.path(), plan.updates).await?;
    load_many_plugins(tempdir()?.path(), plan.plugin_count, plan.descriptor_limit).await
}

async fn create_host(directory: &Path) -> plugcell::Result<Host> {
    Host::builder().home(directory.join("store")).build().await
}

/// Writes `source` to `file_name` in `directory`, and returns the path.
fn write_plugin(directory: &Path, file_name: &str, source: &str) -> Result<PathBuf> {
    let path = directory.join(file_name);
    fs::write(&path, source)?;
    Ok(path)
}

/// Writes a plugin whose tool `number` returns `number`.
fn write_numbered_plugin(directory: &Path, name: &str, number: usize) -> Result<PathBuf> {
    let source = format!("export default {{ capabilities: {{ number: (): number => {number} }} }};");
    write_plugin(directory, &format!("{name}.ts"), &source)
}

async fn reload_plugin(directory: &Path, reloads: Steps) -> Result {
    let host = create_host(directory).await?;
    let plugin = host.load(write_numbered_plugin(directory, "changing", 0)?).await?;
    let reload_versions = async |versions: Range<usize>| -> Result {
        for version in versions {
            write_numbered_plugin(directory, "changing", version)?;
            plugin.reload().await?;
            assert_eq!(plugin.call("number", ()).await?.value, version);
        }
        Ok(())
    };
    check_flat_usage("reloads", reloads, 0, reload_versions).await?;
    Ok(host.shutdown().await?)
}

async fn load_many_plugins(directory: &Path, plugin_count: usize, descriptor_limit: u64) -> Result {
    setrlimit(Resource::RLIMIT_NOFILE, descriptor_limit, getrlimit(Resource::RLIMIT_NOFILE)?.1)?;
    let (start, host) = (Instant::now(), create_host(directory).await?);
    for number in 0..plugin_count {
        host.load(write_numbered_plugin(directory, &format!("plugin-{number}"), number)?).await?;
    }
    let plugins = host.plugins();
    let outputs = try_join_all(plugins.iter().map(|plugin| plugin.call("number", ()).into_future())).await?;
    assert!(outputs.into_iter().map(|output| output.value).eq(0..plugin_count), "a plugin returned another's number");
    assert!(plugins.iter().map(|plugin| plugin.status()).all(|status| status.running && status.restarts == 0));
    let (elapsed, usage) = (start.elapsed(), Usage::measure_when_idle().await);
    println!(
        "{plugin_count} plugins answered under a limit of {descriptor_limit} descriptors: {usage} ({elapsed:.1?})"
    );
    Ok(host.shutdown().await?)
}
