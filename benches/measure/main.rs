//! Measures the library with confinement on. Prints one JSON object for each `SCENARIO[=ARGUMENT]`.
//! `benches/run` puts these figures beside the peers'.

mod calls;
mod features;
mod idle_mcp;
mod loads;
#[path = "../../examples/support/processes.rs"]
mod processes;
mod stage;

use serde_json::{Value, json};

use crate::stage::{DSH, SMALL, ZOD};

type Result<T = Value> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const USAGE: &str = "usage: measure SCENARIO...
  start[=150]                    starting that many cells on demand
  load[=150] dsh[=30] zod[=30]   loading that many plugins on demand
  spare[=150]                    loading them from a spare cell
  rate[=150]                     loads a second
  memory[=150] worn[=20000]      memory of idle plugins, and of one after that many calls; waits $IDLE_SECONDS, or 60
  trip[=10000] idle[=2]          round trips, and CPU used in that many idle seconds
  large[=1]                      arguments and results of that many MB
  forked[=5] threaded[=5]        computing, that many times
  features=PLAN.json             the calls that benches/wide.mjs plans
  idle-mcp                       answers MCP calls on stdio with a fixed text
  warm[=1024]                    touches that many MiB, as the scenarios that load do first";

fn main() -> Result<()> {
    plugcell::init();
    if std::env::args().any(|word| word == "idle-mcp") { idle_mcp::serve() } else { run() }
}

#[tokio::main]
async fn run() -> Result<()> {
    // `cargo bench` adds `--bench`.
    let scenarios: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    if scenarios.is_empty() {
        eprintln!("{USAGE}");
    }
    for scenario in scenarios {
        let mut figures = measure(&scenario).await?;
        figures["scenario"] = scenario.into();
        println!("{figures}");
    }
    Ok(())
}

async fn measure(scenario: &str) -> Result {
    let (name, argument) = scenario.split_once('=').unwrap_or((scenario, ""));
    let size = |default: usize| match argument.parse() {
        _ if argument.is_empty() => Ok(default),
        Ok(size @ 1..) => Ok(size),
        _ => Err(format!("{scenario}: expected a number above 0")),
    };
    match name {
        "start" => loads::start(size(150)?).await,
        "load" => loads::on_demand(&SMALL, size(150)?).await,
        "dsh" => loads::on_demand(&DSH, size(30)?).await,
        "zod" => loads::on_demand(&ZOD, size(30)?).await,
        "spare" => loads::from_spare(size(150)?).await,
        "rate" => loads::rate(size(150)?).await,
        "memory" => loads::memory(size(150)?).await,
        "worn" => calls::worn(size(20_000)?).await,
        "trip" => calls::round_trips(size(10_000)?).await,
        "idle" => calls::idle(size(2)?).await,
        "large" => calls::large(size(1)?).await,
        "forked" | "threaded" => calls::compute(name == "threaded", size(5)?).await,
        "features" => features::run(argument).await,
        "warm" => Ok(json!({ "mib": stage::warm_memory(size(1024)?) })),
        _ => {
            eprintln!("there is no scenario \"{name}\"\n{USAGE}");
            std::process::exit(2)
        }
    }
}
