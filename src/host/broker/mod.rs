//! What the host does for cells: it serves their requests, each checked against its plugin's grants.

mod cell;
mod dispatch;
mod llm;
pub(crate) mod request;
mod state;
mod test_services;
#[cfg(test)]
mod tests;
mod tick;

use std::sync::Arc;

pub(super) use self::cell::CellBroker;
pub(super) use self::state::limit_storage_time;
pub use self::tick::Tick;
pub(super) use self::tick::Ticker;
use super::pipeline::Pipeline;
use super::registry::Registry;
use super::runtime::environment::HostEnvironment;
use super::runtime::mcp::ClientSlot;
use super::runtime::pool::CellPool;
use crate::storage::Storage;
use crate::store::Store;
use crate::store::remote::Remote;

/// What hosts that differ only in their plugins can share.
#[derive(Clone)]
pub(super) struct Resources {
    pub environment: Arc<HostEnvironment>,
    pub pool: Arc<CellPool>,
    pub store: Store,
    pub storage: Storage,
    pub remote: Arc<Remote>,
}

/// The parts of one host. Its handles own this, and its cells refer to it weakly.
pub(super) struct HostServices {
    pub resources: Resources,
    pub registry: Arc<Registry>,
    pub pipeline: Arc<Pipeline>,
    pub ticker: Arc<Ticker>,
    pub mcp_client: Arc<ClientSlot>,
}

impl HostServices {
    pub fn new(resources: Resources, pipeline: Pipeline) -> Self {
        let (registry, pipeline) = (Arc::clone(&pipeline.registry), Arc::new(pipeline));
        let ticker = Arc::new(Ticker::new(Arc::clone(&pipeline), Arc::clone(&resources.storage.state)));
        Self { resources, registry, pipeline, ticker, mcp_client: Arc::default() }
    }
}
