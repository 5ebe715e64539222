//! `plugcell update`.

use clap::Args;
use serde_json::json;

use super::flags::Flags;
use super::install::build_install_options;
use super::installer::with_installer;
use super::{Verdict, print};
use crate::error::Result;
use crate::host::LoadOptions;
use crate::install::select::derive_dependency_options;
use crate::install::{Install, Installer};

/// Install plugins again from their sources
///
/// It asks again if a plugin asks for more, and keeps the old version if the new one fails.
#[derive(Args)]
pub(super) struct Update {
    /// An installed plugin [default: all of them]
    name: Option<String>,
    /// Every installed plugin, as with no name
    #[arg(long, conflicts_with = "name")]
    all: bool,
    /// Only say what would change
    #[arg(long)]
    check: bool,
}

impl Update {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let options = build_install_options(flags)?;
        let verdict = with_installer(flags, async |installer| match &self.name {
            Some(name) => {
                print::outcome(&self.prepare_update(&installer, name, &options).await?, flags.json);
                Ok(Verdict::Success)
            }
            None => self.update_all(&installer, &derive_dependency_options(&options), flags.json).await,
        });
        verdict.await
    }

    /// One that fails does not stop the rest.
    async fn update_all(&self, installer: &Installer, options: &LoadOptions, as_json: bool) -> Result<Verdict> {
        let (mut reports, mut verdict) = (Vec::new(), Verdict::Success);
        for name in installer.list()?.into_iter().map(|plugin| plugin.name) {
            let result = self.prepare_update(installer, &name, options).await;
            verdict = if result.is_ok() { verdict } else { Verdict::Failure };
            match result {
                Ok(outcome) if as_json => reports.push(json!(outcome)),
                Ok(outcome) => print::line(&outcome.to_string()),
                Err(error) if as_json => reports.push(json!({ "name": name, "status": "failed", "error": error })),
                Err(error) => print::error(error.context(name), false),
            }
        }
        if as_json {
            print::json(&reports.into());
        }
        Ok(verdict)
    }

    fn prepare_update(&self, installer: &Installer, name: &str, options: &LoadOptions) -> Install {
        let update = installer.update(name).with_options(options.clone());
        if self.check { update.check_only() } else { update }
    }
}
