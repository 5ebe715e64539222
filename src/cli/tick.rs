//! `plugcell tick`.

use std::time::Duration;

use clap::Args;
use serde_json::json;

use super::flags::{Flags, LoadPurpose, parse_duration};
use super::{Verdict, print};
use crate::error::Result;

/// Run plugins' tick hooks, and advance the agent's state
#[derive(Args)]
pub(super) struct Tick {
    /// The plugins; with none, every enabled one
    plugins: Vec<String>,
    /// How many ticks [default: 1, or with --interval no end]
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u64>,
    /// The wait between ticks
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    interval: Option<Duration>,
}

impl Tick {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let count = self.count.unwrap_or(if self.interval.is_some() { u64::MAX } else { 1 });
        let ticks = flags.with_plugins(&self.plugins, LoadPurpose::Call, async |host, _| {
            for number in 0..count {
                if let Some(interval) = self.interval.filter(|_| number > 0) {
                    tokio::time::sleep(interval).await;
                }
                let tick = host.tick().await?;
                if flags.json {
                    print::json(&json!(tick))
                } else {
                    print::line(&tick.summary)
                }
                if !tick.success {
                    return Ok(Verdict::Failure);
                }
            }
            Ok(Verdict::Success)
        });
        ticks.await
    }
}
