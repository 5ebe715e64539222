//! What `serve`, `dev` and `mcp` share: which plugins they load, and following changes while they run.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use futures_util::future::FusedFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};

use super::flags::{Flags, parse_duration};
use super::print;
use super::server_arguments::is_server;
use crate::error::{Error, Result};
use crate::host::{Host, Load, LoadOptions, Plugin};
use crate::install::follow::{Selector, StoreChange, StoreWatcher};
use crate::serve::Directory;
use crate::serve::watch::{Change, Watcher};

/// How long after start-up the last load's result may take to arrive.
const LAST_RESULT_TIMEOUT: Duration = Duration::from_millis(100);

/// How long serving waits for several plugins if MCP servers are among them. A server's first start is slow, and
/// many clients list tools only once.
const SERVER_START_TIMEOUT: Duration = Duration::from_secs(15);

/// How many of the selected plugins are MCP servers.
#[derive(Clone, Copy, Default)]
pub(super) struct ServerCount {
    pub servers: usize,
    pub plugins: usize,
}

/// Which plugins a server offers, and what it does for them while it runs.
#[derive(Args)]
pub(super) struct Served {
    /// The plugins; with none, every enabled one
    #[arg(value_name = "PLUGIN")]
    pub plugins: Vec<String>,
    /// Reload a plugin when its files change
    #[arg(long)]
    pub watch: bool,
    /// Run plugins' tick hooks, with this interval between ticks
    #[arg(long, value_name = "INTERVAL", value_parser = parse_duration)]
    pub tick: Option<Duration>,
}

impl Served {
    /// Tools' names must not depend on which of the named plugins loaded.
    pub fn create_directory(&self, host: &Host) -> Directory {
        if self.plugins.len() > 1 { Directory::prefixed(host.clone()) } else { Directory::new(host.clone()) }
    }

    /// Counts the named plugins, or else the enabled ones. It downloads those that are install sources.
    pub async fn count_servers(&self, flags: &Flags) -> Result<ServerCount> {
        let plugins = if self.plugins.is_empty() { flags.store()?.list_enabled()? } else { self.plugins.clone() };
        let mut count = ServerCount::default();
        for plugin in plugins.iter().filter(|plugin| !flags.with.contains(plugin)) {
            count.plugins += 1;
            count.servers += usize::from(is_server(flags, plugin).await?);
        }
        Ok(count)
    }

    /// Loads the plugins with `options`, and runs `server`. A load that is slow or fails does not stop the rest.
    pub async fn run_server(
        &self,
        host: &Host,
        flags: &Flags,
        options: LoadOptions,
        count: ServerCount,
        server: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let options = LoadOptions { lazy: !self.watch, ..options };
        let store_watcher = StoreWatcher::new(host, self.create_selector(&options)).with_named(&flags.with);
        let loads = flags.select_plugins(host, &options, &self.plugins).await?.loads;
        let (results, load_count, file_watcher, store_watcher) = if self.watch {
            // The file watcher retries failed loads, so the server stays up even if all of them fail.
            let (file_watcher, results) = Watcher::load(host, loads).await?;
            (stream::iter(results).boxed(), None, Some(file_watcher), store_watcher)
        } else {
            let load_count = loads.iter().cloned().flat_map(Load::expand).count();
            (host.start_loading(loads.clone()).boxed(), Some(load_count), None, store_watcher.with_initial_loads(loads))
        };

        let mut loading = pin!(report_loads(host, results, load_count).fuse());
        tokio::select! {
            biased;
            result = &mut loading => result?,
            () = wait_for_startup(host, count) => {}
        }
        if !loading.is_terminated() && host.plugins().is_empty() {
            // If every load failed, the command exits before it announces its address.
            tokio::time::timeout(LAST_RESULT_TIMEOUT, &mut loading).await.unwrap_or(Ok(()))?;
        }
        host.check_guard_consent()?;
        host.tick_every(self.tick);
        tokio::select! {
            result = server => result,
            Err(error) = &mut loading => Err(error),
            () = follow_files(file_watcher) => Ok(()),
            () = follow_store(store_watcher) => Ok(()),
        }
    }

    fn create_selector(&self, options: &LoadOptions) -> Selector {
        if !self.plugins.is_empty() {
            return None;
        }
        let options = options.clone();
        Some(Arc::new(move |load: Load| Ok(load.with_options(options.clone()))))
    }
}

/// The handshake of a single MCP server is its own, so its load is awaited until that times out.
async fn wait_for_startup(host: &Host, count: ServerCount) {
    let wait_for_all = async { while host.wait_for_load().await {} };
    match count {
        ServerCount { servers: 0, .. } => host.wait_for_startup().await,
        ServerCount { plugins: 1, .. } => wait_for_all.await,
        _ => drop(tokio::time::timeout(SERVER_START_TIMEOUT, wait_for_all).await),
    }
}

/// Reports each failed load as it ends. Fails if all `load_count` loads do, or if a guard lacks consent.
async fn report_loads(
    host: &Host,
    mut results: BoxStream<'static, (String, Result<Plugin>)>,
    load_count: Option<usize>,
) -> Result<()> {
    let mut failure_count = 0;
    while let Some((source, result)) = results.next().await {
        let Err(error) = result else {
            host.check_guard_consent()?;
            continue;
        };
        failure_count += 1;
        if Some(failure_count) == load_count && host.plugins().is_empty() {
            return Err(error);
        }
        print_load_error(&source, error);
    }
    Ok(())
}

async fn follow_files(watcher: Option<Watcher>) {
    let Some(mut watcher) = watcher else { return std::future::pending().await };
    loop {
        for change in watcher.next().await {
            match change {
                Change::Failed(source, error) => print_load_error(&source, error),
                change => print::note(&change.to_string()),
            }
        }
    }
}

async fn follow_store(mut watcher: StoreWatcher) {
    loop {
        for change in watcher.next().await {
            match change {
                StoreChange::Failed(name, error) => print_load_error(&name, error),
                change => print::note(&change.to_string()),
            }
        }
    }
}

fn print_load_error(source: &str, error: Error) {
    print::error(error.context(format!("cannot load {source}")), false);
}
