//! Network grants for every kind of connection, on loopback only.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use deno_runtime::deno_tls::{rustls, rustls_pemfile};
use plugcell::ErrorCode::PermissionDenied;
use plugcell::Plugin;
use serde_json::json;

use crate::support::{Ran, Server, World, assert_contains, eval, eval_fails, respond};

/// Each way to open a TCP connection to `host` and `port`.
const CONNECTIONS: [&str; 7] = [
    "ctx.sandbox.fetch(`http://${host}:${port}/`).then((r) => r.text())",
    "fetch(`http://${host}:${port}/`).then((r) => r.text())",
    "fetch(`http://${host}:${port}/`, { client: Deno.createHttpClient({}) }).then((r) => r.text())",
    "Deno.connect({ hostname: host, port }).then((c) => c.close())",
    "load('net').then((net) => new Promise((ok, no) => net.connect(port, host, function () { this.destroy(); ok() }).on('error', no)))",
    "load('http').then((http) => new Promise((ok, no) => http.get({ host, port, agent: false }, (r) => ok(r.statusCode)).on('error', no)))",
    "new Promise((ok, no) => { new WebSocket(`ws://${host}:${port}/`).onerror = (e) => /200/.test(e.message) ? ok() : no(e.error ?? e) })",
];

fn to(host: &str, port: u16, expression: &str) -> String {
    format!("const [host, port] = ['{host}', {port}]; return await {expression}")
}

fn server() -> Server {
    Server::start(|request| match request.path.split_once("?to=") {
        Some((_, target)) => respond(302, &[("location", target)], ""),
        None => respond(200, &[], &request.path),
    })
}

/// A port that counts its connections, and must get none.
fn tripwire() -> (u16, Arc<AtomicUsize>) {
    let (listener, count) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<AtomicUsize>::default());
    let (port, counter) = (listener.local_addr().unwrap().port(), Arc::clone(&count));
    std::thread::spawn(move || listener.incoming().for_each(|_| _ = counter.fetch_add(1, Ordering::SeqCst)));
    (port, count)
}

async fn probe(world: &World, network: &[&str]) -> Plugin {
    world.host().await.load(world.probe("p", json!({ "network": network }))).accept_all().await.unwrap()
}

#[tokio::test]
async fn a_named_address_is_reached_in_every_way_and_its_other_ports_in_none() {
    let (world, server, (other, tripped)) = (World::new(), server(), tripwire());
    let named = format!("fetch:http://localhost:{}", server.port);
    for network in [vec![&*named], vec![&*named, "fetch"]] {
        let probe = probe(&world, &network).await;
        for connection in CONNECTIONS {
            for host in ["127.0.0.1", "localhost"] {
                eval(&probe, &to(host, server.port, connection)).await;
                probe.call("run", to(host, other, connection)).await.unwrap_err();
            }
        }
    }
    assert_eq!(tripped.load(Ordering::SeqCst), 0);
}

#[tokio::test]
async fn no_grant_and_an_unscoped_one_do_not_reach_loopback_by_any_spelling() {
    let (world, (port, tripped)) = (World::new(), tripwire());
    for network in [&[][..], &["fetch"]] {
        let probe = probe(&world, network).await;
        for host in ["127.0.0.1", "localhost", "127.1", "2130706433", "[::ffff:127.0.0.1]"] {
            for connection in CONNECTIONS {
                probe.call("run", to(host, port, connection)).await.unwrap_err();
            }
        }
        eval_fails(&probe, "Deno.listen({ hostname: '127.0.0.1', port: 0 })", PermissionDenied).await;
    }
    assert_eq!(tripped.load(Ordering::SeqCst), 0);
    assert_contains(world.logs(), &format!("--allow-net=http://127.0.0.1:{port}"));
}

#[tokio::test]
async fn a_path_prefix_holds_by_segment_at_each_redirect_and_gives_no_socket() {
    let (world, server, elsewhere) = (World::new(), server(), server());
    let probe = probe(&world, &[&format!("fetch:{}", server.url("/v1"))]).await;
    let get = |path: &str| format!("return await (await fetch('{}')).text()", server.url(path));
    assert_eq!(eval(&probe, &get("/v1/a?to=/v1/b")).await, "/v1/b");
    for path in [
        "/v1evil",
        "/",
        "/v1/../admin",
        "/v1/%2e%2e/admin",
        "/v1/..%2fadmin",
        "/v1?to=/admin",
        &format!("/v1?to={}", elsewhere.url("/v1")),
    ] {
        eval_fails(&probe, &get(path), PermissionDenied).await;
    }
    eval_fails(&probe, &to("127.0.0.1", server.port, CONNECTIONS[3]), PermissionDenied).await;
    assert!(elsewhere.seen().is_empty() && server.seen().iter().all(|request| !request.path.starts_with("/admin")));
}

#[test]
fn a_url_in_the_settings_names_its_origin_unless_the_plugin_wrote_it() {
    let (world, server) = (World::new(), server());
    let (url, fetch) = (server.url("/base"), "return await (await fetch(ctx.config.url)).text()");
    let (online, offline) = (world.probe("online", json!({ "network": ["fetch"] })), world.probe("offline", json!({})));
    assert_eq!(world.value(&[&online, "run", fetch, "--config", &format!("url={url}")]), "/base");
    world.run(&["call", &offline, "run", fetch, "--config", &format!("url={url}")]).fails(1, "may not fetch");
    world.value(&[&online, "run", &format!("await ctx.config.set('url', '{url}')")]);
    world.run(&["call", &online, "run", fetch]).fails(1, "may not fetch");
}

#[tokio::test]
async fn udp_reaches_only_its_named_port() {
    let world = World::new();
    let [granted, other] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    let port = |socket: &UdpSocket| socket.local_addr().unwrap().port();
    let probe = probe(&world, &[&format!("127.0.0.1:{}", port(&granted))]).await;
    let sends = [
        "Deno.listenDatagram({ transport: 'udp', hostname: '0.0.0.0', port: 0 }).send(new Uint8Array(2), { transport: 'udp', hostname: host, port })",
        "load('dgram').then((d) => new Promise((ok, no) => d.createSocket('udp4').on('error', no).send('hi', port, host, (e) => e ? no(e) : ok())))",
    ];
    for send in sends {
        eval(&probe, &to("127.0.0.1", port(&granted), send)).await;
        assert_eq!(granted.recv(&mut [0; 8]).unwrap(), 2);
        probe.call("run", to("127.0.0.1", port(&other), send)).await.unwrap_err();
    }
    other.set_nonblocking(true).unwrap();
    other.recv(&mut [0; 8]).unwrap_err();
}

#[tokio::test]
async fn unix_sockets_are_granted_by_path() {
    let world = World::new();
    let [granted, other] = ["work/a.sock", "work/b.sock"].map(|path| world.path(path).display().to_string());
    let _listeners = [&granted, &other].map(|path| UnixListener::bind(path).unwrap());
    let permissions = json!({ "network": [format!("unix:{granted}")], "filesystem": ["read", "write"] });
    let probe = world.host().await.load(world.probe("p", permissions)).accept_all().await.unwrap();
    let ways = [
        "Deno.connect({ transport: 'unix', path: host })",
        "load('net').then((net) => new Promise((ok, no) => net.connect(host, ok).on('error', no)))",
    ];
    for way in ways {
        eval(&probe, &to(&granted, 0, &format!("{way}.then(() => 1)"))).await;
        probe.call("run", to(&other, 0, way)).await.unwrap_err();
    }
}

#[test]
fn a_subprocess_has_no_socket_without_a_grant_and_only_the_granted_port_with_one() {
    let (world, server, (other, tripped)) = (World::new(), server(), tripwire());
    let socket = world.path("work/a.sock");
    let _listener = UnixListener::bind(&socket).unwrap();
    let probe = world.probe("p", json!({ "run": ["*"] }));
    let curl = |target: &str, flags: &[&str]| {
        let code = format!("return sh('curl -sS --max-time 5 {target}')");
        Ran::of(
            world
                .command(&[&["call", "--yes", &probe, "run", &code], flags].concat())
                .env("PLUGCELL_LANDLOCK_ABI", "4"),
        )
    };
    let grant = format!("--allow-net=127.0.0.1:{}", server.port);
    assert_eq!(curl(&server.url("/ok"), &[&grant]).ok().stdout, "/ok\n");
    curl(&server.url("/ok"), &[]).fails(1, "(7)");
    curl(&format!("http://127.0.0.1:{other}"), &[&grant]).fails(1, "(7)");
    curl(&format!("--unix-socket {} http://localhost", socket.display()), &[&grant]).fails(1, "(7)");
    assert_eq!(tripped.load(Ordering::SeqCst), 0);
}

/// An HTTPS server for `localhost` and `api.localhost`, whose authority is in `ca.pem`.
pub fn tls_server(world: &World) -> u16 {
    let script = "key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        openssl req -x509 $key -keyout ca.key -out ca.pem -subj /CN=authority
        openssl req -x509 $key -keyout key.pem -out cert.pem -subj /CN=localhost -CA ca.pem -CAkey ca.key \
          -addext subjectAltName=DNS:localhost,DNS:api.localhost -addext basicConstraints=CA:FALSE";
    Ran::of(Command::new("sh").args(["-ec", script]).current_dir(world.path(""))).ok();
    let certificates = rustls_pemfile::certs(&mut world.read("cert.pem").as_bytes()).flatten().collect();
    let key = rustls_pemfile::private_key(&mut world.read("key.pem").as_bytes()).unwrap().unwrap();
    let builder = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let config = Arc::new(
        builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(certificates, key)
            .unwrap(),
    );
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let mut tls = rustls::StreamOwned::new(rustls::ServerConnection::new(Arc::clone(&config)).unwrap(), socket);
            let _ = tls.read(&mut [0; 4096]).and_then(|_| tls.write_all(&respond(200, &[], "secure")));
        }
    });
    port
}

#[test]
fn https_and_tls_work_by_host_name_with_a_private_authority() {
    let world = World::new();
    let port = tls_server(&world);
    let (probe, grant) = (world.probe("p", json!({})), format!("--allow-net=https://localhost:{port}"));
    let ways = [
        "fetch(`https://${host}:${port}`).then((r) => r.text())",
        "load('https').then((https) => new Promise((ok, no) => https.get({ host, port, family: 4 }, (r) => r.on('data', (d) => ok(`${d}`))).on('error', no)))",
        "Deno.connectTls({ hostname: host, port }).then((c) => c.handshake()).then(() => 'secure')",
    ];
    for way in ways {
        let mut command = world.command(&["call", &probe, "run", &to("localhost", port, way), &grant]);
        assert_eq!(Ran::of(&mut command).code, 1, "trusted without the authority: {way}");
        assert_eq!(Ran::of(command.env("NODE_EXTRA_CA_CERTS", world.path("ca.pem"))).ok().stdout, "secure\n");
    }
    world
        .run(&["call", &probe, "run", &to("localhost", port, CONNECTIONS[1]), &grant])
        .fails(1, "may not fetch http://");
}

#[test]
fn https_goes_through_the_hosts_proxy_which_the_plugin_cannot_see_or_reach() {
    let world = World::new();
    let (port, proxy) = (tls_server(&world), TcpListener::bind("127.0.0.1:0").unwrap());
    let proxy_port = proxy.local_addr().unwrap().port();
    let tunnel = std::thread::spawn(move || {
        let (mut client, mut head) = (proxy.accept().unwrap().0, [0; 1024]);
        let length = client.read(&mut head).unwrap();
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        let mut upstream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        let (mut from, mut to) = (client.try_clone().unwrap(), upstream.try_clone().unwrap());
        std::thread::spawn(move || std::io::copy(&mut from, &mut to));
        let _ = std::io::copy(&mut upstream, &mut client);
        String::from_utf8_lossy(&head[..length]).into_owned()
    });
    let code = format!(
        "return [await (await fetch('https://localhost:{port}')).text(), process.env.HTTPS_PROXY,
            await Deno.connect({{ port: {proxy_port} }}).catch((e) => e.name)]"
    );
    let mut command = world.command(&[
        "call",
        &world.probe("p", json!({})),
        "run",
        &code,
        &format!("--allow-net=https://localhost:{port}"),
    ]);
    command.env("HTTPS_PROXY", format!("http://127.0.0.1:{proxy_port}")).env("SSL_CERT_FILE", world.path("ca.pem"));
    assert_eq!(
        Ran::of(command.env_remove("NO_PROXY").env_remove("no_proxy")).ok().json(),
        json!(["secure", null, "NotCapable"])
    );
    assert_contains(tunnel.join().unwrap(), &format!("CONNECT localhost:{port}"));
}
