//! `plugcell serve`.

use std::cell::Cell;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use clap::Args;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::flags::{Flags, parse_duration, parse_size};
use super::served::Served;
use super::signals::{shut_down, wait_for_stop_signal};
use super::{Verdict, print};
use crate::error::{Error, ErrorCode, Result};
use crate::host::Host;
use crate::serve::http::{DEFAULT_PORT, Options, Server};

/// Serve plugins over HTTP: MCP, REST, SSE, WebSocket and the web console
///
/// The words after -- are an MCP server's arguments.
#[derive(Args)]
pub(super) struct Serve {
    #[command(flatten)]
    pub served: Served,
    #[command(flatten)]
    pub listen: Listen,
}

/// Where the HTTP server listens, and whom it lets in.
#[derive(Args)]
pub(super) struct Listen {
    /// The port; 0 takes a free one
    #[arg(long, short, value_name = "N", default_value_t = DEFAULT_PORT)]
    port: u16,
    /// The address to listen on; any but loopback needs a token
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1", value_parser = parse_address)]
    host: IpAddr,
    /// The bearer token that every request must bring
    #[arg(long, value_name = "TOKEN", env = "PLUGCELL_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Accept these names in the Host header too
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// Let pages of these origins call the server
    #[arg(long, value_name = "ORIGINS", value_delimiter = ',')]
    allow_origin: Vec<String>,
    /// One request body or WebSocket message [default: 50MB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_body: Option<usize>,
    /// How long running requests get to finish at SIGTERM, SIGINT or SIGHUP [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    drain_timeout: Option<Duration>,
}

fn parse_address(text: &str) -> Result<IpAddr, String> {
    let address = if text == "localhost" { Ok(Ipv4Addr::LOCALHOST.into()) } else { text.parse() };
    address.map_err(|_| "expected an IP address such as 127.0.0.1, 0.0.0.0 or ::1".to_owned())
}

impl Listen {
    fn options(self) -> Options {
        let defaults = Options::default();
        Options {
            address: (self.host, self.port).into(),
            token: self.token,
            hosts: self.allow_host,
            origins: self.allow_origin,
            max_body: self.max_body.unwrap_or(defaults.max_body),
            drain: self.drain_timeout.unwrap_or(defaults.drain),
        }
    }
}

impl Serve {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let host = flags.builder().build().await?;
        let served = self.serve(&host, flags).await;
        served.and(shut_down(&host).await).map(|()| Verdict::Success)
    }

    /// Serves until a signal, and then drains. A signal during start-up cancels the loading.
    pub async fn serve(self, host: &Host, flags: &Flags) -> Result<()> {
        let server = Server::bind(self.served.create_directory(host), self.listen.options())?;
        let (stop, is_serving) = (CancellationToken::new(), Cell::new(false));
        let serving = async {
            is_serving.set(true);
            match flags.json {
                true => print::json(&json!({ "url": server.url() })),
                false => print::line(&format!("serving on {}", server.url())),
            }
            server.run(stop.cancelled()).await
        };
        let interrupted = async {
            wait_for_stop_signal().await;
            if is_serving.get() {
                stop.cancel();
                std::future::pending::<()>().await;
            }
        };
        let run = async {
            let servers = self.served.count_servers(flags).await?;
            self.served.run_server(host, flags, flags.build_load_options()?, servers, serving).await
        };
        tokio::select! {
            biased;
            () = interrupted => Err(Error::new(ErrorCode::Cancelled, "interrupted")),
            result = run => result,
        }
    }
}
