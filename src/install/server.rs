//! The steps of an install or an update that are specific to an MCP server.
//!
//! A server's code declares nothing, and may exit unless it has its arguments and grants. So it is first
//! run after consent, under its own name, and a first install is kept even if that start fails.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Installer;
use super::changes::{ToolChange, compare_catalogs};
use super::claim::{Purpose, check_claim, check_version};
use super::consent::Agreement;
use super::fetch::{copy, selection};
use super::lifecycle::store_settings;
use super::outcome::{InstallEvent, InstallOutcome, InstallStatus};
use super::transaction::{Job, Transaction, merge_installation, normalize_name};
use crate::dialect::Package;
use crate::error::{Error, ErrorCode, Result};
use crate::host::{Consent, Host, Load, LoadOptions};
use crate::json::Object;
use crate::protocol::Dialect;
use crate::protocol::mcp::McpCatalog;
use crate::store::installed::Installation;
use crate::store::record::Record;
use crate::store::swap::Stage;
use crate::store::{Located, files};

impl Installer {
    /// Returns the catalog of the installed server `name`, which is started unless that is cached.
    pub(super) async fn describe_server(&self, name: &str, options: LoadOptions) -> Result<Arc<McpCatalog>> {
        let options = LoadOptions { lazy: true, consent: Consent::Withhold, ..options };
        self.read_server_catalog(|host| host.load(name).with_options(options)).await
    }

    /// Runs a load in a temporary host, and returns the catalog of its server.
    async fn read_server_catalog(&self, create_load: impl FnOnce(&Host) -> Load) -> Result<Arc<McpCatalog>> {
        let session = self.create_session(self.options.clone());
        let load = create_load(&session.host);
        let result = load.await.map(|plugin| plugin.catalog().mcp.clone().unwrap_or_default());
        session.close().await;
        result
    }

    /// Reports `changes` to the tools of the server `name`, and fails unless the operator accepts them.
    async fn require_tool_consent(&self, name: &str, changes: &[ToolChange], consent: &Consent) -> Result<()> {
        self.send_event(InstallEvent::ToolChanges { plugin: name.to_owned(), changes: changes.to_vec() });
        let is_accepted = match (consent, self.review.clone()) {
            (Consent::Accept, _) => true,
            (_, Some(review)) => {
                let (name, changes) = (name.to_owned(), changes.to_vec());
                files::run_blocking(move || Ok(review(&name, &changes))).await?
            }
            (_, None) => false,
        };
        if is_accepted {
            return Ok(());
        }
        let message = format!("the changes to the tools of \"{name}\" need your consent, so it stays as it was");
        let error = Error::new(ErrorCode::PermissionDenied, message).with_value(json!({ "toolChanges": changes }));
        Err(if self.review.is_none() { error.with_help("review them, and accept with --yes") } else { error })
    }
}

impl Transaction {
    /// Installs the server in `package`. `installation` has its source and the operator's choices, and its
    /// digest unless it is a lone file.
    pub(super) async fn install_server(
        &self,
        job: Job<'_>,
        (stage, package): (&Stage, &Package),
        mut installation: Installation,
        mut agreement: Agreement,
    ) -> Result<InstallOutcome> {
        let (store, manifest, options) = (self.host.store(), &package.manifest, job.options);
        let name = installation.alias.clone().unwrap_or_else(|| normalize_name(&package.name()));
        installation.version = manifest.version.clone().unwrap_or_else(|| "0.0.0".to_owned());
        installation.description = manifest.description.clone().unwrap_or_default();
        installation.permissions.clone_from(&manifest.permissions);
        (installation.dialect, installation.settled_dialect) = (Some(Dialect::Mcp), Some(Dialect::Mcp));
        let summary = check_claim(&self.host, job.source, &name, &installation.version, job.purpose).await?;
        check_version(store, &name, &installation.version, job.purpose)?;

        let mut record = Record::read(&store.plugin(&name).record())?;
        let is_new = !store.is_installed(&name)?;
        let status = if is_new { InstallStatus::Installed } else { InstallStatus::Updated };
        let mut outcome = InstallOutcome::new(&name, &installation.version, job.source, status);
        if package.lone {
            let imported = selection::find_imported_files(package);
            installation.entry = copy::lone_file(package, &imported, store.root(), &stage.dir.code())?;
            installation.digest = copy::digest(&stage.dir.code())?;
        }
        let has_same_code = record.installation.as_ref().is_some_and(|old| old.digest == installation.digest);
        match job.purpose {
            Purpose::Update { .. } if has_same_code => {
                return Ok(InstallOutcome { status: InstallStatus::Unchanged, ..outcome });
            }
            Purpose::Update { check_only: true, .. } => {
                let tool_changes = self.preview_changes(&name, stage, package).await?;
                return Ok(InstallOutcome { status: InstallStatus::Outdated, tool_changes, ..outcome });
            }
            _ => agreement.require(&name, summary, &installation.permissions).await?,
        }
        if !package.lone {
            let grants = &(&options.allow | &record.granted) | &installation.permissions;
            installation.entry = self.complete_directory(stage, package, &name, grants).await?;
        }

        merge_installation(&mut record, installation.clone(), installation.permissions.clone(), options, is_new);
        let pending = self.lock.add_version(stage, &name)?;
        let located = pending.locate(record)?;
        let code_directory = located.package.root.clone();
        let start_options = LoadOptions { consent: Consent::Withhold, ..options.clone() };
        let started =
            self.installer.read_server_catalog(|host| host.load_located(located).with_options(start_options)).await;
        match started {
            Ok(_) if is_new || has_same_code => {}
            // If the installed version does not start, every tool counts as new.
            Ok(catalog) => {
                let installed = self.installer.describe_server(&name, options.clone()).await.unwrap_or_default();
                outcome.tool_changes = compare_catalogs(&installed, &catalog);
            }
            Err(error) => {
                let is_kept = is_new
                    || has_same_code && self.installer.describe_server(&name, LoadOptions::default()).await.is_err();
                if !is_kept {
                    return Err(error.context(format!("\"{name}\" stays as it was")));
                }
                outcome.start_error = Some(error.relocate(&code_directory, &job.source.origin()));
            }
        }
        if !outcome.tool_changes.is_empty() {
            self.installer.require_tool_consent(&name, &outcome.tool_changes, &options.consent).await?;
        }

        let settings = merge_variables(&self.host.storage().config.load(&name).await?, options.settings.clone());
        store_settings(store, self.host.storage(), &name, &settings).await?;
        let accepted = installation.permissions.clone();
        pending.commit(|record| merge_installation(record, installation, accepted, options, is_new))?;
        Ok(outcome)
    }

    /// Compares the installed server `name` with `package`, which gets neither the network nor the user's files.
    async fn preview_changes(&self, name: &str, stage: &Stage, package: &Package) -> Result<Vec<ToolChange>> {
        let settings = self.host.storage().config.load(name).await?;
        let options =
            LoadOptions { settings, dialect: Some(Dialect::Mcp), describe_only: true, ..LoadOptions::default() };
        let located = Located::new(self.host.store(), stage.key.clone(), package.clone());
        let Ok(catalog) =
            self.installer.read_server_catalog(|host| host.load_located(located).with_options(options)).await
        else {
            let message =
                format!("the new version of \"{name}\" does not start without grants; an update shows its tools");
            self.installer.send_warning(message);
            return Ok(Vec::new());
        };
        let installed = self.installer.describe_server(name, LoadOptions::default()).await.unwrap_or_default();
        let changes = compare_catalogs(&installed, &catalog);
        if !changes.is_empty() {
            self.installer.send_event(InstallEvent::ToolChanges { plugin: name.to_owned(), changes: changes.clone() });
        }
        Ok(changes)
    }
}

/// Returns `changes`, with the variables of `stored` added to its `env`. A null variable is removed.
fn merge_variables(stored: &Object, mut changes: Object) -> Object {
    if let Some(Value::Object(given)) = changes.get_mut("env") {
        let mut variables = stored.get("env").and_then(Value::as_object).cloned().unwrap_or_default();
        variables.append(given);
        variables.retain(|_, value| !value.is_null());
        *given = variables;
    }
    changes
}
