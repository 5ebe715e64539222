//! `plugcell disable`.

use clap::Args;
use serde_json::json;

use super::flags::Flags;
use super::installer::with_installer;
use super::{Verdict, print};
use crate::error::Result;

/// Keep an installed plugin from being loaded unless it is named
#[derive(Args)]
pub(super) struct Disable {
    /// An installed plugin
    name: String,
}

impl Disable {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let name = &self.name;
        with_installer(flags, async |installer| installer.disable(name).await).await?;
        if flags.json {
            print::json(&json!({ "name": name, "enabled": false }))
        } else {
            print::line(&format!("Disabled {name}"))
        }
        Ok(Verdict::Success)
    }
}
