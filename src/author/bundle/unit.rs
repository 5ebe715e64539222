//! One ES module taken apart: its statements, and the bindings that it imports and exports.

use std::collections::{BTreeMap, HashMap};

use deno_ast::SourceMap;
use deno_ast::swc::ast::{
    ClassDecl, Decl, DefaultDecl, EsVersion, ExportSpecifier, FnDecl, Id, Ident, ImportSpecifier, ModuleDecl,
    ModuleExportName, ModuleItem, Stmt, Str, VarDeclKind,
};
use deno_ast::swc::common::comments::SingleThreadedComments;
use deno_ast::swc::common::{DUMMY_SP, Mark};
use deno_ast::swc::ecma_visit::VisitMutWith;
use deno_ast::swc::parser::{EsSyntax, Syntax, parse_file_as_module};
use deno_ast::swc::transforms::resolver;
use deno_ast::swc::utils::{ExprFactory, find_pat_ids};

use super::refused;
use crate::error::Result;

/// A module's code, and the key of the module that each of its specifiers stands for.
pub(super) struct Source {
    pub code: String,
    pub links: HashMap<String, String>,
}

/// One export of a module, or with no name its namespace.
#[derive(Clone)]
pub(super) struct Imported {
    pub from: String,
    pub name: Option<String>,
}

/// Every module's bindings have a mark of their own, so those of two never mix.
#[derive(Default)]
pub(super) struct Unit {
    pub statements: Vec<Stmt>,
    /// In the order in which they are evaluated.
    pub dependencies: Vec<String>,
    pub imports: Vec<(Id, Imported)>,
    pub exports: BTreeMap<String, Id>,
    /// The modules of `export *`.
    pub passed_on: Vec<String>,
    /// The comments that must stay with the code.
    pub licences: Vec<String>,
}

fn private(name: &str) -> Ident {
    Ident::new_private(name.into(), DUMMY_SP)
}

impl Unit {
    /// `unresolved` marks the globals, which all modules share.
    pub fn parse(key: &str, source: &Source, files: &SourceMap, unresolved: Mark) -> Result<Self> {
        let (file, comments) =
            (files.new_source_file(key.to_owned(), source.code.clone()), SingleThreadedComments::default());
        let syntax =
            Syntax::Es(EsSyntax { import_attributes: true, explicit_resource_management: true, ..EsSyntax::default() });
        let mut module = parse_file_as_module(&file, syntax, EsVersion::EsNext, Some(&comments), &mut Vec::new())
            .map_err(|error| refused(format!("{key}: {}", error.kind().msg())))?;
        module.visit_mut_with(&mut resolver(unresolved, Mark::new(), false));

        let (leading, _) = comments.borrow_all();
        let texts = leading.values().flatten().map(|comment| &*comment.text).filter(|text| !text.contains("*/"));
        let licences =
            texts.filter(|text| text.starts_with('!') || text.contains("@license") || text.contains("@preserve"));
        let mut unit = Self { licences: licences.map(|text| format!("/*{text}*/\n")).collect(), ..Self::default() };
        for item in module.body {
            match item {
                ModuleItem::Stmt(statement) => unit.statements.push(statement),
                ModuleItem::ModuleDecl(declaration) => unit.take_apart(declaration, source),
            }
        }
        Ok(unit)
    }

    fn depend(&mut self, specifier: &Str, source: &Source) -> String {
        let specifier = specifier.value.to_string_lossy().into_owned();
        let key = source.links.get(&specifier).cloned().unwrap_or(specifier);
        self.dependencies.push(key.clone());
        key
    }

    fn export_default(&mut self, name: Option<Ident>, declare: impl FnOnce(Ident) -> Decl) {
        let name = name.unwrap_or_else(|| private("_default"));
        self.exports.insert("default".to_owned(), name.to_id());
        self.statements.push(declare(name).into());
    }

    fn take_apart(&mut self, declaration: ModuleDecl, source: &Source) {
        match declaration {
            ModuleDecl::Import(import) => {
                let from = self.depend(&import.src, source);
                for specifier in &import.specifiers {
                    let name = match specifier {
                        ImportSpecifier::Named(named) => Some(
                            named
                                .imported
                                .as_ref()
                                .map_or_else(|| named.local.sym.to_string(), |name| name.atom().to_string()),
                        ),
                        ImportSpecifier::Default(_) => Some("default".to_owned()),
                        ImportSpecifier::Namespace(_) => None,
                    };
                    self.imports.push((specifier.local().to_id(), Imported { from: from.clone(), name }));
                }
            }
            ModuleDecl::ExportAll(export) => {
                let from = self.depend(&export.src, source);
                self.passed_on.push(from);
            }
            ModuleDecl::ExportNamed(list) => {
                let from = list.src.map(|specifier| self.depend(&specifier, source));
                for specifier in &list.specifiers {
                    let (inner, outer) = match specifier {
                        ExportSpecifier::Named(named) => {
                            (Some(&named.orig), named.exported.as_ref().unwrap_or(&named.orig))
                        }
                        ExportSpecifier::Namespace(namespace) => (None, &namespace.name),
                        ExportSpecifier::Default(_) => continue,
                    };
                    let local = match (from.clone(), inner) {
                        (None, Some(ModuleExportName::Ident(local))) => local.to_id(),
                        (from, inner) => {
                            let (local, name) = (private("_passed").to_id(), inner.map(|name| name.atom().to_string()));
                            self.imports.extend(from.map(|from| (local.clone(), Imported { from, name })));
                            local
                        }
                    };
                    self.exports.insert(outer.atom().to_string(), local);
                }
            }
            ModuleDecl::ExportDecl(export) => {
                let names: Vec<Id> = match &export.decl {
                    Decl::Fn(function) => vec![function.ident.to_id()],
                    Decl::Class(class) => vec![class.ident.to_id()],
                    Decl::Var(variables) => {
                        variables.decls.iter().flat_map(|variable| find_pat_ids::<_, Id>(&variable.name)).collect()
                    }
                    _ => Vec::new(),
                };
                self.exports.extend(names.into_iter().map(|id| (id.0.to_string(), id)));
                self.statements.push(export.decl.into());
            }
            ModuleDecl::ExportDefaultExpr(export) => {
                self.export_default(None, |name| (*export.expr).into_var_decl(VarDeclKind::Const, name.into()).into());
            }
            ModuleDecl::ExportDefaultDecl(export) => match export.decl {
                DefaultDecl::Fn(made) => {
                    self.export_default(made.ident, |ident| {
                        FnDecl { ident, declare: false, function: made.function }.into()
                    });
                }
                DefaultDecl::Class(made) => {
                    self.export_default(made.ident, |ident| {
                        ClassDecl { ident, declare: false, class: made.class }.into()
                    });
                }
                DefaultDecl::TsInterfaceDecl(_) => {}
            },
            // The code has been compiled, and has no TypeScript left.
            ModuleDecl::TsImportEquals(_) | ModuleDecl::TsExportAssignment(_) | ModuleDecl::TsNamespaceExport(_) => {}
        }
    }
}
