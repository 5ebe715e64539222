//! Configuring and starting a host.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::Host;
use super::broker::Resources;
use super::pipeline::{Approver, Pipeline, Policy};
use super::registry::Registry;
use super::runtime::environment::HostEnvironment;
use super::runtime::pool::CellPool;
use super::runtime::template::Template;
use super::telemetry::{EventSink, TracingLog};
use crate::error::{Error, ErrorCode, Result};
use crate::grants::directories::resolve_base_directories;
use crate::limits::Limits;
use crate::llm::Llm;
use crate::protocol::OWN_PROGRAM;
use crate::protocol::log::Log;
use crate::storage::{Config, Memory, State, StateBackend, Storage, adapt_state};
use crate::store::Store;

/// Makes a [`Host`]. Every choice has a default.
#[derive(Default)]
#[must_use]
pub struct HostBuilder {
    home: Option<PathBuf>,
    workspace: Option<PathBuf>,
    program: Option<PathBuf>,
    limits: Limits,
    unconfined: bool,
    audit: bool,
    spares: Option<usize>,
    state: Option<Arc<dyn StateBackend>>,
    config: Option<Arc<dyn Config>>,
    memory: Option<Arc<dyn Memory>>,
    llm: Option<Arc<dyn Llm>>,
    log: Option<Box<dyn Log>>,
    policy: Option<Arc<dyn Policy>>,
    approver: Option<Arc<dyn Approver>>,
}

impl HostBuilder {
    /// The store: config, memory, and plugins' state. By default `$PLUGCELL_HOME`, or else `~/.cortex`.
    pub fn home(mut self, directory: impl Into<PathBuf>) -> Self {
        self.home = Some(directory.into());
        self
    }

    /// What unscoped and relative file permissions mean, and plugins' working directory. By
    /// default this process's, unless that contains the user's home or the store.
    pub fn workspace(mut self, directory: impl Into<PathBuf>) -> Self {
        self.workspace = Some(directory.into());
        self
    }

    /// A `plugcell` program of this version to run cells in, for a process that cannot call
    /// [`init`](crate::init), such as a test. By default `$PLUGCELL_PROGRAM`.
    pub fn program(mut self, path: impl Into<PathBuf>) -> Self {
        self.program = Some(path.into());
        self
    }

    /// The limits of each plugin that is not given its own.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Runs cells without the kernel's confinement, as a kernel without Landlock must. Grants are
    /// still checked in Rust, but nothing confines a subprocess, or code that escapes V8.
    pub fn unconfined(mut self) -> Self {
        self.unconfined = true;
        self
    }

    /// Records every access in the audit trail, and not only denials.
    pub fn audit_everything(mut self) -> Self {
        self.audit = true;
        self
    }

    /// How many cells to keep forked and waiting, so that a load need not wait for one. 1 by default.
    pub fn spares(mut self, count: usize) -> Self {
        self.spares = Some(count);
        self
    }

    /// Keeps plugins' state here instead of in the store.
    pub fn state(mut self, state: impl State) -> Self {
        self.state = Some(adapt_state(state));
        self
    }

    /// Keeps plugins' settings here instead of in `config.json`.
    pub fn config(mut self, config: impl Config) -> Self {
        self.config = Some(Arc::new(config));
        self
    }

    /// Gives plugins this memory instead of the store's.
    pub fn memory(mut self, memory: impl Memory) -> Self {
        self.memory = Some(Arc::new(memory));
        self
    }

    /// Gives plugins a language model.
    pub fn llm(mut self, llm: impl Llm) -> Self {
        self.llm = Some(Arc::new(llm));
        self
    }

    /// Sends plugins' logs and output here instead of to `tracing`.
    pub fn log(mut self, log: impl Log) -> Self {
        self.log = Some(Box::new(log));
        self
    }

    /// Asks this about every tool call, before any plugin.
    pub fn policy(mut self, policy: impl Policy) -> Self {
        self.policy = Some(Arc::new(policy));
        self
    }

    /// Puts plugins' requests for approval to this.
    pub fn approver(mut self, approver: impl Approver) -> Self {
        self.approver = Some(Arc::new(approver));
        self
    }

    /// Starts the host on the current tokio runtime, which needs its I/O and time drivers.
    /// It raises this process's soft limit of open files to the hard one.
    pub async fn build(self) -> Result<Host> {
        // The template takes longest, so it starts first.
        let program = self.find_program()?;
        let cell_program = program.clone();
        let template = Template::start(program.clone()).map_err(|error| {
            Error::new(ErrorCode::Unavailable, format!("cannot start {}: {error}", program.display()))
        })?;
        let landlock_abi = if self.unconfined { None } else { Some(crate::confine::landlock_abi()?) };
        if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
        }

        let directories = resolve_base_directories(self.home, self.workspace)?;
        let store = Store::new(directories.store.clone());
        let defaults = Storage::new(&store);
        let resources = Resources {
            environment: Arc::new(
                HostEnvironment::read(directories, landlock_abi, self.audit).with_program(&cell_program),
            ),
            pool: Arc::new(CellPool::new(template, landlock_abi.is_some(), self.spares.unwrap_or(1))),
            storage: Storage {
                state: self.state.unwrap_or(defaults.state),
                config: self.config.unwrap_or(defaults.config),
                memory: self.memory.unwrap_or(defaults.memory),
            },
            store,
            remote: Arc::default(),
        };
        let sink = Arc::new(EventSink::new(self.log.unwrap_or_else(|| Box::new(TracingLog))));
        let registry = Arc::new(Registry::new(sink, self.llm));
        Ok(Host::new(resources, Pipeline::new(registry, self.policy, self.approver, self.limits)))
    }

    fn find_program(&self) -> Result<PathBuf> {
        let own = crate::protocol::is_initialized().then(|| OWN_PROGRAM.into());
        self.program.clone().or(own).or_else(|| env::var_os("PLUGCELL_PROGRAM").map(PathBuf::from)).ok_or_else(|| {
            Error::new(
                ErrorCode::Unavailable,
                "there is no program to run cells in: plugcell::init() has not been called",
            )
            .with_help(
                "call plugcell::init() first in main; under `cargo test`, name a plugcell program \
                 with HostBuilder::program or PLUGCELL_PROGRAM",
            )
        })
    }
}
