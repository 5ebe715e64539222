//! `plugcell list`.

use clap::Args;
use serde_json::json;

use super::flags::Flags;
use super::{Verdict, print};
use crate::error::Result;
use crate::install::{InstalledPlugin, list_installed};

/// List the installed plugins
#[derive(Args)]
pub(super) struct List {}

impl List {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let plugins = list_installed(&flags.store()?)?;
        match (flags.json, plugins.is_empty()) {
            (true, _) => print::json(&json!(plugins)),
            (false, true) => print::note("No plugins are installed."),
            (false, false) => print::line(&format_table(&plugins.into_iter().map(format_row).collect::<Vec<_>>())),
        }
        Ok(Verdict::Success)
    }
}

fn format_row(InstalledPlugin { name, details, error }: InstalledPlugin) -> [String; 5] {
    let Some(details) = details else {
        let message = error.map(|error| error.to_string()).unwrap_or_default();
        return [name, "-".into(), "-".into(), "damaged".into(), message];
    };
    let dialect = details.dialect.map_or_else(|| "-".to_owned(), |dialect| dialect.to_string());
    let state = if details.enabled { "enabled" } else { "disabled" };
    [name, details.version, dialect, state.into(), details.source]
}

fn format_table(rows: &[[String; 5]]) -> String {
    let widths: [usize; 5] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; 5]| {
        let cells: Vec<String> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:0$}", width.min(60))).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
