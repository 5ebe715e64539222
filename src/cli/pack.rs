//! `plugcell pack`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::flags::Flags;
use super::signals::run_until_interrupted;
use super::{Verdict, print};
use crate::author::pack::{self, Packed};
use crate::author::{save, shown};
use crate::dialect::Package;
use crate::error::Result;
use crate::limits::format_size;

/// Put a plugin's files into an .allp archive, for `plugcell install`
#[derive(Args)]
pub(super) struct Pack {
    /// A directory or an entry file
    #[arg(default_value = ".")]
    plugin: PathBuf,
    /// Where to write it [default: NAME-VERSION.allp]
    #[arg(long, short, alias = "out", value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Pack {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let package = Package::open(&self.plugin)?;
        let Packed { bytes, files } = run_until_interrupted(pack::pack(flags, &package)).await?;
        let path = self.output.unwrap_or_else(|| pack::usual_name(&package));
        save(&path, &bytes)?;
        if flags.json {
            print::json(&json!({ "file": shown(&path), "bytes": bytes.len(), "files": files }));
        } else {
            print::line(&format!("{} ({})\n  {}", shown(&path), format_size(bytes.len()), files.join("\n  ")));
        }
        Ok(Verdict::Success)
    }
}
