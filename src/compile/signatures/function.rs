//! What a function says of its first parameter: its type, and the schema that it is parsed with.

use deno_ast::swc::ast::{
    ArrowExpr, BlockStmt, BlockStmtOrExpr, CallExpr, CondExpr, Expr, Function, Ident, IfStmt, Lit, ObjectPatProp, Pat,
    Prop, SwitchCase, TsType,
};
use deno_ast::swc::ecma_visit::{Visit, VisitWith};
use deno_ast::{ParsedSource, SourceRangedForSpanned};
use serde_json::json;

use super::key_of;
use super::types::{Schema, Types, either, schema_of};

/// An expression without its parentheses and type assertions.
pub(super) fn bare(expression: &Expr) -> &Expr {
    match expression {
        Expr::Paren(inner) => bare(&inner.expr),
        Expr::TsAs(inner) => bare(&inner.expr),
        Expr::TsConstAssertion(inner) => bare(&inner.expr),
        Expr::TsSatisfies(inner) => bare(&inner.expr),
        other => other,
    }
}

enum Body<'a> {
    Block(&'a BlockStmt),
    Arrow(&'a BlockStmtOrExpr),
}

pub(super) struct Callable<'a> {
    parameters: Vec<&'a Pat>,
    body: Body<'a>,
}

impl<'a> Callable<'a> {
    pub fn of(expression: &'a Expr) -> Option<Self> {
        match bare(expression) {
            Expr::Arrow(arrow) => {
                Some(Self { parameters: arrow.params.iter().collect(), body: Body::Arrow(&arrow.body) })
            }
            Expr::Fn(function) => Self::of_function(&function.function),
            _ => None,
        }
    }

    pub fn of_function(function: &'a Function) -> Option<Self> {
        let parameters = function.params.iter().map(|parameter| &parameter.pat);
        let parameters =
            parameters.filter(|pattern| pattern.as_ident().is_none_or(|name| name.sym != "this")).collect();
        Some(Self { parameters, body: Body::Block(function.body.as_ref()?) })
    }

    /// A capability takes its input and its context.
    pub fn could_be_capability(&self) -> bool {
        self.parameters.len() <= 2
    }

    /// The first parameter, and whether it may be left out.
    fn input(&self) -> Option<(&'a Pat, bool)> {
        Some(match *self.parameters.first()? {
            Pat::Assign(with_default) => (&*with_default.left, true),
            pattern => (pattern, pattern.as_ident().is_some_and(|name| name.optional)),
        })
    }

    fn annotation(&self) -> Option<&'a TsType> {
        let annotation = match self.input()?.0 {
            Pat::Ident(name) => &name.type_ann,
            Pat::Object(object) => &object.type_ann,
            Pat::Array(array) => &array.type_ann,
            _ => return None,
        };
        annotation.as_ref().map(|annotation| &*annotation.type_ann)
    }

    /// From the parameter's type, or else from the names that it is destructured into.
    pub fn schema(&self, types: &mut Types) -> Option<Schema> {
        let (pattern, is_optional) = self.input()?;
        let typed = self.annotation().map(|annotation| types.schema(annotation)).filter(|schema| !schema.is_empty());
        let schema = typed.or_else(|| {
            let names = pattern.as_object()?.props.iter().filter_map(|property| match property {
                ObjectPatProp::KeyValue(pair) => key_of(&pair.key),
                ObjectPatProp::Assign(name) => Some(name.key.sym.to_string()),
                ObjectPatProp::Rest(_) => None,
            });
            let properties: Schema = names.map(|name| (name, json!({}))).collect();
            Some(schema_of(json!({ "type": "object", "properties": properties })))
        })?;
        // An object that is left out arrives as an empty one, and anything else as null.
        let takes_null = is_optional && schema.get("type").is_none_or(|kind| kind != "object");
        Some(if takes_null { either(vec![schema, schema_of(json!({ "type": "null" }))]) } else { schema })
    }

    /// JavaScript for the schema that all of its input must fit.
    pub fn validator(&self, source: &ParsedSource, types: &Types) -> Option<String> {
        let parsed = self.input()?.0.as_ident().and_then(|name| {
            let mut uses = Uses { source, name: &name.sym, count: 0, branches: 0, parser: None };
            match self.body {
                Body::Block(block) => block.visit_with(&mut uses),
                Body::Arrow(body) => body.visit_with(&mut uses),
            }
            // After a `safeParse` fails, the function may still accept its input in another form.
            uses.parser.filter(|(_, throws)| *throws || uses.count == 1).map(|(schema, _)| schema)
        });
        parsed.or_else(|| types.inferred_from(self.annotation()?))
    }
}

/// Finds whether the first use of a parameter is an unconditional `SCHEMA.parse(parameter)`.
struct Uses<'a> {
    source: &'a ParsedSource,
    name: &'a str,
    count: usize,
    branches: usize,
    /// The schema, and whether a misfit throws.
    parser: Option<(String, bool)>,
}

impl Uses<'_> {
    fn parser_of(&self, call: &CallExpr) -> Option<(String, bool)> {
        let method = call.callee.as_expr()?.as_member()?;
        let throws = match &*method.prop.as_ident()?.sym {
            "parse" | "parseAsync" => true,
            "safeParse" | "safeParseAsync" => false,
            _ => return None,
        };
        let is_input = bare(&call.args.first()?.expr).as_ident()?.sym == self.name;
        let text = self.source.text().get(method.obj.range().as_byte_range(self.source.range().start))?;
        (is_input && is_schema(&method.obj)).then(|| (format!("({text})"), throws))
    }

    fn in_branch(&mut self, visit: impl FnOnce(&mut Self)) {
        self.branches += 1;
        visit(self);
        self.branches -= 1;
    }
}

impl Visit for Uses<'_> {
    fn visit_ident(&mut self, name: &Ident) {
        self.count += usize::from(name.sym == self.name);
    }

    fn visit_call_expr(&mut self, call: &CallExpr) {
        if self.count == 0 && self.branches == 0 && self.parser.is_none() {
            self.parser = self.parser_of(call);
        }
        call.visit_children_with(self);
    }

    fn visit_if_stmt(&mut self, statement: &IfStmt) {
        self.in_branch(|uses| statement.visit_children_with(uses));
    }

    fn visit_cond_expr(&mut self, expression: &CondExpr) {
        self.in_branch(|uses| expression.visit_children_with(uses));
    }

    fn visit_switch_case(&mut self, case: &SwitchCase) {
        self.in_branch(|uses| case.visit_children_with(uses));
    }

    fn visit_arrow_expr(&mut self, arrow: &ArrowExpr) {
        self.in_branch(|uses| arrow.visit_children_with(uses));
    }

    fn visit_function(&mut self, function: &Function) {
        self.in_branch(|uses| function.visit_children_with(uses));
    }
}

/// Whether an expression is plain JavaScript that only names or builds a schema, and so is safe
/// to evaluate once more elsewhere.
fn is_schema(expression: &Expr) -> bool {
    match expression {
        Expr::Ident(_) => true,
        Expr::Lit(literal) => !matches!(literal, Lit::JSXText(_)),
        Expr::Member(member) => member.prop.is_ident() && is_schema(&member.obj),
        Expr::Array(array) => array.elems.iter().flatten().all(|item| is_schema(&item.expr)),
        Expr::Object(object) => object.props.iter().all(|property| match property.as_prop().map(|prop| &**prop) {
            Some(Prop::KeyValue(pair)) => key_of(&pair.key).is_some() && is_schema(&pair.value),
            other => other.is_some_and(Prop::is_shorthand),
        }),
        Expr::Call(call) => {
            call.type_args.is_none()
                && call
                    .callee
                    .as_expr()
                    .is_some_and(|callee| callee.is_member() && is_builder(callee) && is_schema(callee))
                && call.args.iter().all(|argument| is_schema(&argument.expr))
        }
        _ => false,
    }
}

/// Whether a chain of methods starts at `z` or at a capitalised name, as schemas have.
fn is_builder(chain: &Expr) -> bool {
    match chain {
        Expr::Ident(root) => root.sym == "z" || root.sym.starts_with(char::is_uppercase),
        Expr::Member(member) => is_builder(&member.obj),
        Expr::Call(call) => call.callee.as_expr().is_some_and(|callee| is_builder(callee)),
        _ => false,
    }
}
