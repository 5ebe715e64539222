//! `plugcell import`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::flags::Flags;
use super::install::{build_install_options, parse_text_assignment};
use super::installer::with_installer;
use super::{Verdict, print};
use crate::error::{Error, ErrorCode, Result};
use crate::install::{EntryStatus, ImportedFile};

/// Install the MCP servers that Claude Desktop, Claude Code, Cursor or VS Code starts with npx or node
///
/// It proposes grants from each server's paths and addresses, and asks; with no terminal it needs
/// --yes. It prints the entry that replaces those servers.
#[derive(Args)]
pub(super) struct Import {
    /// A client's configuration [default: each one in the workspace and in your home]
    file: Option<PathBuf>,
    /// Replace the imported entries in the file, and keep a backup as FILE.bak
    #[arg(long)]
    write: bool,
    /// Give VS Code's ${input:ID} a value: ID=VALUE, or ID=env:NAME
    #[arg(long, value_name = "ID=VALUE")]
    input: Vec<String>,
}

impl Import {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let options = build_install_options(flags)?;
        let inputs =
            self.input.iter().map(|text| parse_text_assignment("--input", text)).collect::<Result<Vec<_>>>()?;
        let program = std::env::current_exe().map_err(|cause| Error::new(ErrorCode::Unavailable, cause))?;
        let reports = with_installer(flags, async |installer| {
            let mut import = installer.import().with_options(options).program(program);
            import = inputs.into_iter().fold(import, |import, (id, value)| import.input(id, value));
            import = self.file.iter().fold(import, |import, path| import.file(path));
            if self.write { import.write().await } else { import.await }
        });
        let reports = reports.await?;
        if let [ImportedFile { error: Some(error), entries, .. }] = &reports[..]
            && entries.is_empty()
        {
            return Err(error.clone());
        }
        if flags.json {
            print::json(&json!(reports))
        } else {
            reports.iter().for_each(print_report)
        }
        Ok(if reports.iter().any(ImportedFile::has_failure) { Verdict::Failure } else { Verdict::Success })
    }
}

/// Only the replacement entries go to stdout.
fn print_report(report: &ImportedFile) {
    let path = report.path.display();
    print::note(&format!("{path}:{}", if report.entries.is_empty() { " no servers" } else { "" }));
    for entry in &report.entries {
        let mut text = entry.to_string();
        if let EntryStatus::Failed { error } = &entry.status {
            text.extend(error.help.iter().map(|help| format!("\nhelp: {help}")));
        }
        print::note(&format!("  {}", text.replace('\n', "\n    ")));
    }
    for replacement in &report.replacements {
        let verb = if report.backup.is_some() { "replaced" } else { "replaces" };
        print::note(&format!("This entry {verb} {}:", replacement.replaces.join(", ")));
        let nested = replacement.keys.iter().rev().fold(replacement.entry.clone(), |value, key| json!({ key: value }));
        print::line(&format!("{nested:#}"));
    }
    match (&report.error, &report.backup) {
        (Some(error), _) => print::error(error.clone(), false),
        (None, Some(backup)) => print::note(&format!("Edited {path}. Its backup is {}.", backup.display())),
        (None, None) if report.replacements.is_empty() => {}
        (None, None) => print::note("The file is unchanged. Pass --write to edit it."),
    }
}
