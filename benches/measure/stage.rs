//! What the scenarios share: a scratch store, the plugins, and the clock.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use plugcell::{Host, HostBuilder, Plugin};
use serde_json::{Value, json};

use crate::Result;

/// A plugin whose tool `run` takes `input`.
pub struct Sample {
    source: &'static str,
    pub input: fn() -> Value,
}

pub const SMALL: Sample = Sample { source: include_str!("../plugins/small.mjs"), input: || json!("a") };
pub const CLOCK: Sample = Sample { source: include_str!("../plugins/clock.mjs"), input: || Value::Null };
pub const ZOD: Sample = Sample { source: include_str!("../plugins/zod.mjs"), input: || json!("a") };
pub const DSH: Sample = Sample { source: include_str!("../plugins/dsh.mjs"), input: || json!({ "who": "a" }) };
pub const COMPUTE: Sample =
    Sample { source: include_str!("../plugins/compute.mjs"), input: || json!({ "kind": "json" }) };

/// A temp directory for a store and plugins.
pub struct Stage(tempfile::TempDir);

impl Stage {
    pub fn new() -> Result<Self> {
        Ok(Self(tempfile::tempdir()?))
    }

    pub fn host(&self) -> HostBuilder {
        Host::builder().home(self.0.path().join("store"))
    }

    /// Writes plugins that differ in name and in source, so that no cache serves two of them.
    pub fn copies(&self, sample: &Sample, prefix: &str, count: usize) -> Result<Vec<PathBuf>> {
        let write = |n| {
            let name = format!("{prefix}-{n}");
            let directory = self.0.path().join("plugins").join(&name);
            std::fs::create_dir_all(&directory)?;
            let file = directory.join(format!("{name}.mjs"));
            std::fs::write(&file, format!("{}// {name}\n", sample.source))?;
            Ok(file)
        };
        (0..count).map(write).collect()
    }

    /// A host with one plugin that has answered, so that the template is up.
    pub async fn start(&self, host: HostBuilder, sample: &Sample) -> Result<(Host, Plugin)> {
        let host = host.build().await?;
        let plugin = host.load(&self.copies(sample, "first", 1)?[0]).await?;
        plugin.call("run", (sample.input)()).await?;
        Ok((host, plugin))
    }
}

/// Touches memory and frees it. A virtual machine charges far more for a page's first use.
pub fn warm_memory(mib: usize) -> usize {
    std::hint::black_box(vec![1_u8; mib << 20]).len() >> 20
}

pub async fn stay_idle() -> Result<()> {
    let seconds = std::env::var("IDLE_SECONDS").map_or(Ok(60), |text| text.parse())?;
    tokio::time::sleep(Duration::from_secs(seconds)).await;
    Ok(())
}

/// How long something took, each time.
#[derive(Default)]
pub struct Times(pub Vec<Duration>);

impl Times {
    pub async fn add<T>(&mut self, work: impl IntoFuture<Output = plugcell::Result<T>>) -> Result<T> {
        let start = Instant::now();
        let result = work.await?;
        self.0.push(start.elapsed());
        Ok(result)
    }

    pub fn median_ms(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort();
        ms(sorted[sorted.len() / 2])
    }

    pub fn mean_ms(&self) -> f64 {
        ms(self.0.iter().sum::<Duration>() / self.0.len() as u32)
    }
}

pub fn ms(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}
