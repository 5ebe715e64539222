//! Checks one request against the plugin's grants, and serves it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use serde::Serialize;
use serde_json::Value;
use tokio::time::Instant;

use super::request::{CellRequest, Requirement, create_unknown_method_error};
use super::{CellBroker, HostServices, llm, test_services};
use crate::error::{Error, ErrorCode, Result};
use crate::grants::Service;
use crate::host::pipeline::{Approval, CallOptions, Origin, Outcome, Target};
use crate::host::registry::{HOST_NAME, PluginEntry, Registry};
use crate::host::runtime::cell::Cell;
use crate::host::runtime::{OnProgress, PluginRuntime};
use crate::host::telemetry::Event;
use crate::json::Object;
use crate::protocol::Dialect;
use crate::protocol::output::RawOutput;
use crate::protocol::spec::Fetched;
use crate::storage::settings::{find_secrets, set_as_plugin};
use crate::storage::{Memory, MemoryQuery};
use crate::store::remote::Importer;
use crate::transport::body::{Body, Plain};
use crate::transport::frame::Kind;

const MIN_TICK_INTERVAL: Duration = Duration::from_secs(1);

fn to_reply(value: impl Serialize + Send + Sync + 'static) -> Box<dyn Body> {
    Box::new(Plain(value))
}

impl CellBroker {
    /// Boxed, because serving a request can start a cell, whose requests are served here.
    pub(super) fn dispatch<'a>(
        &'a self,
        cell: &'a Arc<Cell>,
        id: u32,
        request: CellRequest,
    ) -> BoxFuture<'a, Result<Box<dyn Body>>> {
        Box::pin(async move {
            match request.get_requirement() {
                Requirement::Service(service) => self.instance.permissions.require(service)?,
                // No manifest file can name this dialect.
                Requirement::TestFile if self.instance.get_package().manifest.dialect != Some(Dialect::Test) => {
                    return Err(create_unknown_method_error("test.*"));
                }
                Requirement::Nothing | Requirement::PerTarget | Requirement::TestFile => {}
            }
            self.serve(&*self.get_services()?, cell, id, request).await
        })
    }

    async fn serve(
        &self,
        services: &HostServices,
        cell: &Arc<Cell>,
        id: u32,
        request: CellRequest,
    ) -> Result<Box<dyn Body>> {
        let (instance, test_memory) = (&self.instance, self.test_memories.get_selected());
        let memory = test_memory.as_ref().map_or(&*services.resources.storage.memory, |memory| memory as &dyn Memory);
        let origin = Origin { name: instance.get_name(), runtime: Arc::clone(cell) as _ };
        Ok(match request {
            CellRequest::WriteState(_) => unreachable!("writes of state are served in batches"),
            CellRequest::SetConfig { key, value } => to_reply(self.set_config(services, key, value).await?),
            CellRequest::FindMemory(query) => {
                // One entry past the maximum shows whether the result would be truncated.
                let (limit, max_limit) = (query.limit, MemoryQuery::MAX_LIMIT);
                let entries = memory.find(MemoryQuery { limit: limit.min(max_limit + 1), ..*query }).await?;
                if limit > max_limit && entries.len() > max_limit as usize {
                    let message = format!("more than {max_limit} memory entries match a query with limit {limit}");
                    let help = format!("pass a limit of at most {max_limit}, or narrow the query");
                    return Err(Error::new(ErrorCode::LimitExceeded, message).with_help(help));
                }
                self.disclose(!entries.is_empty(), entries).await?
            }
            CellRequest::GetMemory { id } => {
                let entry = memory.get(&id).await?;
                self.disclose(entry.is_some(), entry).await?
            }
            CellRequest::PutMemory(entry) => to_reply(memory.put(entry).await?),
            CellRequest::DeleteMemory { id } => to_reply(memory.delete(&id).await?),
            CellRequest::Complete { request, stream } => {
                let cell = Arc::clone(cell);
                let forward: OnProgress =
                    Arc::new(move |chunk| cell.channel.send(Kind::Progress, id, "", &Plain(chunk)));
                to_reply(llm::complete(&services.pipeline, instance, origin, request, stream.then_some(forward)).await?)
            }
            CellRequest::CallTool { plugin, tool, input, session } => {
                let target = self.find_callee(&services.registry, plugin.as_deref(), &tool).await?;
                let _startup_call =
                    (!self.is_active()).then(|| StartupCall::begin(&services.registry, instance.load_id, &origin));
                let options = CallOptions { session, origin: Some(origin), ..CallOptions::default() };
                to_reply(Outcome::from(
                    services.pipeline.call_tool::<RawOutput>(target, tool, input.into(), options).await,
                ))
            }
            CellRequest::ContinueCall { id } => to_reply(services.pipeline.continue_call(origin.name, id).await?),
            CellRequest::RequestApproval(approval) => {
                let approval = Approval { plugin: origin.name.to_string(), ..approval };
                to_reply(services.pipeline.request_approval(&approval, Some(origin)).await)
            }
            CellRequest::GetAgentState(()) => to_reply(services.ticker.read_agent().await?),
            CellRequest::Tick(()) => to_reply(services.ticker.tick().await?),
            CellRequest::ScheduleTicks { interval_ms } => {
                services.ticker.schedule(interval_ms.map(|ms| Duration::from_millis(ms).max(MIN_TICK_INTERVAL)));
                to_reply(())
            }
            CellRequest::SendMessage { session, kind, content } => {
                services.registry.sink.publish(|| Event::Message {
                    plugin: origin.name.to_string(),
                    session,
                    kind,
                    content,
                });
                to_reply(())
            }
            CellRequest::FetchModules(specifiers) => to_reply(self.fetch_modules(services, cell, specifiers).await),
            CellRequest::SealModules(files) => {
                if !self.is_sealed.swap(true, Relaxed) {
                    *instance.files.lock() = files;
                }
                to_reply(())
            }
            CellRequest::ReportModules(modules) => {
                services.resources.pool.count_module_uses(modules);
                to_reply(())
            }
            CellRequest::CreateTestMemory(entries) => {
                to_reply(self.test_memories.create(&instance.dir, entries).await?)
            }
            CellRequest::SelectTestMemory(index) => {
                self.test_memories.select(index);
                to_reply(())
            }
            CellRequest::CheckTestUrl(url) => to_reply(test_services::check_url(instance, &url)?),
        })
    }

    /// Gives the plugin agent memory, once the store says that it has had private data.
    async fn disclose(&self, has_data: bool, reply: impl Serialize + Send + Sync + 'static) -> Result<Box<dyn Body>> {
        if has_data {
            self.instance.permissions.record_private_data().await?;
        }
        Ok(to_reply(reply))
    }

    async fn set_config(&self, services: &HostServices, key: String, value: Value) -> Result<()> {
        let instance = &self.instance;
        let setting = Object::from_iter([(key.clone(), value.clone())]);
        instance.logger.masker.add(find_secrets(&setting, &instance.get_package().manifest.settings));
        let mut known = instance.known_settings.lock().await;
        set_as_plugin(&*services.resources.storage.config, &instance.located.key, &instance.dir, &key, value).await?;
        known.values.extend(setting);
        known.startup_keys.extend((!self.is_active()).then_some(key));
        Ok(())
    }

    /// Without the `tools` grant, a plugin does not learn whether the callee exists.
    async fn find_callee(&self, registry: &Registry, plugin: Option<&str>, tool: &str) -> Result<Target> {
        let entry = match plugin {
            Some(HOST_NAME) => None,
            Some(name) => Some(registry.get_entry(name)),
            None if registry.host_tools.get_catalog().tool(tool).is_some() => None,
            None => {
                let missing = || Error::new(ErrorCode::NotFound, format!("no plugin has a tool named \"{tool:.200}\""));
                let has_tool = |entry: &Arc<PluginEntry>| entry.get_instance().get_catalog().tool(tool).is_some();
                Some(registry.list_entries().into_iter().find(has_tool).ok_or_else(missing))
            }
        };
        let (caller, callee) = (&self.instance, entry.iter().flatten().next().map(|entry| entry.get_instance()));
        let is_exempt = match callee.filter(|callee| caller.may_call_without_grant(callee)) {
            Some(callee) if callee.located.key == caller.located.key || caller.has_service(Service::Tools) => true,
            Some(callee) => caller.permissions.share_exposure(&callee.permissions).await?,
            None => false,
        };
        if !is_exempt {
            caller.permissions.require(Service::Tools)?;
        }
        Ok(entry.transpose()?.map_or(Target::Host, Target::Plugin))
    }

    async fn fetch_modules(
        &self,
        services: &HostServices,
        cell: &Cell,
        specifiers: Vec<String>,
    ) -> Vec<Result<Fetched>> {
        let (instance, running) = (&self.instance, self.is_sealed.load(Relaxed));
        let resolved = Arc::clone(&instance.permissions.get());
        let importer = Importer {
            name: &instance.get_name(),
            version: &instance.located.version,
            package: instance.get_package(),
            // Before any of its code has run, a plugin that is only being described can send nothing.
            grants: if running { &resolved.effective } else { &resolved.resolution.grants },
            running,
            on_denial: &|access| instance.permissions.record_access(access, false),
        };
        let (mut download_time, start) =
            (if running { None } else { Some(cell.download_time.lock().await) }, Instant::now());
        let fetched =
            join_all(specifiers.iter().map(|specifier| services.resources.remote.fetch(&importer, specifier))).await;
        download_time.iter_mut().for_each(|time| **time += start.elapsed());
        fetched
    }
}

/// Marks a plugin's start-up as waiting for a tool, so that no part of that call waits for the start-up.
struct StartupCall<'a> {
    registry: &'a Registry,
    load_id: u64,
    entry: Option<Arc<PluginEntry>>,
    runtime: Arc<dyn PluginRuntime>,
}

impl<'a> StartupCall<'a> {
    fn begin(registry: &'a Registry, load_id: u64, origin: &Origin) -> Self {
        registry.loads.update(load_id, |load| load.startup_call_count += 1);
        let entry = registry
            .find_entry(&origin.name)
            .inspect(|entry| entry.startup_callers.lock().push(Arc::clone(&origin.runtime)));
        Self { registry, load_id, entry, runtime: Arc::clone(&origin.runtime) }
    }
}

impl Drop for StartupCall<'_> {
    fn drop(&mut self) {
        self.registry.loads.update(self.load_id, |load| load.startup_call_count -= 1);
        if let Some(mut callers) = self.entry.as_ref().map(|entry| entry.startup_callers.lock())
            && let Some(index) = callers.iter().position(|caller| Arc::ptr_eq(caller, &self.runtime))
        {
            callers.remove(index);
        }
    }
}
