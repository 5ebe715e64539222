//! The files, addresses, programs and variables that a plugin's own source can be seen to use.

use std::collections::HashMap;
use std::mem::discriminant;

use deno_ast::swc::ast::{
    BinaryOp, CallExpr, Expr, ExprOrSpread, ImportDecl, ImportSpecifier, Lit, MemberExpr, MemberProp, NewExpr, VarDecl,
    VarDeclKind,
};
use deno_ast::swc::ecma_visit::{Visit, VisitWith};
use deno_ast::{ParsedSource, SourcePos, SourceRangedForSpanned};
use url::Url;

use crate::author::graph::{Graph, Module};
use crate::compile::transpile::parse;
use crate::dialect::list_data_variables;
use crate::error::Result;
use crate::grants::{NetScope, Permission};

const READING: [&str; 11] =
    ["read", "stat", "lstat", "exists", "access", "open", "realpath", "watch", "createreadstream", "copy", "glob"];
const WRITING: [&str; 12] =
    ["write", "append", "mkdir", "rm", "remove", "rename", "unlink", "create", "cp", "truncate", "chmod", "symlink"];
/// Every cell has these, and the dialects' data variables.
const GIVEN_VARIABLES: [&str; 6] = ["HOME", "PATH", "TMPDIR", "TZ", "XDG_DATA_HOME", "XDG_CACHE_HOME"];

pub(super) struct Use {
    /// With no scope, where the source does not show what is touched.
    pub access: Permission,
    /// Whether the scope is all of it, and not only the start of a URL.
    pub is_exact: bool,
    pub at: String,
}

impl Use {
    /// Whether the source shows what is touched. A relative path could be in several directories.
    pub fn is_known(&self) -> bool {
        match &self.access {
            Permission::Read(path) | Permission::Write(path) => path.as_ref().is_some_and(|path| path.is_absolute()),
            access => !matches!(access, Permission::Net(None) | Permission::Env(None) | Permission::Run(None)),
        }
    }

    /// Whether this could be what a declared permission is for.
    pub fn may_need(&self, rule: &Permission) -> bool {
        let is_same_kind = discriminant(rule) == discriminant(&self.access);
        is_same_kind && !self.is_known() || rule.covers(&self.access) || !self.is_exact && self.access.covers(rule)
    }
}

pub(super) fn find(graph: &Graph) -> Result<Vec<Use>> {
    let mut uses = Vec::new();
    for module in graph.modules.values().filter(|module| module.is_script()) {
        let source = &parse(&module.url, &module.source, module.media_type)?;
        let mut finder = Finder { module, source, aliases: HashMap::new(), constants: HashMap::new(), uses: &mut uses };
        source.program().visit_with(&mut finder);
    }
    Ok(uses)
}

/// The start of a string, and whether that is all of it.
type Text = (String, bool);

struct Finder<'a> {
    module: &'a Module,
    source: &'a ParsedSource,
    /// What imported names stand for, as in `fs.readFileSync`.
    aliases: HashMap<String, String>,
    /// The constants seen so far. A name that two have is not known.
    constants: HashMap<String, Text>,
    uses: &'a mut Vec<Use>,
}

impl Finder<'_> {
    fn path_of(&self, expression: &Expr) -> Option<String> {
        match expression {
            Expr::Ident(name) => Some(self.aliases.get(&*name.sym).cloned().unwrap_or_else(|| name.sym.to_string())),
            Expr::This(_) => Some("this".to_owned()),
            Expr::Member(member) => Some(format!("{}.{}", self.path_of(&member.obj)?, member.prop.as_ident()?.sym)),
            _ => None,
        }
    }

    fn text_of(&self, expression: &Expr) -> Text {
        let join = |(start, is_whole): Text, next: Text| {
            if is_whole { (start + next.0.as_str(), next.1) } else { (start, false) }
        };
        match expression {
            Expr::Lit(Lit::Str(text)) => (text.value.to_string_lossy().into_owned(), true),
            Expr::Ident(name) => self.constants.get(&*name.sym).cloned().unwrap_or_default(),
            Expr::Bin(sum) if sum.op == BinaryOp::Add => join(self.text_of(&sum.left), self.text_of(&sum.right)),
            Expr::Tpl(template) => {
                let pieces = template.quasis.iter().enumerate().flat_map(|(index, piece)| {
                    std::iter::once((piece.raw.to_string(), true))
                        .chain(template.exprs.get(index).map(|hole| self.text_of(hole)))
                });
                pieces.reduce(join).unwrap_or_default()
            }
            _ => Text::default(),
        }
    }

    fn add(&mut self, access: Permission, is_exact: bool, position: SourcePos) {
        let is_given = |name: &str| GIVEN_VARIABLES.into_iter().chain(list_data_variables()).any(|given| given == name);
        if !matches!(&access, Permission::Env(Some(name)) if is_given(name)) {
            let at = self.source.text_info_lazy().line_and_column_display(position);
            self.uses.push(Use { access, is_exact, at: self.module.at((at.line_number, at.column_number)) });
        }
    }

    fn note_call(&mut self, callee: &Expr, arguments: &[ExprOrSpread], position: SourcePos) {
        let Some(path) = self.path_of(callee) else { return };
        let (text, is_whole) = arguments.first().map(|argument| self.text_of(&argument.expr)).unwrap_or_default();
        let (owner, method) = path.rsplit_once('.').unwrap_or(("globalThis", &path));
        let owner = if owner.ends_with("sandbox") { "sandbox" } else { owner.trim_end_matches(".promises") };
        let whole = is_whole.then(|| text.clone());
        let does = |verbs: &[&str]| verbs.iter().any(|verb| method.to_lowercase().starts_with(verb));
        let access = match (owner, method) {
            ("globalThis" | "sandbox", "fetch" | "WebSocket" | "EventSource")
            | ("http" | "https", "get" | "request") => {
                // The host is known once a slash has ended it.
                let start = if is_whole { Some(text.as_str()) } else { text.rsplit_once('/').map(|(start, _)| start) };
                match start.and_then(|start| Url::parse(start).ok()) {
                    Some(url) if !url.has_host() && is_whole => return,
                    url => Permission::Net(url.as_ref().and_then(NetScope::of_url)),
                }
            }
            ("Deno", "connect" | "connectTls" | "listen" | "serve" | "resolveDns") => Permission::Net(None),
            ("net" | "tls" | "http2" | "dgram", "connect" | "createConnection" | "createSocket") => {
                Permission::Net(None)
            }
            ("Deno", "Command") | ("child_process", "spawn" | "spawnSync" | "execFile" | "execFileSync") => {
                Permission::Run(whole)
            }
            ("child_process", "exec" | "execSync") => {
                Permission::Run(text.split_once(' ').map(|(program, _)| program.to_owned()).or(whole))
            }
            ("Deno.env", "get" | "has" | "toObject") => Permission::Env(whole),
            ("Deno" | "fs" | "sandbox", _) if does(&READING) => Permission::Read(whole.map(Into::into)),
            ("Deno" | "fs" | "sandbox", _) if does(&WRITING) && method != "createHttpClient" => {
                Permission::Write(whole.map(Into::into))
            }
            _ => return,
        };
        let is_exact = is_whole || !matches!(access, Permission::Net(_));
        self.add(access, is_exact, position);
    }
}

impl Visit for Finder<'_> {
    fn visit_import_decl(&mut self, import: &ImportDecl) {
        let source = import.src.value.to_string_lossy();
        let module = source.trim_start_matches("node:").trim_end_matches("/promises");
        for specifier in &import.specifiers {
            let path = match specifier {
                ImportSpecifier::Named(named) => {
                    format!(
                        "{module}.{}",
                        named
                            .imported
                            .as_ref()
                            .map_or_else(|| named.local.sym.clone(), |name| name.atom().into_owned())
                    )
                }
                _ => module.to_owned(),
            };
            self.aliases.insert(specifier.local().sym.to_string(), path);
        }
    }

    fn visit_var_decl(&mut self, variables: &VarDecl) {
        for variable in &variables.decls {
            let (Some(name), Some(value)) = (variable.name.as_ident(), &variable.init) else { continue };
            let is_known = variables.kind == VarDeclKind::Const && !self.constants.contains_key(&*name.sym);
            self.constants.insert(name.sym.to_string(), if is_known { self.text_of(value) } else { Text::default() });
        }
        variables.visit_children_with(self);
    }

    fn visit_call_expr(&mut self, call: &CallExpr) {
        if let Some(callee) = call.callee.as_expr() {
            self.note_call(callee, &call.args, call.start());
        }
        call.visit_children_with(self);
    }

    fn visit_new_expr(&mut self, new: &NewExpr) {
        self.note_call(&new.callee, new.args.as_deref().unwrap_or_default(), new.start());
        new.visit_children_with(self);
    }

    fn visit_member_expr(&mut self, member: &MemberExpr) {
        if self.path_of(&member.obj).as_deref() == Some("process.env") {
            let name = match &member.prop {
                MemberProp::Computed(key) => {
                    Some(self.text_of(&key.expr)).filter(|(_, is_whole)| *is_whole).map(|(name, _)| name)
                }
                plain => plain.as_ident().map(|name| name.sym.to_string()),
            };
            self.add(Permission::Env(name), true, member.start());
        } else if member.obj.is_ident_ref_to("process") && member.prop.is_ident_with("env") {
            self.add(Permission::Env(None), true, member.start());
        } else {
            member.visit_children_with(self);
        }
    }
}
