//! The ops that plugcell adds to Deno's: thin calls of a trait that the program implements.

use std::borrow::Cow;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::OnceLock;

use deno_core::futures::future::LocalBoxFuture;
use deno_core::{Extension, OpDecl, OpState, op2};
use deno_error::JsErrorBox;
use deno_runtime::deno_fs::FileSystemRc;
use deno_runtime::deno_permissions::{OpenAccessKind, PermissionsContainer};
use serde_json::json;

use crate::system;

/// What a cell does for the JavaScript in it.
pub trait Cell: Sync {
    /// Sends one message to the host, or gives the reason why it is too large.
    fn send(&self, kind: u8, id: u32, method: &str, json: &str, texts: &[String]) -> Result<(), String>;

    /// Finds, compiles and downloads all that a module imports, before any of it runs. It does
    /// the same for the others, whose faults are left for whoever imports them.
    fn prepare(&self, entry: String, others: Vec<String>) -> LocalBoxFuture<'static, Result<(), JsErrorBox>>;

    /// Records one of Deno's refusals, and gives the message for it.
    fn refused(&self, message: &str) -> String;

    /// Makes sure that `state` has the HTTP client for `fetch`.
    fn prepare_fetch(&self, state: &mut OpState) -> Result<(), JsErrorBox>;

    /// Refuses to watch a tree that a link leads out of.
    fn check_watch(&self, path: &str, recursive: bool) -> Result<(), JsErrorBox>;

    /// Whether the kernel limits this cell's signals to its own subprocesses, and it may have some.
    fn may_signal(&self) -> bool;

    /// Calls `kill(2)`, and returns 0 or its errno.
    fn send_signal(&self, pid: i32, signal: i32) -> i32;

    /// The URL of the built-in module that a specifier names.
    fn builtin(&self, specifier: &str) -> Option<String>;

    /// The directory of the package that a bare specifier names, if the host has downloaded it.
    fn package(&self, specifier: &str) -> Option<String>;
}

/// A process is one cell, whatever number of isolates it has.
pub(crate) static CELL: OnceLock<&'static dyn Cell> = OnceLock::new();

fn cell() -> &'static dyn Cell {
    *CELL.get().expect("set before the first isolate starts")
}

/// Gives the reason if the message was not sent.
#[op2]
#[string]
fn op_cell_send(
    #[smi] kind: u8,
    id: u32,
    #[string] method: &str,
    #[string] json: &str,
    #[scoped] texts: Option<Vec<String>>,
) -> Option<String> {
    // While the snapshot is made, there is nobody to send to.
    CELL.get()?.send(kind, id, method, json, &texts.unwrap_or_default()).err()
}

#[op2]
async fn op_cell_prepare(#[string] entry: String, #[scoped] others: Vec<String>) -> Result<(), JsErrorBox> {
    cell().prepare(entry, others).await
}

#[op2]
#[string]
fn op_cell_refused(#[string] message: &str) -> String {
    CELL.get().map_or_else(|| message.to_owned(), |cell| cell.refused(message))
}

#[op2(fast)]
fn op_cell_prepare_fetch(state: &mut OpState) -> Result<(), JsErrorBox> {
    cell().prepare_fetch(state)
}

#[op2(fast)]
fn op_cell_check_watch(#[string] path: &str, recursive: bool) -> Result<(), JsErrorBox> {
    cell().check_watch(path, recursive)
}

const MAX_DENIED_PROBES: usize = 64;

thread_local! {
    static DENIED_PROBES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// The paths that [`exists`] has reported as missing, because of a denial, since the last call.
#[op2]
#[serde]
fn op_cell_take_denied_probes() -> Vec<String> {
    DENIED_PROBES.take()
}

#[op2]
#[string]
fn op_cell_builtin(#[string] specifier: &str) -> Option<String> {
    CELL.get()?.builtin(specifier)
}

#[op2]
#[string]
fn op_cell_package(#[string] specifier: &str) -> Option<String> {
    cell().package(specifier)
}

/// A cell cannot read about the processors in `/proc`, and programs size their work by this list.
#[op2]
#[serde]
fn op_cpus() -> Vec<serde_json::Value> {
    let times = json!({ "user": 0, "nice": 0, "sys": 0, "idle": 0, "irq": 0 });
    let count = std::thread::available_parallelism().map_or(1, usize::from);
    vec![json!({ "model": "unknown", "speed": 0, "times": times }); count]
}

fn exists(state: &OpState, path: &str) -> bool {
    match system::SYSTEM.get().map(|system| system.stat_known_directory(path.as_ref())) {
        Some(Ok(Some(_))) => return true,
        Some(Err(_)) => return false,
        _ => {}
    }
    let permissions = state.borrow::<PermissionsContainer>();
    let checked = permissions.check_open(Cow::Borrowed(path.as_ref()), OpenAccessKind::ReadNoFollow, None);
    if checked.is_err() && DENIED_PROBES.with_borrow(Vec::len) < MAX_DENIED_PROBES {
        DENIED_PROBES.with_borrow_mut(|paths| paths.push(path.to_owned()));
    }
    checked.is_ok_and(|path| state.borrow::<FileSystemRc>().exists_sync(&path))
}

/// Node answers false for what it cannot see, where Deno throws.
#[op2(fast)]
fn op_exists_sync(state: &mut OpState, #[string] path: &str) -> bool {
    exists(state, path)
}

#[op2]
async fn op_exists(state: Rc<RefCell<OpState>>, #[string] path: String) -> bool {
    exists(&state.borrow(), &path)
}

/// Deno's own needs the grant to run every program, even to signal the plugin's own child.
#[op2(fast, stack_trace)]
fn op_process_kill(state: &mut OpState, #[smi] pid: i32, #[smi] signal: i32) -> Result<i32, JsErrorBox> {
    if pid != std::process::id() as i32 && !cell().may_signal() {
        state.borrow_mut::<PermissionsContainer>().check_run_all("process.kill").map_err(JsErrorBox::from_err)?;
    }
    Ok(cell().send_signal(pid, signal))
}

/// Ops are matched to the snapshot by position, so the snapshot and every isolate use this one list.
pub(crate) fn extension() -> Extension {
    const OPS: &[OpDecl] = &[
        op_cell_send(),
        op_cell_prepare(),
        op_cell_refused(),
        op_cell_prepare_fetch(),
        op_cell_check_watch(),
        op_cell_take_denied_probes(),
        crate::require::op_cell_find_path(),
        crate::require::op_cell_resolve_as_import(),
        op_cell_builtin(),
        op_cell_package(),
    ];
    Extension {
        name: "plugcell",
        ops: Cow::Owned([OPS, system::OPS].concat()),
        middleware_fn: Some(Box::new(|op| match op.name {
            "op_node_fs_exists_sync" => op.with_implementation_from(&op_exists_sync()),
            "op_node_fs_exists" => op.with_implementation_from(&op_exists()),
            "op_node_process_kill" => op.with_implementation_from(&op_process_kill()),
            "op_cpus" => op.with_implementation_from(&op_cpus()),
            _ => crate::require::replace_op(system::replace_op(op)),
        })),
        ..Extension::default()
    }
}
