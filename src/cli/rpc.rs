//! `plugcell rpc`.

use async_trait::async_trait;
use clap::Args;

use super::flags::Flags;
use super::signals::wait_for_stop_signal;
use super::{Verdict, print};
use crate::error::{Error, Result};
use crate::install::select::select_plugins;
use crate::serve::{rpc, stdio};
use crate::{Host, HostBuilder, Limits, Load};

/// Serve the whole host API as JSON-RPC on standard input and output
#[derive(Args)]
pub(super) struct Rpc {
    /// The plugins to start with; with none, every enabled one
    plugins: Vec<String>,
    /// Start with no plugin: the client loads those that it needs
    #[arg(long, conflicts_with = "plugins")]
    empty: bool,
}

impl Rpc {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let (input, output) = stdio::open();
        rpc::serve(CommandLine { arguments: self, flags: flags.clone() }, input, output, wait_for_stop_signal())
            .await?;
        Ok(Verdict::Success)
    }
}

struct CommandLine {
    arguments: Rpc,
    flags: Flags,
}

#[async_trait]
impl rpc::Operator for CommandLine {
    fn builder(&self) -> HostBuilder {
        self.flags.builder()
    }

    fn limits(&self) -> Limits {
        self.flags.limits()
    }

    fn accepts_all(&self) -> bool {
        self.flags.yes
    }

    async fn first_loads(&self, host: &Host) -> Result<Vec<Load>> {
        if self.arguments.empty {
            return Ok(Vec::new());
        }
        let options = self.flags.build_load_options()?;
        Ok(select_plugins(host, &options, &self.flags.with, &self.arguments.plugins).await?.loads)
    }

    fn serves_enabled_plugins(&self) -> bool {
        !self.arguments.empty && self.arguments.plugins.is_empty()
    }

    fn report_change(&self, description: &str) {
        print::note(description);
    }

    fn report(&self, source: &str, error: &Error) {
        print::error(error.clone().context(source), false);
    }

    fn apply(&self, load: Load) -> Result<Load> {
        self.flags.apply(load)
    }
}
