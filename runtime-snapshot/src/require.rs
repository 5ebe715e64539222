//! The ops of `require`: two that plugcell adds, and replacements for three of Deno's, which make system
//! calls and copies for every module.

use std::sync::OnceLock;

use deno_core::{OpDecl, op2, v8};
use deno_error::JsErrorBox;

/// The body of a function to compile.
pub struct FunctionSource<'s, 'a> {
    /// The source text.
    pub text: v8::Local<'s, v8::String>,
    /// The script's name in stack traces, and the referrer of its `import()` calls.
    pub url: &'a str,
    /// The names of the function's parameters.
    pub parameters: &'a [v8::Local<'s, v8::String>],
    /// V8's host-defined options.
    pub host_options: Option<v8::Local<'s, v8::Data>>,
}

/// What a cell does for `require`.
pub trait RequireHost: Sync {
    /// The real path that Node's algorithm gives for `request`, or `None` to let Deno's resolver decide.
    /// The items of `directories` and `extensions` are separated by NUL.
    fn find_path(&self, request: &str, directories: &str, extensions: &str) -> Option<String>;

    /// The local file that `import` would load for `request` in the file `parent`.
    fn resolve_as_import(&self, request: &str, parent: &str) -> Option<String>;

    /// The target of `request` in the `exports` of the package that contains the file `parent`, if it names that package.
    fn find_own_export(&self, request: &str, parent: &str) -> Option<String>;

    /// `path` without links, if it exists and the grants allow reading it.
    fn get_real_path(&self, path: &str) -> Result<String, JsErrorBox>;

    /// Compiles a CommonJS module. With `None`, an exception has been thrown in `scope`.
    fn compile_function<'s>(
        &self,
        scope: &mut v8::PinScope<'s, '_>,
        function: FunctionSource<'s, '_>,
    ) -> Option<v8::Local<'s, v8::Function>>;
}

pub(crate) static HOST: OnceLock<&'static dyn RequireHost> = OnceLock::new();

fn get_host() -> Result<&'static dyn RequireHost, JsErrorBox> {
    HOST.get().copied().ok_or_else(|| JsErrorBox::generic("require cannot load a file while the snapshot is made"))
}

#[op2]
#[string]
pub(crate) fn op_cell_find_path(
    #[string] request: &str,
    #[string] directories: &str,
    #[string] extensions: &str,
) -> Option<String> {
    HOST.get()?.find_path(request, directories, extensions)
}

#[op2]
#[string]
pub(crate) fn op_cell_resolve_as_import(#[string] request: &str, #[string] parent: &str) -> Option<String> {
    HOST.get()?.resolve_as_import(request, parent)
}

#[op2]
#[string]
fn op_get_real_path(#[string] path: &str) -> Result<String, JsErrorBox> {
    get_host()?.get_real_path(path)
}

#[op2]
#[string]
fn op_find_own_export(#[string] parent: &str, #[string] request: &str) -> Option<String> {
    HOST.get()?.find_own_export(request, parent)
}

/// Returns `[function, null]`, or `[null, [thrown, isNativeError, isCompileError]]`.
#[op2(reentrant)]
fn op_compile_module_function<'s, 'i>(
    scope: &mut v8::PinScope<'s, 'i>,
    text: v8::Local<'s, v8::String>,
    #[string] url: String,
    host_options: Option<v8::Local<'s, v8::Array>>,
    names: v8::Local<'s, v8::Array>,
) -> Result<v8::Local<'s, v8::Value>, JsErrorBox> {
    let host = get_host()?;
    let mut parameters = Vec::new();
    for index in 0..names.length() {
        parameters.extend(names.get_index(scope, index).and_then(|name| name.try_cast::<v8::String>().ok()));
    }
    let host_options = host_options.map(|list| {
        let options = v8::PrimitiveArray::new(scope, list.length() as usize);
        for index in 0..list.length() {
            if let Some(option) = list.get_index(scope, index).and_then(|item| item.try_cast::<v8::Primitive>().ok()) {
                options.set(scope, index as usize, option);
            }
        }
        v8::Local::<v8::Data>::from(options)
    });
    v8::tc_scope!(let scope, scope);
    let null: v8::Local<v8::Value> = v8::null(scope).into();
    let function = FunctionSource { text, url: &url, parameters: &parameters, host_options };
    let pair: [v8::Local<v8::Value>; 2] = match host.compile_function(scope, function) {
        Some(compiled) => [compiled.into(), null],
        None => {
            let thrown = scope.exception().unwrap_or(null);
            let (is_native, is_compile) =
                (v8::Boolean::new(scope, thrown.is_native_error()), v8::Boolean::new(scope, true));
            [null, v8::Array::new_with_elements(scope, &[thrown, is_native.into(), is_compile.into()]).into()]
        }
    };
    Ok(v8::Array::new_with_elements(scope, &pair).into())
}

/// Gives `op` plugcell's implementation, if it is one of the three.
pub(crate) fn replace_op(op: OpDecl) -> OpDecl {
    match op.name {
        "op_require_real_path" => op.with_implementation_from(&op_get_real_path()),
        "op_require_try_self" => op.with_implementation_from(&op_find_own_export()),
        "op_compile_function" => op.with_implementation_from(&op_compile_module_function()),
        _ => op,
    }
}
