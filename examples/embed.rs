//! Loads a plugin and calls it: `cargo run --release --example embed -- PLUGIN TOOL TEXT`.

use plugcell::Host;
use plugcell::services::LogRecord;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    plugcell::init(); // first in main, before the async runtime starts

    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [source, tool, text] = &arguments[..] else { return Err("usage: embed PLUGIN TOOL TEXT".into()) };
    tokio::runtime::Runtime::new()?.block_on(async {
        let log = |record: &LogRecord| eprintln!("[{}] {}", record.plugin, record.message);
        let host = Host::builder().log(log).build().await?;
        let plugin = host.load(source).await?;
        println!("{}", plugin.call(tool, text.as_str()).await?.text());
        Ok(host.shutdown().await?)
    })
}
