//! The files of plugins' panels.
//!
//! A panel is its plugin's code, and is trusted no more than that. It runs in a frame with no
//! origin, which can load its own plugin's files and nothing else. All else goes through the
//! `window.Cortex` bridge, which the page serves for that plugin alone.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use parking_lot::Mutex;

use super::{Console, build_policy_source, get_media_type};
use crate::embedded;
use crate::error::{Error, ErrorCode, Result};
use crate::host::Plugin;
use crate::limits::format_size;
use crate::serve::names::encode_path_segment;

const MAX_FILE: usize = 32 << 20;
/// Closes the ways out that a content security policy leaves: WebRTC, name look-ups and early connections.
const CONNECTION_ALLOWLIST: HeaderName = HeaderName::from_static("connection-allowlist");

/// A frame has no credentials, so each plugin's files are under a name that cannot be guessed.
#[derive(Default)]
pub(super) struct PanelTokens(Mutex<HashMap<String, String>>);

impl PanelTokens {
    /// Where a frame finds one of a plugin's panels.
    pub fn get_url(&self, plugin: &Plugin, id: &str) -> Result<String> {
        let panels = plugin.describe().panels;
        let panel = panels.iter().find(|panel| panel.id == id).ok_or_else(|| {
            let known = panels.iter().map(|panel| panel.id.as_str());
            Error::unknown(&format!("plugin \"{}\"", plugin.name()), "panel", id, known)
        })?;
        let names: Vec<&str> = panel.html_path.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
        open_file(plugin, &names.join("/"))?;

        let mut panel_tokens = self.0.lock();
        let issued = panel_tokens.iter().find(|(_, owner)| *owner == plugin.name()).map(|(token, _)| token.clone());
        let token = issued.unwrap_or_else(|| uuid::Uuid::new_v4().simple().to_string());
        panel_tokens.insert(token.clone(), plugin.name().to_owned());
        let names: Vec<String> = names.into_iter().map(encode_path_segment).collect();
        Ok(format!("/panels/{token}/{}", names.join("/")))
    }
}

pub(super) async fn get_file(
    State(console): State<Arc<Console>>,
    Path((token, file)): Path<(String, String)>,
    headers: HeaderMap,
) -> Response {
    let owner = console.panel_tokens.0.lock().get(&token).cloned();
    let Some(plugin) = owner.and_then(|owner| console.directory.host().plugin(&owner).ok()) else {
        return (StatusCode::NOT_FOUND, "there is no such panel; open it from the console").into_response();
    };
    let own = build_policy_source(&headers, &format!("/panels/{token}/"));
    let policy = format!(
        "sandbox allow-scripts allow-forms; default-src {own} data: blob:; \
         script-src {own} 'unsafe-inline' 'unsafe-eval' data: blob:; style-src {own} 'unsafe-inline' data:; \
         frame-src 'none'; object-src 'none'; form-action 'none'; frame-ancestors 'self'"
    );
    let headers = [
        (header::CONTENT_SECURITY_POLICY, policy.as_str()),
        (CONNECTION_ALLOWLIST, "(response-origin);webrtc=block"),
        // Modules and fonts are fetched with the frame's origin, which is none.
        (header::ACCESS_CONTROL_ALLOW_ORIGIN, "*"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::X_DNS_PREFETCH_CONTROL, "off"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    match tokio::task::spawn_blocking(move || read_file(&plugin, &file)).await {
        Ok(Ok((media_type, bytes))) => (headers, [(header::CONTENT_TYPE, media_type)], bytes).into_response(),
        Ok(Err(error)) => (StatusCode::NOT_FOUND, headers, error.to_string()).into_response(),
        Err(_) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
    }
}

/// A page of our own, which tells the console whether the browser knows [`CONNECTION_ALLOWLIST`].
pub(super) async fn get_probe() -> Response {
    let headers =
        [(CONNECTION_ALLOWLIST, "()"), (header::ACCESS_CONTROL_ALLOW_ORIGIN, "*"), (header::CACHE_CONTROL, "no-store")];
    (headers, Html(embedded::get("ui/probe.html").unwrap_or_default())).into_response()
}

/// A file's media type and bytes. A page gets the bridge before its own scripts.
fn read_file(plugin: &Plugin, path: &str) -> Result<(&'static str, Vec<u8>)> {
    let (media_type, file) = open_file(plugin, path)?;
    let mut bytes = Vec::new();
    if media_type.starts_with("text/html") {
        let bridge = embedded::get("ui/bridge.ts").unwrap_or_default();
        bytes.extend(format!("<!doctype html><script>{bridge}\n</script>").into_bytes());
    }
    file.take(MAX_FILE as u64).read_to_end(&mut bytes).map_err(|cause| create_file_error(plugin, path, cause))?;
    Ok((media_type, bytes))
}

/// The kernel keeps the path inside the plugin's directory, whatever links the plugin makes meanwhile.
fn open_file(plugin: &Plugin, path: &str) -> Result<(&'static str, File)> {
    let refuse = |cause: &dyn std::fmt::Display| create_file_error(plugin, path, cause);
    let directory = plugin.describe().folder.ok_or_else(|| refuse(&"the plugin is a lone file, with no directory"))?;
    if path.split('/').any(|name| name.starts_with('.')) {
        return Err(refuse(&"it is hidden, or outside the plugin's directory"));
    }
    let media_type = get_media_type(path).ok_or_else(|| refuse(&"it is not a page, script, style, image or font"))?;
    let how = OpenHow::new().flags(OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC);
    let directory = File::open(directory).map_err(|cause| refuse(&cause))?;
    let file =
        File::from(openat2(&directory, path, how.resolve(ResolveFlag::RESOLVE_BENEATH)).map_err(
            |errno| match errno {
                nix::Error::EXDEV => refuse(&"it is outside the plugin's directory"),
                _ => refuse(&errno.desc()),
            },
        )?);
    match file.metadata() {
        Ok(metadata) if metadata.is_file() && metadata.len() <= MAX_FILE as u64 => Ok((media_type, file)),
        _ => Err(refuse(&format!("it is not a file of at most {}", format_size(MAX_FILE)))),
    }
}

fn create_file_error(plugin: &Plugin, path: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::NotFound, format!("cannot show {path} of plugin \"{}\": {cause}", plugin.name()))
}
