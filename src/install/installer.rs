//! The entry point of the installation API.

use std::fmt;
use std::sync::Arc;

use super::changes::ToolChange;
use super::import::Import;
use super::list::{InstalledPlugin, list_installed};
use super::outcome::InstallEvent;
use super::remove::Remove;
use super::request::{Install, Target};
use crate::error::Result;
use crate::host::{Host, LoadOptions};
use crate::store::Store;
use crate::store::swap::InstallLock;

type Review = dyn Fn(&str, &[ToolChange]) -> bool + Send + Sync;

/// Changes what is installed in a host's store.
///
/// Plugins' lifecycle hooks run in cells of their own, with the host's services and limits. The
/// plugins that the host has loaded are not affected: load, reload or unload them afterwards.
#[derive(Clone)]
pub struct Installer {
    pub(super) host: Host,
    /// The defaults of every operation, and the options of the loads that run lifecycle hooks.
    pub(super) options: LoadOptions,
    on_event: Arc<dyn Fn(InstallEvent) + Send + Sync>,
    pub(super) review: Option<Arc<Review>>,
}

impl Installer {
    /// An installer for the store of `host`.
    pub fn new(host: &Host) -> Self {
        Self { host: host.clone(), options: LoadOptions::default(), on_event: Arc::new(|_| {}), review: None }
    }

    /// Passes notes, warnings, permission requests and download progress to `on_event`.
    #[must_use]
    pub fn on_event(mut self, on_event: impl Fn(InstallEvent) + Send + Sync + 'static) -> Self {
        self.on_event = Arc::new(on_event);
        self
    }

    /// Calls `review` with an MCP server's name and the changes that a new version makes to its tools. It may
    /// block. If it returns `false`, the installed version stays. Without it, only `accept_all` accepts them.
    #[must_use]
    pub fn review_tools(mut self, review: impl Fn(&str, &[ToolChange]) -> bool + Send + Sync + 'static) -> Self {
        self.review = Some(Arc::new(review));
        self
    }

    pub(crate) fn with_options(mut self, options: LoadOptions) -> Self {
        self.options = options;
        self
    }

    /// Installs from `source`: a path, an archive, `npm:`, `jsr:`, `marketplace:`, a git URL or a
    /// file's URL. The plugins and packages that it needs are installed with it.
    pub fn install(&self, source: impl Into<String>) -> Install {
        Install::new(self.clone(), Target::Source(source.into()))
    }

    /// Installs the plugin `name` again from its source, if the files there have changed.
    pub fn update(&self, name: impl Into<String>) -> Install {
        Install::new(self.clone(), Target::Installed(name.into()))
    }

    /// Installs the servers that MCP clients start with `npx` or `node`, from the clients' configuration files.
    pub fn import(&self) -> Import {
        Import::new(self.clone())
    }

    /// Uninstalls the plugin `name`, and keeps its settings and data.
    pub fn remove(&self, name: impl Into<String>) -> Remove {
        Remove::new(self.clone(), name.into())
    }

    /// The installed plugins, in the order of their names.
    pub fn list(&self) -> Result<Vec<InstalledPlugin>> {
        list_installed(self.store())
    }

    pub(crate) fn store(&self) -> &Store {
        self.host.store()
    }

    pub(super) async fn lock_installs(&self) -> Result<InstallLock> {
        self.store().lock_installs(|| self.send_note("Waiting for another install to finish…")).await
    }

    pub(super) fn send_event(&self, event: InstallEvent) {
        (self.on_event)(event);
    }

    pub(super) fn send_note(&self, message: impl Into<String>) {
        self.send_event(InstallEvent::Note { message: message.into() });
    }

    pub(super) fn send_warning(&self, message: impl Into<String>) {
        self.send_event(InstallEvent::Warning { message: message.into() });
    }
}

impl fmt::Debug for Installer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Installer").field("store", &self.store().root()).finish_non_exhaustive()
    }
}
