//! `plugcell check`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::flags::Flags;
use super::signals::run_until_interrupted;
use super::{Verdict, print};
use crate::author::check::{self, Finding, Kind};
use crate::dialect::Package;
use crate::error::{ErrorCode, Result};

/// Compare a plugin's manifest with its code: tools, schemas, imports and permissions
#[derive(Args)]
pub(super) struct Check {
    /// A directory or an entry file
    #[arg(default_value = ".")]
    plugin: PathBuf,
    /// First run the tests, and write manifest.json with the narrowest permissions that they need
    #[arg(long)]
    write: bool,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    /// Only print the JSON Schema of manifest.json
    #[arg(long, conflicts_with_all = ["write", "strict"])]
    schema: bool,
}

impl Check {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        if self.schema {
            print::line(check::SCHEMA);
            return Ok(Verdict::Success);
        }
        let mut changed = Vec::new();
        let findings = match run_until_interrupted(self.find(flags, &mut changed)).await {
            Err(error) if error.code == ErrorCode::LoadFailed => vec![Finding::of(Kind::LoadFailed, error)],
            Err(error) if error.code == ErrorCode::PluginError => return print::result(Err(error), flags.json),
            findings => findings?,
        };
        let (errors, warnings): (Vec<_>, Vec<_>) = findings.iter().partition(|finding| finding.is_error);
        let is_ok = errors.is_empty() && (warnings.is_empty() || !self.strict);
        if flags.json {
            print::json(&json!({ "ok": is_ok, "errors": errors, "warnings": warnings, "changed": changed }));
        } else {
            if !changed.is_empty() {
                print::line(&format!("wrote to the manifest: {}", changed.join(", ")));
            }
            for Finding { is_error, message, help, .. } in &findings {
                let help = help.as_ref().map(|help| format!("\n  help: {help}")).unwrap_or_default();
                print::line(&format!("{}: {message}{help}", if *is_error { "error" } else { "warning" }));
            }
            let count = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
            let verdict = if is_ok { "ok" } else { "FAILED" };
            print::line(&format!("{verdict}: {}, {}", count(errors.len(), "error"), count(warnings.len(), "warning")));
        }
        Ok(if is_ok { Verdict::Success } else { Verdict::Failure })
    }

    async fn find(&self, flags: &Flags, changed: &mut Vec<String>) -> Result<Vec<Finding>> {
        if self.write {
            *changed = check::write_manifest(flags, &Package::open(&self.plugin)?).await?;
        }
        check::check(flags, &Package::open(&self.plugin)?).await
    }
}
