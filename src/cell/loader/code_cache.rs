//! V8's compiled code, for ES modules, CommonJS modules and Deno's own lazily loaded ones.
//!
//! V8 compiles a function at its first call, so code that is saved right after parsing lacks most of
//! what a start needs. The main isolate therefore saves a script's code at the end of the turn that
//! ran it, and refines that once, when the cell is first idle.

use std::borrow::Cow;
use std::cell::RefCell;

use deno_core::v8::script_compiler::{self, CompileOptions, NoCacheReason, Source};
use deno_core::{FastString, SourceCodeCacheInfo, v8};
use twox_hash::XxHash64;

use super::cache::{Kind, compute_hash};
use super::sources::MIN_MAPPED_SIZE;
use crate::cell::Cell;
use crate::embedded;

/// Bounds the scripts that are kept alive for saving, in a plugin that compiles without end.
const MAX_TRACKED_COUNT: usize = 50_000;

/// How to find a script's current code.
pub(super) enum Handle {
    /// Compiling the same source again gives the isolate's existing script.
    ModuleSource(FastString),
    /// Likewise, for one of Deno's scripts.
    RuntimeSource(&'static str),
    Module(v8::Global<v8::UnboundModuleScript>),
    Function(v8::Global<v8::Function>),
}

struct Script {
    url: String,
    version: u64,
    handle: Handle,
    /// The size of its code in the cache.
    saved_size: usize,
}

struct TrackedScripts {
    unsaved: Vec<Script>,
    /// `None` after the refinement.
    unrefined: Option<Vec<Script>>,
}

thread_local! {
    static TRACKED: RefCell<TrackedScripts> =
        const { RefCell::new(TrackedScripts { unsaved: Vec::new(), unrefined: Some(Vec::new()) }) };
    static IS_MAIN_THREAD: bool = std::thread::current().name() == Some("main");
}

impl Handle {
    fn get_kind(&self) -> Kind {
        match self {
            Self::ModuleSource(_) | Self::Module(_) => Kind::ModuleCode,
            Self::RuntimeSource(_) | Self::Function(_) => Kind::FunctionCode,
        }
    }
}

/// V8 checks only the length of the source, and rejects code that was made with other flags.
fn compute_version(source_hash: u64) -> u64 {
    source_hash ^ u64::from(script_compiler::cached_data_version_tag())
}

/// The origin that Deno gives a script.
fn create_origin<'s>(
    scope: &v8::PinScope<'s, '_>,
    url: &str,
    is_module: bool,
    options: Option<v8::Local<'s, v8::Data>>,
) -> Option<v8::ScriptOrigin<'s>> {
    let name = v8::String::new(scope, url)?.into();
    Some(v8::ScriptOrigin::new(scope, name, 0, 0, false, 0, None, false, false, is_module, options))
}

impl Script {
    fn serialize(&mut self, scope: &mut v8::PinScope) -> Option<Vec<u8>> {
        v8::scope!(let scope, scope);
        v8::tc_scope!(let scope, scope);
        let code = match &self.handle {
            Handle::ModuleSource(text) => {
                let origin = create_origin(scope, &self.url, true, None)?;
                let mut source = Source::new(text.v8_string(scope).ok()?, Some(&origin));
                let script = script_compiler::compile_module(scope, &mut source)?.get_unbound_module_script(scope);
                self.handle = Handle::Module(v8::Global::new(scope, script));
                script.create_code_cache()
            }
            Handle::RuntimeSource(text) => {
                let origin = create_origin(scope, &self.url, false, None)?;
                let mut source = Source::new(FastString::from_static(text).v8_string(scope).ok()?, Some(&origin));
                let parameters = [v8::String::new(scope, "__bootstrap")?];
                let (options, reason) = (CompileOptions::NoCompileOptions, NoCacheReason::NoReason);
                script_compiler::compile_function(scope, &mut source, &parameters, &[], options, reason)?
                    .create_code_cache()
            }
            Handle::Module(script) => v8::Local::new(scope, script).create_code_cache(),
            Handle::Function(function) => v8::Local::new(scope, function).create_code_cache(),
        };
        code.map(|code| code.to_vec())
    }
}

impl Cell {
    /// Whether code is saved after it has run. A Worker has no end of turn, and the sealed file closes early.
    fn defers_saving(&self) -> bool {
        self.modules.is_sealed() && IS_MAIN_THREAD.with(|is_main| *is_main)
    }

    fn is_code_cached(&self, url: &str, source_size: usize) -> bool {
        let is_inline = url.starts_with("data:") || url.starts_with("blob:");
        !is_inline && (source_size >= MIN_MAPPED_SIZE || self.modules.is_sealed() && url.contains("/node_modules/"))
    }

    fn find_code(&self, kind: Kind, url: &str, version: u64) -> Option<Cow<'static, [u8]>> {
        self.modules.cache.get(self.modules.is_sealed(), kind, url, version)
    }

    fn save_code(&self, kind: Kind, url: &str, version: u64, code: &[u8]) {
        self.modules.cache.put(self.modules.is_sealed(), kind, url, version, code);
    }

    fn track_script(url: &str, version: u64, handle: Handle, saved_size: Option<usize>) {
        TRACKED.with_borrow_mut(|TrackedScripts { unsaved, unrefined }| {
            let list = if saved_size.is_some() { unrefined.as_mut() } else { Some(unsaved) };
            if let Some(list) = list.filter(|list| list.len() < MAX_TRACKED_COUNT) {
                list.push(Script { url: url.to_owned(), version, handle, saved_size: saved_size.unwrap_or(0) });
            }
        });
    }

    /// What to give Deno with a script that it compiles. With `None`, it does not save the code itself.
    fn prepare_code(&self, url: &str, source_hash: u64, handle: Handle) -> Option<SourceCodeCacheInfo> {
        let hash = compute_version(source_hash);
        let data = self.find_code(handle.get_kind(), url, hash);
        if !self.defers_saving() {
            return Some(SourceCodeCacheInfo { hash, data });
        }
        Self::track_script(url, hash, handle, data.as_ref().map(|data| data.len()));
        data.map(|data| SourceCodeCacheInfo { hash, data: Some(data) })
    }

    pub(super) fn prepare_module_code(&self, url: &str, text: FastString) -> Option<SourceCodeCacheInfo> {
        let source_hash = self.is_code_cached(url, text.len()).then(|| XxHash64::oneshot(0, text.as_bytes()))?;
        self.prepare_code(url, source_hash, Handle::ModuleSource(text))
    }

    /// For one of Deno's modules that the snapshot left out. Its text is fixed by the cache's build id.
    pub(super) fn prepare_runtime_code(&self, url: &str) -> Option<SourceCodeCacheInfo> {
        let handle = match find_source(embedded::SNAPSHOT.scripts, url) {
            Some(text) => Handle::RuntimeSource(text),
            None => Handle::ModuleSource(FastString::from_static(find_source(embedded::SNAPSHOT.modules, url)?)),
        };
        self.prepare_code(url, 0, handle)
    }

    /// Saves code that Deno has made, because saving is not deferred or V8 rejected the cached code.
    pub(super) fn save_eager_code(&self, url: &str, version: u64, code: &[u8]) {
        let is_script = find_source(embedded::SNAPSHOT.scripts, url).is_some();
        self.save_code(if is_script { Kind::FunctionCode } else { Kind::ModuleCode }, url, version, code);
    }

    /// Saves the code of the scripts that have been compiled since the last call.
    pub(super) fn save_new_code(&self, js: &mut deno_core::JsRuntime) {
        let unsaved = TRACKED.with_borrow_mut(|tracked| std::mem::take(&mut tracked.unsaved));
        if unsaved.is_empty() {
            return;
        }
        deno_core::scope!(scope, js);
        for mut script in unsaved {
            if let Some(code) = script.serialize(scope) {
                self.save_code(script.handle.get_kind(), &script.url, script.version, &code);
                Self::track_script(&script.url, script.version, script.handle, Some(code.len()));
            }
        }
    }

    /// Saves again the code that has grown, unless an earlier cell has done so for the same scripts.
    pub(super) fn refine_code(&self, js: &mut deno_core::JsRuntime) {
        let scripts = TRACKED.with_borrow_mut(|tracked| tracked.unrefined.take()).unwrap_or_default();
        let name = scripts.iter().fold(0_u64, |sum, script| sum.wrapping_add(script.version)).to_string();
        if scripts.is_empty() || self.find_code(Kind::RefinementMark, &name, 0).is_some() {
            return;
        }
        deno_core::scope!(scope, js);
        for mut script in scripts {
            if let Some(code) = script.serialize(scope).filter(|code| code.len() > script.saved_size * 21 / 20) {
                self.save_code(script.handle.get_kind(), &script.url, script.version, &code);
            }
        }
        self.save_code(Kind::RefinementMark, &name, 0, &[]);
    }
}

fn find_source(table: &[(&str, &'static str)], url: &str) -> Option<&'static str> {
    table.binary_search_by_key(&url, |(specifier, _)| *specifier).ok().map(|index| table[index].1)
}

/// Hashes the text without copying it, in the representation that V8 has chosen.
fn hash_string(scope: &mut v8::PinScope, text: v8::Local<v8::String>) -> u64 {
    match v8::ValueView::new(scope, text).data() {
        v8::ValueViewData::OneByte(bytes) => XxHash64::oneshot(0, bytes),
        v8::ValueViewData::TwoByte(units) => compute_hash(units),
    }
}

/// Compiles a CommonJS module. The text is hashed here, since a `require` hook may have changed it.
pub(super) fn compile_function<'s>(
    cell: Option<&Cell>,
    scope: &mut v8::PinScope<'s, '_>,
    function: plugcell_runtime_snapshot::FunctionSource<'s, '_>,
) -> Option<v8::Local<'s, v8::Function>> {
    let plugcell_runtime_snapshot::FunctionSource { text, url, parameters, host_options } = function;
    let origin = create_origin(scope, url, false, host_options)?;
    let cell = cell.filter(|cell| url.starts_with("file:") && cell.is_code_cached(url, text.length()));
    let version = if cell.is_some() { compute_version(hash_string(scope, text)) } else { 0 };
    let cached = cell.and_then(|cell| cell.find_code(Kind::FunctionCode, url, version));
    let (mut source, options) = match &cached {
        Some(code) => (
            Source::new_with_cached_data(text, Some(&origin), v8::CachedData::new(code)),
            CompileOptions::ConsumeCodeCache,
        ),
        None => (Source::new(text, Some(&origin)), CompileOptions::NoCompileOptions),
    };
    let compiled =
        script_compiler::compile_function(scope, &mut source, parameters, &[], options, NoCacheReason::NoReason)?;
    let is_accepted = source.get_cached_data().is_some_and(|data| !data.rejected());
    let saved_size = cached.as_ref().filter(|_| is_accepted).map(|code| code.len());
    match cell {
        Some(cell) if cell.defers_saving() => {
            Cell::track_script(url, version, Handle::Function(v8::Global::new(scope, compiled)), saved_size);
        }
        Some(cell) if saved_size.is_none() => {
            if let Some(code) = compiled.create_code_cache() {
                cell.save_code(Kind::FunctionCode, url, version, &code);
            }
        }
        _ => {}
    }
    Some(compiled)
}
