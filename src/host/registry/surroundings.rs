//! What a cell mirrors of the host, so that reading it is synchronous.

use serde::Serialize;

use super::{HOST_NAME, PluginInstance, Registry};
use crate::grants::Service;
use crate::protocol::VERSION;
use crate::protocol::catalog::Tool;

/// Another loaded plugin, as far as a cell may know it.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Peer {
    name: String,
    version: String,
    description: String,
    dialect: String,
    dependencies: Vec<String>,
    tools: Vec<Tool>,
    /// Whether this plugin may call its tools.
    callable: bool,
}

/// What a cell mirrors of the host.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Surroundings {
    /// In load order. The embedder's own tools belong to the peer named `host`.
    peers: Vec<Peer>,
    /// The services that are granted.
    services: Vec<&'static str>,
    /// The default model, if one is configured and granted.
    model: Option<String>,
}

impl Registry {
    /// Without a grant, a plugin learns only of its own dependencies.
    pub fn describe_surroundings(&self, instance: &PluginInstance) -> Surroundings {
        let entries = match instance.sees_all_plugins() {
            true => self.list_entries(),
            false => instance.get_dependencies().keys().filter_map(|name| self.find_entry(name)).collect(),
        };
        let may_call_any = instance.has_service(Service::Tools);
        let others =
            entries.iter().map(|entry| entry.get_instance()).filter(|peer| peer.located.key != instance.located.key);
        let peers = others.map(|peer| Peer {
            name: peer.get_name().to_string(),
            version: peer.get_version(),
            description: peer.get_summary(),
            dialect: peer.get_dialect().to_string(),
            dependencies: peer.get_dependencies().into_keys().collect(),
            tools: peer.get_catalog().tools.clone(),
            callable: may_call_any || instance.may_call_without_grant(&peer),
        });
        let catalog = Some(self.host_tools.get_catalog())
            .filter(|catalog| instance.sees_all_plugins() && !catalog.tools.is_empty());
        let host = catalog.map(|catalog| Peer {
            name: HOST_NAME.to_owned(),
            version: VERSION.to_owned(),
            description: "The embedding agent's own tools".to_owned(),
            dialect: HOST_NAME.to_owned(),
            dependencies: Vec::new(),
            tools: catalog.tools.clone(),
            callable: may_call_any,
        });
        let provided_model =
            || self.get_hooks().find_default_provider().map(|(provider, _)| provider.default_model.clone());
        Surroundings {
            peers: host.into_iter().chain(peers).collect(),
            services: Service::ALL
                .into_iter()
                .filter(|service| instance.has_service(*service))
                .map(Service::name)
                .collect(),
            model: instance
                .has_service(Service::Llm)
                .then(|| self.llm.as_ref().map(|llm| llm.model()).or_else(provided_model))
                .flatten(),
        }
    }
}
