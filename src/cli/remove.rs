//! `plugcell remove`.

use clap::Args;

use super::flags::Flags;
use super::installer::with_installer;
use super::{Verdict, print};
use crate::error::Result;

/// Remove an installed plugin, and keep its settings and data
#[derive(Args)]
pub(super) struct Remove {
    /// An installed plugin; with --purge also a removed one, a path or an install source
    name: String,
    /// Remove its settings, state, data and audit trail too
    #[arg(long)]
    purge: bool,
    /// Remove it even if other plugins need it
    #[arg(long)]
    force: bool,
}

impl Remove {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let outcome = with_installer(flags, async |installer| {
            let mut remove = installer.remove(self.name);
            if self.purge {
                remove = remove.purge();
            }
            if self.force {
                remove = remove.force();
            }
            remove.await
        });
        print::outcome(&outcome.await?, flags.json);
        Ok(Verdict::Success)
    }
}
