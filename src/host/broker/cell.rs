//! One cell's side of the broker: its activation, its notices, and the order in which its requests are served.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::HostServices;
use super::request::CellRequest;
use super::state::{StateMirror, limit_storage_time};
use super::test_services::TestMemories;
use crate::error::{Error, ErrorCode, Result};
use crate::grants::{Permission, Permissions, Service};
use crate::host::registry::surroundings::Surroundings;
use crate::host::registry::{PluginInstance, get_required_service};
use crate::host::runtime::PluginRuntime;
use crate::host::runtime::cell::{Cell, CellHandler};
use crate::host::runtime::channel::ChannelError;
use crate::json::Object;
use crate::protocol::catalog::Catalog;
use crate::protocol::log::Level;
use crate::protocol::spec::Access;
use crate::storage::StateWrite;
use crate::transport::body::{self, Body, Plain};
use crate::transport::frame::{Frame, Kind};

/// How many of one cell's slow requests run at once. It also ends plugins that call each other in a loop.
const MAX_RUNNING: usize = 64;
/// A guard that has registered its hooks late before gets twice that time, and this much more.
const LATE_HOOK_MARGIN: Duration = Duration::from_millis(250);

static LAST_CELL_NUMBER: AtomicU64 = AtomicU64::new(0);

/// The `log` notice.
#[derive(Deserialize)]
pub(crate) struct LogNotice {
    level: Level,
    message: String,
    fields: Option<Value>,
}

/// The parameters of `activate`. The plugin's state comes before it, as a notice.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Activation {
    config: Object,
    surroundings: Surroundings,
    /// Only with the `calls` grant.
    session_directories: Option<HashMap<String, String>>,
    installing: bool,
}

pub(crate) struct CellBroker {
    pub(super) services: Weak<HostServices>,
    pub(super) instance: Arc<PluginInstance>,
    number: u64,
    is_installing: AtomicBool,
    /// Whether the plugin's own code has started to run.
    pub(super) is_sealed: AtomicBool,
    /// When its start-up last finished.
    activated_at: Mutex<Option<Instant>>,
    /// As the cell last described it.
    catalog: watch::Sender<Arc<Catalog>>,
    state: Arc<StateMirror>,
    pub(super) test_memories: TestMemories,
    /// Held while its ordered requests are being served.
    serving: tokio::sync::Mutex<()>,
}

impl CellBroker {
    pub(in crate::host) fn new(
        services: &Arc<HostServices>,
        instance: Arc<PluginInstance>,
        is_installing: bool,
    ) -> Self {
        let session = services.resources.storage.state.open(&instance.located.key, instance.limits.state_size);
        Self {
            services: Arc::downgrade(services),
            number: LAST_CELL_NUMBER.fetch_add(1, Relaxed) + 1,
            is_installing: is_installing.into(),
            is_sealed: AtomicBool::new(false),
            activated_at: Mutex::default(),
            catalog: watch::Sender::default(),
            state: Arc::new(StateMirror::new(session, instance.limits.call_timeout.max(instance.limits.load_timeout))),
            test_memories: TestMemories::default(),
            serving: tokio::sync::Mutex::default(),
            instance,
        }
    }

    pub(super) fn get_services(&self) -> Result<Arc<HostServices>> {
        self.services.upgrade().ok_or_else(|| Error::new(ErrorCode::Cancelled, "the host has stopped"))
    }

    /// Whether the plugin's catalog is this cell's, as it is from the end of its start-up to its clean-up.
    pub(super) fn is_active(&self) -> bool {
        self.instance.catalog_owner.load(Acquire) == self.number
    }

    pub(super) fn has_been_activated(&self) -> bool {
        self.activated_at.lock().is_some()
    }

    /// Listening to what others do is a request to be allowed to. So is being the default model, which reads their prompts.
    fn request_hook_permissions(&self, services: &HostServices, catalog: &Catalog) -> Result<Permissions> {
        let as_provider = (services.registry.llm.is_none() && !catalog.providers.is_empty()).then_some(Service::Calls);
        let required = catalog.hooks.iter().filter_map(|hook| get_required_service(hook)).chain(as_provider);
        self.instance.permissions.add_requests(&required.map(Permission::from).collect())
    }

    /// A guard that registered a hook after its start-up last time is not ready until it has again.
    async fn wait_for_late_hooks(&self) -> u64 {
        let observed = self.instance.permissions.get_observed();
        let limit = (Duration::from_millis(observed.guard_delay_ms) * 2 + LATE_HOOK_MARGIN)
            .min(self.instance.limits.hook_timeout);
        let has_all = |catalog: &Arc<Catalog>| observed.guard_hooks.iter().all(|hook| catalog.hooks.contains(hook));
        let is_late =
            observed.guard_delay_ms > 0 && timeout(limit, self.catalog.subscribe().wait_for(has_all)).await.is_ok();
        if is_late { observed.guard_delay_ms } else { 0 }
    }

    fn handle_catalog(&self, catalog: Arc<Catalog>) {
        let (instance, before) = (Arc::clone(&self.instance), self.catalog.send_replace(Arc::clone(&catalog)));
        let has_new_guard_hook = catalog.list_guard_hooks().any(|hook| !before.hooks.contains(hook));
        instance.has_shown_guard.fetch_or(has_new_guard_hook, Relaxed);
        let Some(services) = self.services.upgrade().filter(|_| self.is_active()) else { return };
        let requests = self.request_hook_permissions(&services, &catalog).unwrap_or_default();
        instance.catalog.store(Arc::clone(&catalog));
        services.registry.publish_change(&instance.get_name());
        let delay = self
            .activated_at
            .lock()
            .filter(|_| has_new_guard_hook)
            .map(|at| at.elapsed().min(instance.limits.hook_timeout));
        if requests.is_empty() && delay.is_none() {
            return;
        }
        let registry = Arc::clone(&services.registry);
        tokio::spawn(async move {
            let recorded = async {
                if let Some(delay) = delay {
                    record_guard_hooks(&instance, &catalog, delay.as_millis() as u64 + 1).await?;
                }
                instance.permissions.ask_consent(requests).await
            };
            recorded.await.unwrap_or_else(|error| instance.logger.warn(error.to_string()));
            registry.publish_change(&instance.get_name());
        });
    }

    /// Serves the requests that are waiting. Consecutive writes of state share one commit.
    async fn serve_batch(self: &Arc<Self>, cell: &Arc<Cell>, running: &mut RunningRequests) {
        let mut writes = Vec::new();
        for frame in cell.channel.take_requests() {
            let (id, size) = (frame.id, frame.size());
            if frame.kind == Kind::Cancel {
                running.cancel(id);
                continue;
            }
            match CellRequest::decode(&frame) {
                Err(error) => send_reply(cell, id, Err(error)),
                Ok(CellRequest::WriteState(write)) => writes.push((id, write)),
                Ok(request) => {
                    self.commit_writes(cell, std::mem::take(&mut writes)).await;
                    if request.is_ordered() {
                        let reply =
                            limit_storage_time(self.instance.limits.call_timeout, self.dispatch(cell, id, request))
                                .await;
                        send_reply(cell, id, reply.flatten());
                    } else if let Err(error) = running.spawn(self, cell, (id, size), request) {
                        send_reply(cell, id, Err(error));
                    }
                }
            }
        }
        self.commit_writes(cell, writes).await;
    }

    async fn commit_writes(&self, cell: &Cell, writes: Vec<(u32, StateWrite)>) {
        if writes.is_empty() {
            return;
        }
        let (ids, writes): (Vec<_>, Vec<_>) = writes.into_iter().unzip();
        for (id, result) in ids.into_iter().zip(self.state.write(cell, writes).await) {
            send_reply(cell, id, result.map(|()| Box::new(Value::Null) as _));
        }
    }
}

async fn record_guard_hooks(instance: &PluginInstance, catalog: &Catalog, delay_ms: u64) -> Result<()> {
    let hooks: BTreeSet<String> = catalog.list_guard_hooks().cloned().collect();
    instance
        .permissions
        .update_observed(move |observed| (observed.guard_hooks, observed.guard_delay_ms) = (hooks.clone(), delay_ms))
        .await
}

fn send_reply(cell: &Cell, id: u32, result: Result<Box<dyn Body>>) {
    match result {
        Ok(reply) => cell.channel.send(Kind::Reply, id, "", &*reply),
        Err(error) => cell.channel.send(Kind::Failure, id, "", &Plain(error)),
    }
}

/// A cell's overlapping requests, each with its size. Dropping this cancels them.
#[derive(Default)]
struct RunningRequests(HashMap<u32, (AbortHandle, usize)>);

impl RunningRequests {
    fn spawn(
        &mut self,
        broker: &Arc<CellBroker>,
        cell: &Arc<Cell>,
        (id, size): (u32, usize),
        request: CellRequest,
    ) -> Result<()> {
        self.0.retain(|_, (task, _)| !task.is_finished());
        // A wrapper has one of these for each call that it wraps.
        let wrapped_count = match request {
            CellRequest::ContinueCall { .. } => broker.get_services()?.pipeline.count_continuations(),
            _ => 0,
        };
        let total_size: usize = self.0.values().map(|(_, size)| size).sum();
        if self.0.len() >= MAX_RUNNING + wrapped_count
            || self.0.contains_key(&id)
            || total_size > broker.instance.limits.message_size
        {
            let name = broker.instance.get_name();
            let message = format!(
                "plugin \"{name}\" has {MAX_RUNNING} requests to the host running already, or more bytes of them than --max-message"
            );
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        let (broker, cell) = (Arc::clone(broker), Arc::clone(cell));
        let task = tokio::spawn(async move { send_reply(&cell, id, broker.dispatch(&cell, id, request).await) });
        self.0.insert(id, (task.abort_handle(), size));
        Ok(())
    }

    fn cancel(&mut self, id: u32) {
        self.0.remove(&id).inspect(|(task, _)| task.abort());
    }
}

impl Drop for RunningRequests {
    fn drop(&mut self) {
        self.0.values().for_each(|(task, _)| task.abort());
    }
}

#[async_trait]
impl CellHandler for CellBroker {
    fn handle_notice(&self, frame: &Frame) -> Result<(), ChannelError> {
        let logger = &self.instance.logger;
        match &*frame.method {
            b"log" if !logger.admit_record(frame.size()) => {}
            b"log" => {
                let LogNotice { level, message, fields } = body::decode_bounded(frame)?;
                logger.write(level, message, fields);
            }
            b"access" => {
                let Access { permission, allowed } = body::decode_bounded(frame)?;
                self.record_access(permission, allowed);
            }
            b"describe" => self.handle_catalog(body::decode_bounded(frame)?),
            other => {
                return Err(ChannelError::Violation(format!(
                    "the unknown notice \"{:.40}\"",
                    String::from_utf8_lossy(other)
                )));
            }
        }
        if logger.take_flood() { Err(ChannelError::Violation("a flood of messages".to_owned())) } else { Ok(()) }
    }

    fn record_access(&self, access: Permission, allowed: bool) {
        self.instance.permissions.record_access(access, allowed);
    }

    async fn serve_requests(self: Arc<Self>, cell: Arc<Cell>, exited: &CancellationToken) {
        let mut running = RunningRequests::default();
        loop {
            let had_exited = exited.is_cancelled();
            let serving = self.serving.lock().await;
            while cell.channel.has_requests() {
                Box::pin(self.serve_batch(&cell, &mut running)).await;
            }
            drop(serving);
            if had_exited {
                break;
            }
            exited.run_until_cancelled(cell.channel.wait_for_request()).await;
        }
        drop(running);
        if self.has_been_activated() {
            self.state.close().await;
        }
    }

    async fn activate(&self, cell: &Cell) -> Result<()> {
        let (services, instance) = (self.get_services()?, &self.instance);
        self.state.send_changes(cell).await?;
        let mut known = instance.known_settings.lock().await;
        // After a failed reload, the stored settings may be the ones that made it fail.
        if !self.has_been_activated() {
            let config = &services.resources.storage.config;
            known.values =
                limit_storage_time(instance.limits.load_timeout, config.load(&instance.located.key)).await??;
        }
        let activation = Activation {
            config: instance.merge_settings(known.values.clone()),
            surroundings: services.registry.describe_surroundings(instance),
            session_directories: instance
                .has_service(Service::Calls)
                .then(|| services.pipeline.session_directories.lock().clone()),
            installing: self.is_installing.swap(false, Relaxed),
        };
        drop(known);
        cell.run_step::<Value>("activate", Plain(activation), "starting up").await?;
        *self.activated_at.lock() = Some(Instant::now());

        let delay_ms = self.wait_for_late_hooks().await;
        let mut catalogs = self.catalog.subscribe();
        let catalog = Arc::clone(&catalogs.borrow_and_update());
        if !catalog.unmet.is_empty() {
            let message = format!("it waits for services that this host lacks: {}", catalog.unmet.join(", "));
            if !instance.permissions.get_observed().guard_hooks.iter().all(|hook| catalog.hooks.contains(hook)) {
                return Err(Error::new(ErrorCode::LoadFailed, format!("its guard has not started: {message}")));
            }
            instance.logger.warn(message);
        }
        if catalog.list_guard_hooks().next().is_some() {
            services.registry.loads.update(instance.load_id, |load| load.may_guard |= load.is_in_set);
        }
        instance.permissions.ask_consent(self.request_hook_permissions(&services, &catalog)?).await?;
        record_guard_hooks(instance, &catalog, delay_ms).await?;
        instance.catalog.store(Arc::clone(&catalog));
        instance.catalog_owner.store(self.number, Release);
        // What the cell has described meanwhile is a change to the catalog that was just adopted.
        if catalogs.has_changed().unwrap_or(false) {
            self.handle_catalog(self.catalog.send_replace(catalog));
        }
        services.resources.pool.schedule_refill();
        Ok(())
    }

    fn freeze_catalog(&self) {
        let _ = self.instance.catalog_owner.compare_exchange(self.number, 0, Release, Relaxed);
    }

    async fn wait_for_writes(&self, cell: &Cell) {
        loop {
            let _serving = self.serving.lock().await;
            if !cell.channel.has_requests() || !cell.is_alive() {
                return;
            }
            tokio::task::yield_now().await;
        }
    }

    fn is_stale(&self) -> bool {
        self.state.is_stale()
    }

    async fn refresh(&self, cell: Arc<Cell>) -> Result<()> {
        // In a task of its own, because the call that needs it may be cancelled.
        let state = Arc::clone(&self.state);
        let task = tokio::spawn(async move { state.send_changes(&cell).await });
        task.await.map_err(|cause| Error::new(ErrorCode::Storage, cause))?
    }
}
