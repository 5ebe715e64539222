//! One plugin's permissions over time: its requests, the operator's consent, and what earlier runs had.

use std::path::PathBuf;
use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;

use super::options::{Consent, LoadOptions};
use crate::error::Result;
use crate::grants::resolve::{Choices, Resolution, resolve};
use crate::grants::{Grants, Permission, Permissions, Service, explain_denial};
use crate::host::runtime::environment::HostEnvironment;
use crate::host::telemetry::PluginLogger;
use crate::json::Object;
use crate::storage::settings::{find_operator_origins, find_origins};
use crate::store::files::{self, run_blocking};
use crate::store::record::{Observed, Record};

/// What came of a plugin's requests.
#[derive(Debug, Default)]
pub(crate) struct ResolvedPermissions {
    pub requested: Permissions,
    pub resolution: Resolution,
    /// What its code has now: the resolution's grants, unless it is only being described.
    pub effective: Grants,
}

impl ResolvedPermissions {
    /// Whether a cell that was confined to `self` must be replaced to have `other`.
    pub fn differs_in_cell(&self, other: &Self) -> bool {
        let is_confined =
            |rule: &&Permission| !matches!(rule, Permission::Service(service) if *service != Service::Native);
        let (ours, theirs) = (&self.effective, &other.effective);
        !ours.allow.iter().filter(is_confined).eq(theirs.allow.iter().filter(is_confined))
            || !ours.deny.iter().filter(is_confined).eq(theirs.deny.iter().filter(is_confined))
    }
}

#[derive(Default)]
struct Inputs {
    choices: Choices,
    /// Accepted for this run, and not in the store.
    run_accepted: Permissions,
    observed: Observed,
}

pub(crate) struct PluginPermissions {
    options: LoadOptions,
    /// Where consent and observations are stored, if they are.
    record_path: Option<PathBuf>,
    logger: Arc<PluginLogger>,
    environment: Arc<HostEnvironment>,
    inputs: Mutex<Inputs>,
    resolved: ArcSwap<ResolvedPermissions>,
}

impl PluginPermissions {
    pub fn new(
        options: LoadOptions,
        record_path: Option<PathBuf>,
        logger: Arc<PluginLogger>,
        environment: Arc<HostEnvironment>,
    ) -> Self {
        Self { options, record_path, logger, environment, inputs: Mutex::default(), resolved: ArcSwap::default() }
    }

    pub fn get(&self) -> Guard<Arc<ResolvedPermissions>> {
        self.resolved.load()
    }

    /// Takes the operator's decisions from the plugin's `record` and its stored `settings`.
    pub fn apply_record(&self, record: Record, settings: &Object) -> Result<()> {
        let mut origins = find_operator_origins(settings, &record);
        origins.extend(self.options.settings.values().flat_map(find_origins));
        let mut inputs = self.inputs.lock();
        inputs.choices = Choices {
            allow: &record.granted | &self.options.allow,
            deny: &record.denied | &self.options.deny,
            accepted: &record.accepted | &inputs.run_accepted,
            is_installed: record.installation.is_some(),
            origins,
            had_network: record.observed.had_network,
            had_private_data: record.observed.had_private_data,
        };
        inputs.observed = record.observed;
        match self.resolve(&inputs, &Permissions::new())? {
            withheld if matches!(self.options.consent, Consent::Accept) => self.accept(&mut inputs, withheld),
            _ => Ok(()),
        }
    }

    /// Resolves the requests so far and `more`. Gives those that are newly withheld.
    fn resolve(&self, inputs: &Inputs, more: &Permissions) -> Result<Permissions> {
        let before = self.get();
        let requested = &before.requested | more;
        let resolution = resolve(&requested, &inputs.choices, &self.environment.directories)?;
        for (permission, cause) in
            resolution.impossible.iter().filter(|(request, _)| !before.requested.contains(request))
        {
            self.logger.warn(format!("withheld: it asks to {}, but {cause}", permission.deed()));
        }
        let mut effective = resolution.grants.clone();
        if self.options.describe_only {
            effective.allow.retain(|rule| matches!(rule, Permission::Env(_)));
        }
        let withheld = &resolution.withheld - &before.resolution.withheld;
        self.resolved.store(Arc::new(ResolvedPermissions { requested, resolution, effective }));
        Ok(withheld)
    }

    fn accept(&self, inputs: &mut Inputs, permissions: Permissions) -> Result<()> {
        inputs.choices.accepted.extend(permissions.iter().cloned());
        inputs.run_accepted.extend(permissions);
        self.resolve(inputs, &Permissions::new()).map(drop)
    }

    /// Adds requests, and grants those that need no question. Gives the others, for [`Self::ask_consent`].
    pub fn add_requests(&self, more: &Permissions) -> Result<Permissions> {
        if more.is_subset(&self.get().requested) {
            return Ok(Permissions::new());
        }
        let mut inputs = self.inputs.lock();
        let withheld = self.resolve(&inputs, more)?;
        if withheld.is_empty() || !matches!(self.options.consent, Consent::Accept) {
            return Ok(withheld);
        }
        self.accept(&mut inputs, withheld).map(|()| Permissions::new())
    }

    /// Asks the operator about `requests` where that is possible, and else warns that they are withheld.
    pub async fn ask_consent(&self, requests: Permissions) -> Result<()> {
        if requests.is_empty() {
            return Ok(());
        }
        if let Consent::Ask(ask) = self.options.consent.clone()
            && !self.options.describe_only
        {
            let (name, asked) = (self.logger.get_name(), requests.clone());
            if tokio::task::spawn_blocking(move || ask(&name, &asked)).await.unwrap_or(false) {
                let accepted = requests.clone();
                self.update_record(move |record| record.accepted.extend(accepted)).await?;
                return self.accept(&mut self.inputs.lock(), requests);
            }
        }
        for permission in requests {
            let (deed, flag) = (permission.deed(), permission.flag());
            self.logger.warn(format!("withheld: it asks to {deed}; accept with --yes, or pass {flag}"));
        }
        Ok(())
    }

    /// Whether the operator has neither accepted nor denied its request to see other plugins' calls.
    pub fn is_calls_undecided(&self) -> bool {
        self.get().resolution.withheld.contains(&Service::Calls.into())
    }

    /// Checks a grant, and records the answer.
    pub fn require(&self, access: impl Into<Permission>) -> Result<()> {
        let (access, resolved) = (access.into(), self.get());
        let allowed = resolved.effective.allows(&access);
        if !allowed || self.environment.audits_everything {
            self.record_access(access.clone(), allowed);
        }
        if allowed {
            Ok(())
        } else {
            Err(explain_denial(&self.logger.get_name(), &access, &resolved.resolution.withheld_rules))
        }
    }

    pub fn record_access(&self, access: Permission, allowed: bool) {
        self.logger.record_access(access, allowed, &self.get().resolution, &self.environment.directories);
    }

    /// Stores that the plugin has private data or the network alone, before its code can use that.
    /// Until its code has been evaluated, only data that nobody agreed to counts: it may yet declare the other half.
    pub async fn record_exposure(&self, is_evaluated: bool) -> Result<()> {
        let resolved = self.resolved.load_full();
        let (has_network, reads_files) = (resolved.effective.has_network(), resolved.effective.reads_files());
        if !has_network && reads_files && (is_evaluated || resolved.resolution.reads_by_default) {
            return self.record_private_data().await;
        }
        if has_network && !reads_files && is_evaluated {
            return self.update_observed(|observed| observed.had_network = true).await;
        }
        Ok(())
    }

    /// Stores that the plugin is getting private data, unless the operator has let it have the network too.
    pub async fn record_private_data(&self) -> Result<()> {
        if self.get().effective.has_network() {
            return Ok(());
        }
        self.inputs.lock().choices.had_private_data = true;
        self.update_observed(|observed| observed.had_private_data = true).await
    }

    /// Records on `callee` that it gets this plugin's data, or can reach the network through it, since it may keep
    /// either for its next caller. Says false if private data and the network would then meet without consent.
    pub async fn share_exposure(&self, callee: &Self) -> Result<bool> {
        let (ours, theirs) = (self.get_observed(), callee.get_observed());
        if ours.had_network && ours.had_private_data {
            return Ok(true);
        }
        let reaches_network = theirs.had_network || callee.get().effective.has_network();
        if ours.had_network && theirs.had_private_data || ours.had_private_data && reaches_network {
            return Ok(false);
        }
        let share = move |observed: &mut Observed| {
            observed.had_network |= ours.had_network;
            observed.had_private_data |= ours.had_private_data;
        };
        callee.update_observed(share).await.map(|()| true)
    }

    pub fn get_observed(&self) -> Observed {
        self.inputs.lock().observed.clone()
    }

    pub async fn update_observed(&self, change: impl Fn(&mut Observed) + Clone + Send + 'static) -> Result<()> {
        let before = self.get_observed();
        let mut after = before.clone();
        change(&mut after);
        if after != before {
            let change_stored = change.clone();
            self.update_record(move |record| change_stored(&mut record.observed)).await?;
            change(&mut self.inputs.lock().observed);
        }
        Ok(())
    }

    async fn update_record(&self, change: impl FnOnce(&mut Record) + Send + 'static) -> Result<()> {
        // In a read-only store the plugin cannot keep anything for a later run either.
        let Some(path) = self.record_path.clone().filter(|path| !files::is_read_only(path)) else { return Ok(()) };
        run_blocking(move || Record::update(&path, change)).await
    }
}
