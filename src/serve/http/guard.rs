//! Who may reach the server. Every request passes here first.
//!
//! - `Host` must be a name that an attacker's DNS cannot resolve.
//! - A browser's request must come from this server's own pages or from an allowed origin. A
//!   sandboxed frame's origin is `null`, which is never allowed.
//! - Where there is a token, a request brings it as a bearer. A browser opens `/?token=…` once and
//!   gets a cookie that stands for it, so the console's own requests need nothing.
//!
//! A sandboxed frame has neither an origin nor that cookie, so reading below [`PANEL_FILES`] is subject
//! to the first rule alone. Whatever is served there needs an unguessable path of its own.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use sha2::{Digest, Sha256};
use url::Url;

use super::Options;
use super::response::HttpError;
use crate::error::{Error, ErrorCode, Result};

/// Where the files of plugins' panels are.
const PANEL_FILES: &str = "/panels/";

pub(super) struct Guard {
    is_public: bool,
    hosts: Vec<String>,
    origins: Vec<String>,
    max_body: usize,
    secrets: Option<Secrets>,
}

struct Secrets {
    token: String,
    /// `name=value`. Browsers send it to every port of a host, so it is not the token itself, and
    /// its name is this run's own.
    cookie: String,
}

impl Guard {
    pub fn new(options: &Options) -> Result<Self> {
        let invalid = |message: String| Error::new(ErrorCode::InvalidInput, message);
        let is_public = !options.address.ip().is_loopback();
        match &options.token {
            None if is_public => {
                let error = invalid(format!("{} is not a loopback address, so it needs a token", options.address.ip()));
                return Err(error.with_help("set PLUGCELL_TOKEN, or pass --token"));
            }
            Some(token) if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) => {
                return Err(invalid("the token must be one or more ASCII characters, with no spaces".to_owned()));
            }
            _ => {}
        }
        let origins = options.origins.iter().map(|text| {
            let origin = Url::parse(text).ok().map(|url| url.origin()).filter(url::Origin::is_tuple);
            let origin = origin.map(|origin| origin.ascii_serialization());
            origin.ok_or_else(|| invalid(format!("\"{text}\" is not an origin such as https://app.example.com")))
        });
        let hosts = options.hosts.iter().map(|text| {
            let host = text.parse::<Authority>().map(|authority| authority.host().to_ascii_lowercase());
            host.map_err(|_| invalid(format!("\"{text}\" is not a host name such as tools.example.com")))
        });
        let random = || uuid::Uuid::new_v4().simple().to_string();
        let secrets = |token| Secrets { token, cookie: format!("plugcell-{:.8}={}", random(), random()) };
        Ok(Self {
            is_public,
            hosts: hosts.collect::<Result<_>>()?,
            origins: origins.collect::<Result<_>>()?,
            max_body: options.max_body,
            secrets: options.token.clone().map(secrets),
        })
    }

    fn check_host(&self, headers: &HeaderMap) -> Result<Authority, HttpError> {
        let given = get_header(headers, "host").unwrap_or_default();
        let is_allowed = |authority: &Authority| {
            let host = authority.host();
            is_loopback(host)
                || self.is_public && parse_ip_address(host).is_some()
                || self.hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(host))
        };
        given.parse().ok().filter(is_allowed).ok_or_else(|| {
            HttpError::new(StatusCode::FORBIDDEN, format!("the Host \"{given}\" is not allowed; see --allow-host"))
        })
    }

    fn check_origin(&self, request: &Request, host: &Authority) -> Result<(), HttpError> {
        let headers = request.headers();
        let source = match get_header(headers, "origin") {
            Some(origin) if is_same_server(origin, host) || self.is_allowed_origin(origin) => return Ok(()),
            Some(origin) => format!("the Origin \"{origin}\""),
            // Images, scripts and frames are fetched with no Origin.
            None if matches!(get_header(headers, "sec-fetch-site"), None | Some("same-origin" | "none")) => {
                return Ok(());
            }
            None if is_console_request(request) && get_header(headers, "sec-fetch-dest") == Some("document") => {
                return Ok(());
            }
            None => "a request from another site".to_owned(),
        };
        Err(HttpError::new(StatusCode::FORBIDDEN, format!("{source} is not allowed; see --allow-origin")))
    }

    fn is_allowed_origin(&self, origin: &str) -> bool {
        self.origins.iter().any(|allowed| allowed == origin)
    }

    fn check_token(&self, request: &Request) -> Result<(), HttpError> {
        let Some(Secrets { token, cookie }) = &self.secrets else { return Ok(()) };
        let headers = request.headers();
        let bearer = get_header(headers, "authorization").and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let mut cookies = get_header(headers, "cookie").into_iter().flat_map(|all| all.split(';'));
        let is_known = bearer.is_some_and(|(_, given)| matches_secret(given.trim(), token))
            || cookies.any(|given| matches_secret(given.trim(), cookie))
            // A browser's WebSocket can set no header.
            || headers.contains_key(header::UPGRADE) && has_query_token(request, token);
        let message = "the token is missing or wrong: send `Authorization: Bearer TOKEN`, or open /?token=TOKEN";
        if is_known { Ok(()) } else { Err(HttpError::new(StatusCode::UNAUTHORIZED, message)) }
    }

    /// Exchanges the token in the console's address for a cookie, and takes it out of the address bar.
    fn sign_in(&self, request: &Request) -> Option<Response> {
        let secrets = self.secrets.as_ref()?;
        (is_console_request(request) && has_query_token(request, &secrets.token)).then(|| {
            let cookie = format!("{}; Path=/; HttpOnly; SameSite=Lax", secrets.cookie);
            ([(header::SET_COOKIE, cookie)], Redirect::to("/")).into_response()
        })
    }

    /// Gives the response to a request that goes no further.
    fn authorize_request(&self, request: &Request) -> Result<Option<Response>, HttpError> {
        let host = self.check_host(request.headers())?;
        if request.method() == Method::GET && request.uri().path().starts_with(PANEL_FILES) && !is_upgrade(request) {
            return Ok(None);
        }
        self.check_origin(request, &host)?;
        if let Some(response) = answer_preflight(request).or_else(|| self.sign_in(request)) {
            return Ok(Some(response));
        }
        self.check_token(request)?;
        match get_header(request.headers(), "content-length").and_then(|length| length.parse::<usize>().ok()) {
            Some(length) if length > self.max_body => Err(HttpError::body_too_large(self.max_body)),
            _ => Ok(None),
        }
    }
}

pub(super) async fn check_request(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let origin = request.headers().get(header::ORIGIN);
    let allowed_origin =
        origin.filter(|origin| origin.to_str().is_ok_and(|origin| guard.is_allowed_origin(origin))).cloned();
    let mut response = match guard.authorize_request(&request) {
        Ok(None) => next.run(request).await,
        Ok(Some(response)) => response,
        Err(error) => error.into_response(),
    };
    let is_unauthorized = response.status() == StatusCode::UNAUTHORIZED;
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if is_unauthorized {
        headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    if let Some(origin) = allowed_origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("mcp-session-id, retry-after"));
        headers.append(header::VARY, HeaderValue::from_static("origin"));
    }
    response
}

/// A browser asks this before another origin's request, and without the token.
fn answer_preflight(request: &Request) -> Option<Response> {
    let method = get_header(request.headers(), "access-control-request-method")
        .filter(|_| request.method() == Method::OPTIONS)?;
    let names = get_header(request.headers(), "access-control-request-headers").unwrap_or_default();
    let allowed = [(header::ACCESS_CONTROL_ALLOW_METHODS, method), (header::ACCESS_CONTROL_ALLOW_HEADERS, names)];
    Some((StatusCode::NO_CONTENT, allowed).into_response())
}

/// A header that is there but is not text reads as empty, and so matches nothing.
fn get_header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

pub(super) fn is_upgrade(request: &Request) -> bool {
    get_header(request.headers(), "upgrade").is_some_and(|protocol| protocol.eq_ignore_ascii_case("websocket"))
}

fn is_console_request(request: &Request) -> bool {
    request.method() == Method::GET && request.uri().path() == "/" && !is_upgrade(request)
}

fn parse_ip_address(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || parse_ip_address(host).is_some_and(|address| address.is_loopback())
}

/// The scheme may differ behind a proxy, and loopback has several names.
fn is_same_server(origin: &str, host: &Authority) -> bool {
    let authority = origin.strip_prefix("http://").or_else(|| origin.strip_prefix("https://"));
    authority.and_then(|authority| authority.parse::<Authority>().ok()).is_some_and(|origin| {
        origin == *host
            || is_loopback(origin.host()) && is_loopback(host.host()) && origin.port_u16() == host.port_u16()
    })
}

/// Compares digests, so that the time taken says nothing of the secret.
fn matches_secret(given: &str, secret: &str) -> bool {
    Sha256::digest(given) == Sha256::digest(secret)
}

/// A token has no spaces, so one in the query was a `+`.
fn has_query_token(request: &Request, token: &str) -> bool {
    let mut pairs = url::form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
    pairs.any(|(key, given)| key == "token" && matches_secret(&given.replace(' ', "+"), token))
}
