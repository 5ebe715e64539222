//! A cell whose entry is a program: it is the main module, and the process ends when Node's would.

use std::io;
use std::path::Path;

use deno_core::error::CoreError;
use deno_runtime::worker::MainWorker;
use url::Url;

use super::loader;
use crate::confine::raw;

fn exit_with_error(error: &CoreError) -> ! {
    super::finish(Err(io::Error::other(error.to_string())))
}

/// Loads `entry` and what it imports, and begins to evaluate it. The cell's event loop does the rest.
pub(super) async fn start(worker: &mut MainWorker, entry: &Path) -> io::Result<()> {
    let url = Url::from_file_path(entry).map_err(|()| io::Error::other("the entry's path is not absolute"))?;
    let id = worker.js_runtime.load_main_es_module(&url).await.unwrap_or_else(|error| exit_with_error(&error));
    let evaluation = worker.js_runtime.mod_evaluate(id);
    deno_core::unsync::spawn(async move { evaluation.await.unwrap_or_else(|error| exit_with_error(&error)) });
    Ok(())
}

/// Ends the process now that its event loop has ended with `result`, unless `beforeExit` starts more work.
pub(super) fn exit_unless_revived(worker: &mut MainWorker, result: Result<(), CoreError>) {
    result.unwrap_or_else(|error| exit_with_error(&error));
    if worker.dispatch_process_beforeexit_event().unwrap_or(false) {
        return;
    }
    let _ = worker.dispatch_process_exit_event();
    // A short session is never idle for long enough to add the functions that it ran to the code cache.
    if worker.exit_code() == 0 {
        loader::finish_idle_work(&mut worker.js_runtime);
    }
    raw::exit(worker.exit_code())
}
