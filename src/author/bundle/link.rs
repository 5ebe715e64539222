//! Joins modules into one: their statements in the order in which they would run, with each import
//! replaced by the binding that it stands for. swc then renames what clashes.
//!
//! swc's own bundler reorders the statements of modules that import each other, which breaks Zod.

use std::collections::{BTreeSet, HashMap, HashSet};

use deno_ast::swc::ast::{self, Id, Ident, ModuleDecl, ModuleExportName, ModuleItem, Prop};
use deno_ast::swc::common::comments::SingleThreadedComments;
use deno_ast::swc::common::{DUMMY_SP, GLOBALS, Globals, Mark};
use deno_ast::swc::ecma_visit::{VisitMut, VisitMutWith};
use deno_ast::swc::transforms::hygiene::{Config, hygiene_with_config};
use deno_ast::{EmitOptions, MediaType, ProgramRef, SourceMap, SourceMapOption};
use serde_json::json;
use url::Url;

use super::commonjs::{TABLE, Table, is_commonjs};
use super::refused;
use super::unit::{Imported, Source, Unit};
use crate::author::graph::Graph;
use crate::compile::wrap;
use crate::embedded;
use crate::error::Result;

/// Linking recurses along imports and expressions.
const STACK_SIZE: usize = 256 << 20;

/// How the bundle imports a module that it does not hold.
pub(super) fn outside_name(url: &Url) -> Option<String> {
    match url.scheme() {
        "plugcell" => Some(embedded::name_of(url.as_str()).unwrap_or(url.as_str()).to_owned()),
        "node" | "data" => Some(url.to_string()),
        _ => None,
    }
}

pub(super) fn link(graph: &Graph) -> Result<String> {
    let table = Table::of(graph);
    let mut sources = HashMap::from([(TABLE.to_owned(), Source { code: table.code()?, links: HashMap::new() })]);
    for module in graph.modules.values() {
        let targets =
            module.links.iter().filter_map(|link| Some((link.import.specifier.clone(), link.target.as_ref().ok()?)));
        let links =
            targets.map(|(specifier, url)| (specifier, outside_name(url).unwrap_or_else(|| url.to_string()))).collect();
        let code = match module.media_type {
            MediaType::Json => {
                wrap::json(&module.source).map_err(|cause| refused(format!("{}: {cause}", module.url)))?
            }
            _ if is_commonjs(module) => table.stand_in(module),
            _ => module.compiled.code.clone(),
        };
        sources.insert(module.url.to_string(), Source { code, links });
    }
    let entry = graph.entry.to_string();
    let join = move || GLOBALS.set(&Globals::new(), || Linker::new(sources).join(&entry));
    let thread = std::thread::Builder::new().stack_size(STACK_SIZE).spawn(join).map_err(refused)?;
    thread.join().map_err(|_| refused("this plugin: swc does not handle its modules"))?
}

/// The key of the module that makes another's namespace object.
fn namespace_key(key: &str) -> String {
    format!("namespace:{key}")
}

struct Linker {
    sources: HashMap<String, Source>,
    files: SourceMap,
    unresolved: Mark,
    units: HashMap<String, Unit>,
    /// The units, each after those that it imports.
    order: Vec<String>,
    /// What each import of a module in the bundle asks for.
    inner_imports: HashMap<Id, Imported>,
}

impl Linker {
    fn new(sources: HashMap<String, Source>) -> Self {
        let (units, order, inner_imports) = Default::default();
        Self { sources, files: SourceMap::default(), unresolved: Mark::new(), units, order, inner_imports }
    }

    fn add(&mut self, key: &str) -> Result<()> {
        let Some(source) = self.sources.get(key).filter(|_| !self.units.contains_key(key)) else { return Ok(()) };
        let unit = Unit::parse(key, source, &self.files, self.unresolved)?;
        if let Some(outside) = unit.passed_on.iter().find(|from| !self.sources.contains_key(*from)) {
            return Err(refused(format!(
                "{key}: `export *` from \"{outside}\", which stays outside; name the exports"
            )));
        }
        self.inner_imports
            .extend(unit.imports.iter().filter(|(_, import)| self.sources.contains_key(&import.from)).cloned());
        let dependencies = unit.dependencies.clone();
        self.units.insert(key.to_owned(), unit);
        dependencies.iter().try_for_each(|dependency| self.add(dependency))?;
        self.order.push(key.to_owned());
        Ok(())
    }

    /// A module, and those whose exports it passes on at any depth.
    fn exporters(&self, key: &str) -> Vec<&Unit> {
        let (mut found, mut seen, mut queue) = (Vec::new(), HashSet::new(), vec![key]);
        while let Some(key) = queue.pop() {
            if let Some(unit) = self.units.get(key).filter(|_| seen.insert(key)) {
                found.push(unit);
                queue.extend(unit.passed_on.iter().rev().map(String::as_str));
            }
        }
        found
    }

    fn export_names(&self, key: &str) -> BTreeSet<String> {
        let names = self
            .exporters(key)
            .into_iter()
            .enumerate()
            .flat_map(|(depth, unit)| unit.exports.keys().filter(move |name| depth == 0 || *name != "default"));
        names.cloned().collect()
    }

    /// Namespace objects read their bindings late, so they can all be made first, as they are in a cycle.
    fn add_namespaces(&mut self) -> Result<()> {
        let required = self.inner_imports.values().filter(|import| import.name.is_none());
        let (required, modules): (BTreeSet<String>, _) =
            (required.map(|import| import.from.clone()).collect(), self.order.len());
        for key in required {
            let names = self.export_names(&key).into_iter().map(|name| json!(name)).enumerate();
            let (imports, getters): (String, String) = names
                .map(|(i, name)| (format!("{name} as e{i},"), format!("get {name}() {{ return e{i}; }},")))
                .unzip();
            let object = format!(
                "Object.defineProperty({{ __proto__: null, {getters} }}, Symbol.toStringTag, {{ value: \"Module\" }})"
            );
            let code = format!("import {{ {imports} }} from {};\nexport default Object.freeze({object});", json!(key));
            self.sources.insert(namespace_key(&key), Source { code, links: HashMap::new() });
            self.add(&namespace_key(&key))?;
        }
        self.order.rotate_left(modules);
        Ok(())
    }

    /// The declaration that an import leads to.
    fn binding(&self, import: &Imported) -> Result<Id> {
        let mut import = import;
        for _ in 0..=self.inner_imports.len() {
            let (key, name) = import
                .name
                .as_deref()
                .map_or_else(|| (namespace_key(&import.from), "default"), |name| (import.from.clone(), name));
            let own = self.units.get(&key).and_then(|unit| unit.exports.get(name));
            let found = own.or_else(|| self.exporters(&key).into_iter().find_map(|unit| unit.exports.get(name)));
            let local =
                found.ok_or_else(|| refused(format!("{key}: \"{name}\" is imported, and it has no such export")))?;
            match self.inner_imports.get(local) {
                Some(further) => import = further,
                None => return Ok(local.clone()),
            }
        }
        Err(refused(format!("{}: its exports lead to each other without end", import.from)))
    }

    fn exports(&self, entry: &str) -> Result<ModuleItem> {
        let specifiers = self.export_names(entry).into_iter().map(|name| {
            let local = self.binding(&Imported { from: entry.to_owned(), name: Some(name.clone()) })?;
            let (orig, exported) = (ModuleExportName::Ident(ident(local)), Some(export_name(&name)));
            Ok(ast::ExportNamedSpecifier { span: DUMMY_SP, orig, exported, is_type_only: false }.into())
        });
        let specifiers = specifiers.collect::<Result<_>>()?;
        Ok(ModuleDecl::ExportNamed(ast::NamedExport {
            span: DUMMY_SP,
            specifiers,
            src: None,
            type_only: false,
            with: None,
        })
        .into())
    }

    fn outside_imports(&self, unit: &Unit) -> Vec<ModuleItem> {
        let import = |from: &str, specifiers| -> ModuleItem {
            let (src, phase) = (Box::new(from.into()), Default::default());
            ModuleDecl::Import(ast::ImportDecl { span: DUMMY_SP, specifiers, src, type_only: false, with: None, phase })
                .into()
        };
        let is_outside = |key: &String| !self.sources.contains_key(key);
        let bound = unit.imports.iter().filter(|(_, Imported { from, .. })| is_outside(from)).map(
            |(local, Imported { from, name })| {
                let (span, local) = (DUMMY_SP, ident(local.clone()));
                let specifier = match name {
                    Some(name) => ast::ImportNamedSpecifier {
                        span,
                        local,
                        imported: Some(export_name(name)),
                        is_type_only: false,
                    }
                    .into(),
                    None => ast::ImportStarAsSpecifier { span, local }.into(),
                };
                import(from, vec![specifier])
            },
        );
        let is_bare = |key: &&String| is_outside(key) && unit.imports.iter().all(|(_, import)| import.from != **key);
        unit.dependencies.iter().filter(is_bare).map(|from| import(from, Vec::new())).chain(bound).collect()
    }

    fn join(mut self, entry: &str) -> Result<String> {
        self.add(entry)?;
        self.add_namespaces()?;
        let bindings = self.inner_imports.iter().map(|(local, import)| Ok((local.clone(), self.binding(import)?)));
        let (mut replace, exports) = (Replace(bindings.collect::<Result<_>>()?), self.exports(entry)?);
        let mut body: Vec<ModuleItem> =
            self.order.iter().flat_map(|key| self.outside_imports(&self.units[key])).collect();
        let mut licences = BTreeSet::new();
        for unit in self.order.iter().filter_map(|key| self.units.remove(key)) {
            licences.extend(unit.licences);
            body.extend(unit.statements.into_iter().map(ModuleItem::Stmt));
        }
        body.push(exports);

        let mut module = ast::Module { span: DUMMY_SP, body, shebang: None };
        module.visit_mut_with(&mut replace);
        module.visit_mut_with(&mut hygiene_with_config(Config {
            keep_class_names: true,
            ignore_eval: true,
            ..Config::default()
        }));
        let options = EmitOptions { source_map: SourceMapOption::None, ..EmitOptions::default() };
        let emitted =
            deno_ast::emit(ProgramRef::Module(&module), &SingleThreadedComments::default(), &self.files, &options);
        Ok(licences.into_iter().chain([emitted.map_err(refused)?.text]).collect())
    }
}

fn ident((name, context): Id) -> Ident {
    Ident::new(name, DUMMY_SP, context)
}

fn export_name(name: &str) -> ModuleExportName {
    match wrap::is_name(name) {
        true => ModuleExportName::Ident(Ident::new_no_ctxt(name.into(), DUMMY_SP)),
        false => ModuleExportName::Str(name.into()),
    }
}

/// Puts each import's binding in its place.
struct Replace(HashMap<Id, Id>);

impl VisitMut for Replace {
    fn visit_mut_ident(&mut self, name: &mut Ident) {
        if let Some(binding) = self.0.get(&name.to_id()) {
            (name.sym, name.ctxt) = binding.clone();
        }
    }

    fn visit_mut_prop(&mut self, property: &mut Prop) {
        if let Prop::Shorthand(name) = property
            && self.0.contains_key(&name.to_id())
        {
            *property =
                Prop::KeyValue(ast::KeyValueProp { key: name.clone().into(), value: Box::new(name.clone().into()) });
        }
        property.visit_mut_children_with(self);
    }
}
