//! `plugcell install`.

use std::path::Path;
use std::sync::Arc;

use clap::Args;

use super::flags::Flags;
use super::installer::with_installer;
use super::{Verdict, print, prompt};
use crate::error::{Error, ErrorCode, Result};
use crate::grants::Permissions;
use crate::host::{Consent, LoadOptions};

/// Install a plugin, with the plugins and packages that it needs
///
/// It shows the permissions and asks; with no terminal it needs --yes. The store keeps what
/// --allow…, --deny…, --config, --dialect and --export say, and an MCP server's arguments and variables.
#[derive(Args)]
pub(super) struct Install {
    /// A directory, a file, an .allp, npm:NAME[@RANGE], jsr:@SCOPE/NAME[@RANGE], marketplace:NAME,
    /// a git URL or a file's URL
    source: String,
    /// Give it the settings and data of a plugin that has the same name and another source
    #[arg(long)]
    replace: bool,
    /// Install an MCP server under this name instead of its package's
    #[arg(long)]
    name: Option<String>,
    /// Store an environment variable of an MCP server: NAME=VALUE, or NAME=env:OTHER
    #[arg(long, value_name = "NAME=VALUE")]
    env: Vec<String>,
}

impl Install {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let options = build_install_options(flags)?;
        let outcome = with_installer(flags, async |installer| {
            let mut install = installer.install(self.source).with_options(options);
            for assignment in &self.env {
                let (name, value) = parse_text_assignment("--env", assignment)?;
                install = install.env(name, value);
            }
            if let Some(name) = self.name {
                install = install.name(name);
            }
            // As with npm.
            if Path::new(".npmrc").is_file() {
                install = install.npmrc(".npmrc");
            }
            if self.replace {
                install = install.replace();
            }
            install.await
        });
        let outcome = outcome.await?;
        print::outcome(&outcome, flags.json);
        if let Some(error) = outcome.start_error.filter(|_| !flags.json) {
            let advice = "install it again with its arguments after --, its variables in --env, or --allow… flags";
            let help = error.help.as_deref().unwrap_or(advice);
            print::note(&format!("warning: \"{}\" does not start yet: {error}\nhelp: {help}", outcome.name));
        }
        Ok(Verdict::Success)
    }
}

/// The flags' options, with an install's question. The installer has shown the permissions by the time it asks.
pub(super) fn build_install_options(flags: &Flags) -> Result<LoadOptions> {
    let mut options = flags.build_load_options()?;
    if let Consent::Ask(ask) = &mut options.consent {
        *ask = Arc::new(|_: &str, _: &Permissions| prompt::confirm("Install it?"));
    }
    Ok(options)
}

/// Parses the value of `flag`: `KEY=VALUE`, where the value is text or `env:NAME`. An error quotes no value.
pub(super) fn parse_text_assignment(flag: &str, assignment: &str) -> Result<(String, String)> {
    let invalid = |message: String| Error::new(ErrorCode::InvalidInput, message);
    let parts = assignment.split_once('=').filter(|(key, _)| !key.is_empty());
    let (key, text) = parts.ok_or_else(|| invalid(format!("{flag} takes KEY=VALUE, or KEY=env:NAME")))?;
    let value = match text.strip_prefix("env:") {
        Some(name) => std::env::var(name).map_err(|_| invalid(format!("{flag} {key}: {name} is not set")))?,
        None => text.to_owned(),
    };
    Ok((key.to_owned(), value))
}
