//! `plugcell bundle`.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;

use super::flags::Flags;
use super::signals::run_until_interrupted;
use super::{Verdict, print};
use crate::author::{bundle, shown};
use crate::dialect::Package;
use crate::error::Result;
use crate::limits::format_size;

/// Join a plugin and all that it imports into one ES module
#[derive(Args)]
pub(super) struct Bundle {
    /// A directory or an entry file
    #[arg(default_value = ".")]
    plugin: PathBuf,
    /// Where to write it, or - for standard output [default: dist/NAME.js in the plugin's directory]
    #[arg(long, short, alias = "out", value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Bundle {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let package = Package::open(&self.plugin)?;
        let path =
            Some(self.output.unwrap_or_else(|| bundle::usual_path(&package))).filter(|path| path != Path::new("-"));
        let bundle::Bundle { code, modules, left_behind } =
            run_until_interrupted(bundle::bundle(flags, &package, path.as_deref())).await?;
        if !left_behind.is_empty() {
            let parts = left_behind.join(", ");
            print::note(&format!(
                "note: the bundle holds only code; away from its directory it lacks {parts}. `plugcell pack` keeps all"
            ));
        }
        match path.as_deref().map(shown) {
            None => print::line(&code),
            Some(file) if flags.json => print::json(&json!({ "file": file, "bytes": code.len(), "modules": modules })),
            Some(file) => print::line(&format!("{file} ({})", format_size(code.len()))),
        }
        Ok(Verdict::Success)
    }
}
