//! Installs the stdio servers in the configuration files of Claude Desktop, Claude Code, Cursor and VS Code.

mod command;
mod entry;
mod file;
mod proposal;
mod report;
mod rewrite;
mod section;
mod variables;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::future::BoxFuture;

pub use self::report::{EntryStatus, ImportedEntry, ImportedFile, Replacement};
use self::rewrite::SectionEdit;
use self::section::SectionImporter;
use super::Installer;
use crate::error::{AtPath, Error, ErrorCode, Result};
use crate::grants::Permissions;
use crate::host::{Consent, LoadOptions};

/// The import of MCP clients' configuration files. Awaiting it runs it.
///
/// Each `npx` or `node` entry is installed under its key, with its arguments and variables. The grants
/// that its paths and addresses suggest need consent, from [`accept_all`](Self::accept_all) or
/// [`ask`](Self::ask). An entry that fails stays in its file, and does not stop the others.
#[must_use = "nothing is imported until this is awaited"]
pub struct Import {
    installer: Installer,
    files: Vec<PathBuf>,
    inputs: BTreeMap<String, String>,
    program: PathBuf,
    should_write: bool,
}

impl Import {
    pub(super) fn new(installer: Installer) -> Self {
        Self { installer, files: Vec::new(), inputs: BTreeMap::new(), program: "plugcell".into(), should_write: false }
    }

    /// Replaces every grant, denial and consent that was given before. They apply to each server.
    pub(crate) fn with_options(mut self, options: LoadOptions) -> Self {
        self.installer.options = options;
        self
    }

    /// Adds the file at `path`. With none, the clients' files in the workspace and the user's home are read.
    pub fn file(mut self, path: impl Into<PathBuf>) -> Self {
        self.files.push(path.into());
        self
    }

    /// Gives VS Code's `${input:ID}` a value, where `id` is that ID.
    pub fn input(mut self, id: impl Into<String>, value: impl Into<String>) -> Self {
        self.inputs.insert(id.into(), value.into());
        self
    }

    /// Sets the `command` of the replacement entries, which is `plugcell` by default.
    pub fn program(mut self, program: impl Into<PathBuf>) -> Self {
        self.program = program.into();
        self
    }

    /// Replaces the imported entries in each file, and keeps a backup beside it.
    pub fn write(mut self) -> Self {
        self.should_write = true;
        self
    }

    /// Accepts every proposed grant, and any change to the tools of a server that is imported again.
    pub fn accept_all(mut self) -> Self {
        self.installer.options.consent = Consent::Accept;
        self
    }

    /// Calls `ask` with each server's name and its proposed grants. It may block. If it returns `false`,
    /// that server is not installed.
    pub fn ask(mut self, ask: impl Fn(&str, &Permissions) -> bool + Send + Sync + 'static) -> Self {
        self.installer.options.consent = Consent::Ask(Arc::new(ask));
        self
    }

    async fn run(self) -> Result<Vec<ImportedFile>> {
        let directories = self.installer.host.directories();
        let paths = if self.files.is_empty() { file::find_files(directories) } else { self.files.clone() };
        if paths.is_empty() {
            let message = "found no configuration of Claude Desktop, Claude Code, Cursor or VS Code";
            return Err(Error::new(ErrorCode::NotFound, message).with_help("name the file to import"));
        }
        let mut reports = Vec::new();
        for path in &paths {
            // A link's own name and directory show the client and the project.
            let path: PathBuf = std::path::absolute(path).at(path)?.components().collect();
            let mut report =
                ImportedFile { path, entries: Vec::new(), replacements: Vec::new(), backup: None, error: None };
            report.error = self.import_file(&mut report).await.err();
            reports.push(report);
        }
        Ok(reports)
    }

    /// Imports the file at `report.path`, and adds the results to `report`.
    async fn import_file(&self, report: &mut ImportedFile) -> Result<()> {
        let directories = self.installer.host.directories();
        let sections = file::read_sections(&report.path, directories.home.as_deref())?;
        if sections.is_empty() && !self.files.is_empty() {
            let message = format!("{} has neither mcpServers nor servers", report.path.display());
            return Err(Error::new(ErrorCode::InvalidInput, message));
        }
        let store: Option<&Path> = (!directories.has_default_store()).then_some(&directories.store);
        let mut edits = Vec::new();
        for section in &sections {
            let mut edit = SectionEdit::new(section, &self.program, store);
            let importer = SectionImporter { installer: &self.installer, path: &report.path, inputs: &self.inputs };
            let entries = importer.import_entries(&mut edit).await;
            report.entries.extend(entries);
            if !edit.replaced_keys.is_empty() {
                let keys = section.keys.iter().chain([&edit.key]).cloned().collect();
                report.replacements.push(Replacement {
                    keys,
                    entry: edit.build_entry(),
                    replaces: edit.replaced_keys.clone(),
                });
                edits.push(edit);
            }
        }
        if self.should_write && !edits.is_empty() {
            report.backup = Some(rewrite::write_edits(&report.path, &edits)?);
        }
        Ok(())
    }
}

impl IntoFuture for Import {
    type Output = Result<Vec<ImportedFile>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}
