//! Reads capabilities' input schemas and descriptions from their source.
//!
//! One module is all that can be seen here, so this reports each function that could be a
//! capability, and the cortex adapter looks up those that turn out to be.

mod docs;
mod function;
mod types;

use std::collections::HashSet;

use deno_ast::swc::ast::{
    Decl, DefaultDecl, Expr, ModuleDecl, ModuleExportName, ObjectLit, Pat, Prop, PropName, PropOrSpread, Stmt,
    VarDeclarator,
};
use deno_ast::swc::ecma_visit::{Visit, VisitWith};
use deno_ast::{ModuleItemRef, ParsedSource, SourcePos, SourceRangedForSpanned};
use serde_json::Value;

use self::docs::Doc;
use self::function::{Callable, bare};
use self::types::Types;

const SYMBOL: &str = "plugcell.signatures";
const CAPABILITIES: &str = "capabilities";
/// What ClarkOS calls them. They are reported as `actions.NAME`.
const ACTIONS: &str = "actions";

/// JavaScript to append to a compiled module, which hands what was found to `js/dialects/cortex/schemas.ts`.
pub(super) fn trailer(source: &ParsedSource) -> String {
    // A bundle has the calls of the modules that it was made from, which still had their types.
    if source.text().contains(SYMBOL) {
        return String::new();
    }
    let mut reader = Reader { source, types: Types::new(source), entries: Vec::new(), has_capabilities: false };
    if source.text().contains(CAPABILITIES) || source.text().contains(ACTIONS) {
        source.program().visit_with(&mut reader);
    }
    reader.read_top_level();
    match reader.entries.is_empty() {
        true => String::new(),
        false => format!("\n;globalThis[Symbol.for(\"{SYMBOL}\")]?.({{{}}});\n", reader.entries.join(",")),
    }
}

struct Reader<'a> {
    source: &'a ParsedSource,
    types: Types<'a>,
    entries: Vec<String>,
    has_capabilities: bool,
}

fn key_of(name: &PropName) -> Option<String> {
    match name {
        PropName::Ident(name) => Some(name.sym.to_string()),
        PropName::Str(name) => Some(name.value.to_string_lossy().into_owned()),
        _ => None,
    }
}

/// A member's name, and its function where that is written in place.
fn member(member: &PropOrSpread) -> Option<(String, Option<Callable<'_>>)> {
    match &**member.as_prop()? {
        Prop::Shorthand(name) => Some((name.sym.to_string(), None)),
        Prop::Method(method) => Some((key_of(&method.key)?, Callable::of_function(&method.function))),
        Prop::KeyValue(pair) => Some((key_of(&pair.key)?, Callable::of(&pair.value).or_else(|| handler(&pair.value)))),
        _ => None,
    }
}

/// The function of a capability that is an object.
fn handler(capability: &Expr) -> Option<Callable<'_>> {
    let mut members = bare(capability).as_object()?.props.iter().filter_map(member);
    members.find(|(name, _)| name == "handler" || name == "execute")?.1
}

impl Reader<'_> {
    /// The members of a `Signature`, as JavaScript.
    fn signature(&mut self, callable: Option<&Callable>, at: SourcePos) -> Vec<String> {
        let Doc { summary, parameter } = Doc::before(self.source, at);
        let mut members = Vec::from_iter(summary.map(|text| format!("description:{}", Value::from(text))));
        let Some(callable) = callable else { return members };
        if let Some(mut schema) = callable.schema(&mut self.types) {
            if let Some(text) = parameter {
                schema.insert("description".to_owned(), text.into());
            }
            members.push(format!("schema:{}", Value::Object(schema)));
        }
        members.extend(callable.validator(self.source, &self.types).map(|schema| format!("validator:()=>{schema}")));
        members
    }

    /// Reports a function that the end of the module can reach, so that another of the same name is never taken for it.
    fn add_reachable(&mut self, expression: &str, callable: &Callable, at: SourcePos) {
        let members = if callable.could_be_capability() { self.signature(Some(callable), at) } else { Vec::new() };
        if !members.is_empty() {
            self.entries.push(format!("{}:{{of:{expression},{}}}", Value::from(expression), members.join(",")));
        }
    }

    fn read_capabilities(&mut self, value: &Expr) {
        self.has_capabilities |= !bare(value).is_array();
        self.read_members("", value);
    }

    fn read_members(&mut self, prefix: &str, value: &Expr) {
        for property in bare(value).as_object().into_iter().flat_map(|object| &object.props) {
            if let Some((name, callable)) = member(property) {
                let members = self.signature(callable.as_ref(), property.start()).join(",");
                self.entries.push(format!("{}:{{{members}}}", Value::from([prefix, &name].concat())));
            }
        }
    }

    /// An object of nothing but functions may be the capabilities, or be spread among them.
    fn read_group(&mut self, name: &str, group: &ObjectLit) {
        let members =
            group.props.iter().map(|property| member(property).and_then(|(key, f)| Some((key, f?, property))));
        for (key, callable, property) in members.collect::<Option<Vec<_>>>().unwrap_or_default() {
            self.add_reachable(&format!("{name}?.[{}]", Value::from(key)), &callable, property.start());
        }
    }

    fn read_declaration(&mut self, declaration: &Decl, at: SourcePos, is_wanted: impl Fn(&str) -> bool) {
        match declaration {
            Decl::Fn(function) if is_wanted(&function.ident.sym) => {
                if let Some(callable) = Callable::of_function(&function.function) {
                    self.add_reachable(&function.ident.sym, &callable, at);
                }
            }
            Decl::Var(variables) => {
                for variable in &variables.decls {
                    let (Pat::Ident(name), Some(value)) = (&variable.name, &variable.init) else { continue };
                    match (Callable::of(value), bare(value)) {
                        _ if !is_wanted(&name.sym) => {}
                        (Some(callable), _) => self.add_reachable(&name.sym, &callable, at),
                        (None, Expr::Object(group)) => self.read_group(&name.sym, group),
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }

    /// What the module exports, and all of its functions if it has capabilities of its own.
    fn read_top_level(&mut self) {
        let (program, has_capabilities) = (self.source.program_ref(), self.has_capabilities);
        let listed: HashSet<&str> = program.body().flat_map(listed_exports).collect();
        for item in program.body() {
            match item {
                ModuleItemRef::Stmt(statement @ Stmt::Decl(declaration)) => {
                    self.read_declaration(declaration, statement.start(), |name| {
                        has_capabilities || listed.contains(name)
                    });
                }
                ModuleItemRef::ModuleDecl(ModuleDecl::ExportDecl(export)) => {
                    self.read_declaration(&export.decl, export.start(), |name| !matches!(name, "onLoad" | "onUnload"));
                }
                ModuleItemRef::ModuleDecl(ModuleDecl::ExportDefaultDecl(export)) => {
                    if let DefaultDecl::Fn(function) = &export.decl
                        && let (Some(name), Some(callable)) =
                            (&function.ident, Callable::of_function(&function.function))
                    {
                        self.add_reachable(&name.sym, &callable, export.start());
                    }
                }
                _ => {}
            }
        }
    }
}

/// The local names in `export { a, b }` and `export default a`.
fn listed_exports(item: ModuleItemRef<'_>) -> Vec<&str> {
    match item {
        ModuleItemRef::ModuleDecl(ModuleDecl::ExportNamed(list)) if list.src.is_none() => {
            let names = list.specifiers.iter().filter_map(|specifier| match &specifier.as_named()?.orig {
                ModuleExportName::Ident(name) => Some(&*name.sym),
                ModuleExportName::Str(_) => None,
            });
            names.collect()
        }
        ModuleItemRef::ModuleDecl(ModuleDecl::ExportDefaultExpr(export)) => {
            export.expr.as_ident().map(|name| &*name.sym).into_iter().collect()
        }
        _ => Vec::new(),
    }
}

impl Visit for Reader<'_> {
    fn visit_prop(&mut self, property: &Prop) {
        match property {
            Prop::KeyValue(pair) if pair.key.as_ident().is_some_and(|key| key.sym == CAPABILITIES) => {
                self.read_capabilities(&pair.value);
            }
            Prop::KeyValue(pair) if pair.key.as_ident().is_some_and(|key| key.sym == ACTIONS) => {
                self.read_members("actions.", &pair.value);
                pair.value.visit_with(self);
            }
            _ => property.visit_children_with(self),
        }
    }

    fn visit_var_declarator(&mut self, variable: &VarDeclarator) {
        match (&variable.name, &variable.init) {
            (Pat::Ident(name), Some(value)) if name.sym == CAPABILITIES => self.read_capabilities(value),
            _ => variable.visit_children_with(self),
        }
    }
}
