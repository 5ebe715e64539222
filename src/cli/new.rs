//! `plugcell new`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::flags::Flags;
use super::{Verdict, print};
use crate::Dialect;
use crate::author::scaffold;
use crate::error::Result;

/// Start a plugin, with a test, a manifest and types for editors; --dialect chooses its ecosystem
#[derive(Args)]
pub(super) struct New {
    /// A new or empty directory, which also names the plugin
    #[arg(value_name = "NAME")]
    directory: PathBuf,
}

impl New {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let dialect = flags.dialect.unwrap_or(Dialect::Cortex);
        if dialect == Dialect::Mcp {
            let error = crate::Error::new(crate::ErrorCode::InvalidInput, "there is no template for an MCP server");
            return Err(error.with_help("`plugcell mcp` serves a plugin of any other dialect as one"));
        }
        let (name, files) = scaffold::create(&self.directory, dialect)?;
        let files: Vec<String> = files.iter().map(|file| file.display().to_string()).collect();
        if flags.json {
            print::json(&json!({ "name": name, "dialect": dialect, "files": files }));
        } else {
            print::line(&format!("Created the {dialect} plugin \"{name}\":\n  {}", files.join("\n  ")));
            print::line("\nIn its directory, try:\n  plugcell call . greet name=Ada\n  plugcell test");
        }
        Ok(Verdict::Success)
    }
}
