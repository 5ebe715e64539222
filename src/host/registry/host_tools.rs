//! The embedder's own tools, which plugins can guard and call like any other.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use parking_lot::RwLock;
use serde_json::Value;

use crate::error::Result;
use crate::protocol::catalog::{Catalog, Tool};

/// The owner of the embedder's own tools.
pub(crate) const HOST_NAME: &str = "host";

pub(crate) type ToolHandler = Arc<dyn Fn(Value) -> BoxFuture<'static, Result<Value>> + Send + Sync>;

#[derive(Default)]
pub(crate) struct HostTools(RwLock<(Arc<Catalog>, HashMap<String, ToolHandler>)>);

impl HostTools {
    /// Adds or replaces the tool `name`, or with `None` removes it.
    pub fn set(&self, name: &str, replacement: Option<(Tool, ToolHandler)>) {
        let (catalog, handlers) = &mut *self.0.write();
        let mut tools: Vec<Tool> = catalog.tools.iter().filter(|tool| tool.name != name).cloned().collect();
        handlers.remove(name);
        if let Some((tool, handler)) = replacement {
            handlers.insert(name.to_owned(), handler);
            tools.push(tool);
        }
        *catalog = Arc::new(Catalog::from_tools(tools));
    }

    pub fn get_catalog(&self) -> Arc<Catalog> {
        Arc::clone(&self.0.read().0)
    }

    pub fn get_handler(&self, name: &str) -> Option<ToolHandler> {
        self.0.read().1.get(name).cloned()
    }
}
