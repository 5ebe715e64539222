//! The operator's choices for one install or update.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use serde_json::Value;

use super::Installer;
use super::claim::Purpose;
use super::fetch::Source;
use super::outcome::InstallOutcome;
use super::transaction::{Identity, Job, Transaction};
use crate::error::{Error, ErrorCode, Result};
use crate::grants::{Permission, Permissions};
use crate::host::{Consent, LoadOptions};

pub(super) enum Target {
    Source(String),
    /// The name of the plugin to update.
    Installed(String),
}

/// An install or an update. Awaiting it runs it, and dropping the future leaves the old version.
///
/// A first install needs consent, from [`accept_all`](Self::accept_all) or [`ask`](Self::ask). An
/// update needs it only for new permissions. The store keeps the grants, denials and settings.
#[must_use = "nothing is installed until this is awaited"]
pub struct Install {
    installer: Installer,
    target: Target,
    npmrc: Option<PathBuf>,
    identity: Identity,
    replace: bool,
    check_only: bool,
}

impl Install {
    pub(super) fn new(installer: Installer, target: Target) -> Self {
        Self { installer, target, npmrc: None, identity: Identity::default(), replace: false, check_only: false }
    }

    /// Replaces every grant, denial, setting and consent that was given before.
    pub(crate) fn with_options(mut self, options: LoadOptions) -> Self {
        self.installer.options = options;
        self
    }

    /// Accepts every permission that the plugin and its dependencies ask for.
    pub fn accept_all(mut self) -> Self {
        self.installer.options.consent = Consent::Accept;
        self
    }

    /// Calls `ask` with a plugin's name and the permissions that need consent. It may block, and
    /// may be called several times. If it returns `false`, that plugin is not installed.
    pub fn ask(mut self, ask: impl Fn(&str, &Permissions) -> bool + Send + Sync + 'static) -> Self {
        self.installer.options.consent = Consent::Ask(Arc::new(ask));
        self
    }

    /// Grants `permission`, whether or not the plugin asks for it.
    pub fn allow(mut self, permission: impl Into<Permission>) -> Self {
        self.installer.options.allow.insert(permission.into());
        self
    }

    /// Denies `permission`, whoever granted it.
    pub fn deny(mut self, permission: impl Into<Permission>) -> Self {
        self.installer.options.deny.insert(permission.into());
        self
    }

    /// Sets the setting `key`, which the plugin's first start already sees.
    pub fn config(mut self, key: impl Into<String>, value: impl Into<Value>) -> Self {
        self.installer.options.settings.insert(key.into(), value.into());
        self
    }

    /// Sets the arguments of an MCP server, which are its setting `args`.
    pub fn args(self, args: impl IntoIterator<Item: Into<String>>) -> Self {
        self.config("args", args.into_iter().map(Into::into).collect::<Vec<String>>())
    }

    /// Sets an environment variable of an MCP server, which is a member of its setting `env`.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        let variables = self.installer.options.settings.entry("env").or_insert(Value::Null);
        if !variables.is_object() {
            *variables = Value::Null;
        }
        let (name, value): (String, String) = (name.into(), value.into());
        variables[name] = value.into();
        self
    }

    /// Installs an MCP server under `name` instead of its package's, so that a package can be installed
    /// several times with different arguments. An update keeps the name.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.identity.alias = Some(name.into());
        self
    }

    /// Marks it as the install of the client's entry `origin`, which the operator has already agreed to.
    pub(super) fn imported_from(mut self, origin: String) -> Self {
        self.identity.imported_from = Some(origin);
        self
    }

    /// Reads registries and credentials from the `.npmrc` at `path`, if the source is `npm:` or
    /// `jsr:`. Updates read the same file.
    pub fn npmrc(mut self, path: impl Into<PathBuf>) -> Self {
        self.npmrc = Some(path.into());
        self
    }

    /// Gives the plugin the settings and data of one that has the same name and another publisher.
    pub fn replace(mut self) -> Self {
        self.replace = true;
        self
    }

    /// Makes an update report whether the source has changed, without installing it.
    pub fn check_only(mut self) -> Self {
        self.check_only = true;
        self
    }

    async fn run(self) -> Result<InstallOutcome> {
        let Self { installer, target, npmrc, identity, replace, check_only } = self;
        let transaction = Transaction::begin(&installer).await?;
        let (source, npmrc, purpose) = match &target {
            Target::Source(_) if check_only => {
                return Err(Error::new(ErrorCode::InvalidInput, "only an update can be checked, not an install"));
            }
            Target::Source(text) => {
                let source = Source::parse(text)?;
                // Any other source may be the project's directory itself, whose `.npmrc` is then the plugin's.
                let npmrc = npmrc.filter(|_| source.is_package()).and_then(|path| std::path::absolute(path).ok());
                (source, npmrc, Purpose::Install { replace })
            }
            Target::Installed(name) => {
                let installation = installer.store().record_of(name)?.installation.ok_or_else(|| {
                    Error::new(ErrorCode::NotFound, format!("the store does not know where \"{name}\" came from"))
                        .with_help("install it from its source")
                })?;
                (Source::parse(&installation.source)?, installation.npmrc, Purpose::Update { name, check_only })
            }
        };
        let (npmrc, options) = (npmrc.as_deref(), &installer.options);
        transaction.run(Job { source: &source, npmrc, options, identity: &identity, purpose }).await
    }
}

impl IntoFuture for Install {
    type Output = Result<InstallOutcome>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}
