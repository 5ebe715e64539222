//! The names under which a module calls `require`.

use std::collections::HashSet;

use deno_ast::ParsedSource;
use deno_ast::swc::ast::{self, Expr};
use deno_ast::swc::ecma_visit::{Visit, VisitWith};

const FACTORY_NAME: &str = "createRequire";

/// Scopes are ignored, since a call that is wrongly taken for `require` is only an optional import.
#[derive(Default)]
pub(super) struct RequireNames {
    /// Local names of `createRequire`.
    factories: HashSet<String>,
    /// Variables that are given its result.
    functions: HashSet<String>,
}

impl RequireNames {
    pub fn find(source: &ParsedSource) -> Self {
        let mut names = Self::default();
        if source.text().contains(FACTORY_NAME) {
            source.program().visit_with(&mut names);
        }
        names
    }

    /// Whether `expression` is a `require` function. `__require` is bundlers' wrapper of one.
    pub fn is_require(&self, expression: &Expr) -> bool {
        match expression.unwrap_parens() {
            Expr::Ident(name) => matches!(&*name.sym, "require" | "__require") || self.functions.contains(&*name.sym),
            Expr::Call(call) => call.callee.as_expr().is_some_and(|callee| self.is_factory(callee)),
            _ => false,
        }
    }

    /// Whether `expression` is `require.resolve` or `import.meta.resolve`.
    pub fn is_resolve(&self, expression: &Expr) -> bool {
        let member = expression.as_member().filter(|member| member.prop.is_ident_with("resolve"));
        member.is_some_and(|member| member.obj.is_meta_prop() || self.is_require(&member.obj))
    }

    fn is_factory(&self, expression: &Expr) -> bool {
        match expression.unwrap_parens() {
            Expr::Ident(name) => &*name.sym == FACTORY_NAME || self.factories.contains(&*name.sym),
            Expr::Member(member) => member.prop.is_ident_with(FACTORY_NAME),
            _ => false,
        }
    }
}

impl Visit for RequireNames {
    fn visit_import_named_specifier(&mut self, specifier: &ast::ImportNamedSpecifier) {
        if specifier.imported.as_ref().is_some_and(|name| name.atom().as_str() == FACTORY_NAME) {
            self.factories.insert(specifier.local.sym.to_string());
        }
    }

    fn visit_var_declarator(&mut self, declarator: &ast::VarDeclarator) {
        if let Some(name) = declarator.name.as_ident()
            && declarator.init.as_ref().is_some_and(|value| self.is_require(value))
        {
            self.functions.insert(name.id.sym.to_string());
        }
        declarator.visit_children_with(self);
    }

    fn visit_assign_expr(&mut self, assignment: &ast::AssignExpr) {
        if let Some(name) = assignment.left.as_ident()
            && self.is_require(&assignment.right)
        {
            self.functions.insert(name.id.sym.to_string());
        }
        assignment.visit_children_with(self);
    }
}
