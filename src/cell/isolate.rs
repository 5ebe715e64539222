//! The main isolate: started once in the template, and made its own by each cell.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};

use deno_core::error::JsError;
use deno_core::futures::future::LocalBoxFuture;
use deno_core::{JsRuntime, OpState, PollEventLoopOptions, v8};
use deno_error::JsErrorBox;
use deno_runtime::deno_io::ChildProcessStdio;
use deno_runtime::deno_permissions::PermissionsContainer;
use deno_runtime::deno_web::StartTime;
use deno_runtime::worker::MainWorker;
use plugcell_runtime_snapshot::Parts;
use serde_json::json;

use super::loader::{self, Loader};
use super::{CELL, Cell, denial, fs, guard, main_module, net, system, workers};
use crate::confine::{fatal, pages, raw};
use crate::embedded;
use crate::grants::Grants;
use crate::transport::frame::{Frame, FrameWriter, Kind};

/// V8's own collections would make a quiet cell copy pages that it shares with the template.
/// Rehashing would guard only a plugin's own tables, and slows each start. The heap grows as fast
/// as V8 lets it where its limit is 2 GB or more, which halves the time of work that keeps much alive.
const FLAGS: &str = "--no-freeze-flags-after-init --no-memory-reducer --no-rehash-snapshot --no-flush-bytecode \
    --heap-growing-percent=300";
const FLAGS_WITHOUT_THREADS: &str = "--single-threaded --no-wasm-async-compilation";
/// A threaded cell is there to compute, so its young generation starts at full size.
const FLAGS_WITH_THREADS: &str = "--min-semi-space-size=16";
/// Set after Deno's own flags. A fast call builds its errors without their constructors, which
/// would let a refusal go unrecorded.
const LATE_FLAGS: &str = "--no-turbo-fast-api-calls";
/// The template's heap may grow this far, so that each cell can lower the limit to its own.
const MAX_HEAP: usize = 64 << 30;
const YOUNG_GENERATION: usize = 48 << 20;
/// A cell whose heap has grown by less is not worth a full collection, which copies shared pages.
const MIN_GROWTH_TO_TRIM: usize = 3 << 20;

#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Threads {
    /// As forking requires.
    None,
    /// For compiling and collecting in the background.
    Helpers,
}

pub(super) struct Isolate {
    worker: MainWorker,
    /// Present where Deno's own platform does not run V8's tasks.
    platform: Option<v8::SharedRef<v8::Platform>>,
    /// What `js/runtime/main.ts` hands over.
    entry_points: v8::Global<v8::Object>,
    receive: v8::Global<v8::Function>,
    /// The size of the heap when it last had nothing to give back.
    trimmed_size: usize,
    /// Whether a main module has been started. The process then ends as Node's would.
    is_running_main: bool,
}

fn string<'s>(scope: &v8::PinScope<'s, '_>, bytes: &[u8]) -> v8::Local<'s, v8::Value> {
    let made = match bytes.is_ascii() {
        true => v8::String::new_from_one_byte(scope, bytes, v8::NewStringType::Normal),
        false => v8::String::new_from_utf8(scope, bytes, v8::NewStringType::Normal),
    };
    made.unwrap_or_else(|| raw::exit(fatal::OUT_OF_MEMORY)).into()
}

fn member<'s, T>(scope: &v8::PinScope<'s, '_>, object: v8::Local<v8::Object>, name: &str) -> v8::Local<'s, T>
where
    v8::Local<'s, T>: TryFrom<v8::Local<'s, v8::Value>>,
{
    object
        .get(scope, string(scope, name.as_bytes()))
        .and_then(|value| value.try_into().ok())
        .expect("the snapshot has it")
}

/// Takes the runtime's entry points out of the plugin's reach, and fits the globals to a cell.
fn take_entry_points(js: &mut JsRuntime, is_main: bool) -> io::Result<v8::Global<v8::Object>> {
    fatal::watch_heap(js.v8_isolate());
    let entry_points = {
        deno_core::scope!(scope, js);
        let global = scope.get_current_context().global(scope);
        let entry_points: v8::Local<v8::Object> = member(scope, global, "plugcell");
        global.delete(scope, string(scope, b"plugcell"));
        v8::Global::new(scope, entry_points)
    };
    enter(js, &entry_points, "patchGlobals", if is_main { "main" } else { "" })?;
    Ok(entry_points)
}

/// Calls one of the runtime's entry points.
fn enter(
    js: &mut JsRuntime,
    entry_points: &v8::Global<v8::Object>,
    name: &str,
    argument: &str,
) -> io::Result<v8::Global<v8::Value>> {
    deno_core::scope!(scope, js);
    v8::tc_scope!(scope, scope);
    let entry_points = v8::Local::new(scope, entry_points);
    let function: v8::Local<v8::Function> = member(scope, entry_points, name);
    match function.call(scope, entry_points.into(), &[string(scope, argument.as_bytes())]) {
        Some(result) => Ok(v8::Global::new(scope, result)),
        None => {
            let thrown = scope.exception().map(|thrown| JsError::from_v8_exception(scope, thrown).to_string());
            Err(io::Error::other(thrown.unwrap_or_default()))
        }
    }
}

/// A context draws its seed from this flag at its first `Math.random()`.
fn reseed() {
    v8::V8::set_flags_from_string(&format!("--random-seed={}", (raw::random() >> 1).max(1)));
}

/// Called on the thread of each new isolate, just before V8 creates it.
fn prepare_heap() -> v8::CreateParams {
    let params = v8::CreateParams::default().set_max_young_generation_size_in_bytes(YOUNG_GENERATION);
    match CELL.get() {
        Some(cell) if std::thread::current().name() != Some("main") => {
            workers::reserve_isolate_memory();
            params
                .set_max_old_generation_size_in_bytes(cell.spec.limits.memory)
                .set_code_range_size_in_bytes(workers::CODE_RANGE_SIZE)
        }
        _ => params.set_max_old_generation_size_in_bytes(MAX_HEAP),
    }
}

fn start_worker(js: &mut JsRuntime) {
    reseed();
    let node = CELL.get().and_then(|cell| cell.spec.node.as_ref()?.to_str());
    let result = take_entry_points(js, false)
        .and_then(|entry_points| node.map(|path| enter(js, &entry_points, "pointAtNode", path)).transpose());
    if let Err(error) = result {
        eprintln!("a Worker could not start: {error}");
    }
}

impl Isolate {
    pub fn start(threads: Threads) -> io::Result<Self> {
        v8::V8::set_flags_from_string(FLAGS);
        v8::V8::set_flags_from_string(match threads {
            Threads::None => FLAGS_WITHOUT_THREADS,
            Threads::Helpers => FLAGS_WITH_THREADS,
        });
        let platform =
            (threads == Threads::None).then(|| v8::new_single_threaded_default_platform(false).make_shared());
        JsRuntime::init_platform(platform.clone());
        v8::V8::set_flags_from_string(LATE_FLAGS);
        fatal::watch_signals()?;

        // With I/O, a runtime would make a signal pipe that every cell then shared.
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        let _entered = (threads == Threads::None).then(|| runtime.enter());
        let parts = Parts {
            snapshot: embedded::SNAPSHOT,
            cell: &Ops,
            system: &system::CellSystem,
            loaders: |blobs| {
                let loader = Rc::new(Loader { blobs });
                (loader.clone(), loader)
            },
            fs: Arc::new(fs::GuardedFs),
            packages: loader::create_package_reader(),
            roots: Arc::new(net::Roots::default()),
            require: &loader::RequireOps,
            heap: prepare_heap,
            start_worker,
        };
        let mut worker = plugcell_runtime_snapshot::main_worker(parts, guard::create_startup_container()?);
        let js = &mut worker.js_runtime;
        let entry_points = take_entry_points(js, true)?;
        let receive = {
            deno_core::scope!(scope, js);
            let receive: v8::Local<v8::Function> = member(scope, v8::Local::new(scope, &entry_points), "receive");
            v8::Global::new(scope, receive)
        };
        Ok(Self { worker, platform, entry_points, receive, trimmed_size: 0, is_running_main: false })
    }

    pub fn get_worker(&mut self) -> &mut MainWorker {
        &mut self.worker
    }

    /// Calls the function `name` that `js/runtime/main.ts` hands over.
    pub fn call_entry_point(&mut self, name: &str, argument: &str) -> io::Result<v8::Global<v8::Value>> {
        enter(&mut self.worker.js_runtime, &self.entry_points, name, argument)
    }

    /// Evaluates one of the program's own modules in the template.
    pub fn preload(&mut self, module: &str) -> io::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        let _entered = runtime.enter();
        // Compiled whole, here, instead of function by function in each cell.
        v8::V8::set_flags_from_string("--no-lazy");
        let result = enter(&mut self.worker.js_runtime, &self.entry_points, "importSync", module);
        v8::V8::set_flags_from_string("--lazy");
        result.map(drop)
    }

    /// Loads and calls a sample plugin. It needs none of the runtime's drivers, and leaves no task there.
    pub async fn warm_up(&mut self) -> io::Result<()> {
        let js = &mut self.worker.js_runtime;
        let promise = enter(js, &self.entry_points, "warmUp", "")?;
        let done = js.resolve(promise);
        js.with_event_loop_promise(done, PollEventLoopOptions::default()).await.map(drop).map_err(io::Error::other)
    }

    /// Empties the young generation, which each cell would otherwise copy at its first collection.
    pub fn collect(&mut self) {
        self.worker.js_runtime.v8_isolate().low_memory_notification();
    }

    /// Replaces what every fork would otherwise have in common.
    pub fn become_own(&mut self) -> io::Result<()> {
        use std::os::fd::AsFd;
        let js = &mut self.worker.js_runtime;
        let (stdout, stderr) = (io::stdout().as_fd().try_clone_to_owned()?, io::stderr().as_fd().try_clone_to_owned()?);
        js.op_state().borrow_mut().put(ChildProcessStdio { stdout: stdout.into(), stderr: stderr.into() });
        js.op_state().borrow_mut().put(StartTime::default());
        self.trimmed_size = js.v8_isolate().get_heap_statistics().total_physical_size();
        reseed();
        enter(js, &self.entry_points, "refreshProcess", "").map(drop)
    }

    /// Gives the isolate its plugin's grants and limits.
    pub fn adopt(&mut self, cell: &Cell) -> io::Result<()> {
        let js = &mut self.worker.js_runtime;
        js.op_state().borrow_mut().put(cell.install_permissions()?);
        // Removing such a callback is the one way to lower a live heap's limit.
        js.add_near_heap_limit_callback(|limit, _| limit);
        js.remove_near_heap_limit_callback(cell.spec.limits.memory);
        if cell.spec.environment.iter().any(|(name, _)| name == "TZ") {
            js.v8_isolate().date_time_configuration_change_notification(v8::TimeZoneDetection::Redetect);
        }
        system::apply_locale(js.v8_isolate(), &cell.spec);
        if !cell.spec.proxy.is_empty() {
            enter(js, &self.entry_points, "useProxy", "")?;
        }
        Ok(())
    }

    /// Applies the host's `grants` notice.
    pub fn narrow_grants(&mut self, cell: &Cell, grants: Grants) -> io::Result<()> {
        let state = self.worker.js_runtime.op_state();
        let mut state = state.borrow_mut();
        cell.narrow_grants(grants, state.borrow_mut::<PermissionsContainer>())
    }

    /// Hands one message to JavaScript, and runs what it has made ready.
    pub fn deliver(&mut self, frame: &Frame) {
        deno_core::scope!(scope, &mut self.worker.js_runtime);
        v8::tc_scope!(scope, scope);
        let nothing = v8::undefined(scope).into();
        let texts: Vec<_> = frame.texts.iter().map(|text| string(scope, text)).collect();
        let arguments = [
            v8::Integer::new(scope, frame.kind as i32).into(),
            v8::Integer::new_from_unsigned(scope, frame.id).into(),
            string(scope, &frame.method),
            string(scope, &frame.json),
            if texts.is_empty() { nothing } else { v8::Array::new_with_elements(scope, &texts).into() },
        ];
        v8::Local::new(scope, &self.receive).call(scope, nothing, &arguments);
        scope.perform_microtask_checkpoint();
    }

    /// Begins to evaluate `entry` as the main module.
    pub async fn start_main_module(&mut self, entry: &std::path::Path) -> io::Result<()> {
        self.is_running_main = true;
        main_module::start(&mut self.worker, entry).await
    }

    /// One turn of Deno's loop and of V8's. Without a main module, an error that nothing caught is only logged.
    pub fn turn(&mut self, cx: &mut Context) {
        let mut state = self.worker.js_runtime.poll_event_loop(cx, PollEventLoopOptions::default());
        if self.is_running_main
            && let Poll::Ready(result) = std::mem::replace(&mut state, Poll::Pending)
        {
            main_module::exit_unless_revived(&mut self.worker, result);
            cx.waker().wake_by_ref();
        }
        let js = &mut self.worker.js_runtime;
        // Deno does not know that a module may be waiting for the host. The deadline of loading covers the rest.
        if let Poll::Ready(Err(error)) = state
            && !error.to_string().contains("Top-level await promise never resolved")
        {
            let message = format!("uncaught error: {error}");
            CELL.get().inspect(|cell| cell.link.notify("log", &json!({ "level": "error", "message": message })));
            cx.waker().wake_by_ref();
        }
        loader::finish_turn(js);
        if let Some(platform) = &self.platform {
            deno_core::scope!(scope, js);
            while v8::Platform::pump_message_loop(platform, scope, false) {
                cx.waker().wake_by_ref();
            }
        }
    }

    /// Where a debugger's session is sent to begin.
    pub fn inspector(&self) -> deno_core::futures::channel::mpsc::UnboundedSender<deno_core::InspectorSessionProxy> {
        self.worker.js_runtime.inspector().get_session_sender()
    }

    /// Ends the cell if it keeps more than `limit` alive, in its heap and its buffers together.
    pub fn enforce_memory_limit(&mut self, limit: usize) {
        let isolate = self.worker.js_runtime.v8_isolate();
        let is_over = |isolate: &mut v8::Isolate| {
            let heap = isolate.get_heap_statistics();
            heap.used_heap_size() + heap.external_memory() > limit
        };
        if is_over(isolate) {
            isolate.low_memory_notification();
            if is_over(isolate) {
                raw::exit(fatal::OUT_OF_MEMORY);
            }
        }
    }

    /// Gives back memory, if there is enough to be worth it.
    pub fn trim_memory(&mut self) {
        loader::finish_idle_work(&mut self.worker.js_runtime);
        let isolate = self.worker.js_runtime.v8_isolate();
        let heap = isolate.get_heap_statistics();
        if heap.total_physical_size() + heap.external_memory() > self.trimmed_size + MIN_GROWTH_TO_TRIM {
            isolate.low_memory_notification();
            pages::trim_heap();
            let heap = isolate.get_heap_statistics();
            self.trimmed_size = heap.total_physical_size() + heap.external_memory();
        }
    }
}

/// The runtime's ops.
struct Ops;

impl plugcell_runtime_snapshot::Cell for Ops {
    fn send(&self, kind: u8, id: u32, method: &str, json: &str, texts: &[String]) -> Result<(), String> {
        // During the warm-up there is no host to send to.
        let Some(Cell { link, .. }) = CELL.get() else { return Ok(()) };
        let kind = Kind::try_from(kind).map_err(|malformed| malformed.to_string())?;
        let mut frame = FrameWriter::new(kind, id, method);
        frame.text(json);
        link.write(&frame.finish(texts.iter().map(String::as_str).collect()))?;
        link.answered.fetch_add(matches!(kind, Kind::Reply | Kind::Failure).into(), Ordering::Relaxed);
        Ok(())
    }

    fn prepare(&self, entry: String, others: Vec<String>) -> LocalBoxFuture<'static, Result<(), JsErrorBox>> {
        Box::pin(async move { loader::prepare(&entry, &others).await.map_err(loader::to_js) })
    }

    fn refused(&self, message: &str) -> String {
        denial::explain(message)
    }

    fn prepare_fetch(&self, state: &mut OpState) -> Result<(), JsErrorBox> {
        CELL.get().map_or(Ok(()), |cell| net::install_client(state, &cell.spec))
    }

    fn check_watch(&self, path: &str, recursive: bool) -> Result<(), JsErrorBox> {
        fs::check_watch(path.as_ref(), recursive).map_err(JsErrorBox::from_err)
    }

    fn may_signal(&self) -> bool {
        CELL.get().is_some_and(|cell| cell.spec.kernel.is_some() && cell.grants.load().may_run())
    }

    fn send_signal(&self, pid: i32, signal: i32) -> i32 {
        raw::send_signal(pid, signal).map_or_else(|errno| errno as i32, |()| 0)
    }

    fn builtin(&self, specifier: &str) -> Option<String> {
        embedded::named(specifier).map(embedded::url_of)
    }

    fn package(&self, specifier: &str) -> Option<String> {
        CELL.get()?.modules.package(specifier).map(|directory| directory.display().to_string())
    }
}
