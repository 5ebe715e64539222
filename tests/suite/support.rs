//! A scratch world for each test: a store, a workspace, plugins, and the real program.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use plugcell::services::LogRecord;
use plugcell::{Host, HostBuilder};
use serde_json::Value;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_plugcell");

/// A path under `fixtures/`.
pub fn fixture(path: &str) -> String {
    format!("{}/fixtures/{path}", env!("CARGO_MANIFEST_DIR"))
}

/// A temp directory with `home/` (the user's), `store/`, `work/` (the working directory), `temp/` and `plugins/`.
pub struct World {
    root: tempfile::TempDir,
    logs: Arc<Mutex<Vec<String>>>,
}

impl World {
    pub fn new() -> Self {
        let world = Self { root: tempfile::tempdir().unwrap(), logs: Arc::default() };
        for directory in ["home", "work", "temp"] {
            std::fs::create_dir(world.path(directory)).unwrap();
        }
        world
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.path().canonicalize().unwrap().join(relative)
    }

    /// Writes a file, and gives its whole path.
    pub fn write(&self, relative: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.path(relative);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, contents).unwrap();
        path.display().to_string()
    }

    pub fn read(&self, relative: &str) -> String {
        std::fs::read_to_string(self.path(relative)).unwrap()
    }

    /// Writes `plugins/<name>/`, and gives its path.
    pub fn plugin(&self, name: &str, files: &[(&str, &str)]) -> String {
        for (file, contents) in files {
            self.write(&format!("plugins/{name}/{file}"), contents);
        }
        self.path(&format!("plugins/{name}")).display().to_string()
    }

    /// A cortex plugin with these members of `capabilities`, and these `permissions` in its manifest.
    pub fn capabilities(&self, name: &str, permissions: Value, members: &str) -> String {
        let manifest = serde_json::json!({ "name": name, "version": "1.0.0", "permissions": permissions });
        let source = format!("export default {{ capabilities: {{ {members} }} }};");
        self.plugin(name, &[("manifest.json", &manifest.to_string()), ("mod.ts", &source)])
    }

    /// A copy of the probe, whose `run` evaluates its input, with these `permissions` in its manifest.
    pub fn probe(&self, name: &str, permissions: Value) -> String {
        let manifest = serde_json::json!({ "name": name, "permissions": permissions }).to_string();
        self.plugin(
            name,
            &[("manifest.json", &manifest), ("mod.ts", include_str!("../../fixtures/cortex/probe/mod.ts"))],
        )
    }

    /// The directory in the store of the one plugin whose name starts so.
    pub fn stored(&self, name: &str) -> PathBuf {
        let directories =
            std::fs::read_dir(self.path("store/data/plugins")).unwrap().map(|entry| entry.unwrap().path());
        directories.into_iter().find(|path| path.file_name().unwrap().to_string_lossy().starts_with(name)).unwrap()
    }

    /// The program, in this world.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(PROGRAM);
        command.args(arguments).current_dir(self.path("work")).stdin(Stdio::null());
        command
            .env("PLUGCELL_HOME", self.path("store"))
            .env("HOME", self.path("home"))
            .env("TMPDIR", self.path("temp"));
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Ran {
        Ran::of(&mut self.command(arguments))
    }

    /// `plugcell call --json`, as the JSON that it prints.
    pub fn call(&self, arguments: &[&str]) -> Value {
        self.run(&[&["call", "--json"], arguments].concat()).json()
    }

    /// The value of a call that must succeed.
    #[track_caller]
    pub fn value(&self, arguments: &[&str]) -> Value {
        self.run(&[&["call", "--json"], arguments].concat()).ok().json()["value"].take()
    }

    /// A host in this world, whose log [`World::logs`] gives.
    pub fn builder(&self) -> HostBuilder {
        let logs = Arc::clone(&self.logs);
        let log =
            move |record: &LogRecord| logs.lock().unwrap().push(format!("[{}] {}", record.plugin, record.message));
        Host::builder().program(PROGRAM).home(self.path("store")).workspace(self.path("work")).log(log)
    }

    pub async fn host(&self) -> Host {
        self.builder().build().await.unwrap()
    }

    /// One line for each record: `[plugin] message`.
    pub fn logs(&self) -> String {
        self.logs.lock().unwrap().join("\n")
    }
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, 0, "{self:#?}");
        self
    }

    /// Asserts the exit code, and that the output has these words.
    #[track_caller]
    pub fn fails(self, code: i32, words: &str) -> Self {
        assert!(self.code == code && (self.stderr.contains(words) || self.stdout.contains(words)), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }
}

#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, words: &str) {
    assert!(text.as_ref().contains(words), "{words:?} is not in:\n{}", text.as_ref());
}

/// Waits until something that happens in the background has happened.
pub async fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(20), "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Whether a process exists and is not a zombie.
pub fn is_alive(pid: impl std::fmt::Display) -> bool {
    std::fs::read_to_string(Path::new("/proc").join(pid.to_string()).join("stat"))
        .is_ok_and(|stat| !stat.contains(") Z "))
}

#[derive(Clone, Debug)]
pub struct Request {
    pub path: String,
    /// Lines such as `host: example.com`, in lower case up to the colon.
    pub headers: Vec<String>,
    pub body: String,
}

/// A response with this status, headers and body.
pub fn respond(status: u16, headers: &[(&str, &str)], body: impl AsRef<[u8]>) -> Vec<u8> {
    let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let length = body.as_ref().len();
    [
        format!("HTTP/1.1 {status} X\r\n{headers}content-length: {length}\r\nconnection: close\r\n\r\n").as_bytes(),
        body.as_ref(),
    ]
    .concat()
}

/// An HTTP server on loopback, for as long as the tests run. `answer` gives the raw bytes to send.
pub struct Server {
    pub port: u16,
    seen: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn start(answer: impl Fn(&Request) -> Vec<u8> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { port: listener.local_addr().unwrap().port(), seen: Arc::default() };
        let seen = Arc::clone(&server.seen);
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                if let Some(request) = read_request(&mut BufReader::new(&stream)) {
                    seen.lock().unwrap().push(request.clone());
                    let _ = stream.write_all(&answer(&request));
                }
            }
        });
        server
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    pub fn seen(&self) -> Vec<Request> {
        self.seen.lock().unwrap().clone()
    }
}

fn read_request(reader: &mut impl BufRead) -> Option<Request> {
    let mut lines = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let lowered = |line: String| line.split_once(':').map(|(name, value)| format!("{}:{value}", name.to_lowercase()));
    let headers: Vec<String> = lines.filter_map(lowered).collect();
    let length = headers.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0);
    let body = std::io::read_to_string(Read::take(reader, length)).ok()?;
    Some(Request { path: first.split(' ').nth(1)?.to_owned(), headers, body })
}

/// What a probe's code returns.
pub async fn eval(probe: &plugcell::Plugin, code: &str) -> Value {
    probe.call("run", code).await.unwrap_or_else(|error| panic!("{code}: {error:?}")).value
}

/// The error of a probe's code, which must be of this kind.
pub async fn eval_fails(probe: &plugcell::Plugin, code: &str, kind: plugcell::ErrorCode) -> plugcell::Error {
    let result = probe.call("run", code).await;
    result.clone().err().filter(|error| error.code == kind).unwrap_or_else(|| panic!("{code}: not {kind}: {result:?}"))
}
