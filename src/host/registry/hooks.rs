//! Who listens to each event, and who may hear it.

use std::collections::HashMap;
use std::sync::Arc;

use super::PluginEntry;
use crate::error::{Error, ErrorCode, Result};
use crate::grants::Service;
use crate::protocol::catalog::Provider;

/// The hooks that show a plugin nothing of other plugins or of the agent's sessions.
const OPEN_HOOKS: [&str; 5] = ["tick", "prompt", "skills", "config:change", "tool:finalize"];

/// The grant that listening to `hook` needs, beyond the plugin's own calls.
pub(crate) fn get_required_service(hook: &str) -> Option<Service> {
    match hook {
        "approval" => Some(Service::Agent),
        _ => (!OPEN_HOOKS.contains(&hook)).then_some(Service::Calls),
    }
}

/// The listeners and providers of a host at one time, in load order.
#[derive(Default)]
pub(crate) struct HookIndex {
    listeners: HashMap<String, Vec<Arc<PluginEntry>>>,
    pub has_tool_hooks: bool,
    pub providers: Vec<(Provider, Arc<PluginEntry>)>,
    /// Guards whose request to see other plugins' calls has been neither accepted nor denied.
    undecided_guards: Vec<Arc<str>>,
}

impl HookIndex {
    pub(super) fn new(entries: &[Arc<PluginEntry>]) -> Self {
        let mut index = Self::default();
        for entry in entries {
            let instance = entry.get_instance();
            let catalog = instance.get_catalog();
            for hook in &catalog.hooks {
                index.has_tool_hooks |= hook.starts_with("tool:");
                index.listeners.entry(hook.clone()).or_default().push(Arc::clone(entry));
            }
            index.providers.extend(catalog.providers.iter().map(|provider| (provider.clone(), Arc::clone(entry))));
            if catalog.list_guard_hooks().next().is_some() && instance.permissions.is_calls_undecided() {
                index.undecided_guards.push(Arc::clone(&entry.name));
            }
        }
        index
    }

    /// The first provider that may see other plugins' prompts without being asked for by name.
    pub fn find_default_provider(&self) -> Option<&(Provider, Arc<PluginEntry>)> {
        self.providers.iter().find(|(_, entry)| entry.get_instance().has_service(Service::Calls))
    }

    /// The plugins that listen to `event` and may hear it. `owner` is the plugin whose call it is about.
    pub fn list_listeners(&self, event: &str, owner: Option<&str>) -> Vec<Arc<PluginEntry>> {
        let may_hear = |entry: &&Arc<PluginEntry>| {
            owner == Some(&*entry.name)
                || get_required_service(event).is_none_or(|service| entry.get_instance().has_service(service))
        };
        self.listeners.get(event).into_iter().flatten().filter(may_hear).cloned().collect()
    }

    /// Fails if a guard would see the calls of the plugin `owner`, but for the operator's consent.
    pub fn check_guard_consent(&self, owner: &str) -> Result<()> {
        let Some(guard) = self.undecided_guards.iter().find(|guard| ***guard != *owner) else { return Ok(()) };
        let message = format!(
            "plugin \"{guard}\" is a guard, and may not {} yet",
            crate::grants::Permission::from(Service::Calls).deed()
        );
        Err(Error::new(ErrorCode::PermissionDenied, message)
            .with_help("accept with --yes, or pass --allow=calls; to run without its checks, pass --deny=calls"))
    }
}
