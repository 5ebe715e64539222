//! Runs one test file in a cell, through the command of `js/dialects/test/mod.ts`.

use std::time::{Duration, Instant};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::results::{FileReport, Outcome, Status};
use crate::error::{Error, ErrorCode, Result};
use crate::host::{Call, Load, Plugin};

const RUNNER: &str = "plugcell:test";

#[derive(Deserialize)]
struct Listed {
    name: String,
    index: usize,
    /// Its own deadline, in milliseconds.
    timeout: Option<u64>,
}

#[derive(Deserialize)]
struct Collected {
    /// The file as a test: a plain script, or any file that failed as it was evaluated.
    own: Option<Outcome>,
    tests: Vec<Listed>,
    #[serde(default)]
    focused: bool,
}

async fn order<T: DeserializeOwned>(plugin: &Plugin, order: Value, timeout: Option<u64>) -> Result<T> {
    let call = plugin.run(RUNNER, [order.to_string()]);
    let call = timeout.map(Duration::from_millis).into_iter().fold(call, Call::timeout);
    match call.await {
        Ok(output) => serde_json::from_value(output.value).map_err(|cause| Error::new(ErrorCode::PluginError, cause)),
        Err(error) if error.code == ErrorCode::Timeout => {
            let within = error.message.rsplit_once(" within ").map_or("its deadline", |(_, within)| within);
            Err(Error::new(error.code, format!("it did not finish within {within}"))
                .with_help("allow more time with --timeout"))
        }
        Err(error) => Err(error),
    }
}

/// A test that its cell could not report on.
fn lost(name: &str, error: Error, started: Instant) -> Outcome {
    let duration_ms = started.elapsed().as_secs_f64() * 1000.0;
    Outcome { name: name.to_owned(), status: Status::Failed, duration_ms, errors: vec![error], steps: Vec::new() }
}

async fn run_tests(plugin: &Plugin, filter: Option<&str>, report: &mut FileReport) -> Result<()> {
    let Collected { own, tests, focused } = order(plugin, json!({ "step": "collect", "filter": filter }), None).await?;
    report.tests.extend(own);
    report.focused = focused;
    for Listed { name, index, timeout } in tests {
        let started = Instant::now();
        let outcome = order(plugin, json!({ "step": "run", "index": index }), timeout).await;
        report.tests.push(outcome.unwrap_or_else(|error| lost(&name, error, started)));
    }
    let last: Outcome = order(plugin, json!({ "step": "finish" }), None).await?;
    report.tests.extend(Some(last).filter(|last| last.status == Status::Failed));
    Ok(())
}

/// Fills in a report. A file that cannot be loaded is a failed test, and only a bad flag is an error.
pub(super) async fn run(load: Load, name: &str, filter: Option<&str>, report: &mut FileReport) -> Result<()> {
    let started = Instant::now();
    let ran = async {
        let plugin = load.await?;
        let ran = run_tests(&plugin, filter, report).await;
        ran.and(plugin.unload().await)
    };
    match ran.await {
        Err(error) if error.code == ErrorCode::InvalidInput => return Err(error),
        Err(error) => report.tests.push(lost(name, error, started)),
        Ok(()) => {}
    }
    Ok(())
}
