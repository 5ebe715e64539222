//! What `require` asks of the loader.

use std::borrow::Cow;
use std::io;
use std::path::Path;

use deno_ast::MediaType;
use deno_core::{FastString, v8};
use deno_error::JsErrorBox;
use deno_runtime::deno_node::NodeRequireLoader;
use deno_runtime::deno_permissions::PermissionsContainer;
use node_resolver::ResolutionMode;
use node_resolver::errors::PackageJsonLoadError;
use plugcell_runtime_snapshot::{FunctionSource, RequireHost};
use url::Url;

use super::{Loader, cell, code_cache, failed, to_fast_string, to_js};
use crate::cell::{CELL, Cell};
use crate::compile::lookup::{self, FileKind, Status};
use crate::compile::resolve::{is_in_package, is_path_specifier};
use crate::error::Result;
use crate::grants::Permission;

impl Cell {
    /// Whether `require` may ask about a path. It looks for `node_modules` in every directory above a
    /// module, and for each extension.
    fn may_inspect(&self, Status { real_path, kind, .. }: &Status) -> bool {
        let is_searched = || {
            self.may_probe(real_path)
                || real_path.iter().any(|part| part == "node_modules")
                || *real_path == self.spec.root
        };
        self.may_read(real_path) || *kind != FileKind::File && is_searched()
    }

    fn load_required(&self, path: &Path) -> Result<FastString> {
        let url =
            Url::from_file_path(path).map_err(|()| failed(format!("{} is not an absolute path", path.display())))?;
        let source = self.open_source(&url)?;
        let text = match MediaType::from_path(path).is_emittable() {
            true => self.get_outline(&source).and_then(|_| self.get_compiled(&source)),
            false => self.get_text(&source),
        };
        text.map(to_fast_string)
    }
}

/// Looks up `path`, and again without the memo if it is missing: the plugin may have just created it.
fn get_current_status(path: &Path) -> std::rc::Rc<Status> {
    lookup::begin_memo();
    let status = lookup::get_status(path);
    if status.kind == FileKind::Missing && path.exists() {
        lookup::end_memo();
        return lookup::get_status(path);
    }
    status
}

impl NodeRequireLoader for Loader {
    fn ensure_read_permission<'a>(
        &self,
        _: &mut PermissionsContainer,
        path: Cow<'a, Path>,
    ) -> Result<Cow<'a, Path>, JsErrorBox> {
        let (cell, status) = (cell().map_err(to_js)?, get_current_status(&path));
        match status.real_path.file_name() {
            _ if cell.may_inspect(&status) => Ok(path),
            Some(name) if name == "package.json" => Ok(Path::new("/dev/null/package.json").into()),
            _ => Err(to_js(cell.record_denial(Permission::Read(Some(status.real_path.clone()))))),
        }
    }

    fn load_text_file_lossy(&self, path: &Path) -> Result<FastString, JsErrorBox> {
        cell().and_then(|cell| cell.load_required(path)).map_err(to_js)
    }

    fn is_maybe_cjs(&self, url: &Url) -> Result<bool, PackageJsonLoadError> {
        // Where this says yes wrongly, `require` sees the module's syntax and tries again.
        let known = CELL.get().and_then(|cell| cell.modules.get_known_outline(url));
        Ok(known.map_or(!url.path().ends_with(".mjs"), |outline| outline.commonjs.is_some()))
    }

    fn is_maybe_cjs_from_require(&self, url: &Url) -> Result<bool, PackageJsonLoadError> {
        self.is_maybe_cjs(url)
    }
}

/// The cell's side of the ops in `runtime-snapshot/src/require.rs`.
pub(in crate::cell) struct RequireOps;

impl RequireHost for RequireOps {
    fn find_path(&self, request: &str, directories: &str, extensions: &str) -> Option<String> {
        CELL.get()?.find_required(request, directories, extensions)
    }

    fn resolve_as_import(&self, request: &str, parent: &str) -> Option<String> {
        let parent = Url::from_file_path(parent).ok()?;
        // A published package's `require` fails where Node's does, unless it names a file of its own.
        if is_in_package(&parent) && (!request.starts_with('.') || !MediaType::from_specifier(&parent).is_emittable()) {
            return None;
        }
        let path = CELL.get()?.resolve(request, &parent).ok()?.to_file_path().ok()?;
        path.into_os_string().into_string().ok()
    }

    fn find_own_export(&self, request: &str, parent: &str) -> Option<String> {
        let resolver = &CELL.get().filter(|_| !is_path_specifier(request))?.modules.resolver;
        let target = resolver.find_own_export(request, Path::new(parent), ResolutionMode::Require)??;
        target.into_os_string().into_string().ok()
    }

    fn get_real_path(&self, path: &str) -> Result<String, JsErrorBox> {
        let (cell, status) = (cell().map_err(to_js)?, get_current_status(Path::new(path)));
        match status.kind {
            _ if !cell.may_inspect(&status) => {
                Err(to_js(cell.record_denial(Permission::Read(Some(status.real_path.clone())))))
            }
            FileKind::Missing => Err(JsErrorBox::from_err(io::Error::from(nix::Error::ENOENT))),
            _ => Ok(status.real_path.to_string_lossy().into_owned()),
        }
    }

    fn compile_function<'s>(
        &self,
        scope: &mut v8::PinScope<'s, '_>,
        function: FunctionSource<'s, '_>,
    ) -> Option<v8::Local<'s, v8::Function>> {
        code_cache::compile_function(CELL.get(), scope, function)
    }
}
