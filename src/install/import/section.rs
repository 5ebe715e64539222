//! Installs the servers of one section of a client's file.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::entry::{Rejection, ServerEntry, parse_entry};
use super::proposal::{Proposal, propose_grants};
use super::report::{EntryStatus, ImportedEntry};
use super::rewrite::{SectionEdit, format_numbered_name};
use super::variables::Variables;
use crate::error::{Error, ErrorCode, Result};
use crate::host::LoadOptions;
use crate::install::claim::is_successor;
use crate::install::consent::ConsentPrompt;
use crate::install::fetch::Source;
use crate::install::{Installer, store_settings};
use crate::json::Object;
use crate::protocol::Dialect;
use crate::store::files::run_blocking;
use crate::store::record::Record;

/// Leaves room for a number within the 80 bytes of an installed name.
const MAX_NAME_LENGTH: usize = 64;

pub(super) struct SectionImporter<'a> {
    pub installer: &'a Installer,
    /// The absolute path of the section's file.
    pub path: &'a Path,
    pub inputs: &'a BTreeMap<String, String>,
}

/// The name that an entry is installed under, and what the store has under that name.
struct Destination {
    name: String,
    record: Record,
    settings: Object,
}

impl SectionImporter<'_> {
    /// Imports each entry of `edit.section`, and adds those that start to `edit`.
    pub async fn import_entries(&self, edit: &mut SectionEdit<'_>) -> Vec<ImportedEntry> {
        let (section, directories) = (edit.section, self.installer.host.directories());
        let workspace = section.project.as_deref().or(directories.workspace.as_deref());
        let variables = Variables { section, home: directories.home.as_deref(), workspace, inputs: self.inputs };
        let mut entries = Vec::new();
        for (key, entry) in &section.entries {
            let status = match parse_entry(entry, &variables) {
                Err(Rejection::Unsupported(reason)) => EntryStatus::Skipped { reason },
                Err(Rejection::Invalid(error)) => EntryStatus::Failed { error },
                Ok(server) => {
                    let proposal = propose_grants(&server, entry, &variables, directories);
                    let result = Box::pin(self.import_server(key, server, proposal, edit)).await;
                    result.unwrap_or_else(|error| EntryStatus::Failed { error })
                }
            };
            entries.push(ImportedEntry { key: key.clone(), status });
        }
        entries
    }

    async fn import_server(
        &self,
        key: &str,
        server: ServerEntry,
        proposal: Proposal,
        edit: &mut SectionEdit<'_>,
    ) -> Result<EntryStatus> {
        if let Some(name) = edit.find_conflict(&server.forwarded) {
            let message = format!("env.{name} has no value now, and another server uses that name for another value");
            return Err(Error::new(ErrorCode::InvalidInput, message).with_help("set its variable, or pass --input"));
        }
        for warning in server.warnings.iter().chain(&proposal.warnings) {
            self.installer.send_warning(format!("\"{key}\": {warning}"));
        }
        let source = Source::parse(&server.source)?;
        let settings = build_settings(&server);
        let origin = format!("{}#{}/{key}", self.path.display(), edit.section.keys.join("/"));
        let destination = self.choose_destination(key, &origin, &source, &settings).await?;
        let Destination { name, record, .. } = &destination;

        let options = &self.installer.options;
        let (allow, deny) = (&(&proposal.allow - &record.denied) | &options.allow, &proposal.deny | &options.deny);
        let is_current = destination.matches(&source, &settings)
            && self.installer.store().is_installed(name)?
            && allow.is_subset(&record.granted)
            && deny.is_subset(&record.denied);
        let mut options = LoadOptions { allow, deny, dialect: Some(Dialect::Mcp), ..options.clone() };
        options.settings = build_start_settings(&server, &destination.settings);
        let start_error = if is_current {
            self.installer.describe_server(name, options).await.err()
        } else {
            self.install_server(&destination, &source, origin, options, &settings).await?
        };
        if let Some(error) = start_error {
            return Err(error.context(format!("\"{name}\" is installed, but does not start")));
        }
        edit.add_server(key, name, server.forwarded);
        let (name, source) = (name.clone(), source.to_string());
        Ok(EntryStatus::Imported { name, source, grants: proposal.allow, changed: !is_current })
    }

    /// Gets consent, installs the server, and stores `settings`. Returns the error of its first start, if that failed.
    async fn install_server(
        &self,
        destination: &Destination,
        source: &Source,
        origin: String,
        options: LoadOptions,
        settings: &Object,
    ) -> Result<Option<Error>> {
        let (installer, name) = (self.installer, &destination.name);
        installer.send_note(format!("{name} from {source}"));
        let prompt = ConsentPrompt { installer: installer.clone(), consent: options.consent.clone() };
        let (refusal, plugin, grants) =
            (prompt.create_refusal(name), name.clone(), &options.allow - &destination.record.granted);
        if !run_blocking(move || Ok(prompt.ask(&plugin, &grants))).await? {
            return Err(refusal);
        }
        let outcome = installer.install(source.text()).with_options(options).name(name).imported_from(origin).await?;
        store_settings(installer.store(), installer.host.storage(), name, settings).await?;
        Ok(outcome.start_error)
    }

    /// Finds the first of `key`, `key-2` and so on that is unused, or that belongs to this entry or to an identical one.
    async fn choose_destination(
        &self,
        key: &str,
        origin: &str,
        source: &Source,
        settings: &Object,
    ) -> Result<Destination> {
        let (store, base) = (self.installer.store(), sanitize_name(key));
        let mut number = 1;
        loop {
            let name = format_numbered_name(&base, number);
            let record = Record::read(&store.plugin(&name).record())?;
            let stored = self.installer.host.storage().config.load(&name).await?;
            let destination = Destination { name, record, settings: stored };
            let is_available = match &destination.record.installation {
                Some(installed) => {
                    installed.imported_from.as_deref() == Some(origin) && is_successor(source.text(), installed)
                        || destination.matches(source, settings)
                }
                None => destination.settings.is_empty() && !store.is_installed(&destination.name)?,
            };
            if is_available {
                return Ok(destination);
            }
            number += 1;
        }
    }
}

impl Destination {
    /// Whether it was installed from `source`, and has `settings`.
    fn matches(&self, source: &Source, settings: &Object) -> bool {
        self.record.installation.as_ref().is_some_and(|installed| installed.source == source.text())
            && settings.iter().all(|(key, value)| self.settings.get(key).unwrap_or(&Value::Null) == value)
    }
}

/// The settings to store for `server`. Null removes a setting.
fn build_settings(server: &ServerEntry) -> Object {
    let args = (!server.args.is_empty()).then_some(&server.args);
    let variables = (!server.variables.is_empty()).then_some(&server.variables);
    let settings = [("args", json!(args)), ("env", json!(variables)), ("bin", json!(server.bin))];
    settings.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

/// The settings of the start that checks `server`, which override the `stored` ones. A forwarded variable
/// has its reference as a placeholder, since many servers exit if a variable is missing.
fn build_start_settings(server: &ServerEntry, stored: &Object) -> Object {
    let stale = stored.get("env").and_then(Value::as_object).into_iter().flat_map(Object::keys);
    let mut variables: Object = stale.map(|name| (name.clone(), Value::Null)).collect();
    variables
        .extend(server.variables.iter().chain(&server.forwarded).map(|(name, value)| (name.clone(), json!(value))));
    let mut settings = build_settings(server);
    settings.insert("args".to_owned(), json!(server.args));
    settings.insert("env".to_owned(), variables.into());
    settings
}

/// An installed name for the entry `key`, which needs no quoting and cannot be read as a path or a source.
fn sanitize_name(key: &str) -> String {
    let words = key.split(|character: char| !character.is_alphanumeric() && !matches!(character, '_' | '.'));
    let name = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
    let name = name.trim_start_matches(['.', '-']).replace('.', "-");
    if name.is_empty() { "server".to_owned() } else { name[..name.floor_char_boundary(MAX_NAME_LENGTH)].to_owned() }
}
