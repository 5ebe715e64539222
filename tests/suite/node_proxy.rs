//! Every HTTP client in a cell uses the operator's proxy and certificates. The proxy is a mock on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::json;

use crate::network::tls_server;
use crate::support::{Ran, Server, World, assert_contains, respond};

/// A proxy that takes every request to one loopback port, and records its head.
struct Proxy {
    url: String,
    heads: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    fn start(upstream_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { url: format!("http://user:key@{}", listener.local_addr().unwrap()), heads: Arc::default() };
        let heads = Arc::clone(&proxy.heads);
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let (mut reader, mut head) = (BufReader::new(client.try_clone().unwrap()), String::new());
                while !head.ends_with("\r\n\r\n") && reader.read_line(&mut head).is_ok_and(|length| length > 0) {}
                heads.lock().unwrap().push(head.to_lowercase());
                let mut upstream = TcpStream::connect(("127.0.0.1", upstream_port)).unwrap();
                let _ = match head.starts_with("CONNECT") {
                    true => client.write_all(b"HTTP/1.1 200 OK\r\n\r\n"),
                    false => upstream.write_all(head.as_bytes()),
                };
                let mut upstream_writer = upstream.try_clone().unwrap();
                std::thread::spawn(move || std::io::copy(&mut reader, &mut upstream_writer));
                let _ = std::io::copy(&mut upstream, &mut client);
                let _ = client.shutdown(Shutdown::Write);
            }
        });
        proxy
    }

    /// Runs `code` in a probe that has `grant`, with this proxy and with `NO_PROXY` set to `bypassed_hosts`.
    fn run_probe(&self, world: &World, code: &str, grant: &str, bypassed_hosts: &str) -> Ran {
        let probe = world.probe("p", json!({}));
        let mut command = world.command(&["call", &probe, "run", code, &format!("--allow-net={grant}")]);
        command.env("HTTP_PROXY", &self.url).env("HTTPS_PROXY", &self.url).env("NO_PROXY", bypassed_hosts);
        Ran::of(command.env_remove("ALL_PROXY").env_remove("all_proxy").env("SSL_CERT_DIR", world.path("authorities")))
    }

    fn take_heads(&self) -> String {
        std::mem::take(&mut *self.heads.lock().unwrap()).concat()
    }
}

/// Returns code that requests `url` with `node:http` or `node:https`, and `options`.
fn build_request_code(url: &str, options: &str) -> String {
    format!(
        "const client = await load(new URL('{url}').protocol.slice(0, -1));
        const response = await new Promise((resolve, reject) =>
            client.request('{url}', {options}, resolve).on('error', reject).end());
        return `${{(await response[Symbol.asyncIterator]().next()).value}}`"
    )
}

#[test]
fn tls_clients_use_a_tunnel_and_the_operators_authority() {
    let world = World::new();
    let port = tls_server(&world);
    world.write("authorities/ca.pem", world.read("ca.pem"));
    let (proxy, url) = (Proxy::start(port), format!("https://localhost:{port}"));
    let websocket = format!(
        "return await new Promise((resolve) => {{
            new WebSocket('wss://localhost:{port}').onerror = (event) => resolve(event.message) }})"
    );
    for (code, expected) in [
        (build_request_code(&url, "{}"), "secure"),
        (build_request_code(&url, "{ agent: new client.Agent({ keepAlive: true }) }"), "secure"),
        (websocket, ""),
    ] {
        assert_contains(proxy.run_probe(&world, &code, &url, "").ok().stdout, expected);
        let heads = proxy.take_heads();
        assert_contains(&heads, &format!("connect localhost:{port} "));
        assert_contains(&heads, "proxy-authorization: basic dxnlcjprzxk=");
    }
}

#[test]
fn plain_requests_name_only_the_granted_host() {
    let (world, server) = (World::new(), Server::start(|_| respond(200, &[], "plain")));
    let (proxy, url) = (Proxy::start(server.port), server.url(""));
    for options in ["{ path: '/a?b' }", "{ path: 'http://other.invalid/a?b' }"] {
        assert_eq!(proxy.run_probe(&world, &build_request_code(&url, options), &url, "").ok().stdout, "plain\n");
        assert_contains(proxy.take_heads(), &format!("get {url}/a?b "));
    }
    proxy.run_probe(&world, &build_request_code(&url, "{ method: 'TRACE' }"), &url, "").ok();
    assert!(proxy.take_heads().starts_with("connect "));
    let ungranted = Server::start(|_| Vec::new());
    proxy.run_probe(&world, &build_request_code(&ungranted.url(""), "{}"), &url, "").fails(1, "may not");
    assert_eq!(proxy.take_heads(), "");
}

#[test]
fn bypassed_hosts_and_other_protocols_connect_directly() {
    let (world, server) = (World::new(), Server::start(|_| respond(200, &[], "plain")));
    let (proxy, url) = (Proxy::start(server.port), server.url(""));
    proxy.run_probe(&world, &build_request_code(&url, "{}"), &url, "127.0.0.1").ok();
    let socket = format!(
        "const socket = (await load('node:net')).connect({}, '127.0.0.1');
        await (await load('node:events')).once(socket, 'connect')",
        server.port
    );
    proxy.run_probe(&world, &socket, &url, "").ok();
    assert_eq!(proxy.take_heads(), "");
}
