//! Runs a script as Node would, in a subprocess that a cell started through `process.execPath`.
//!
//! The process inherits the cell's kernel rules and syscall broker. It has no channel to the host, so it
//! gets the cell's spec from the broker, and reports its denials there.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use deno_core::PollEventLoopOptions;
use deno_runtime::deno_node::ChildPipeFd;
use deno_runtime::deno_node::ops::ipc::ChildIpcSerialization;
use deno_runtime::worker::MainWorker;
use serde_json::{Value, json};
use url::Url;

use super::isolate::{Isolate, Threads};
use super::link::Link;
use super::{events, start};
use crate::confine::raw;
use crate::protocol::spec::{CHILD_DENIAL_PREFIX, CHILD_PROGRAM_NAME, CHILD_SPEC_PATH, Spec};

const STACK_SIZE: usize = 8 << 20;

/// The broker sees only the calls that open a file for writing.
fn open_broker_path(path: &str) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

/// Returns the file with the cell's spec, if this process was started by the link `node` under a cell.
pub(super) fn open_spec() -> Option<File> {
    let name = nix::sys::prctl::get_name().ok()?;
    (name.to_bytes() == CHILD_PROGRAM_NAME.as_bytes()).then(|| open_broker_path(CHILD_SPEC_PATH).ok())?
}

/// Handles a notice that a cell would send to the host.
pub(super) fn handle_notice(method: &str, params: &Value) {
    match (method, params["permission"].as_str(), params["message"].as_str()) {
        ("access", Some(permission), _) => drop(open_broker_path(&format!("{CHILD_DENIAL_PREFIX}{permission}"))),
        ("log", _, Some(message)) => eprintln!("{message}"),
        _ => {}
    }
}

/// Removes the variables that name the parent's IPC channel, which this process's own children must not see.
fn take_ipc_channel() -> Option<ChildPipeFd> {
    let [descriptor, mode] = ["NODE_CHANNEL_FD", "NODE_CHANNEL_SERIALIZATION_MODE"].map(|name| {
        let value = std::env::var(name).ok();
        raw::set_variable(name, None);
        value
    });
    let serialization = mode.and_then(|mode| mode.parse().ok()).unwrap_or(ChildIpcSerialization::Json);
    Some(ChildPipeFd(descriptor?.parse().ok()?, serialization))
}

/// Runs the script that the arguments name, and exits with its code.
pub(super) fn main(spec_file: File) -> io::Result<()> {
    let spec: Spec = serde_json::from_str(&io::read_to_string(spec_file)?)?;
    let ipc_channel = take_ipc_channel();
    // libc finds the first thread's stack in `/proc`, which this process cannot read, and knows any other thread's.
    let builder = std::thread::Builder::new().name("main".to_owned()).stack_size(STACK_SIZE);
    let thread = builder.spawn(move || super::finish(run_script(spec, ipc_channel)))?;
    thread.join().map(drop).map_err(|_| io::Error::other("the script's thread panicked"))
}

fn run_script(spec: Spec, ipc_channel: Option<ChildPipeFd>) -> io::Result<()> {
    let arguments: Vec<String> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let exec_path = spec.node.clone().unwrap_or_else(|| PathBuf::from(CHILD_PROGRAM_NAME));
    let cell = start::install_cell(spec, Link::create_detached()?, None);
    let runtime = events::runtime()?;
    let _entered = runtime.enter();
    let isolate = Box::leak(Box::new(Isolate::start(Threads::Helpers)?));
    isolate.become_own()?;
    isolate.adopt(cell)?;
    if let Some(channel) = ipc_channel {
        isolate.get_worker().js_runtime.op_state().borrow_mut().put(channel);
    }
    let command = json!({ "execPath": exec_path, "args": arguments }).to_string();
    let task = async move {
        let result = run_to_completion(isolate, &command).await;
        if let Err(error) = &result {
            eprintln!("{error}");
        }
        raw::exit(result.unwrap_or(1))
    };
    runtime.block_on(async { deno_core::unsync::spawn(task).await? })
}

/// Evaluates the script, runs the event loop until nothing is left to do, and returns the exit code.
async fn run_to_completion(isolate: &mut Isolate, command: &str) -> anyhow::Result<i32> {
    let promise = isolate.call_entry_point("startScript", command)?;
    let worker = isolate.get_worker();
    let started = worker.js_runtime.resolve(promise);
    let main_module = worker.js_runtime.with_event_loop_promise(started, PollEventLoopOptions::default()).await?;
    let main_module = {
        deno_core::scope!(scope, &mut worker.js_runtime);
        deno_core::v8::Local::new(scope, main_module).to_rust_string_lossy(scope)
    };
    if let Ok(url) = Url::parse(&main_module) {
        worker.execute_main_module(&url).await?;
    }
    drain_event_loop(worker).await?;
    worker.dispatch_unload_event()?;
    worker.dispatch_process_exit_event()?;
    Ok(worker.exit_code())
}

/// A listener of `beforeunload` or `beforeExit` may schedule more work.
async fn drain_event_loop(worker: &mut MainWorker) -> anyhow::Result<()> {
    loop {
        worker.run_event_loop(false).await?;
        if !worker.dispatch_beforeunload_event()? && !worker.dispatch_process_beforeexit_event()? {
            return Ok(());
        }
    }
}
