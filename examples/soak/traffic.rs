//! Cancels calls and updates a plugin while other callers use it. None of their calls may fail.

use std::cell::Cell;
use std::fs;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use futures_util::future::{try_join, try_join_all};
use plugcell::install::{InstallStatus, Installer};
use plugcell::{Call, Plugin};
use serde_json::json;

use crate::usage::{Steps, check_flat_usage};
use crate::{Result, create_host, write_plugin};

/// The callers whose calls must all succeed.
const CALLER_COUNT: usize = 4;
/// How many calls are being cancelled at once.
const CANCELLATION_BATCH_SIZE: usize = 8;
/// Longer than a cell may be unresponsive after a cancellation, so that it is replaced.
const BLOCKING_CALL_MS: u32 = 900;

/// Follows a line that declares `VERSION`. Only `abortable` observes its signal.
const PLUGIN: &str = r#"
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
export default { capabilities: {
  async version(ms) {
    await sleep(ms);
    // An update must not delete or change the files of a version that is still running.
    const source = await Deno.readTextFile(new URL(import.meta.url));
    if (!source.startsWith(`const VERSION = ${VERSION};`)) throw new Error(`version ${VERSION} has other files`);
    return VERSION;
  },
  abortable: (ms, { abortSignal }) => new Promise((resolve, reject) => {
    const timer = setTimeout(resolve, ms, ms);
    abortSignal.addEventListener("abort", () => { clearTimeout(timer); reject(abortSignal.reason); });
  }),
  spin(ms) { for (const end = performance.now() + ms; performance.now() < end;); return ms; },
} };"#;

/// Delays every call, so that some are cancelled while the guard has them.
const GUARD: &str = r#"
export const inject = ["tools"];
export function apply(ctx) {
  ctx.on("tools/pre-execute", async (_execution, next) => {
    await new Promise((resolve) => setTimeout(resolve, 2));
    return next();
  });
}"#;

/// Writes the plugin `live` at `version` into `directory`.
fn write_version(directory: &Path, version: usize) -> Result {
    fs::create_dir_all(directory)?;
    let manifest = json!({ "name": "live", "version": format!("1.0.{version}") });
    fs::write(directory.join("manifest.json"), manifest.to_string())?;
    Ok(fs::write(directory.join("mod.js"), format!("const VERSION = {version};{PLUGIN}"))?)
}

/// Callers that use a plugin without pause.
struct Traffic<'a> {
    plugin: &'a Plugin,
    /// The oldest version that may answer a call which starts now.
    min_version: Cell<usize>,
    call_count: Cell<usize>,
    is_running: Cell<bool>,
}

impl<'a> Traffic<'a> {
    fn new(plugin: &'a Plugin) -> Self {
        Self { plugin, min_version: Cell::new(0), call_count: Cell::new(0), is_running: Cell::new(false) }
    }

    /// Makes calls until `work` has finished, and fails if one of them does.
    async fn run_during(&self, work: impl Future<Output = Result>) -> Result {
        self.is_running.set(true);
        let work_then_stop = async {
            let result = work.await;
            self.is_running.set(false);
            result
        };
        try_join(try_join_all((0..CALLER_COUNT).map(|_| self.run_caller())), work_then_stop).await?;
        // The last cell may be new, and is measured only once it has served a call.
        self.check_call().await
    }

    async fn run_caller(&self) -> Result {
        while self.is_running.get() {
            self.check_call().await?;
        }
        Ok(())
    }

    async fn check_call(&self) -> Result {
        let min_version = self.min_version.get();
        let result = self.plugin.call("version", fastrand::u32(..20)).parse::<usize>().await;
        let version = result.map_err(|error| error.context("a call that was not cancelled failed"))?;
        assert!(version >= min_version, "version {version} answered after the reload to version {min_version}");
        self.call_count.set(self.call_count.get() + 1);
        Ok(())
    }
}

pub async fn cancel_calls(directory: &Path, cancellations: Steps) -> Result {
    let (host, source_directory) = (create_host(directory).await?, directory.join("live"));
    write_version(&source_directory, 0)?;
    let plugin = host.load(&source_directory).await?;
    // Seeing another plugin's calls needs consent.
    host.load(write_plugin(directory, "guard.js", GUARD)?).accept_all().await?;

    let traffic = Traffic::new(&plugin);
    let cancel_under_traffic =
        async |steps: Range<usize>| -> Result { traffic.run_during(cancel_random_calls(&plugin, steps.len())).await };
    check_flat_usage("cancellations", cancellations, 2, cancel_under_traffic).await?;
    let (call_count, restart_count) = (traffic.call_count.get(), plugin.status().restarts);
    println!("  none of {call_count} other calls failed; {restart_count} blocked cells were replaced");
    Ok(host.shutdown().await?)
}

/// Cancels one call that blocks its cell, and then at least `count` short calls.
async fn cancel_random_calls(plugin: &Plugin, count: usize) -> Result {
    cancel_after(plugin.call("spin", BLOCKING_CALL_MS), Duration::from_millis(100)).await?;
    let mut cancelled_count = 0;
    while cancelled_count < count {
        let batch = (0..CANCELLATION_BATCH_SIZE).map(|_| {
            let (tool, call_ms) = [("version", 30_u32), ("abortable", 1000), ("spin", 1)][fastrand::usize(..3)];
            cancel_after(plugin.call(tool, call_ms), Duration::from_millis(fastrand::u64(..12)))
        });
        cancelled_count += try_join_all(batch).await?.into_iter().filter(|was_cancelled| *was_cancelled).count();
    }
    Ok(())
}

/// Drops `call` after `delay`, and returns whether it was still running then. It must not have failed before.
async fn cancel_after(call: Call, delay: Duration) -> Result<bool> {
    match tokio::time::timeout(delay, call.into_future()).await {
        Ok(Ok(_)) => Ok(false),
        Ok(Err(error)) => Err(error.context("a call failed before it was cancelled").into()),
        Err(_) => Ok(true),
    }
}

pub async fn update_plugin(directory: &Path, updates: Steps) -> Result {
    let (host, source_directory) = (create_host(directory).await?, directory.join("live"));
    let installer = Installer::new(&host);
    write_version(&source_directory, 0)?;
    let outcome = installer.install(source_directory.display().to_string()).accept_all().await?;
    let plugin = host.load(&outcome.name).await?;

    let traffic = Traffic::new(&plugin);
    let update_under_traffic = async |steps: Range<usize>| -> Result {
        traffic.run_during(install_versions(&installer, &traffic, &source_directory, steps)).await
    };
    check_flat_usage("live updates", updates, 1, update_under_traffic).await?;
    println!("  none of {} calls failed", traffic.call_count.get());
    assert_eq!(plugin.status().restarts, 0, "a cell crashed during an update");
    Ok(host.shutdown().await?)
}

/// Step `n` installs version `n + 1` from `source_directory`, and reloads the plugin.
async fn install_versions(
    installer: &Installer,
    traffic: &Traffic<'_>,
    source_directory: &Path,
    steps: Range<usize>,
) -> Result {
    for version in steps.map(|step| step + 1) {
        write_version(source_directory, version)?;
        assert_eq!(installer.update(traffic.plugin.name()).await?.status, InstallStatus::Updated);
        traffic.plugin.reload().await?;
        traffic.min_version.set(version);
    }
    Ok(())
}
