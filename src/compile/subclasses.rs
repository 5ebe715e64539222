//! Allternit's quick start declares a plugin's class and starts a runtime, and may neither export
//! nor construct that class. Only the module itself can reach it.

use deno_ast::swc::ast::{Decl, Stmt};
use deno_ast::{ModuleItemRef, ParsedSource};

/// JavaScript to append to such a module. `BasePlugin` in `js/sdk/allternit/mod.ts` has the method that it calls.
pub(super) fn trailer(source: &ParsedSource) -> String {
    if !source.text().contains("PluginRuntime") {
        return String::new();
    }
    let announce = |item: ModuleItemRef<'_>| match item {
        ModuleItemRef::Stmt(Stmt::Decl(Decl::Class(class))) if !class.declare && class.class.super_class.is_some() => {
            Some(format!(";{}[Symbol.for(\"plugcell.declared\")]?.();\n", class.ident.sym))
        }
        _ => None,
    };
    source.program_ref().body().filter_map(announce).collect()
}
