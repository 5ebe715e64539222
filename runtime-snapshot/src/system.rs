//! The ops that make a confined process look like Node's: system information, links, futexes and the proxy.

use std::borrow::Cow;
use std::cell::RefCell;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use deno_core::futures::future::LocalBoxFuture;
use deno_core::{OpDecl, OpState, op2, v8};
use deno_error::JsErrorBox;
use deno_runtime::deno_fs::{FileSystemRc, FsFileType};
use deno_runtime::deno_permissions::{CheckedPath, OpenAccessKind, PermissionsContainer};
use serde_json::{Value, json};
use tokio::sync::watch;

/// A TCP destination of an HTTP client.
pub struct Destination {
    /// A name or an address, as the client gave it.
    pub host: String,
    /// The TCP port.
    pub port: u16,
    /// Whether the client will speak TLS.
    pub is_secure: bool,
}

/// What a cell knows of the system that it is confined in.
pub trait System: Sync {
    /// Returns `code`, `errno` and `path` of the Node error for the denial that Deno's `message` describes.
    fn get_denial_properties(&self, message: &str) -> Value;

    /// Describes `path` if it is a directory that the cell may not read, but knows to exist. Fails with
    /// `NotFound` if the cell may know that it does not. `None` leaves `path` to the ordinary checks.
    fn stat_known_directory(&self, path: &Path) -> io::Result<Option<Value>>;

    /// Returns the process's resident set size in bytes.
    fn get_resident_size(&self) -> usize;

    /// Returns the kernel's release, as `uname -r` prints it.
    fn get_os_release(&self) -> String;

    /// Returns the version of the glibc that is loaded.
    fn get_libc_version(&self) -> String;

    /// Whether the operator has a proxy for this cell.
    fn has_proxy(&self) -> bool;

    /// Whether connections to `destination` go through that proxy.
    fn is_proxied(&self, destination: &Destination) -> bool;

    /// Checks `destination` against the grants and connects to it through the proxy. Returns the descriptor
    /// of a stream socket, which the caller owns.
    fn connect_through_proxy(
        &self,
        state: &mut OpState,
        destination: Destination,
    ) -> LocalBoxFuture<'static, Result<i32, JsErrorBox>>;
}

pub(crate) static SYSTEM: OnceLock<&'static dyn System> = OnceLock::new();

fn get_system() -> &'static dyn System {
    *SYSTEM.get().expect("set before the first isolate starts")
}

#[op2]
#[serde]
fn op_cell_get_denial_properties(#[string] message: &str) -> serde_json::Value {
    // While the snapshot is made, there is no system.
    SYSTEM.get().map_or(Value::Null, |system| system.get_denial_properties(message))
}

#[op2]
#[serde]
fn op_cell_stat_known_directory(#[string] path: &str) -> Result<serde_json::Value, JsErrorBox> {
    let Some(system) = SYSTEM.get() else { return Ok(Value::Null) };
    system.stat_known_directory(Path::new(path)).map(Option::unwrap_or_default).map_err(JsErrorBox::from_err)
}

#[op2]
#[string]
fn op_cell_get_libc_version() -> String {
    get_system().get_libc_version()
}

#[op2(fast)]
fn op_cell_has_proxy() -> bool {
    get_system().has_proxy()
}

#[op2(fast)]
fn op_cell_is_proxied(#[string] host: String, #[smi] port: u16, is_secure: bool) -> bool {
    get_system().is_proxied(&Destination { host, port, is_secure })
}

#[op2]
#[smi]
async fn op_cell_connect_through_proxy(
    state: Rc<RefCell<OpState>>,
    #[string] host: String,
    #[smi] port: u16,
    is_secure: bool,
) -> Result<i32, JsErrorBox> {
    let connecting = get_system().connect_through_proxy(&mut state.borrow_mut(), Destination { host, port, is_secure });
    connecting.await
}

/// Counts the calls of `Atomics.notify`, in any isolate, that woke a waiter.
static NOTIFY_COUNT: LazyLock<watch::Sender<u32>> = LazyLock::new(|| watch::Sender::new(0));

#[op2(fast)]
fn op_cell_publish_notify() {
    NOTIFY_COUNT.send_modify(|count| *count = count.wrapping_add(1));
}

/// Waits until the count differs from `seen_count`, or for `timeout` milliseconds. Returns the count.
#[op2]
async fn op_cell_wait_for_notify(seen_count: u32, timeout: u32) -> u32 {
    let mut receiver = NOTIFY_COUNT.subscribe();
    let changed = receiver.wait_for(|count| *count != seen_count);
    drop(tokio::time::timeout(Duration::from_millis(timeout.into()), changed).await);
    *NOTIFY_COUNT.borrow()
}

/// Runs the tasks that V8 has posted for this isolate. Deno's own platform leaves none.
#[op2(nofast, reentrant)]
fn op_cell_run_platform_tasks(scope: &mut v8::PinScope<'_, '_>) {
    let platform = v8::V8::get_current_platform();
    while v8::Platform::pump_message_loop(&platform, scope, false) {}
}

#[op2(fast)]
fn op_memory_usage(scope: &mut v8::PinScope<'_, '_>, #[buffer] output: &mut [f64]) {
    let heap = scope.get_heap_statistics();
    let resident_size = get_system().get_resident_size();
    let sizes = [resident_size, heap.total_heap_size(), heap.used_heap_size(), heap.external_memory()];
    for (element, size) in output.iter_mut().zip(sizes) {
        *element = size as f64;
    }
}

#[op2]
#[string]
fn op_release() -> String {
    SYSTEM.get().map(|system| system.get_os_release()).unwrap_or_default()
}

/// Lists only loopback. The other interfaces have addresses that identify the machine.
#[op2]
#[serde]
fn op_loopback_interfaces() -> Vec<serde_json::Value> {
    let addresses = [
        ("IPv4", "127.0.0.1", "255.0.0.0", 8, None),
        ("IPv6", "::1", "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff", 128, Some(0)),
    ];
    Vec::from(addresses.map(|(family, address, netmask, prefix_length, scope_id)| {
        json!({
            "name": "lo", "mac": "00:00:00:00:00:00", "family": family, "address": address, "netmask": netmask,
            "cidr": format!("{address}/{prefix_length}"), "scopeid": scope_id,
        })
    }))
}

/// Libraries ask for this to detect a debugger. A cell never has an inspector's URL.
#[op2]
#[string]
fn op_no_inspector_url() -> Option<String> {
    None
}

/// ICU's default locale, without the extension that marks its POSIX fallback.
#[op2]
#[string]
fn op_language() -> String {
    v8::icu::get_language_tag().split("-u-").next().unwrap_or_default().to_owned()
}

/// Deno creates links only with unscoped grants. Here the cell's file system checks both paths.
fn create_symlink(state: &OpState, target: &str, link: &str, kind: Option<FsFileType>) -> Result<(), JsErrorBox> {
    let link = state
        .borrow::<PermissionsContainer>()
        .check_open(Cow::Borrowed(Path::new(link)), OpenAccessKind::WriteNoFollow, Some("Deno.symlink()"))
        .map_err(JsErrorBox::from_err)?;
    let target = CheckedPath::unsafe_new(Cow::Borrowed(Path::new(target)));
    state.borrow::<FileSystemRc>().symlink_sync(&target, &link, kind).map_err(JsErrorBox::from_err)
}

#[op2]
fn op_symlink_sync(
    state: &mut OpState,
    #[string] target: &str,
    #[string] link: &str,
    #[serde] kind: Option<FsFileType>,
) -> Result<(), JsErrorBox> {
    create_symlink(state, target, link, kind)
}

#[op2]
async fn op_symlink(
    state: Rc<RefCell<OpState>>,
    #[string] target: String,
    #[string] link: String,
    #[serde] kind: Option<FsFileType>,
) -> Result<(), JsErrorBox> {
    create_symlink(&state.borrow(), &target, &link, kind)
}

pub(crate) const OPS: &[OpDecl] = &[
    op_cell_get_denial_properties(),
    op_cell_stat_known_directory(),
    op_cell_get_libc_version(),
    op_cell_has_proxy(),
    op_cell_is_proxied(),
    op_cell_connect_through_proxy(),
    op_cell_publish_notify(),
    op_cell_wait_for_notify(),
    op_cell_run_platform_tasks(),
];

/// Returns `op` with this module's implementation, if it has one.
pub(crate) fn replace_op(op: OpDecl) -> OpDecl {
    match op.name {
        "op_runtime_memory_usage" => op.with_implementation_from(&op_memory_usage()),
        "op_os_release" => op.with_implementation_from(&op_release()),
        "op_network_interfaces" => op.with_implementation_from(&op_loopback_interfaces()),
        "op_inspector_url" => op.with_implementation_from(&op_no_inspector_url()),
        "op_bootstrap_language" => op.with_implementation_from(&op_language()),
        "op_fs_symlink_sync" => op.with_implementation_from(&op_symlink_sync()),
        "op_fs_symlink_async" => op.with_implementation_from(&op_symlink()),
        _ => op,
    }
}
