//! `plugcell test`.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Args;

use super::flags::{Flags, LoadPurpose};
use super::prompt::{ask_for_consent, has_terminal};
use super::signals::run_until_interrupted;
use super::{Verdict, print};
use crate::author::test::{FileReport, Runner, Suite, discover, junit, text, usual_jobs};
use crate::author::{Operator, save};
use crate::error::{ErrorCode, Result};
use crate::grants::Permissions;
use crate::host::Consent;
use crate::serve::watch::{DirectoryWatcher, is_code};
use crate::store::Store;
use crate::store::record::Record;
use crate::{Host, HostBuilder, Load};

/// Long enough to receive the changes that were made during a run.
const DEBOUNCE_INTERVAL: Duration = Duration::from_millis(150);

/// Run a plugin's tests in its own cell, under its own grants. Types are not checked
///
/// Runs Deno.test, node:test, and plain scripts that use console.assert. --timeout is the deadline of each test.
#[derive(Args)]
pub(super) struct Test {
    /// Test files, or directories to search for test.ts, *.test.ts, *_test.ts and __tests__
    #[arg(value_name = "PATH", default_value = ".")]
    paths: Vec<PathBuf>,
    /// Run only the tests whose names contain this text, or match this /regular expression/
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// Run again whenever code changes
    #[arg(long)]
    watch: bool,
    /// Write a JUnit XML report to this file, or with - to standard output
    #[arg(long, alias = "junit-path", value_name = "FILE")]
    junit: Option<PathBuf>,
    /// How many files run at once [default: one more than the cores]
    #[arg(long, short, value_name = "N")]
    jobs: Option<NonZero<u16>>,
}

impl Operator for Flags {
    fn store(&self) -> Result<Store> {
        Flags::store(self)
    }

    fn builder(&self, workspace: &Path) -> HostBuilder {
        let builder = Flags::builder(self);
        let contains_home = std::env::home_dir().is_some_and(|home| home.starts_with(workspace));
        if self.workspace.is_some() || contains_home { builder } else { builder.workspace(workspace) }
    }

    fn apply(&self, load: Load, record: PathBuf) -> Result<Load> {
        /// One question at a time, so that the first answer serves every file.
        static ASKING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let (mut options, stored) = (self.build_load_options()?, Record::read(&record)?);
        options.allow.extend(stored.granted);
        options.deny.extend(stored.denied);
        if !self.yes {
            options.consent = Consent::Ask(Arc::new(move |plugin: &str, asked: &Permissions| {
                let _guard = ASKING.lock();
                let accepted = Record::read(&record).unwrap_or_default().accepted;
                let remember = || Record::update(&record, |record| record.accepted.extend(asked.iter().cloned()));
                asked.iter().all(|permission| accepted.iter().any(|known| known.covers(permission)))
                    || has_terminal() && ask_for_consent(plugin, asked) && remember().is_ok()
            }));
        }
        Ok(load.with_options(options))
    }

    async fn load_others(&self, host: &Host) -> Result<()> {
        self.load_each(host, &[], LoadPurpose::Call).await.map(drop)
    }
}

impl Test {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        match self.watch {
            true => run_until_interrupted(self.keep_running(flags)).await,
            false => run_until_interrupted(self.run_once(flags, &discover(&self.paths)?)).await,
        }
    }

    async fn run_once(&self, flags: &Flags, suites: &[Suite]) -> Result<Verdict> {
        let started = Instant::now();
        let prints_junit = self.junit.as_deref() == Some(Path::new("-"));
        let is_quiet = flags.json || prints_junit;
        let on_file = |file: &FileReport| {
            if !is_quiet && !file.tests.is_empty() {
                print::line(&text::file(file));
            }
        };
        let jobs = self.jobs.map_or_else(usual_jobs, |jobs| jobs.get().into());
        let runner = Runner { operator: flags, filter: self.filter.as_deref(), jobs, audit: false, on_file: &on_file };
        let report = runner.run(suites).await?;
        match &self.junit {
            Some(_) if prints_junit => print::line(&junit::render(&report)),
            Some(path) => save(path, junit::render(&report).as_bytes())?,
            None => {}
        }
        match (flags.json, prints_junit) {
            (_, true) => {}
            (true, _) => print::json(&report.to_json()),
            (false, _) => print::line(&text::summary(&report, started.elapsed())),
        }
        report.objection().inspect(|objection| print::note(&format!("error: {objection}")));
        Ok(if report.is_success() { Verdict::Success } else { Verdict::Failure })
    }

    async fn keep_running(&self, flags: &Flags) -> Result<Verdict> {
        let mut watcher = DirectoryWatcher::new()?;
        let mut suites = discover(&self.paths);
        if let Err(error) = &suites
            && error.code == ErrorCode::NotFound
        {
            return Err(error.clone());
        }
        loop {
            let roots = suites.iter().flatten().map(|suite| &suite.package.root);
            self.paths.iter().chain(roots).try_for_each(|root| watcher.add_tree(root))?;
            let ran = async { self.run_once(flags, &suites?).await };
            if let Err(error) = ran.await {
                print::error(error, flags.json);
            }
            // What the tests themselves wrote, such as JSON, must not start them again; an edit made meanwhile must.
            let is_script = |path: &PathBuf| is_code(path) && path.extension().is_none_or(|kind| kind != "json");
            let meanwhile = tokio::time::timeout(DEBOUNCE_INTERVAL, watcher.changed()).await.unwrap_or_default();
            if !meanwhile.iter().any(is_script) {
                print::note("Waiting for changes.");
                while !watcher.changed().await.iter().any(|path| is_code(path) || path.is_dir()) {}
            }
            suites = discover(&self.paths);
        }
    }
}
