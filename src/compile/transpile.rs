//! From a module's source to JavaScript that V8 can run, and to what the module imports.

use deno_ast::diagnostics::Diagnostic;
use deno_ast::swc::ast;
use deno_ast::swc::ecma_visit::{Visit, VisitWith};
use deno_ast::{
    DecoratorsTranspileOption, EmitOptions, JsxAutomaticOptions, JsxClassicOptions, JsxRuntime, MediaType, ModuleKind,
    ParseDiagnostic, ParseParams, ParsedSource, SourceMapOption, SourceRangedForSpanned, TranspileError,
    TranspileModuleOptions, TranspileOptions,
};
use serde::{Deserialize, Serialize};
use url::Url;

use super::project::Syntax;
use super::require_names::RequireNames;
use super::{fields, signatures, subclasses};
use crate::error::{Error, ErrorCode, Result};

/// One import that survives compilation.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Import {
    pub specifier: String,
    /// Line and column in the author's file.
    pub position: (usize, usize),
    /// Whether it is `import()`, `require()` or a Worker's URL, whose failure the code may catch.
    pub is_optional: bool,
    /// Whether it is `require()`, which can use no download but an npm package.
    pub is_required: bool,
    /// The names that it takes, or `None` if it may take any.
    pub names: Option<Vec<String>>,
}

/// What is known of a module without running it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Outline {
    pub imports: Vec<Import>,
    /// What it gives `require.resolve` or `import.meta.resolve`, which find a file and do not load it.
    pub located: Vec<String>,
    pub commonjs: Option<CommonJs>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct CommonJs {
    pub exports: Vec<String>,
    /// The modules whose exports it passes on whole.
    pub reexports: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Compiled {
    pub outline: Outline,
    pub code: String,
    /// Empty where the code is the source.
    pub source_map: String,
}

/// Formats `url` for a message: a local file as its path.
pub(crate) fn format_url(url: &Url) -> String {
    url.to_file_path().map_or_else(|()| format!("{:.200}", url.as_str()), |path| path.display().to_string())
}

fn syntax_error(url: &Url, diagnostic: &ParseDiagnostic) -> Error {
    let at = diagnostic.display_position();
    let message = format!("{}:{}:{}: {}", format_url(url), at.line_number, at.column_number, diagnostic.message());
    Error::new(ErrorCode::LoadFailed, message)
}

pub(crate) fn parse(url: &Url, text: &str, media_type: MediaType) -> Result<ParsedSource> {
    let (specifier, text) = (url.clone(), text.into());
    let params =
        ParseParams { specifier, text, media_type, capture_tokens: false, scope_analysis: false, maybe_syntax: None };
    deno_ast::parse_program(params).map_err(|diagnostic| syntax_error(url, &diagnostic))
}

fn options(syntax: &Syntax) -> TranspileOptions {
    let jsx = match syntax.automatic_jsx {
        true => JsxRuntime::Automatic(JsxAutomaticOptions {
            development: false,
            import_source: syntax.jsx_import_source.clone(),
        }),
        false => JsxRuntime::Classic(JsxClassicOptions {
            factory: syntax.jsx_factory.clone().unwrap_or_else(|| "React.createElement".to_owned()),
            fragment_factory: syntax.jsx_fragment_factory.clone().unwrap_or_else(|| "React.Fragment".to_owned()),
        }),
    };
    let decorators = match syntax.legacy_decorators {
        true => DecoratorsTranspileOption::LegacyTypeScript { emit_metadata: syntax.decorator_metadata },
        false => DecoratorsTranspileOption::Ecma,
    };
    TranspileOptions { decorators, jsx: Some(jsx), ..TranspileOptions::default() }
}

/// Compiles a module. Imports that only name types are dropped, and so never resolved.
pub(crate) fn compile(url: &Url, source: &str, media_type: MediaType, syntax: &Syntax) -> Result<Compiled> {
    let parsed = parse(url, source, media_type)?;
    let Collector { mut imports, located, uses_commonjs, .. } = Collector::of(&parsed);
    let is_commonjs = match media_type {
        MediaType::Cjs | MediaType::Cts => true,
        MediaType::Mjs | MediaType::Mts => false,
        _ => uses_commonjs && parsed.compute_is_script(),
    };
    let is_own = !url.path().contains("/node_modules/");
    let trailer = if is_own && !is_commonjs { signatures::trailer(&parsed) } else { String::new() };
    let trailer = trailer + subclasses::trailer(&parsed).as_str();

    let (mut code, mut source_map, mut emitted) = (source.to_owned(), String::new(), parsed.clone());
    if !matches!(media_type, MediaType::JavaScript | MediaType::Mjs | MediaType::Cjs) {
        let module = TranspileModuleOptions { module_kind: Some(ModuleKind::from_is_cjs(is_commonjs)) };
        let emit =
            EmitOptions { source_map: SourceMapOption::Separate, inline_sources: false, ..EmitOptions::default() };
        let output = parsed.transpile(&options(syntax), &module, &emit).map_err(|error| match error {
            TranspileError::ParseErrors(errors) if !errors.0.is_empty() => syntax_error(url, &errors.0[0]),
            other => Error::new(ErrorCode::LoadFailed, format!("{}: {other}", format_url(url))),
        })?;
        let output = output.into_source();
        (code, source_map) = (output.text, output.source_map.unwrap_or_default());
        // Only the output shows which imports were of values, and which JSX has added.
        emitted = parse(url, &code, MediaType::JavaScript)?;
        if syntax.assigns_class_fields && media_type != MediaType::Jsx {
            code = fields::convert_to_assignments(&emitted);
        }
        let position =
            |import: &Import| imports.iter().find(|other| other.specifier == import.specifier).map(|i| i.position);
        let kept = Collector::of(&emitted).imports.into_iter();
        imports = kept.map(|import| Import { position: position(&import).unwrap_or((1, 1)), ..import }).collect();
    }
    if !trailer.is_empty() {
        code.extend(["\n", &trailer]);
    }
    let commonjs = is_commonjs
        .then(|| emitted.analyze_cjs())
        .map(|found| CommonJs { exports: found.exports, reexports: found.reexports });
    Ok(Compiled { outline: Outline { imports, located, commonjs }, code, source_map })
}

struct Collector<'a> {
    source: &'a ParsedSource,
    imports: Vec<Import>,
    located: Vec<String>,
    uses_commonjs: bool,
    require_names: RequireNames,
}

impl<'a> Collector<'a> {
    fn of(source: &'a ParsedSource) -> Self {
        let require_names = RequireNames::find(source);
        let mut collector =
            Self { source, imports: Vec::new(), located: Vec::new(), uses_commonjs: false, require_names };
        source.program().visit_with(&mut collector);
        collector
    }

    fn add(&mut self, literal: &ast::Str, names: Option<Vec<String>>) -> &mut Import {
        let at = self.source.text_info_lazy().line_and_column_display(literal.start());
        let (specifier, position) = (literal.value.to_string_lossy().into_owned(), (at.line_number, at.column_number));
        self.imports.push_mut(Import { specifier, position, is_optional: false, is_required: false, names })
    }

    fn add_argument(&mut self, arguments: &[ast::ExprOrSpread], is_required: bool) {
        if let Some(literal) = literal(arguments) {
            let import = self.add(literal, None);
            (import.is_optional, import.is_required) = (true, is_required);
        }
    }
}

fn literal(arguments: &[ast::ExprOrSpread]) -> Option<&ast::Str> {
    arguments.first()?.expr.as_lit()?.as_str()
}

impl Visit for Collector<'_> {
    fn visit_import_decl(&mut self, import: &ast::ImportDecl) {
        let names = import.specifiers.iter().map(|specifier| match specifier {
            ast::ImportSpecifier::Named(named) => Some(
                named.imported.as_ref().map_or_else(|| named.local.sym.to_string(), |name| name.atom().to_string()),
            ),
            _ => None,
        });
        self.add(&import.src, names.collect());
    }

    fn visit_named_export(&mut self, export: &ast::NamedExport) {
        export.src.iter().for_each(|source| _ = self.add(source, None));
    }

    fn visit_export_all(&mut self, export: &ast::ExportAll) {
        self.add(&export.src, None);
    }

    fn visit_call_expr(&mut self, call: &ast::CallExpr) {
        match &call.callee {
            ast::Callee::Import(_) => self.add_argument(&call.args, false),
            ast::Callee::Expr(callee) if self.require_names.is_require(callee) => self.add_argument(&call.args, true),
            ast::Callee::Expr(callee) if self.require_names.is_resolve(callee) => {
                self.located.extend(literal(&call.args).map(|text| text.value.to_string_lossy().into_owned()));
            }
            _ => {}
        }
        call.visit_children_with(self);
    }

    /// `new Worker(new URL("./worker.ts", import.meta.url))`.
    fn visit_new_expr(&mut self, new: &ast::NewExpr) {
        let mut inner = new.args.iter().flatten().next().map(|argument| &*argument.expr);
        if let Some(ast::Expr::Member(member)) = inner {
            inner = Some(&member.obj);
        }
        if let Some(ast::Expr::New(url)) = inner.filter(|_| new.callee.is_ident_ref_to("Worker")) {
            self.add_argument(url.args.as_deref().unwrap_or_default(), false);
        }
        new.visit_children_with(self);
    }

    fn visit_ident(&mut self, name: &ast::Ident) {
        self.uses_commonjs |= matches!(&*name.sym, "module" | "exports" | "require" | "__dirname" | "__filename");
    }

    fn visit_ts_export_assignment(&mut self, export: &ast::TsExportAssignment) {
        self.uses_commonjs = true;
        export.visit_children_with(self);
    }
}
