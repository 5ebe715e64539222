//! One client's requests, each passed to the module that knows its subject.

use std::sync::{Arc, OnceLock};

use futures_util::future::{BoxFuture, join_all};
use rmcp::handler::server::common::reject_cursor;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CompleteRequestParams, CompleteResult, CustomNotification, CustomRequest,
    CustomResult, DiscoverResult, ErrorCode, GetPromptRequestParams, GetPromptResponse, GetPromptResult,
    InitializeRequestParams, InitializeResult, ListPromptsResult, ListResourceTemplatesResult, ListResourcesResult,
    ListToolsResult, PaginatedRequestParams, ProtocolVersion, ReadResourceRequestParams, ReadResourceResponse,
    ReadResourceResult, ServerConfig, SetLevelRequestParams, SubscribeRequestParams, SubscriptionFilter,
    SubscriptionsListenRequestParams, Tool, UnsubscribeRequestParams,
};
use rmcp::service::{NotificationContext, SubscriptionContext};
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::caller::{Caller, Channel};
use super::exchange::{Outcome, Resumption};
use super::request::Request;
use super::revisions::downgrade_result;
use super::router::ClientRouter;
use super::servers::{Forward, Route, build_server_config, is_extension_method, list_capable_servers};
use super::session::Session;
use super::verbatim::wrap_result;
use super::{notifications, prompts, resources, subscriptions, tools};
use crate::serve::Directory;
use crate::serve::call_stream::Backlog;

type Context = rmcp::service::RequestContext<RoleServer>;
type Page = Option<PaginatedRequestParams>;
type Reply<T> = Result<T, ErrorData>;

const ROOTS_CHANGED_METHOD: &str = "notifications/roots/list_changed";

/// Lives as long as a session, or where there are none, one request.
pub(super) struct Handler {
    /// Set once the plugins are loaded.
    directory: Arc<SetOnce<Directory>>,
    pub router: Arc<ClientRouter>,
    pub session: Arc<Session>,
    backlog: Backlog,
    closing: CancellationToken,
    /// Until this is cancelled, the handshake is answered only once `directory` is set.
    pub handshake_released: CancellationToken,
    /// Set after the handshake, for a client on standard input.
    direct_client: OnceLock<(Arc<Caller>, ProtocolVersion)>,
    forwarder: OnceLock<AbortOnDropHandle<()>>,
}

impl Handler {
    pub(super) fn new(
        directory: Arc<SetOnce<Directory>>,
        router: Arc<ClientRouter>,
        session: Session,
        backlog: Backlog,
        closing: CancellationToken,
    ) -> Self {
        Self {
            directory,
            router,
            session: Arc::new(session),
            backlog,
            closing,
            handshake_released: CancellationToken::new(),
            direct_client: OnceLock::new(),
            forwarder: OnceLock::new(),
        }
    }

    /// What a direct call needs, for a client that has made the handshake and needs no logs ordered with its results.
    pub(super) fn get_direct_context(&self) -> Option<(&Directory, &Arc<Caller>, &ProtocolVersion)> {
        let (caller, revision) = self.direct_client.get().filter(|_| self.session.level.lock().is_none())?;
        Some((self.directory.get()?, caller, revision))
    }

    async fn wait_for_directory(&self) -> &Directory {
        self.directory.wait().await
    }

    async fn wait_for_identity(&self) {
        self.handshake_released.run_until_cancelled(self.directory.wait()).await;
    }

    fn bind_request<'a>(&'a self, context: &'a Context) -> Request<'a> {
        Request { router: &self.router, session: &self.session, backlog: &self.backlog, context }
    }

    /// Returns a request for the sole server, if there is one.
    async fn address_sole_server(&self, method: &str, params: serde_json::Value) -> Option<Forward> {
        let directory = self.wait_for_directory().await;
        Forward::new(directory.host(), &directory.get_table().get_sole_server()?.0, method, params).ok()
    }
}

/// Dropping a call cancels it. Large futures come boxed, here and below, because rmcp copies the
/// largest method's several times for every request.
async fn run_until_cancelled<T>(context: &Context, work: BoxFuture<'_, Reply<T>>) -> Reply<T> {
    let cancelled = || Err(ErrorData::internal_error("the request was cancelled", None));
    context.ct.run_until_cancelled(work).await.unwrap_or_else(cancelled)
}

/// rmcp takes a known method whose parameters are malformed for an unknown one.
fn check_custom_request(method: &str, params: &serde_json::Value) -> Reply<()> {
    let cause = match method {
        "prompts/get" => GetPromptRequestParams::deserialize(params).err(),
        "resources/read" => ReadResourceRequestParams::deserialize(params).err(),
        "completion/complete" => CompleteRequestParams::deserialize(params).err(),
        "subscriptions/listen" => SubscriptionsListenRequestParams::deserialize(params).err(),
        _ => None,
    };
    cause.map_or(Ok(()), |cause| {
        Err(ErrorData::invalid_params(format!("invalid parameters for {method}: {cause}"), None))
    })
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        build_server_config(self.directory.get().map(Directory::get_table).as_deref())
    }

    async fn initialize(&self, request: InitializeRequestParams, context: Context) -> Reply<InitializeResult> {
        self.wait_for_identity().await;
        context.peer.set_peer_info(request.clone());
        self.negotiate_initialize(&request)
    }

    async fn discover(&self, _: Context) -> Reply<DiscoverResult> {
        self.wait_for_identity().await;
        Ok(DiscoverResult::from_server_info(ProtocolVersion::KNOWN_VERSIONS.to_vec(), self.get_info()))
    }

    async fn on_initialized(&self, NotificationContext { peer, .. }: NotificationContext<RoleServer>) {
        let Some(client) = peer.peer_info().filter(|client| client.protocol_version.has_initialize()) else { return };
        let (directory, router, session) =
            (Arc::clone(&self.directory), Arc::clone(&self.router), Arc::clone(&self.session));
        router.add_session(&session);
        session.mark_initialized(peer.clone());
        if router.is_exclusive {
            let channel = Channel::Session { session: Arc::clone(&session), peer: peer.clone(), request_id: None };
            let caller = Caller { capabilities: client.capabilities.clone(), channel, events: None };
            let _ = self.direct_client.set((Arc::new(caller), client.protocol_version.clone()));
        }
        let forwarder = async move {
            let directory = directory.wait().await;
            if router.is_exclusive {
                let names = std::mem::take(&mut *router.servers_without_roots.lock());
                let servers = names.iter().filter_map(|name| directory.host().plugin(name).ok());
                servers.for_each(|server| server.notify_mcp(ROOTS_CHANGED_METHOD, json!({})));
            }
            notifications::forward_to_session(directory, &router, &session, &peer).await
        };
        self.forwarder.get_or_init(|| AbortOnDropHandle::new(tokio::spawn(forwarder)));
    }

    async fn on_roots_list_changed(&self, _: NotificationContext<RoleServer>) {
        let plugins = self.wait_for_directory().await.host().plugins();
        for server in plugins.iter().filter(|plugin| plugin.catalog().mcp.is_some()) {
            server.notify_mcp(ROOTS_CHANGED_METHOD, json!({}));
        }
    }

    async fn list_tools(&self, page: Page, _: Context) -> Reply<ListToolsResult> {
        reject_cursor(page.as_ref())?;
        Ok(tools::list_tools(&self.wait_for_directory().await.get_table()))
    }

    fn get_tool(&self, name: &str) -> Option<Tool> {
        self.directory.get()?.get_table().get(name).map(|tool| tools::describe_tool(tool))
    }

    async fn call_tool(&self, params: CallToolRequestParams, context: Context) -> Reply<CallToolResponse> {
        let call =
            async { tools::call_tool(self.wait_for_directory().await, self.bind_request(&context), params).await };
        run_until_cancelled(&context, Box::pin(call)).await
    }

    async fn list_prompts(&self, page: Page, _: Context) -> Reply<ListPromptsResult> {
        reject_cursor(page.as_ref())?;
        Ok(Box::pin(prompts::list_prompts(self.wait_for_directory().await)).await)
    }

    async fn get_prompt(&self, params: GetPromptRequestParams, context: Context) -> Reply<GetPromptResponse> {
        let GetPromptRequestParams { name, arguments, request_state: state, input_responses: responses, .. } = params;
        let get = async {
            let request = self.bind_request(&context);
            let json = match prompts::get_prompt(self.wait_for_directory().await, &name, arguments).await? {
                Route::Local(result) => match downgrade_result(&json!(result).to_string(), &request.get_revision()) {
                    Some(json) => json,
                    None => return Ok(GetPromptResponse::from(result)),
                },
                Route::Server(forward) => match request.forward(forward, Resumption { state, responses }).await? {
                    Outcome::Done(json) => json,
                    Outcome::InputRequired(result) => return Ok(result.into()),
                },
            };
            let mut carrier = GetPromptResult::new(Vec::new());
            carrier.meta = wrap_result(json);
            Ok(carrier.into())
        };
        run_until_cancelled(&context, Box::pin(get)).await
    }

    async fn complete(&self, params: CompleteRequestParams, context: Context) -> Reply<CompleteResult> {
        let complete = async {
            match prompts::complete_argument(self.wait_for_directory().await, &params).await? {
                Route::Local(result) => Ok(result),
                Route::Server(forward) => {
                    let mut carrier = CompleteResult::default();
                    carrier.meta = wrap_result(self.bind_request(&context).forward_without_input(forward).await?);
                    Ok(carrier)
                }
            }
        };
        run_until_cancelled(&context, Box::pin(complete)).await
    }

    async fn list_resources(&self, page: Page, context: Context) -> Reply<ListResourcesResult> {
        let list = async {
            let cursor = page.as_ref().and_then(|page| page.cursor.as_ref());
            let params = cursor.map_or_else(|| json!({}), |cursor| json!({ "cursor": cursor }));
            // Resources often mirror external data, which changes without a notification.
            let forward = self.address_sole_server("resources/list", params).await;
            if let Some(forward) = forward.filter(|forward| cursor.is_some() || forward.plugin.status().running) {
                let meta = wrap_result(self.bind_request(&context).forward_without_input(forward).await?);
                return Ok(ListResourcesResult { meta, ..Default::default() });
            }
            reject_cursor(page.as_ref())?;
            let directory = self.wait_for_directory().await;
            Ok(resources::list_resources(directory.host(), &directory.get_table()))
        };
        run_until_cancelled(&context, Box::pin(list)).await
    }

    async fn list_resource_templates(&self, page: Page, _: Context) -> Reply<ListResourceTemplatesResult> {
        reject_cursor(page.as_ref())?;
        Ok(resources::list_templates(&self.wait_for_directory().await.get_table()))
    }

    async fn read_resource(&self, params: ReadResourceRequestParams, context: Context) -> Reply<ReadResourceResponse> {
        let ReadResourceRequestParams { uri, request_state: state, input_responses: responses, .. } = params;
        let read = async {
            let directory = self.wait_for_directory().await;
            let Some((plugin, own_uri)) = resources::find_server(&directory.get_table(), &uri) else {
                return resources::read_resource(directory.host(), &uri).map(ReadResourceResponse::from);
            };
            let forward = Forward::new(directory.host(), &plugin, "resources/read", json!({ "uri": own_uri }))?;
            Ok(match self.bind_request(&context).forward(forward, Resumption { state, responses }).await? {
                Outcome::InputRequired(result) => result.into(),
                Outcome::Done(json) => {
                    let mut carrier = ReadResourceResult::new(Vec::new());
                    carrier.meta = wrap_result(json);
                    carrier.into()
                }
            })
        };
        run_until_cancelled(&context, Box::pin(read)).await
    }

    async fn subscribe(&self, request: SubscribeRequestParams, context: Context) -> Reply<()> {
        let subscribe = async {
            let directory = self.wait_for_directory().await;
            self.session.subscriptions.add(directory, &self.router.subscriptions, request.uri).await
        };
        run_until_cancelled(&context, Box::pin(subscribe)).await
    }

    async fn unsubscribe(&self, request: UnsubscribeRequestParams, _: Context) -> Reply<()> {
        Box::pin(self.session.subscriptions.remove(&request.uri)).await;
        Ok(())
    }

    async fn set_level(&self, request: SetLevelRequestParams, _: Context) -> Reply<()> {
        *self.session.level.lock() = Some(request.level);
        let servers = list_capable_servers(self.wait_for_directory().await.host(), "logging");
        // Each session filters by its own level, so a server that refuses this one does no harm.
        let params = json!({ "level": self.router.get_lowest_level().unwrap_or(request.level) });
        join_all(servers.iter().map(|server| server.request_mcp("logging/setLevel", params.clone()).into_raw())).await;
        Ok(())
    }

    fn accepted_subscription_filter(&self, requested: &SubscriptionFilter) -> Option<SubscriptionFilter> {
        let mut accepted = requested.clone();
        if let Some(uris) = &mut accepted.resource_subscriptions {
            subscriptions::limit_resources(self.directory.get(), uris);
        }
        Some(accepted)
    }

    async fn listen(&self, context: SubscriptionContext) -> Reply<()> {
        let forward = async {
            notifications::forward_to_subscription(self.wait_for_directory().await, &self.router, context.sink()).await
        };
        tokio::select! {
            () = Box::pin(forward) => {}
            () = context.cancelled() => {}
            () = self.closing.cancelled() => {}
        }
        Ok(())
    }

    async fn on_custom_request(&self, request: CustomRequest, context: Context) -> Reply<CustomResult> {
        let (method, params) = (request.method, request.params.unwrap_or_else(|| json!({})));
        check_custom_request(&method, &params)?;
        let respond = async {
            let forward = self.address_sole_server(&method, params).await.filter(|_| is_extension_method(&method));
            let forward = forward.ok_or_else(|| {
                ErrorData::new(ErrorCode::METHOD_NOT_FOUND, format!("this server has no method {method}"), None)
            })?;
            let meta = wrap_result(self.bind_request(&context).forward_without_input(forward).await?);
            let is_typed = context.protocol_version().is_some_and(|revision| !revision.has_initialize());
            Ok(CustomResult(if is_typed {
                json!({ "resultType": "complete", "_meta": meta })
            } else {
                json!({ "_meta": meta })
            }))
        };
        run_until_cancelled(&context, Box::pin(respond)).await
    }

    async fn on_custom_notification(&self, notification: CustomNotification, _: NotificationContext<RoleServer>) {
        // A lax server might run a method such as `tools/call` without an id, which no guard would see.
        if !notification.method.starts_with("notifications/") {
            return;
        }
        let params = notification.params.unwrap_or_else(|| json!({}));
        if let Some(Forward { plugin, method, params }) = self.address_sole_server(&notification.method, params).await {
            plugin.notify_mcp(&method, params);
        }
    }
}
