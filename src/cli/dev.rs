//! `plugcell dev`.

use std::time::Duration;

use clap::Args;

use super::flags::Flags;
use super::serve::{Listen, Serve};
use super::served::Served;
use super::signals::shut_down;
use super::{Verdict, print};
use crate::Limits;
use crate::author::inspector::Inspector;
use crate::error::Result;

/// The deadline of a call that may be waiting at a breakpoint.
const DEBUGGER_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

/// Try a plugin in the web console, reloading it on each save
#[derive(Args)]
pub(super) struct Dev {
    /// A directory or a file
    #[arg(default_value = ".")]
    plugin: String,
    /// Let a debugger attach on this loopback port, and give calls and hooks no deadline [default: 9229]
    #[arg(long, value_name = "PORT", num_args = 0..=1, require_equals = true, default_missing_value = "9229")]
    inspect: Option<u16>,
    #[command(flatten)]
    listen: Listen,
}

impl Dev {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let serve =
            Serve { served: Served { plugins: vec![self.plugin], watch: true, tick: None }, listen: self.listen };
        let Some(port) = self.inspect else { return serve.run(flags).await };
        let limits = Limits { call_timeout: DEBUGGER_TIMEOUT, hook_timeout: DEBUGGER_TIMEOUT, ..flags.limits() };
        let host = flags.builder().limits(limits).build().await?;
        let inspector = Inspector::bind(host.clone(), port)?;
        print::note(&format!("Debugger listening on {}", inspector.url()));
        let served = tokio::select! {
            served = serve.serve(&host, flags) => served,
            failed = inspector.run() => failed,
        };
        served.and(shut_down(&host).await).map(|()| Verdict::Success)
    }
}
