//! Loads a plugin's modules, in its cell and after confinement. Only a download waits for the host.

mod access;
mod cache;
mod code_cache;
mod graph;
mod require;
mod resolutions;
mod sources;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::pin::Pin;
use std::sync::Arc;

use deno_ast::MediaType;
use deno_core::error::ModuleLoaderError;
use deno_core::{
    FastString, JsRuntime, ModuleLoadOptions, ModuleLoadReferrer, ModuleLoadResponse, ModuleLoader, ModuleSource,
    ModuleSourceCode, ModuleType, RequestedModuleType, ResolutionKind, SourceCodeCacheInfo,
};
use deno_error::JsErrorBox;
use deno_runtime::deno_web::BlobStore;
use node_resolver::PackageJsonResolver;
use sys_traits::impls::RealSys;
use url::Url;

pub(super) use self::cache::{SealedFile, open_sealed_file};
pub(super) use self::graph::Modules;
pub(super) use self::require::RequireOps;
use self::sources::{SourceFile, Text};
use super::{CELL, Cell};
use crate::compile::project::Syntax;
use crate::compile::resolve::{is_in_package, is_remote, resolve_builtin};
use crate::compile::transpile::{compile, format_url};
use crate::compile::{lookup, package_json, wrap};
use crate::embedded;
use crate::error::{Error, ErrorCode, Result};

/// What plugins get for `node:process`.
const PROCESS: &str = "plugcell:///runtime/process.ts";
/// Likewise for `node:module`.
const MODULE: &str = "plugcell:///runtime/module.ts";

fn failed(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::LoadFailed, message)
}

fn cell() -> Result<&'static Cell> {
    CELL.get().ok_or_else(|| failed("the template loads only the program's own modules"))
}

pub(super) fn to_js(error: Error) -> JsErrorBox {
    let class = if error.code == ErrorCode::PermissionDenied { "NotCapable" } else { "Error" };
    let help = error.help.as_ref().map(|help| format!("\nhelp: {help}")).unwrap_or_default();
    JsErrorBox::new(class, format!("{error}{help}"))
}

pub(super) async fn prepare(url: &str, others: &[String]) -> Result<()> {
    match CELL.get() {
        Some(cell) => cell.prepare(Url::parse(url).map_err(failed)?, others).await,
        None => Ok(()),
    }
}

/// Saves what the main isolate has loaded in one turn of its event loop. Files may change before the next.
pub(super) fn finish_turn(js: &mut JsRuntime) {
    let has_loaded = lookup::end_memo();
    if let Some(cell) = CELL.get() {
        cell.save_new_code(js);
        cell.modules.cache.flush();
        if has_loaded {
            access::clear_decisions();
            cell.modules.cache.release_pages();
        }
    }
}

/// Adds the functions that have run since the start to the cache, and gives back the mapped file's pages.
pub(super) fn finish_idle_work(js: &mut JsRuntime) {
    if let Some(cell) = CELL.get() {
        cell.refine_code(js);
        cell.modules.cache.flush();
        cell.modules.cache.release_pages();
    }
}

/// V8 uses ASCII text from the mapped file in place.
fn to_fast_string(text: Text) -> FastString {
    match text {
        Cow::Borrowed(text) => FastString::from_static(text),
        Cow::Owned(text) => text.into(),
    }
}

/// The loader of one isolate, for `import` and for `require`.
pub(super) struct Loader {
    pub blobs: Arc<BlobStore>,
}

/// A module's type and its code, as V8 is to have them.
type Source = (ModuleType, ModuleSourceCode);

fn javascript(code: impl Into<FastString>) -> Source {
    (ModuleType::JavaScript, ModuleSourceCode::String(code.into()))
}

fn json(url: &Url, text: String, requested: &RequestedModuleType) -> Result<Source> {
    match requested {
        RequestedModuleType::Json => Ok((ModuleType::Json, ModuleSourceCode::String(text.into()))),
        _ => wrap::json(&text).map(javascript).map_err(|cause| failed(format!("{}: {cause}", format_url(url)))),
    }
}

fn embedded_source(url: &Url, path: &str, requested: &RequestedModuleType) -> Result<Source> {
    let text = embedded::get(path).ok_or_else(|| failed(format!("the program has no module {path}")))?;
    CELL.get().inspect(|cell| cell.modules.builtins.lock().push(url.to_string()));
    if path.ends_with(".json") {
        json(url, text.to_owned(), requested)
    } else {
        Ok(javascript(FastString::from_static(text)))
    }
}

/// A module whose URL holds or names its text.
fn inline_source(url: &Url, bytes: &[u8], mime: &str, requested: &RequestedModuleType) -> Result<Source> {
    let text = String::from_utf8_lossy(bytes).into_owned();
    match MediaType::from_content_type(url, mime) {
        MediaType::Json => json(url, text, requested),
        kind @ (MediaType::TypeScript | MediaType::Tsx | MediaType::Jsx) => {
            compile(url, &text, kind, &Syntax::default()).map(|compiled| javascript(compiled.code))
        }
        _ => Ok(javascript(text)),
    }
}

impl Cell {
    fn source(&self, url: &Url, requested: &RequestedModuleType) -> Result<Source> {
        let file = self.open_source(url)?;
        match (requested, self.media_type(url)?) {
            (RequestedModuleType::Text, _) => {
                Ok((ModuleType::Text, ModuleSourceCode::String(to_fast_string(self.get_text(&file)?))))
            }
            (_, MediaType::Json) => json(url, self.get_text(&file)?.into_owned(), requested),
            (_, MediaType::Wasm) => {
                Ok((ModuleType::Wasm, ModuleSourceCode::Bytes(self.read_bytes(&file)?.into_boxed_slice().into())))
            }
            _ if url.path().ends_with(".node") => {
                Err(failed(format!("{}: a native addon loads only through require()", format_url(url))))
            }
            (_, media_type) if self.is_plain_module(&file, media_type) => {
                Ok(javascript(to_fast_string(self.get_text(&file)?)))
            }
            _ if self.get_outline(&file)?.commonjs.is_none() || url.scheme() != "file" => {
                Ok(javascript(to_fast_string(self.get_compiled(&file)?)))
            }
            _ => {
                let mut names = BTreeSet::new();
                self.gather_exports(url, &mut names, &mut BTreeSet::new());
                Ok(javascript(wrap::commonjs(&self.file_of(url)?.to_string_lossy(), &names, !is_in_package(url))))
            }
        }
    }

    /// Whether `file` is an ES module that needs no parsing, as most of what packages load is.
    fn is_plain_module(&self, file: &SourceFile, media_type: MediaType) -> bool {
        let is_declared = || is_in_package(file.url) && self.modules.resolver.is_in_module_package(&file.real_path);
        self.modules.get_known_outline(file.url).is_none()
            && (media_type == MediaType::Mjs || media_type == MediaType::JavaScript && is_declared())
    }

    /// The names that a CommonJS module can be seen to export, its own and those that it passes on.
    fn gather_exports(&self, url: &Url, names: &mut BTreeSet<String>, seen: &mut BTreeSet<Url>) {
        let is_readable = url.to_file_path().is_ok_and(|path| self.may_read(&path));
        if is_readable
            && seen.insert(url.clone())
            && let Ok(outline) = self.open_source(url).and_then(|file| self.get_outline(&file))
            && let Some(found) = &outline.commonjs
        {
            names.extend(found.exports.iter().cloned());
            for other in found.reexports.iter().filter_map(|other| self.modules.resolver.resolve_required(other, url)) {
                self.gather_exports(&other, names, seen);
            }
        }
    }
}

fn finish(asked: &Url, found: &Url, source: Result<Source>) -> Result<ModuleSource, ModuleLoaderError> {
    let (kind, code, code_cache) = match (source.map_err(to_js)?, CELL.get()) {
        ((ModuleType::JavaScript, ModuleSourceCode::String(text)), Some(cell)) => {
            let (text, copy) = text.into_cheap_copy();
            (ModuleType::JavaScript, ModuleSourceCode::String(text), cell.prepare_module_code(found.as_str(), copy))
        }
        ((kind, code), _) => (kind, code, None),
    };
    Ok(ModuleSource::new_with_redirect(kind, code, asked, found, code_cache))
}

impl ModuleLoader for Loader {
    fn resolve(&self, specifier: &str, referrer: &str, _: ResolutionKind) -> Result<Url, ModuleLoaderError> {
        let resolved = match (CELL.get(), Url::parse(referrer)) {
            (Some(cell), Ok(referrer)) => cell.resolve(specifier, &referrer),
            _ => resolve_builtin(specifier, referrer).unwrap_or_else(|| Url::parse(specifier).map_err(failed)),
        };
        match resolved {
            Ok(url) if url.as_str() == "node:process" => Url::parse(PROCESS).map_err(failed),
            Ok(url) if url.as_str() == "node:module" => Url::parse(MODULE).map_err(failed),
            resolved => resolved,
        }
        .map_err(to_js)
    }

    fn import_meta_resolve(&self, specifier: &str, referrer: &str) -> Result<Url, ModuleLoaderError> {
        match (CELL.get(), Url::parse(referrer)) {
            (Some(cell), Ok(referrer)) => cell.locate(specifier, &referrer).map_err(to_js),
            _ => self.resolve(specifier, referrer, ResolutionKind::DynamicImport),
        }
    }

    fn load(&self, url: &Url, _: Option<&ModuleLoadReferrer>, options: ModuleLoadOptions) -> ModuleLoadResponse {
        let (url, requested) = (url.clone(), options.requested_module_type);
        let source = match (url.scheme(), cell()) {
            ("plugcell", _) => embedded_source(&url, &url.path()[1..], &requested),
            ("data", _) => {
                deno_runtime::deno_fetch::data_url::DataUrl::process(url.as_str()).map_err(failed).and_then(|data| {
                    inline_source(
                        &url,
                        &data.decode_to_vec().map_err(failed)?.0,
                        &data.mime_type().to_string(),
                        &requested,
                    )
                })
            }
            ("blob", _) if !options.is_synchronous => {
                let blob = self.blobs.get_object_url(url.clone());
                return ModuleLoadResponse::Async(Box::pin(async move {
                    let blob = blob.ok_or_else(|| to_js(failed(format!("{url} has been revoked"))))?;
                    finish(&url, &url, inline_source(&url, &blob.read_all().await, &blob.media_type, &requested))
                }));
            }
            (_, Ok(cell)) if is_remote(&url) && cell.modules.downloaded(&url).is_none() && !options.is_synchronous => {
                return ModuleLoadResponse::Async(Box::pin(async move {
                    let found = cell
                        .download(std::slice::from_ref(&url))
                        .await
                        .and_then(|mut found| found.remove(0))
                        .map_err(to_js)?;
                    finish(&url, &found, cell.source(&found, &requested))
                }));
            }
            (_, cell) => cell.and_then(|cell| cell.source(&url, &requested)),
        };
        ModuleLoadResponse::Sync(finish(&url, &url, source))
    }

    fn code_cache_ready(&self, url: Url, hash: u64, code: &[u8]) -> Pin<Box<dyn Future<Output = ()>>> {
        CELL.get().inspect(|cell| cell.save_eager_code(url.as_str(), hash, code));
        Box::pin(std::future::ready(()))
    }

    fn get_code_cache(&self, url: &Url, _: &str) -> Option<SourceCodeCacheInfo> {
        CELL.get()?.prepare_runtime_code(url.as_str())
    }

    fn get_source_map(&self, url: &str) -> Option<Cow<'_, [u8]>> {
        CELL.get()?.modules.get_source_map(url).map(|source_map| source_map.into_bytes().into())
    }
}

/// Creates a `package.json` reader that treats a file outside the grants as missing.
pub(super) fn create_package_reader() -> Arc<PackageJsonResolver<RealSys>> {
    package_json::create_reader(|path| {
        lookup::begin_memo();
        CELL.get().is_none_or(|cell| cell.may_read_package(path))
    })
}
