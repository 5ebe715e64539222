//! Downloads that go only where they may: checked at each redirect, and again after DNS.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderName, LOCATION, RETRY_AFTER};
use reqwest::{Client, Response, StatusCode};
use url::Url;

use super::Importer;
use crate::error::{Error, ErrorCode, Result};
use crate::grants::net::is_private;
use crate::grants::{Hosts, NetScope, Permission, denial};
use crate::limits::format_size;
use crate::net::{ClientSettings, build_http_client};

const MAX_REDIRECTS: usize = 10;
const MAX_SIZE: usize = 256 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(30);
pub(crate) const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(600);
/// As npm's `fetch-retries`.
pub(super) const DEFAULT_RETRY_COUNT: u32 = 2;
/// Each further delay is four times as long.
const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

/// Where a download may go. By default, to any public address.
#[derive(Clone, Copy, Default)]
pub(crate) struct DownloadScope<'a> {
    /// The plugin that imports it, whose grants apply.
    pub importer: Option<Importer<'a>>,
    /// A server that the operator chose, which may therefore be private.
    pub trusted: Option<&'a Url>,
}

impl DownloadScope<'_> {
    /// Fails if `url` is out of scope. Returns whether its host may have a private address.
    fn check_url(&self, url: &Url) -> Result<bool> {
        let scope = NetScope::of_url(url).filter(|_| matches!(url.scheme(), "http" | "https"));
        let scope =
            scope.ok_or_else(|| Error::new(ErrorCode::InvalidInput, "only http and https can be downloaded"))?;
        let is_upgrade = |server: &Url| url.scheme() == "https" && url.port().is_none() && url.host() == server.host();
        let trusted = self.trusted.is_some_and(|server| server.origin() == url.origin() || is_upgrade(server));
        let Some(Importer { name, grants, running, on_denial, .. }) = self.importer else {
            return if scope.is_private() && !trusted {
                Err(create_private_address_error(&scope.hosts))
            } else {
                Ok(trusted)
            };
        };
        let access = Permission::Net(Some(scope.clone()));
        // An unscoped denial takes the network from the plugin's code, and leaves it its imports.
        let is_denied = grants.deny.iter().any(|rule| *rule != Permission::Net(None) && rule.covers(&access));
        let granted = grants.allows(&access);
        if is_denied || !granted && (running || scope.is_private() && !trusted) {
            on_denial(access.clone());
            return Err(denial(name, &access));
        }
        let is_named = matches!(&scope.hosts, Hosts::Name(name) if grants.trusted_names.contains(name));
        Ok(trusted || scope.is_private() || granted && is_named)
    }
}

fn create_private_address_error(host: &dyn std::fmt::Display) -> Error {
    Error::new(ErrorCode::PermissionDenied, format!("{host} is a private address that the operator has not named"))
}

/// Looks names up, and refuses those with a private address, except the proxies' own.
struct PublicResolver {
    proxies: Vec<String>,
}

async fn look_up_public(name: &str) -> Result<Vec<SocketAddr>> {
    let found = tokio::net::lookup_host((name, 0)).await.map_err(|cause| Error::new(ErrorCode::Unavailable, cause))?;
    let public: Vec<SocketAddr> = found.filter(|address| !is_private(address.ip())).collect();
    if public.is_empty() {
        Err(create_private_address_error(&name).with_help(format!("pass --allow-net={name}")))
    } else {
        Ok(public)
    }
}

impl Resolve for PublicResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let is_proxy = self.proxies.iter().any(|proxy| proxy == name.as_str());
        Box::pin(async move {
            let addresses = match is_proxy {
                true => tokio::net::lookup_host((name.as_str(), 0)).await?.collect(),
                false => look_up_public(name.as_str()).await?,
            };
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

fn build_client(settings: &ClientSettings, may_be_private: bool) -> Result<Client> {
    let (proxy, certificates) = (settings.create_proxy()?, settings.parse_certificates()?);
    let client = build_http_client(|builder| {
        let mut builder = builder.read_timeout(READ_TIMEOUT).timeout(DOWNLOAD_TIMEOUT);
        builder = builder.redirect(reqwest::redirect::Policy::none());
        if let Some(proxy) = &proxy {
            builder = builder.proxy(proxy.clone());
        }
        builder = builder.tls_certs_merge(certificates.clone());
        if may_be_private {
            builder
        } else {
            builder.dns_resolver(PublicResolver { proxies: settings.list_proxy_hosts() })
        }
    });
    client.map_err(create_unavailable_error)
}

#[derive(Clone, Copy)]
pub(super) struct RequestOptions<'a> {
    pub accept: &'a str,
    /// Goes to the first origin alone.
    pub authorization: Option<&'a str>,
    pub client_settings: &'a ClientSettings,
    /// How many times a transient failure is retried.
    pub retry_count: u32,
}

/// The failure of one attempt at a download.
struct AttemptFailure {
    error: Error,
    /// The least delay before the next attempt, if the failure is transient.
    retry_after: Option<Duration>,
}

impl From<Error> for AttemptFailure {
    fn from(error: Error) -> Self {
        Self { error, retry_after: None }
    }
}

pub(crate) struct Download {
    /// Where it was found, after redirects.
    pub url: Url,
    pub content_type: Option<String>,
    pub bytes: Vec<u8>,
}

/// Called for each chunk of a download with its URL, the additional bytes to expect, and the bytes received.
pub(crate) type ProgressCallback = Box<dyn Fn(&Url, u64, u64) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Http {
    /// By their settings and by whether they may reach a private address. They share no connection.
    clients: Mutex<HashMap<(ClientSettings, bool), Client>>,
    pub watcher: OnceLock<ProgressCallback>,
}

impl Http {
    pub async fn get(&self, url: &Url, scope: DownloadScope<'_>) -> Result<Download> {
        let client_settings = &ClientSettings::default();
        let options =
            RequestOptions { accept: "*/*", authorization: None, client_settings, retry_count: DEFAULT_RETRY_COUNT };
        self.get_with(url, scope, options).await
    }

    /// A missing file is `NotFound`.
    pub(super) async fn get_with(
        &self,
        url: &Url,
        scope: DownloadScope<'_>,
        options: RequestOptions<'_>,
    ) -> Result<Download> {
        let (mut retries_left, mut delay) = (options.retry_count, INITIAL_RETRY_DELAY);
        loop {
            let AttemptFailure { error, retry_after } = match self.attempt_download(url, scope, options).await {
                Ok(download) => return Ok(download),
                Err(failure) => failure,
            };
            match retry_after.filter(|least| retries_left > 0 && *least <= MAX_RETRY_DELAY) {
                Some(least) => tokio::time::sleep(delay.max(least)).await,
                None if error.code == ErrorCode::PermissionDenied => return Err(error),
                None => return Err(error.context(format!("cannot download {}", format_url(url)))),
            }
            (retries_left, delay) = (retries_left - 1, MAX_RETRY_DELAY.min(delay * 4));
        }
    }

    async fn attempt_download(
        &self,
        url: &Url,
        scope: DownloadScope<'_>,
        options: RequestOptions<'_>,
    ) -> Result<Download, AttemptFailure> {
        let mut next = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let client = self.get_client(&next, scope, options.client_settings).await?;
            let mut request = client.get(next.clone()).header(ACCEPT, options.accept);
            if let Some(credentials) = options.authorization.filter(|_| next.origin() == url.origin()) {
                request = request.header(AUTHORIZATION, credentials);
            }
            let response = request.send().await.map_err(convert_error)?;
            let Some(location) = get_header(&response, LOCATION).filter(|_| response.status().is_redirection()) else {
                return self.read_response(response).await;
            };
            let target =
                next.join(&location).map_err(|cause| create_unavailable_error(format!("a bad redirect: {cause}")))?;
            if next.scheme() == "https" && target.scheme() != "https" {
                return Err(
                    create_unavailable_error(format!("it redirects from https to {}", format_url(&target))).into()
                );
            }
            next = target;
        }
        Err(create_unavailable_error(format!("it redirects more than {MAX_REDIRECTS} times")).into())
    }

    async fn get_client(&self, url: &Url, scope: DownloadScope<'_>, settings: &ClientSettings) -> Result<Client> {
        let may_be_private = scope.check_url(url)?;
        // A proxy looks names up itself, and may know some that this machine does not.
        if let Some(name) = url.domain().filter(|_| !may_be_private && !settings.list_proxy_hosts().is_empty())
            && let Err(error) = look_up_public(name).await
            && error.code == ErrorCode::PermissionDenied
        {
            return Err(error);
        }
        let (key, mut clients) = ((settings.clone(), may_be_private), self.clients.lock());
        if let Some(client) = clients.get(&key) {
            return Ok(client.clone());
        }
        let client = build_client(settings, may_be_private)?;
        clients.insert(key, client.clone());
        Ok(client)
    }

    async fn read_response(&self, mut response: Response) -> Result<Download, AttemptFailure> {
        match response.status() {
            StatusCode::OK => {}
            status => {
                let missing = matches!(status, StatusCode::NOT_FOUND | StatusCode::GONE);
                let code = if missing { ErrorCode::NotFound } else { ErrorCode::Unavailable };
                let is_transient = status.is_server_error()
                    || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS);
                let seconds = get_header(&response, RETRY_AFTER).and_then(|seconds| seconds.parse().ok());
                let retry_after = is_transient.then(|| Duration::from_secs(seconds.unwrap_or(0)));
                return Err(AttemptFailure {
                    error: Error::new(code, format!("the server answered {status}")),
                    retry_after,
                });
            }
        }
        let (url, content_type, length) =
            (response.url().clone(), get_header(&response, CONTENT_TYPE), response.content_length());
        let report =
            |expected, received| self.watcher.get().into_iter().for_each(|watcher| watcher(&url, expected, received));
        report(length.unwrap_or(0), 0);
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(convert_error)? {
            if bytes.len() + chunk.len() > MAX_SIZE {
                return Err(Error::new(
                    ErrorCode::LimitExceeded,
                    format!("it is larger than {}", format_size(MAX_SIZE)),
                )
                .into());
            }
            bytes.extend_from_slice(&chunk);
            report(if length.is_some() { 0 } else { chunk.len() as u64 }, chunk.len() as u64);
        }
        Ok(Download { url, content_type, bytes })
    }
}

fn get_header(response: &Response, name: HeaderName) -> Option<String> {
    response.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
}

fn create_unavailable_error(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Unavailable, cause)
}

/// Keeps the innermost cause, which is the most specific and may be the denial of `PublicResolver`.
fn convert_error(error: reqwest::Error) -> AttemptFailure {
    let error = error.without_url();
    let mut cause: &(dyn std::error::Error + 'static) = &error;
    while let Some(inner) = cause.source() {
        cause = inner;
    }
    // Of the failures to connect, an unknown name and an untrusted certificate are permanent.
    let is_interrupted = matches!(
        cause.downcast_ref::<io::Error>().map(io::Error::kind),
        Some(ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof)
    );
    let is_transient = is_interrupted || error.is_timeout() || !error.is_connect() && !error.is_builder();
    AttemptFailure {
        error: cause.downcast_ref::<Error>().cloned().unwrap_or_else(|| create_unavailable_error(cause)),
        retry_after: is_transient.then_some(Duration::ZERO),
    }
}

/// Returns `url` without its credentials, for messages.
pub(crate) fn format_url(url: &Url) -> Url {
    let mut url = url.clone();
    let _ = (url.set_username(""), url.set_password(None));
    url
}
