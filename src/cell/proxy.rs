//! Takes the sockets of `node:http` and of the clients built on `node:net` through the operator's proxy.
//!
//! JavaScript gets one end of a socket pair, which acts as a connection to the destination. It never has the
//! proxy's address or credentials, and cannot ask the proxy for another host.

use std::cell::RefCell;
use std::error::Error;
use std::io;
use std::net::IpAddr;
use std::os::fd::IntoRawFd;

use deno_core::OpState;
use deno_core::unsync::spawn;
use deno_error::JsErrorBox;
use deno_runtime::deno_fetch::Client;
use deno_runtime::deno_permissions::PermissionsContainer;
use deno_runtime::deno_tls::SocketUse;
use hyper::body::{Body, Incoming};
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION, UPGRADE};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, Uri, upgrade};
use hyper_util::client::legacy::connect::Connection;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use plugcell_runtime_snapshot::Destination;
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional};
use tokio::net::UnixStream;
use url::Host;

use super::{CELL, net};

type BoxError = Box<dyn Error + Send + Sync>;

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

/// How to reach one destination.
pub(super) struct Route {
    /// The value of the proxy variable that applies.
    proxy: String,
    authorization: Option<HeaderValue>,
    host: Host,
    port: u16,
}

fn is_loopback(host: &Host) -> bool {
    match host {
        Host::Domain(name) => name == "localhost" || name.ends_with(".localhost"),
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.is_loopback(),
    }
}

/// Returns the route that the proxy `variables` give to `destination`, or `None` for a direct connection.
pub(super) fn find_route(variables: &[(String, String)], destination: &Destination) -> Option<Route> {
    let get_variable = |name: &str| variables.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str());
    let scheme_variable = if destination.is_secure { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    // The same precedence as in `fetch`.
    let proxy = get_variable("ALL_PROXY").or_else(|| get_variable(scheme_variable))?;
    let host = destination.host.parse().map(Host::Ipv6).or_else(|_| Host::parse(&destination.host)).ok()?;
    let matcher = Matcher::builder().all(proxy).no(get_variable("NO_PROXY").unwrap_or_default()).build_lossy();
    let intercept = matcher.intercept(&format!("http://{host}:{}", destination.port).parse().ok()?)?;
    let proxy_host = Host::parse(intercept.uri().host()?).ok()?;
    let is_proxy_itself = proxy_host == host && intercept.uri().port_u16() == Some(destination.port);
    // A proxy on another machine cannot reach this one's loopback.
    let is_unreachable = is_loopback(&host) && !is_loopback(&proxy_host);
    let authorization = intercept.basic_auth().cloned();
    (!is_proxy_itself && !is_unreachable).then(|| Route {
        proxy: proxy.to_owned(),
        authorization,
        host,
        port: destination.port,
    })
}

/// An isolate's clients for reaching the proxy, by `Destination::is_secure`.
#[derive(Default)]
struct ProxyClients([Option<Client>; 2]);

/// A connection to the proxy.
struct ProxyConnection {
    stream: Box<dyn Stream>,
    /// False for SOCKS, where `stream` leads to the destination already.
    is_http_proxy: bool,
}

/// Connects to one destination that the grants allow.
pub(super) struct Connector {
    client: Client,
    authority: String,
    authorization: Option<HeaderValue>,
    is_secure: bool,
}

impl Connector {
    /// Fails with Deno's denial unless the isolate of `state` may open a socket to `destination`.
    pub fn new(state: &mut OpState, destination: &Destination) -> Result<Self, JsErrorBox> {
        let route = CELL.get().and_then(|cell| find_route(&cell.spec.proxy, destination));
        let Route { proxy, authorization, host, port } =
            route.ok_or_else(|| JsErrorBox::generic(format!("no proxy applies to {}", destination.host)))?;
        let permissions = state.borrow_mut::<PermissionsContainer>();
        permissions.check_net(&(host.to_string(), Some(port)), "node:net.connect()").map_err(JsErrorBox::from_err)?;
        // The client's resolver checks the addresses of a name.
        if let Ok(address) = host.to_string().trim_matches(['[', ']']).parse::<IpAddr>() {
            permissions.check_net_resolved(&address, port, "node:net.connect()").map_err(JsErrorBox::from_err)?;
        }

        let mut clients = state.try_take::<ProxyClients>().unwrap_or_default();
        let cached_client = &mut clients.0[usize::from(destination.is_secure)];
        let client = match cached_client.clone() {
            Some(client) => client,
            // For an `http:` URI the client returns the connection to the proxy, and starts no TLS of its own.
            None => cached_client.insert(net::create_client(state, &[("HTTP_PROXY".to_owned(), proxy)])?).clone(),
        };
        state.put(clients);
        Ok(Self { client, authority: format!("{host}:{port}"), authorization, is_secure: destination.is_secure })
    }

    /// Returns the descriptor of a socket that leads to the destination.
    pub async fn open_socket(self) -> Result<i32, JsErrorBox> {
        let authority = self.authority.clone();
        self.start_relay().await.map_err(|cause| {
            let causes = std::iter::successors(Some(&*cause as &dyn Error), |&error| error.source());
            let causes: Vec<String> = causes.map(ToString::to_string).collect();
            JsErrorBox::generic(format!("cannot connect to {authority} through the proxy: {}", causes.join(": ")))
        })
    }

    async fn start_relay(self) -> Result<i32, BoxError> {
        let connection = self.connect_to_proxy().await?;
        let (mut relay_end, client_end) = UnixStream::pair()?;
        // Many proxies allow `CONNECT` only for TLS, so plain requests are forwarded one by one.
        if connection.is_http_proxy && !self.is_secure {
            spawn(async move { self.serve_requests(relay_end, connection).await });
        } else {
            let mut tunnel = self.open_tunnel(connection).await?;
            spawn(async move { copy_bidirectional(&mut relay_end, &mut tunnel).await });
        }
        Ok(client_end.into_std()?.into_raw_fd())
    }

    async fn connect_to_proxy(&self) -> Result<ProxyConnection, BoxError> {
        let uri: Uri = format!("http://{}", self.authority).parse()?;
        let stream = self.client.connect(uri, SocketUse::Http1Only).await?;
        Ok(ProxyConnection { is_http_proxy: stream.connected().is_proxied(), stream: Box::new(stream) })
    }

    fn add_authorization<B>(&self, request: &mut Request<B>) {
        if let Some(authorization) = &self.authorization {
            request.headers_mut().insert(PROXY_AUTHORIZATION, authorization.clone());
        }
    }

    async fn open_tunnel(&self, connection: ProxyConnection) -> Result<Box<dyn Stream>, BoxError> {
        if !connection.is_http_proxy {
            return Ok(connection.stream);
        }
        let authority = self.authority.as_str();
        let mut request = Request::connect(authority).header(HOST, authority).body(String::new())?;
        self.add_authorization(&mut request);
        let response = send_request(connection.stream, request).await?;
        if !response.status().is_success() {
            return Err(io::Error::other(format!("CONNECT failed with status {}", response.status())).into());
        }
        Ok(Box::new(TokioIo::new(upgrade::on(response).await?)))
    }

    /// Forwards the requests on `socket` until it closes. The first one uses `connection`.
    async fn serve_requests(&self, socket: UnixStream, connection: ProxyConnection) -> hyper::Result<()> {
        let unused_connection = RefCell::new(Some(connection));
        let service = service_fn(|request| self.forward_request(unused_connection.take(), request));
        let mut builder = hyper::server::conn::http1::Builder::new();
        builder.preserve_header_case(true).auto_date_header(false).half_close(true);
        builder.serve_connection(TokioIo::new(socket), service).with_upgrades().await
    }

    async fn forward_request(
        &self,
        connection: Option<ProxyConnection>,
        mut request: Request<Incoming>,
    ) -> Result<Response<Incoming>, BoxError> {
        let connection = match connection {
            Some(connection) => connection,
            None => self.connect_to_proxy().await?,
        };
        // A proxy may answer `TRACE` itself, with an echo of its credentials.
        if ![Method::CONNECT, Method::TRACE].contains(request.method()) && !request.headers().contains_key(UPGRADE) {
            // Only the path is the client's, so that the request cannot name another host.
            let path = request.uri().path_and_query().map(|path| path.as_str()).filter(|path| path.starts_with('/'));
            let authority = self.authority.strip_suffix(":80").unwrap_or(&self.authority);
            let uri: Uri = format!("http://{authority}{}", path.unwrap_or("/")).parse()?;
            *request.uri_mut() = uri;
            request.headers_mut().insert(HOST, authority.parse()?);
            self.add_authorization(&mut request);
            return Ok(send_request(connection.stream, request).await?);
        }
        let client_upgrade = upgrade::on(&mut request);
        let mut response = send_request(self.open_tunnel(connection).await?, request).await?;
        let server_upgrade = upgrade::on(&mut response);
        spawn(async move {
            if let Ok((client, server)) = tokio::try_join!(client_upgrade, server_upgrade) {
                let _ = copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await;
            }
        });
        Ok(response)
    }
}

/// Sends `request` as the only one on `stream`.
async fn send_request<B>(stream: Box<dyn Stream>, request: Request<B>) -> hyper::Result<Response<Incoming>>
where
    B: Body + Unpin + 'static,
    B::Data: Send,
    B::Error: Into<BoxError>,
{
    let mut builder = hyper::client::conn::http1::Builder::new();
    builder.preserve_header_case(true).title_case_headers(true);
    let (mut sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
    spawn(connection.with_upgrades());
    sender.send_request(request).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_follows_the_scheme_and_the_exclusions() {
        let variables = [("HTTPS_PROXY", "http://user:key@proxy.test:3128"), ("NO_PROXY", ".inner.test")];
        let variables = variables.map(|(name, value)| (name.to_owned(), value.to_owned()));
        for (host, port, is_secure, expected) in [
            ("api.test", 443, true, true),
            ("2001:db8::1", 443, true, true),
            ("api.test", 80, false, false),
            ("api.inner.test", 443, true, false),
            ("localhost", 443, true, false),
            ("proxy.test", 3128, true, false),
        ] {
            let route = find_route(&variables, &Destination { host: host.to_owned(), port, is_secure });
            assert_eq!(route.is_some_and(|route| route.authorization.is_some()), expected, "{host}:{port}");
        }
    }
}
