//! The endpoint that debuggers attach to, as they would to Node's or Deno's.
//!
//! A debugger can run code with the plugin's grants. So this listens on loopback only, accepts only
//! its own user and no cell, and uses a random path that no web page can read, even after DNS rebinding.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use axum::extract::ws::{Message, WebSocket};
use axum::extract::{Request, State, WebSocketUpgrade};
use axum::http::uri::Authority;
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::error::{Error, ErrorCode, Result};
use crate::host::{Host, Plugin};
use crate::serve::http::listener::Listener;

pub(crate) struct Inspector {
    listener: Listener,
    target: Arc<Target>,
}

struct Target {
    host: Host,
    address: SocketAddr,
    id: String,
}

fn create_bind_error(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Unavailable, format!("cannot listen for a debugger: {cause}"))
        .with_help("choose another port with --inspect=PORT")
}

impl Inspector {
    /// Exposes the host's last plugin, which is the one that the others were loaded for.
    pub fn bind(host: Host, port: u16) -> Result<Self> {
        let listener = Listener::bind((Ipv4Addr::LOCALHOST, port).into(), true).map_err(create_bind_error)?;
        let (address, id) = (listener.address(), uuid::Uuid::new_v4().to_string());
        Ok(Self { listener, target: Arc::new(Target { host, address, id }) })
    }

    pub fn url(&self) -> String {
        format!("ws://{}/{}", self.target.address, self.target.id)
    }

    pub async fn run(self) -> Result<()> {
        let version = json!({ "Browser": concat!("plugcell/", env!("CARGO_PKG_VERSION")), "Protocol-Version": "1.3" });
        let router = Router::new()
            .route("/json", get(list_targets))
            .route("/json/list", get(list_targets))
            .route("/json/version", get(Json(version)))
            .route(&format!("/{}", self.target.id), get(attach_debugger))
            .layer(middleware::from_fn(check_host_header))
            .with_state(self.target);
        self.listener.serve(router, CancellationToken::new()).await;
        Ok(())
    }
}

async fn check_host_header(request: Request, next: Next) -> Response {
    let authority = request.headers().get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    match authority.is_some_and(|named| named.host() == "localhost" || named.host().parse::<IpAddr>().is_ok()) {
        true => next.run(request).await,
        false => (StatusCode::FORBIDDEN, "the Host header must be localhost or an address").into_response(),
    }
}

async fn list_targets(State(target): State<Arc<Target>>) -> Json<Value> {
    let socket = format!("{}/{}", target.address, target.id);
    let listed = target.host.plugins().pop().map(|plugin| {
        json!({
            "id": target.id,
            "type": "node",
            "title": plugin.name(),
            "description": "plugcell",
            "url": url::Url::from_file_path(plugin.describe().entry).ok(),
            "webSocketDebuggerUrl": format!("ws://{socket}"),
            "devtoolsFrontendUrl": format!("devtools://devtools/bundled/js_app.html?v8only=true&ws={socket}"),
        })
    });
    Json(listed.into_iter().collect())
}

async fn attach_debugger(State(target): State<Arc<Target>>, upgrade: WebSocketUpgrade) -> Response {
    let Some(plugin) = target.host.plugins().pop() else {
        return (StatusCode::SERVICE_UNAVAILABLE, "the plugin has not loaded").into_response();
    };
    upgrade.on_upgrade(|socket| async move { drop(relay_messages(socket, plugin).await) })
}

async fn relay_messages(mut socket: WebSocket, plugin: Plugin) -> Result<()> {
    let mut session = plugin.debug().await?;
    loop {
        tokio::select! {
            from_debugger = socket.recv() => match from_debugger {
                Some(Ok(Message::Text(message))) => session.send(&message),
                Some(Ok(_)) => {}
                _ => return Ok(()),
            },
            from_cell = session.receive() => {
                let has_ended = from_cell.is_none();
                if socket.send(from_cell.map_or(Message::Close(None), Message::text)).await.is_err() || has_ended {
                    return Ok(());
                }
            }
        }
    }
}
