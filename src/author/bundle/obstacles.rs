//! What would stop working if a module were moved into one file with others.

use deno_ast::swc::ast::{CallExpr, Callee, Expr, Ident, Lit, MemberExpr, NewExpr};
use deno_ast::swc::ecma_visit::{Visit, VisitWith};
use deno_ast::{MediaType, SourcePos, SourceRangedForSpanned};

use super::refused;
use crate::author::graph::{Link, Module, is_built_in, is_own};
use crate::compile::transpile::{format_url, parse};
use crate::error::Result;

pub(super) fn check(module: &Module) -> Result<()> {
    if !module.is_script() {
        let error =
            || refused(format!("{}: only JavaScript, TypeScript and JSON can be bundled", format_url(&module.url)));
        return (module.media_type == MediaType::Json).then_some(()).ok_or_else(error);
    }
    let is_commonjs = module.compiled.outline.commonjs.is_some();
    for Link { import, target } in &module.links {
        let is_late = import.is_optional && !(import.is_required && is_commonjs);
        if is_late && target.as_ref().is_ok_and(|target| !is_built_in(target)) {
            let (at, specifier) = (module.at(import.position), &import.specifier);
            return Err(refused(format!("{at}: \"{specifier}\" is loaded while the code runs; import it statically")));
        }
    }
    // Packages often have such code on paths that a plugin never takes.
    if is_own(&module.url) {
        let (source, mut search) = (parse(&module.url, &module.source, module.media_type)?, Search(None));
        source.program().visit_with(&mut search);
        if let Some((position, why)) = search.0 {
            let at = source.text_info_lazy().line_and_column_display(position);
            return Err(refused(format!("{}: {why}", module.at((at.line_number, at.column_number)))));
        }
    }
    Ok(())
}

struct Search(Option<(SourcePos, &'static str)>);

const FINDS_FILES: &str = "it finds a file by its own location, and the bundle has no other files";

/// The `name` of `import.meta.name`.
fn meta_property(member: &MemberExpr) -> Option<&str> {
    member.prop.as_ident().filter(|_| member.obj.is_meta_prop()).map(|name| &*name.sym)
}

impl Visit for Search {
    fn visit_call_expr(&mut self, call: &CallExpr) {
        let is_literal = matches!(call.args.first().map(|argument| &*argument.expr), Some(Expr::Lit(Lit::Str(_))));
        if matches!(call.callee, Callee::Import(_)) && !is_literal {
            self.0.get_or_insert((call.start(), "what this import() loads is not known until the code runs"));
        }
        call.visit_children_with(self);
    }

    fn visit_new_expr(&mut self, new: &NewExpr) {
        let base = new.args.iter().flatten().nth(1).and_then(|argument| argument.expr.as_member());
        if new.callee.is_ident_ref_to("URL") && base.and_then(meta_property) == Some("url") {
            self.0.get_or_insert((new.start(), FINDS_FILES));
        }
        new.visit_children_with(self);
    }

    fn visit_member_expr(&mut self, member: &MemberExpr) {
        if matches!(meta_property(member), Some("dirname" | "resolve")) {
            self.0.get_or_insert((member.start(), FINDS_FILES));
        }
        member.visit_children_with(self);
    }

    fn visit_ident(&mut self, name: &Ident) {
        if name.sym == "__dirname" {
            self.0.get_or_insert((name.start(), FINDS_FILES));
        }
    }
}
