//! The operator's choices for a plugin that is about to be loaded.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde_json::Value;

use super::launcher::{apply_declaration, create_instance, spawn_cell};
use super::loader::{EvaluationLimit, Loader, create_entry};
use super::registry::{Consent, LoadOptions, PluginInstance, Source};
use super::{Host, Plugin};
use crate::dialect::read_list;
use crate::error::{Error, ErrorCode, Result};
use crate::grants::{Permission, Permissions};
use crate::limits::Limits;
use crate::manifest::permissions::from_declaration;
use crate::protocol::Dialect;
use crate::protocol::catalog::Declaration;
use crate::store::Located;

/// A plugin about to be loaded. Awaiting it loads the plugin.
///
/// With nobody's consent, the plugin gets either the public network or read access to the workspace
/// and the agent's memory, as it declares. Both together, and all else that it declares (writing,
/// programs, the environment, other paths, private addresses, other plugins' calls), are withheld
/// until they are allowed or accepted here.
#[derive(Clone)]
#[must_use = "nothing is loaded until this is awaited"]
pub struct Load {
    host: Host,
    source: Source,
    options: LoadOptions,
    is_installing: bool,
    invalid: Option<Error>,
}

impl Load {
    pub(super) fn new(host: Host, source: Source) -> Self {
        Self { host, source, options: LoadOptions::default(), is_installing: false, invalid: None }
    }

    /// Grants a permission, whether or not the plugin declares it.
    pub fn allow(mut self, permission: impl Into<Permission>) -> Self {
        self.options.allow.insert(permission.into());
        self
    }

    /// Takes a permission away, whoever granted it.
    pub fn deny(mut self, permission: impl Into<Permission>) -> Self {
        self.options.deny.insert(permission.into());
        self
    }

    fn allow_each(mut self, kind: &str, scopes: impl IntoIterator<Item: std::fmt::Display>) -> Self {
        for scope in scopes {
            match format!("{kind}:{scope}").parse() {
                Ok(permission) => drop(self.options.allow.insert(permission)),
                Err(error) => self.invalid = Some(error),
            }
        }
        self
    }

    /// Grants hosts, `host:port`s or URL prefixes.
    pub fn allow_net(self, scopes: impl IntoIterator<Item: std::fmt::Display>) -> Self {
        self.allow_each("net", scopes)
    }

    /// Grants environment variables.
    pub fn allow_env(self, names: impl IntoIterator<Item: std::fmt::Display>) -> Self {
        self.allow_each("env", names)
    }

    /// Grants programs to run.
    pub fn allow_run(self, programs: impl IntoIterator<Item: std::fmt::Display>) -> Self {
        self.allow_each("run", programs)
    }

    /// Grants trees of files to read.
    pub fn allow_read(self, paths: impl IntoIterator<Item: Into<PathBuf>>) -> Self {
        paths.into_iter().fold(self, |load, path| load.allow(Permission::Read(Some(path.into()))))
    }

    /// Grants trees of files to write.
    pub fn allow_write(self, paths: impl IntoIterator<Item: Into<PathBuf>>) -> Self {
        paths.into_iter().fold(self, |load, path| load.allow(Permission::Write(Some(path.into()))))
    }

    /// Accepts every request of the plugin that needs consent, for as long as it stays loaded.
    pub fn accept_all(mut self) -> Self {
        self.options.consent = Consent::Accept;
        self
    }

    /// Asks, with the plugin's name, about requests that need consent. The
    /// store remembers a yes. `ask` may block.
    pub fn ask(mut self, ask: impl Fn(&str, &Permissions) -> bool + Send + Sync + 'static) -> Self {
        self.options.consent = Consent::Ask(Arc::new(ask));
        self
    }

    /// Gives a setting a value, without storing it.
    pub fn config(mut self, key: impl Into<String>, value: impl Into<Value>) -> Self {
        self.options.settings.insert(key.into(), value.into());
        self
    }

    /// Uses these limits instead of the host's.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.options.limits = Some(limits);
        self
    }

    /// Overrides the detected dialect.
    pub fn dialect(mut self, dialect: Dialect) -> Self {
        self.options.dialect = Some(dialect);
        self
    }

    /// Chooses the export that is the plugin.
    pub fn export(mut self, name: impl Into<String>) -> Self {
        self.options.export = Some(name.into());
        self
    }

    /// Gives the cell V8's helper threads. It starts more slowly, and computes faster.
    pub fn threaded(mut self) -> Self {
        self.options.threaded = true;
        self
    }

    /// Starts no cell before the first call, if the plugin is unchanged since an earlier load and
    /// listened to nothing then. Its description is the one from that load.
    pub fn lazy(mut self) -> Self {
        self.options.lazy = true;
        self
    }

    /// Stops an MCP server that has had no request for `timeout`. The next request starts it again, without the
    /// state that it had in memory. By default a server keeps running.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.options.idle_timeout = Some(timeout);
        self
    }

    /// Replaces all of the choices above.
    pub(crate) fn with_options(mut self, options: LoadOptions) -> Self {
        self.options = LoadOptions { describe_only: self.options.describe_only || options.describe_only, ..options };
        self
    }

    /// Gives the plugin's code neither the network nor the user's data. Its description shows what it would have.
    pub(crate) fn describe_only(mut self) -> Self {
        self.options.describe_only = true;
        self
    }

    /// Runs the plugin's install hook before its start-up.
    pub(crate) fn installing(mut self) -> Self {
        self.is_installing = true;
        self
    }

    /// What it was asked to load: a path or an installed name.
    pub(crate) fn path(&self) -> PathBuf {
        self.source.get_path()
    }

    /// Its files as they are now.
    pub(crate) fn locate(&self) -> Result<Located> {
        self.source.locate(self.host.store())
    }

    /// Whether it loads `located` as an MCP server.
    pub(crate) fn is_mcp_server(&self, located: &Located) -> bool {
        self.options.dialect.or(located.package.manifest.dialect) == Some(Dialect::Mcp)
    }

    /// Evaluates the plugin in a cell that then ends. What only its code asks for is never granted to that code.
    async fn read_declaration(&self) -> Result<(Arc<PluginInstance>, Declaration)> {
        let services = &self.host.services;
        let instance = create_instance(services, (&self.source, &self.options), self.locate()?, u64::MAX).await?;
        let (cell, declaration) = spawn_cell(services, &instance, false).await?;
        cell.discard().await;
        Ok((instance, declaration))
    }

    /// Only evaluates the plugin, and gives its dialect and the permissions that its code declares.
    pub(crate) async fn survey(self) -> Result<(Option<Dialect>, Permissions)> {
        let (_, declaration) = self.read_declaration().await?;
        Ok((declaration.dialect, from_declaration(declaration.permissions.as_ref())?))
    }

    /// Evaluates the plugin to learn what it declares, and neither starts it nor adds it to the host.
    pub(crate) async fn unstarted(self) -> Result<Plugin> {
        let (instance, declaration) = self.read_declaration().await?;
        apply_declaration(&instance, declaration).await?;
        Ok(Plugin { entry: create_entry(&self.host.services, instance, None), host: self.host })
    }

    /// One load for each row of a list of plugins, or else just this one.
    pub(crate) fn expand(self) -> Vec<(String, Result<Self>)> {
        let path = self.path();
        let label = path.display().to_string();
        match self.invalid.clone().map_or_else(|| read_list(&path), Err) {
            Ok(Some(rows)) if !matches!(self.source, Source::Row(..)) => {
                let load = |row| Self { source: Source::Row(path.clone(), row), ..self.clone() };
                rows.into_iter().map(|package| (package.name(), Ok(load(package.row)))).collect()
            }
            Ok(_) => vec![(label, Ok(self))],
            Err(error) => vec![(label, Err(error))],
        }
    }

    /// Registers the load as pending. The future runs it.
    pub(super) fn begin(self, limit: Option<Arc<EvaluationLimit>>) -> impl Future<Output = Result<Plugin>> {
        let Self { host, source, options, is_installing, .. } = self;
        let loader = Loader::new(Arc::clone(&host.services), (source, options), is_installing, limit);
        async move { Box::pin(loader.run()).await.map(|entry| Plugin { host, entry }) }
    }
}

impl IntoFuture for Load {
    type Output = Result<Plugin>;
    type IntoFuture = BoxFuture<'static, Result<Plugin>>;

    /// Of a list of plugins it loads all, and gives the last.
    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let (host, mut loads) = (self.host.clone(), self.expand());
            if let [_] = loads[..] {
                return loads.remove(0).1?.begin(None).await;
            }
            let results = host.load_all(loads.into_iter().map(|(_, load)| load).collect::<Result<Vec<_>>>()?).await;
            let empty = Error::new(ErrorCode::LoadFailed, "the list has no plugins");
            results.into_iter().try_fold(None, |_, (_, plugin)| plugin.map(Some))?.ok_or(empty)
        })
    }
}
