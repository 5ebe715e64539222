//! The steps of an install or an update: stage the files, learn what they ask for, get consent,
//! start the plugin once, and commit.

use std::path::{Path, PathBuf};

use futures_util::future::BoxFuture;
use serde_json::Value;
use url::Url;

use super::Installer;
use super::claim::{Purpose, check_claim, check_version, is_successor};
use super::consent::{Agreement, ConsentPrompt};
use super::fetch::{Source, copy};
use super::lifecycle::store_settings;
use super::outcome::{InstallEvent, InstallOutcome, InstallStatus, SignatureStatus};
use super::select::derive_dependency_options;
use crate::dialect::Package;
use crate::dialect::get_descriptor;
use crate::error::{AtPath, Error, ErrorCode, Result};
use crate::grants::{Grants, Permission, Permissions};
use crate::host::{Consent, Description, Host, LoadOptions, Plugin, check_dependency};
use crate::json::Object;
use crate::protocol::Dialect;
use crate::storage::settings::type_value;
use crate::store::installed::{Installation, check_name};
use crate::store::record::Record;
use crate::store::remote::Importer;
use crate::store::swap::{InstallLock, Stage};
use crate::store::{Located, VersionDir};

/// What the operator calls an MCP server, and where its settings came from.
#[derive(Default)]
pub(super) struct Identity {
    pub alias: Option<String>,
    pub imported_from: Option<String>,
}

/// One plugin to install.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub source: &'a Source,
    /// The `.npmrc` of the operator's project.
    pub npmrc: Option<&'a Path>,
    pub options: &'a LoadOptions,
    pub identity: &'a Identity,
    pub purpose: Purpose<'a>,
}

/// Installs a plugin and its dependencies under the install lock.
pub(super) struct Transaction {
    pub installer: Installer,
    /// Downloads and evaluates staged code, apart from the embedder's plugins.
    pub host: Host,
    pub lock: InstallLock,
}

impl Transaction {
    pub async fn begin(installer: &Installer) -> Result<Self> {
        let (lock, host) = (installer.lock_installs().await?, installer.host.create_sibling());
        let observer = installer.clone();
        let _ = host.remote().http.watcher.set(Box::new(move |url: &Url, expected_bytes: u64, received_bytes: u64| {
            let file = url.path().rsplit('/').next().unwrap_or_default().to_owned();
            observer.send_event(InstallEvent::Download { file, expected_bytes, received_bytes });
        }));
        Ok(Self { installer: installer.clone(), host, lock })
    }

    /// The future is boxed because a dependency's install is a recursive call.
    pub fn run<'a>(&'a self, job: Job<'a>) -> BoxFuture<'a, Result<InstallOutcome>> {
        Box::pin(self.install(job))
    }

    async fn install(&self, job: Job<'_>) -> Result<InstallOutcome> {
        let Job { source, npmrc, options, identity, purpose } = job;
        let (store, stage) = (self.host.store(), self.lock.create_stage()?);
        *self.host.remote().project_npmrc.lock() = npmrc.map(Path::to_owned);
        let mut package = source.stage(store, self.host.remote(), stage.dir.root()).await?;
        let signature = has_signature(&package).then_some(SignatureStatus::Unverified);
        let create_outcome = |name: &str, version: &str, status| InstallOutcome {
            signature,
            ..InstallOutcome::new(name, version, source, status)
        };

        let (updated_name, record) = match purpose {
            Purpose::Update { name, .. } => (Some(name), store.record_of(name)?),
            _ => (None, Record::default()),
        };
        let previous = record.installation.clone().unwrap_or_default();
        let settled_dialect = options.dialect.or(previous.settled_dialect);
        // Detection does not turn an installed plugin of another dialect into an MCP server.
        package.override_dialect(settled_dialect.or(previous.dialect.filter(|_| package.is_mcp_server())));
        let is_server = package.is_mcp_server();
        let find_early_status = |digest: &str| match purpose {
            Purpose::Update { .. } if digest == previous.digest => Some(InstallStatus::Unchanged),
            Purpose::Update { check_only: true, .. } if !is_server => Some(InstallStatus::Outdated),
            _ => None,
        };
        // Only evaluating a lone file shows which other files belong to it.
        let digest = if package.lone { None } else { Some(copy::digest(&package.root)?) };
        if let (Some(name), Some(status)) = (updated_name, digest.as_deref().and_then(find_early_status)) {
            let version = package.manifest.version.as_ref().unwrap_or(&previous.version);
            return Ok(create_outcome(name, version, status));
        }
        if signature.is_some() {
            self.installer
                .send_warning("the manifest's signature was not verified, and proves nothing about its author");
        }
        let export = options.export.clone().or(previous.export.clone());
        package.manifest.export.clone_from(&export);

        let mut agreement = Agreement {
            prompt: ConsentPrompt { installer: self.installer.clone(), consent: options.consent.clone() },
            name: updated_name.map(str::to_owned).or(identity.imported_from.as_ref().and(identity.alias.clone())),
            accepted: record.accepted.clone(),
        };
        let installation = Installation {
            source: source.text().to_owned(),
            npmrc: npmrc.map(Path::to_owned),
            digest: digest.clone().unwrap_or_default(),
            settled_dialect,
            export,
            alias: identity.alias.clone().or(previous.alias.clone()),
            imported_from: identity.imported_from.clone().or(previous.imported_from.clone()),
            ..Installation::default()
        };
        if is_server {
            let outcome = Box::pin(self.install_server(job, (&stage, &package), installation, agreement)).await?;
            return Ok(InstallOutcome { signature, ..outcome });
        }
        if installation.alias.is_some() {
            let message = format!("{source} is not an MCP server, so it cannot be installed under another name");
            return Err(Error::new(ErrorCode::InvalidInput, message).with_help("if it is one, pass --dialect mcp"));
        }
        self.require_manifest_consent(job, &package, &mut agreement).await?;
        let evaluated = self.evaluate(job, &stage, &package, &record).await?;
        let (description, name) = (evaluated.describe(), normalize_name(evaluated.name()));
        let summary = check_claim(&self.host, source, &name, &description.version, purpose).await?;

        let entry = self.complete_stage(&stage, &package, &evaluated).await?;
        let digest = digest.map_or_else(|| copy::digest(&stage.dir.code()), Ok)?;
        if let Some(status) = find_early_status(&digest) {
            return Ok(create_outcome(&name, &description.version, status));
        }
        check_version(store, &name, &description.version, purpose)?;
        agreement.require(&name, summary, &description.permissions).await?;
        self.install_dependencies(job, &name, &description).await?;

        let installation = Installation {
            digest,
            entry,
            version: description.version.clone(),
            description: description.description,
            dialect: Some(description.dialect),
            permissions: description.permissions,
            dependencies: description.dependencies,
            ..installation
        };
        let status = self.start_and_commit(options, &stage, &name, installation, agreement).await?;
        Ok(create_outcome(&name, &description.version, status))
    }

    /// The code's first evaluation has the permissions of its manifest file, so those need consent before it.
    async fn require_manifest_consent(&self, job: Job<'_>, package: &Package, agreement: &mut Agreement) -> Result<()> {
        let manifest = &package.manifest;
        if manifest.permissions.is_empty() {
            return Ok(());
        }
        let implied = get_descriptor(manifest.dialect.unwrap_or(Dialect::Cortex)).implied_permissions();
        let (name, version) = (normalize_name(&package.name()), manifest.version.as_deref().unwrap_or_default());
        let summary = check_claim(&self.host, job.source, &name, version, job.purpose).await?;
        agreement.require(&name, summary, &(&manifest.permissions | &implied)).await
    }

    /// Evaluates the code under the stage's key, with the grants and denials of `record`, to learn what it declares.
    async fn evaluate(&self, job: Job<'_>, stage: &Stage, package: &Package, record: &Record) -> Result<Plugin> {
        let options = LoadOptions {
            allow: &job.options.allow | &record.granted,
            deny: &job.options.deny | &record.denied,
            consent: Consent::Accept,
            ..job.options.clone()
        };
        let located = Located::new(self.host.store(), stage.key.clone(), package.clone());
        let load = self.host.load_located(located).with_options(options);
        let is_check = matches!(job.purpose, Purpose::Update { check_only: true, .. });
        let load = if is_check { load.describe_only() } else { load };
        let evaluated = load.unstarted().await;
        evaluated
            .map_err(|error| if package.lone { error } else { error.relocate(&package.root, &job.source.origin()) })
    }

    /// Puts the code in the stage's code directory. Returns its entry, relative to that directory.
    async fn complete_stage(&self, stage: &Stage, package: &Package, evaluated: &Plugin) -> Result<PathBuf> {
        if package.lone {
            return copy::lone_file(package, &evaluated.files(), self.host.store().root(), &stage.dir.code());
        }
        self.complete_directory(stage, package, evaluated.name(), evaluated.describe().granted).await
    }

    /// Moves the directory of `package` to the stage's code directory, and downloads the packages that the
    /// plugin `name` may import later, when it can download nothing. Returns its relative entry.
    pub async fn complete_directory(
        &self,
        stage: &Stage,
        package: &Package,
        name: &str,
        granted: Permissions,
    ) -> Result<PathBuf> {
        let (code, grants) = (stage.dir.code(), Grants { allow: granted, ..Grants::default() });
        let importer = Importer {
            name,
            version: &VersionDir::unversioned(&stage.dir),
            package,
            grants: &grants,
            running: false,
            on_denial: &drop,
        };
        for error in self.host.remote().fetch_dependencies(importer).await? {
            self.installer.send_warning(format!("a package that it lists is left out: {error}"));
        }
        std::fs::rename(&package.root, &code).at(&code)?;
        package.entry.strip_prefix(&package.root).map(Path::to_owned).at(&code)
    }

    async fn install_dependencies(&self, job: Job<'_>, plugin: &str, description: &Description) -> Result<()> {
        let mut dependents =
            if let Purpose::Dependency { dependents, .. } = job.purpose { dependents.to_vec() } else { Vec::new() };
        dependents.push(plugin.to_owned());
        let options = derive_dependency_options(job.options);
        for (name, range) in &description.dependencies {
            if dependents.contains(name) {
                let message = format!("plugins depend on each other in a cycle: {} -> {name}", dependents.join(" -> "));
                return Err(Error::new(ErrorCode::LoadFailed, message));
            }
            let installed_version = self.host.store().installation(name).ok().map(|installed| installed.version);
            if check_dependency(plugin, name, range, installed_version).is_ok() {
                continue;
            }
            check_name(name)?;
            let requirement = format!("plugin \"{plugin}\" needs \"{name}\" {range}");
            let Some(source) = job.source.sibling(name, range).transpose()? else {
                return Err(Error::new(ErrorCode::NotFound, requirement).with_help("install that first"));
            };
            let purpose = Purpose::Dependency { name, range, dependents: &dependents };
            let identity = &Identity::default();
            let outcome =
                self.run(Job { source: &source, npmrc: job.npmrc, options: &options, identity, purpose }).await;
            let version = outcome.map_err(|error| error.context(requirement))?.version;
            self.installer.send_note(format!("Installed {name} {version}, which {plugin} needs."));
        }
        Ok(())
    }

    /// Starts the staged version where no other process can find it, and commits it if that succeeds.
    async fn start_and_commit(
        &self,
        options: &LoadOptions,
        stage: &Stage,
        name: &str,
        mut installation: Installation,
        agreement: Agreement,
    ) -> Result<InstallStatus> {
        let store = self.host.store();
        let is_new = !store.is_installed(name)?;
        let mut candidate = Record::read(&store.plugin(name).record())?;
        // Hooks ask for services only once they are registered, so those stay accepted until then.
        let mut accepted = agreement.accepted;
        accepted.retain(|permission| matches!(permission, Permission::Service(_)));
        accepted.extend(installation.permissions.clone());
        merge_installation(&mut candidate, installation.clone(), accepted, options, is_new);

        let pending = self.lock.add_version(stage, name)?;
        let started = self.run_first_start(pending.locate(candidate)?, options, agreement.prompt, is_new).await;
        let consequence = if is_new { "was not installed" } else { "stays as it was" };
        let started = started.map_err(|error| error.context(format!("\"{name}\" {consequence}")))?;

        // Before the commit, so that no server starts the new version without its settings.
        let mut settings = Object::new();
        for (key, value) in &options.settings {
            settings.insert(key.clone(), type_value(&started.settings, key, value));
        }
        store_settings(store, self.host.storage(), name, &settings).await?;
        installation.permissions.clone_from(&started.permissions);
        installation.hooks.clone_from(&started.catalog.hooks);
        pending.commit(|record| merge_installation(record, installation, started.permissions, options, is_new))?;
        Ok(if is_new { InstallStatus::Installed } else { InstallStatus::Updated })
    }

    /// Runs the start-up, and for a new plugin its install and enable hooks. Returns its final description.
    async fn run_first_start(
        &self,
        located: Located,
        options: &LoadOptions,
        prompt: ConsentPrompt,
        is_new: bool,
    ) -> Result<Description> {
        let refusal = prompt.create_refusal(&located.key);
        let installation = located.candidate.clone().and_then(|record| record.installation).unwrap_or_default();
        let dependencies = installation.dependencies.into_keys().collect();
        // The prompt is about this install, and must not be used for the loads of other plugins.
        let consent = if matches!(options.consent, Consent::Accept) { Consent::Accept } else { Consent::Withhold };
        let session = self.installer.create_session(LoadOptions { consent, ..options.clone() });

        let name = located.key.clone();
        let load = session.host.load_located(located).with_options(options.clone());
        let load = load.ask(move |plugin, permissions| prompt.ask(plugin, permissions));
        let load = if is_new { load.installing() } else { load };
        let result = async {
            let plugin = session.start(&name, dependencies, load).await?;
            if !plugin.describe().withheld.is_empty() {
                return Err(refusal);
            }
            if is_new {
                plugin.lifecycle("enable").await?;
            }
            Ok(plugin.describe())
        };
        let result = result.await;
        session.close().await;
        result
    }
}

/// Writes an install's results into `record`, and keeps the operator's other decisions.
pub(super) fn merge_installation(
    record: &mut Record,
    installation: Installation,
    accepted: Permissions,
    options: &LoadOptions,
    is_new: bool,
) {
    if record.installation.as_ref().is_some_and(|previous| !is_successor(&installation.source, previous)) {
        record.granted.clear();
    }
    record.accepted = accepted;
    record.granted.extend(options.allow.iter().cloned());
    record.denied.extend(options.deny.iter().cloned());
    record.enabled |= is_new;
    record.installation = Some(installation);
}

fn has_signature(package: &Package) -> bool {
    let signature = package.manifest.raw.as_ref().and_then(|manifest| manifest.get("signature"));
    signature.is_some_and(|signature: &Value| !signature.is_null() && signature.as_str() != Some(""))
}

/// JSR's `@scope/name` calls itself `@jsr/scope__name` in the package that is downloaded.
pub(super) fn normalize_name(name: &str) -> String {
    let on_jsr = name.strip_prefix("@jsr/").and_then(|rest| rest.split_once("__"));
    on_jsr.map_or_else(|| name.to_owned(), |(scope, name)| format!("@{scope}/{name}"))
}
