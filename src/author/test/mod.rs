//! Runs a plugin's tests, each file in a cell that has the plugin's grants.

mod discover;
mod file;
pub(crate) mod junit;
mod results;
pub(crate) mod text;

use std::num::NonZero;
use std::path::Path;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tokio::sync::Semaphore;
use url::Url;

pub(crate) use self::discover::{Suite, discover, is_test};
pub(crate) use self::results::{FileReport, Report, Status};
use super::scratch::{Operator, Scratch};
use crate::dialect::{Package, get_descriptor};
use crate::error::Result;
use crate::grants::Service;
use crate::host::{Audit, HostBuilder, Load};
use crate::protocol::Dialect;
use crate::store::PluginDir;

pub(crate) struct Runner<'a, O> {
    pub operator: &'a O,
    pub filter: Option<&'a str>,
    /// How many files run at once.
    pub jobs: usize,
    /// Whether to record every access.
    pub audit: bool,
    /// Hears of each file as it finishes.
    pub on_file: &'a dyn Fn(&FileReport),
}

/// One more than the cores, since a cell also waits: for its fork, the host and its timers.
pub(crate) fn usual_jobs() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get) + 1
}

impl<O: Operator> Runner<'_, O> {
    pub async fn run(&self, suites: &[Suite]) -> Result<Report> {
        let turns = Semaphore::new(self.jobs);
        let running = stream::iter(suites).map(|suite| self.run_suite(suite, &turns)).buffer_unordered(self.jobs);
        let mut files: Vec<FileReport> = running.try_concat().await?;
        files.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(Report { files })
    }

    /// A host has one workspace, so each plugin has its own host.
    async fn run_suite(&self, suite: &Suite, turns: &Semaphore) -> Result<Vec<FileReport>> {
        let adjust = |builder: HostBuilder| if self.audit { builder.audit_everything() } else { builder };
        let scratch = Scratch::start(self.operator, &suite.package, adjust).await?;
        let model = model(&scratch, suite).await;
        let run_file = async |path: &Path| {
            let _turn = turns.acquire().await;
            self.run_file(&scratch, &model, path).await
        };
        let reports =
            stream::iter(&suite.files).map(|path| run_file(path)).buffer_unordered(self.jobs).try_collect().await;
        scratch.stop().await.and(reports)
    }

    async fn run_file(&self, scratch: &Scratch<'_, O>, model: &Package, path: &Path) -> Result<FileReport> {
        let name = path.strip_prefix(&model.root).unwrap_or(path).display().to_string();
        let mut package = Package { entry: path.to_owned(), ..model.clone() };
        package.manifest.name = Some(name.clone());
        let located = scratch.locate(package);
        let dir = scratch.host.store().plugin(&located.key);
        // Files share a host, and must not see each other's calls. A plugin always sees its own.
        let load = scratch.load(located)?.dialect(Dialect::Test).deny(Service::Calls);
        // The throwaway store's memory is not the user's data, so it needs no consent.
        let is_requested = |service: &Service| model.manifest.permissions.contains(&(*service).into());
        let load = [Service::MemoryRead, Service::MemoryWrite].into_iter().filter(is_requested).fold(load, Load::allow);
        let (path, root) = (path.to_owned(), model.root.clone());
        let mut report = FileReport { path, root, tests: Vec::new(), focused: false, accesses: Vec::new() };
        file::run(load, &name, self.filter, &mut report).await?;
        if self.audit {
            report.accesses = accesses(&dir, scratch.host.store().root());
        }
        (self.on_file)(&report);
        Ok(report)
    }
}

/// The plugin's package as each of its test files gets it: with the permissions that its code
/// declares, and with what `testPlugin` needs to start it as the host would.
async fn model(scratch: &Scratch<'_, impl Operator>, suite: &Suite) -> Package {
    let mut package = suite.package.clone();
    // A plugin that does not load fails the tests that import it, with the author's own stack.
    let surveyed = if suite.has_plugin { scratch.survey(&package).await.ok() } else { None };
    let (dialect, declared) = surveyed.unwrap_or_default();
    let entry = Url::from_file_path(&package.entry).ok().filter(|_| suite.has_plugin);
    let (name, manifest) = (package.name(), &mut package.manifest);
    let dialect = dialect.or(manifest.dialect);
    let subject =
        entry.map(|entry| json!({ "entry": entry, "name": name, "dialect": dialect, "extra": manifest.extra }));
    manifest.extra = subject.unwrap_or_default();
    manifest.permissions.extend(declared);
    manifest.permissions.extend(get_descriptor(dialect.unwrap_or(Dialect::Cortex)).implied_permissions());
    manifest.dialect = Some(Dialect::Test);
    package
}

/// A cell's audit trail, without its use of its own directories in the store.
fn accesses(dir: &PluginDir, store: &Path) -> Vec<Audit> {
    let trails = [dir.audit().with_extension("jsonl.1"), dir.audit()]
        .map(|path| std::fs::read_to_string(path).unwrap_or_default());
    let audits =
        trails.iter().flat_map(|trail| trail.lines()).filter_map(|line| serde_json::from_str::<Audit>(line).ok());
    audits.filter(|audit| !audit.access.path().is_some_and(|path| path.starts_with(store))).collect()
}
