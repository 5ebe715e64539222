//! The library's column of the wide table. The plan is the one that the other interfaces follow.

use std::path::PathBuf;

use plugcell::Host;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Result;
use crate::stage::Times;

#[derive(Deserialize)]
struct Plan {
    home: PathBuf,
    workspace: PathBuf,
    /// The first is the one that is called.
    plugins: Vec<PathBuf>,
    rounds: usize,
    /// Without one, the plugin is reloaded.
    tool: Option<String>,
    #[serde(default)]
    input: Value,
}

pub async fn run(plan: &str) -> Result {
    let plan: Plan = serde_json::from_slice(&std::fs::read(plan)?)?;
    let host = Host::builder().home(plan.home).workspace(plan.workspace).build().await?;
    for path in plan.plugins {
        host.load(path).accept_all().await?;
    }
    let plugin = host.plugins().into_iter().next().ok_or("the plan has no plugins")?;
    let mut times = Times::default();
    for _ in 0..plan.rounds {
        match &plan.tool {
            Some(tool) => drop(times.add(plugin.call(tool, plan.input.clone())).await?),
            None => times.add(plugin.reload()).await?,
        }
    }
    host.shutdown().await?;
    Ok(json!({ "ms": times.median_ms() }))
}
