//! The tools of all of a host's plugins, under one set of names.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde_json::{Map, Value};

use super::input::ArgumentStyle;
use super::loading::{find_plugin, retry_while_loading};
use super::names;
use crate::McpCatalog;
use crate::error::{Error, Result};
use crate::host::{Call, Host, Plugin};
use crate::protocol::catalog::{Catalog, Tool};

/// Names the tools of a host for its clients. While one plugin has tools, they keep their names.
/// Once several have, each is `plugin__tool`, and stays so. A name that clients have seen keeps
/// working for as long as its tool exists. Clones are handles on the same directory.
#[derive(Clone)]
pub struct Directory {
    host: Host,
    cache: Arc<Mutex<Cache>>,
}

struct Cache {
    /// The [`Host::catalog_revision`] that `catalogs` were read at.
    revision: Option<u64>,
    catalogs: Vec<(String, Arc<Catalog>)>,
    table: Arc<ToolTable>,
}

/// A snapshot of the host's tools. It is replaced only when they change.
#[derive(Default)]
pub(super) struct ToolTable {
    tools: Vec<Arc<PublishedTool>>,
    pub is_prefixed: bool,
    /// The plugin's name, if exactly one is loaded.
    pub sole_plugin: Option<String>,
    /// The MCP servers among the plugins, in load order.
    pub servers: Vec<(String, Arc<McpCatalog>)>,
    /// Whether one MCP server is all that clients see. Other plugins, such as guards, then offer nothing.
    has_sole_server: bool,
    /// Indices into `tools`. `None` marks an alternative spelling that several tools share.
    by_name: HashMap<String, Option<usize>>,
    /// Indices into `tools`, by the plugin's name and the tool's own name.
    by_plugin: HashMap<String, HashMap<String, usize>>,
    /// Indices into `tools`, by the names that earlier tables published.
    former_names: HashMap<String, usize>,
    /// Whether a client has listed or used the names in this table.
    is_published: AtomicBool,
}

/// One tool as clients see it.
pub(super) struct PublishedTool {
    pub name: String,
    pub plugin: String,
    catalog: Arc<Catalog>,
    index: usize,
    argument_style: ArgumentStyle,
    schema: OnceLock<Arc<Map<String, Value>>>,
}

impl Directory {
    /// Prefixes names only if several plugins have tools.
    pub fn new(host: Host) -> Self {
        Self::with_prefixing(host, false)
    }

    /// Prefixes names from the start, so that they do not depend on which plugins load.
    pub fn prefixed(host: Host) -> Self {
        Self::with_prefixing(host, true)
    }

    fn with_prefixing(host: Host, is_prefixed: bool) -> Self {
        let table = Arc::new(ToolTable { is_prefixed, ..ToolTable::default() });
        Self { host, cache: Arc::new(Mutex::new(Cache { revision: None, catalogs: Vec::new(), table })) }
    }

    /// The host whose tools these are.
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// Returns the current table, in constant time unless a catalog has changed.
    pub(super) fn get_table(&self) -> Arc<ToolTable> {
        let mut cache = self.cache.lock();
        let revision = Some(self.host.catalog_revision());
        if cache.revision != revision {
            cache.revision = revision;
            cache.refresh(&self.host);
        }
        Arc::clone(&cache.table)
    }

    /// Finds the tool with the published `name`, or the tool of `plugin` with that own name.
    /// Waits for plugins that are still loading if there is none.
    pub(super) async fn find_tool(&self, plugin: Option<&str>, name: &str) -> Result<Arc<PublishedTool>> {
        match plugin {
            Some(plugin) => {
                find_plugin(&self.host, plugin).await?;
                self.get_table().find_in_plugin(plugin, name)
            }
            None => retry_while_loading(&self.host, || self.get_table().find(name)).await,
        }
    }

    /// Prepares a call of `tool` with a client's `arguments`.
    pub(super) fn prepare_call(&self, tool: &PublishedTool, arguments: Value) -> Call {
        self.host.call(&tool.plugin, &tool.definition().name, tool.to_input(arguments))
    }
}

impl From<Host> for Directory {
    fn from(host: Host) -> Self {
        Self::new(host)
    }
}

impl Cache {
    /// Keeps the table if the catalogs are equal, as they usually are after a cell restarts.
    fn refresh(&mut self, host: &Host) {
        let get_catalog = |plugin: &Plugin| (plugin.name().to_owned(), plugin.catalog());
        let catalogs: Vec<_> = host.plugins().iter().map(get_catalog).collect();
        let to_json = |catalog: &Catalog| serde_json::to_string(catalog).ok();
        let is_unchanged = catalogs.len() == self.catalogs.len()
            && catalogs.iter().zip(&self.catalogs).all(|((name, new), (old_name, old))| {
                name == old_name && (Arc::ptr_eq(new, old) || to_json(new) == to_json(old))
            });
        if !is_unchanged {
            self.table = Arc::new(ToolTable::new(&catalogs, &self.table));
        }
        self.catalogs = catalogs;
    }
}

impl ToolTable {
    fn new(catalogs: &[(String, Arc<Catalog>)], previous: &Self) -> Self {
        let provider_count = catalogs.iter().filter(|(_, catalog)| !catalog.tools.is_empty()).count();
        let mut table = Self { is_prefixed: previous.is_prefixed || provider_count > 1, ..Self::default() };
        if let [(plugin, _)] = catalogs {
            table.sole_plugin = Some(plugin.clone());
        }
        table.servers =
            catalogs.iter().filter_map(|(name, catalog)| Some((name.clone(), catalog.mcp.clone()?))).collect();
        let is_invisible = |catalog: &Catalog| {
            catalog.tools.is_empty()
                && catalog.commands.is_empty()
                && !catalog.hooks.iter().any(|hook| hook == "skills")
        };
        table.has_sole_server = !table.is_prefixed
            && table.servers.len() == 1
            && catalogs.iter().all(|(_, catalog)| catalog.mcp.is_some() || is_invisible(catalog));
        let mut tools = Vec::new();
        for (plugin, catalog) in catalogs {
            tools.extend(catalog.tools.iter().enumerate().map(|(index, tool)| PublishedTool {
                name: String::new(),
                plugin: plugin.clone(),
                catalog: Arc::clone(catalog),
                index,
                argument_style: match catalog.mcp {
                    Some(_) => ArgumentStyle::Object,
                    None => ArgumentStyle::from_schema(&tool.input_schema),
                },
                schema: OnceLock::new(),
            }));
        }
        for (index, tool) in tools.iter().enumerate() {
            let own_name = &tool.definition().name;
            table.by_plugin.entry(tool.plugin.clone()).or_default().insert(own_name.clone(), index);
            for spelling in [own_name.clone(), names::qualify_name(tool.origin())] {
                table.by_name.entry(spelling).and_modify(|shared| *shared = None).or_insert(Some(index));
            }
        }
        table.former_names = previous
            .list_known_names()
            .filter_map(|(name, tool)| Some((name.clone(), table.get_index(tool.origin())?)))
            .collect();
        table.by_name.extend(table.former_names.iter().map(|(name, index)| (name.clone(), Some(*index))));

        let origins: Vec<_> = tools.iter().map(PublishedTool::origin).collect();
        let published_names = match table.has_sole_server {
            true => origins.iter().map(|(_, name)| (*name).to_owned()).collect(),
            false => names::assign_names(&origins, table.is_prefixed),
        };
        for (index, (tool, name)) in tools.into_iter().zip(published_names).enumerate() {
            table.by_name.insert(name.clone(), Some(index));
            table.tools.push(Arc::new(PublishedTool { name, ..tool }));
        }
        table
    }

    /// Lists the names that a client may have seen, in this table or an earlier one.
    fn list_known_names(&self) -> impl Iterator<Item = (&String, &Arc<PublishedTool>)> {
        let is_published = self.is_published.load(Relaxed);
        let current = self.tools.iter().filter(move |_| is_published).map(|tool| (&tool.name, tool));
        self.former_names.iter().map(|(name, index)| (name, &self.tools[*index])).chain(current)
    }

    fn get_index(&self, (plugin, name): names::Origin<'_>) -> Option<usize> {
        self.by_plugin.get(plugin)?.get(name).copied()
    }

    /// Returns the MCP server whose names and capabilities are published unchanged, if there is one.
    pub fn get_sole_server(&self) -> Option<&(String, Arc<McpCatalog>)> {
        self.servers.first().filter(|_| self.has_sole_server)
    }

    /// Returns every tool, for a listing.
    pub fn list_tools(&self) -> &[Arc<PublishedTool>] {
        self.is_published.store(true, Relaxed);
        &self.tools
    }

    /// Returns the tool with the published `name`. Its own name and `plugin__tool` work too, unless
    /// another tool shares them.
    pub fn get(&self, name: &str) -> Option<&Arc<PublishedTool>> {
        let index = self.by_name.get(name).copied().flatten()?;
        Some(&self.list_tools()[index])
    }

    fn find(&self, name: &str) -> Result<Arc<PublishedTool>> {
        let known_names = self.tools.iter().map(|tool| tool.name.as_str());
        self.get(name).cloned().ok_or_else(|| Error::unknown("this server", "tool", name, known_names))
    }

    fn find_in_plugin(&self, plugin: &str, name: &str) -> Result<Arc<PublishedTool>> {
        self.get_index((plugin, name)).map(|index| Arc::clone(&self.tools[index])).ok_or_else(|| {
            let any_index = self.by_plugin.get(plugin).and_then(|indices| indices.values().next());
            let tools = any_index.into_iter().flat_map(|index| &self.tools[*index].catalog.tools);
            Error::unknown(&format!("plugin \"{plugin}\""), "tool", name, tools.map(|tool| tool.name.as_str()))
        })
    }
}

impl PublishedTool {
    /// The tool as its plugin declares it.
    pub fn definition(&self) -> &Tool {
        &self.catalog.tools[self.index]
    }

    /// The tool as its MCP server lists it, or `None` if its plugin is not a server.
    pub fn get_server_definition(&self) -> Option<&Value> {
        self.catalog.mcp.as_ref()?.tools.get(self.index)
    }

    /// Returns the input that a client's `arguments` stand for.
    pub fn to_input(&self, arguments: Value) -> Value {
        self.argument_style.to_input(arguments)
    }

    fn origin(&self) -> names::Origin<'_> {
        (&self.plugin, &self.definition().name)
    }

    /// The schema of its arguments. It is computed on first use, because validating a schema is slow.
    pub fn schema(&self) -> &Arc<Map<String, Value>> {
        self.schema.get_or_init(|| Arc::new(self.argument_style.build_schema(&self.definition().input_schema)))
    }
}
