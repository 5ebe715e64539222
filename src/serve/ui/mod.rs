//! The web console: the page at `/`, its files and its API under `/console/`, and plugins' panels
//! under `/panels/`. The page itself is in `js/ui/`.

mod activity;
mod api;
mod panels;

use std::sync::Arc;

use axum::Router;
use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};

use self::activity::Activity;
use self::panels::PanelTokens;
use crate::embedded;
use crate::serve::Directory;
use crate::serve::budget::ByteBudget;

struct Console {
    directory: Directory,
    activity: Arc<Activity>,
    panel_tokens: PanelTokens,
    /// The output that the server's clients have not read yet.
    unsent: Arc<ByteBudget>,
}

/// The console's routes. It starts to collect the host's events at once.
pub(super) fn build_router(directory: Directory, unsent: Arc<ByteBudget>) -> Router {
    let activity = Activity::record(directory.host().events());
    let console = Console { directory, activity, panel_tokens: PanelTokens::default(), unsent };
    Router::new()
        .route("/", get(get_page))
        .route("/console/assets/{*file}", get(get_asset))
        .route("/console/api/{method}", post(api::handle_request))
        .route("/panels/probe", get(panels::get_probe))
        .route("/panels/{token}/{*file}", get(panels::get_file))
        .with_state(Arc::new(console))
}

/// The page runs only its own scripts, cannot make markup of text, and loads nothing from
/// elsewhere. Its `frame-src` also keeps a panel from navigating away with what it knows.
async fn get_page(headers: HeaderMap) -> Response {
    let policy = format!(
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; \
         frame-src {}; frame-ancestors 'none'; base-uri 'none'; form-action 'none'; \
         require-trusted-types-for 'script'",
        build_policy_source(&headers, "/panels/"),
    );
    let headers = [(header::CONTENT_SECURITY_POLICY, policy.as_str()), (header::REFERRER_POLICY, "same-origin")];
    (headers, Html(embedded::get("ui/index.html").unwrap_or_default())).into_response()
}

async fn get_asset(Path(file): Path<String>) -> Response {
    let media_type = match file.rsplit_once('.') {
        Some((_, "ts")) => get_media_type("compiled.js"),
        // The page is served only with its policy.
        Some((_, "html")) => None,
        _ => get_media_type(&file),
    };
    match media_type.zip(embedded::get(&format!("ui/{file}"))) {
        Some((media_type, text)) => {
            ([(header::CONTENT_TYPE, media_type), (header::CACHE_CONTROL, "no-cache")], text).into_response()
        }
        None => (StatusCode::NOT_FOUND, "the console has no such file").into_response(),
    }
}

/// A directory of this server, as a content security policy names it. Policies cannot spell an IPv6
/// address, so there it is the whole server, whose guard refuses a panel everything but its files.
fn build_policy_source(headers: &HeaderMap, directory: &str) -> String {
    let is_plain = |host: &&str| host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-:".contains(&byte));
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).filter(is_plain);
    host.map_or_else(|| "'self'".to_owned(), |host| format!("{host}{directory}"))
}

/// Only files of the kinds that a page uses are served.
fn get_media_type(file: &str) -> Option<&'static str> {
    Some(match file.rsplit_once('.')?.1.to_ascii_lowercase().as_str() {
        "html" | "htm" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "js" | "mjs" => "text/javascript; charset=utf-8",
        "json" => "application/json",
        "wasm" => "application/wasm",
        "svg" => "image/svg+xml",
        "png" => "image/png",
        "jpg" | "jpeg" => "image/jpeg",
        "gif" => "image/gif",
        "webp" => "image/webp",
        "ico" => "image/x-icon",
        "woff" => "font/woff",
        "woff2" => "font/woff2",
        "ttf" => "font/ttf",
        _ => return None,
    })
}
