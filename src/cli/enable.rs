//! `plugcell enable`.

use clap::Args;
use serde_json::json;

use super::flags::Flags;
use super::installer::with_installer;
use super::{Verdict, print};
use crate::error::Result;

/// Let the servers load an installed plugin again
#[derive(Args)]
pub(super) struct Enable {
    /// An installed plugin
    name: String,
}

impl Enable {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let name = &self.name;
        with_installer(flags, async |installer| installer.enable(name).await).await?;
        if flags.json {
            print::json(&json!({ "name": name, "enabled": true }))
        } else {
            print::line(&format!("Enabled {name}"))
        }
        Ok(Verdict::Success)
    }
}
