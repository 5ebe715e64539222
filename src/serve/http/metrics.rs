//! Counts of requests and of plugins' calls, in Prometheus's text format.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::App;
use super::response::HttpError;
use crate::host::Host;

/// Upper bounds of the histogram's buckets, in seconds.
const BUCKETS: [f64; 8] = [0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0];

type PluginFamily<M> = Family<[(&'static str, String); 1], M>;

pub(super) struct Metrics {
    start_time: Instant,
    requests: Family<[(&'static str, u16); 1], Counter>,
    request_seconds: Histogram,
}

impl Metrics {
    pub fn new() -> Self {
        Self { start_time: Instant::now(), requests: Family::default(), request_seconds: Histogram::new(BUCKETS) }
    }

    pub fn uptime_seconds(&self) -> f64 {
        self.start_time.elapsed().as_secs_f64()
    }

    /// Builds a registry for one scrape, so that it has only the plugins that `host` has now.
    fn build_registry(&self, host: &Host) -> Registry {
        let running = PluginFamily::<Gauge>::default();
        let [calls, failures, restarts] = std::array::from_fn(|_| PluginFamily::<Counter>::default());
        for plugin in host.plugins() {
            let (labels, status) = ([("plugin", plugin.name().to_owned())], plugin.status());
            running.get_or_create(&labels).set(i64::from(status.running));
            calls.get_or_create(&labels).inc_by(status.calls);
            failures.get_or_create(&labels).inc_by(status.failures);
            restarts.get_or_create(&labels).inc_by(status.restarts);
        }
        let mut registry = Registry::with_prefix("plugcell");
        registry.register("uptime_seconds", "Time since the server started", ConstGauge::new(self.uptime_seconds()));
        registry.register("http_requests", "Requests answered, by status", self.requests.clone());
        registry.register("http_request_seconds", "Time until a response began", self.request_seconds.clone());
        registry.register("plugin_running", "Whether the plugin has a cell", running);
        registry.register("calls", "Calls of the plugin's tools and commands", calls);
        registry.register("call_failures", "Calls that failed", failures);
        registry.register("restarts", "Times that the plugin's cell was restarted", restarts);
        registry
    }
}

pub(super) async fn record_request(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let start = Instant::now();
    let response = next.run(request).await;
    app.metrics.requests.get_or_create(&[("code", response.status().as_u16())]).inc();
    app.metrics.request_seconds.observe(start.elapsed().as_secs_f64());
    response
}

pub(super) async fn get_metrics(State(app): State<Arc<App>>) -> Result<Response, HttpError> {
    let mut text = String::new();
    prometheus_text::encode(&mut text, &app.metrics.build_registry(app.directory.host()))
        .map_err(|cause| HttpError::new(StatusCode::INTERNAL_SERVER_ERROR, cause))?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}
