//! TypeScript types as JSON Schemas. The host refuses input that does not fit, so whatever is not
//! understood here, such as a type from another file, accepts anything.

use std::cell::OnceCell;
use std::collections::HashMap;

use deno_ast::swc::ast::{
    Decl, Expr, Lit, ModuleDecl, Stmt, TsEnumDecl, TsKeywordTypeKind, TsLit, TsType, TsTypeElement, TsTypeOperatorOp,
    TsTypeQueryExpr, TsUnionOrIntersectionType,
};
use deno_ast::{ModuleItemRef, ParsedSource, SourceRangedForSpanned};
use serde_json::{Map, Value, json};

use super::docs::Doc;

/// The empty one accepts anything.
pub(super) type Schema = Map<String, Value>;

/// Aliases that each use the next twice would otherwise cost exponential time.
const MAX_STEPS: usize = 20_000;
const MAX_DEPTH: usize = 16;

pub(super) fn schema_of(value: Value) -> Schema {
    if let Value::Object(schema) = value { schema } else { Schema::new() }
}

fn of_kind(kind: &str) -> Schema {
    schema_of(json!({ "type": kind }))
}

fn number(value: f64) -> Value {
    if value.fract() == 0.0 && value.abs() < 1e15 { json!(value as i64) } else { json!(value) }
}

fn constant(value: Value) -> Schema {
    let kind = match value {
        Value::String(_) => "string",
        Value::Bool(_) => "boolean",
        _ => "number",
    };
    schema_of(json!({ "type": kind, "enum": [value] }))
}

/// A union, as one `enum` where that can say it.
pub(super) fn either(mut choices: Vec<Schema>) -> Schema {
    let Some(first) = choices.first().filter(|_| !choices.iter().any(Schema::is_empty)) else { return Schema::new() };
    if choices.len() == 1 {
        return choices.remove(0);
    }
    let kind = first.get("type");
    let lists = choices.iter().map(|choice| choice.get("enum")?.as_array().filter(|_| choice.get("type") == kind));
    match lists.collect::<Option<Vec<_>>>() {
        Some(lists) => schema_of(json!({ "type": kind, "enum": lists.into_iter().flatten().collect::<Vec<_>>() })),
        None if choices.iter().all(is_object) => schema_of(json!({ "type": "object", "anyOf": choices })),
        None => schema_of(json!({ "anyOf": choices })),
    }
}

fn is_object(schema: &Schema) -> bool {
    schema.get("type").is_some_and(|kind| kind == "object")
}

/// An object type, taken apart.
#[derive(Default)]
struct Shape {
    properties: Schema,
    required: Vec<Value>,
}

impl Shape {
    /// Adds the properties of a schema, in place of any of the same names.
    fn extend(&mut self, mut schema: Schema) {
        let properties = schema.remove("properties").map(schema_of).unwrap_or_default();
        self.required.retain(|name| !name.as_str().is_some_and(|name| properties.contains_key(name)));
        self.required.extend(schema.get("required").and_then(Value::as_array).into_iter().flatten().cloned());
        self.properties.extend(properties);
    }

    fn of(schemas: impl IntoIterator<Item = Schema>) -> Self {
        let mut shape = Self::default();
        schemas.into_iter().for_each(|schema| shape.extend(schema));
        shape
    }

    fn retain(mut self, keep: impl Fn(&Value) -> bool) -> Self {
        self.properties.retain(|name, _| keep(&name.as_str().into()));
        self.required.retain(keep);
        self
    }

    fn into_schema(self) -> Schema {
        let mut schema = schema_of(json!({ "type": "object", "properties": self.properties }));
        if !self.required.is_empty() {
            schema.insert("required".to_owned(), self.required.into());
        }
        schema
    }
}

/// The types that one module declares.
pub(super) struct Types<'a> {
    source: &'a ParsedSource,
    declared: OnceCell<HashMap<&'a str, Vec<&'a Decl>>>,
    /// The names being expanded. One that comes again is not followed.
    open: Vec<String>,
    steps: usize,
}

impl<'a> Types<'a> {
    pub fn new(source: &'a ParsedSource) -> Self {
        Self { source, declared: OnceCell::new(), open: Vec::new(), steps: 0 }
    }

    /// An interface can have several.
    fn declarations(&self, name: &str) -> Vec<&'a Decl> {
        let index = || {
            let mut declared = HashMap::<&str, Vec<&Decl>>::new();
            for item in self.source.program_ref().body() {
                let declaration = match item {
                    ModuleItemRef::Stmt(Stmt::Decl(declaration)) => declaration,
                    ModuleItemRef::ModuleDecl(ModuleDecl::ExportDecl(export)) => &export.decl,
                    _ => continue,
                };
                let name = match declaration {
                    Decl::TsInterface(interface) => &interface.id,
                    Decl::TsTypeAlias(alias) => &alias.id,
                    Decl::TsEnum(enumeration) => &enumeration.id,
                    _ => continue,
                };
                declared.entry(&*name.sym).or_default().push(declaration);
            }
            declared
        };
        self.declared.get_or_init(index).get(name).cloned().unwrap_or_default()
    }

    /// The `S` of `z.infer<typeof S>`, written in place or behind an alias.
    pub fn inferred_from(&self, annotation: &TsType) -> Option<String> {
        let alias = annotation.as_ts_type_ref()?.type_name.as_ident().and_then(|name| {
            self.declarations(&name.sym).first().copied()?.as_ts_type_alias().map(|alias| &*alias.type_ann)
        });
        let reference = alias.unwrap_or(annotation).as_ts_type_ref()?;
        let is_inferred = matches!(&*reference.type_name.as_ts_qualified_name()?.right.sym, "infer" | "input");
        match &reference.type_params.as_ref()?.params.first()?.as_ts_type_query()?.expr_name {
            TsTypeQueryExpr::TsEntityName(name) if is_inferred => Some(name.as_ident()?.sym.to_string()),
            _ => None,
        }
    }

    pub fn schema(&mut self, annotation: &TsType) -> Schema {
        self.steps += 1;
        match annotation {
            _ if self.steps > MAX_STEPS => Schema::new(),
            TsType::TsKeywordType(keyword) => match keyword.kind {
                TsKeywordTypeKind::TsStringKeyword => of_kind("string"),
                TsKeywordTypeKind::TsNumberKeyword => of_kind("number"),
                TsKeywordTypeKind::TsBooleanKeyword => of_kind("boolean"),
                TsKeywordTypeKind::TsNullKeyword => of_kind("null"),
                _ => Schema::new(),
            },
            TsType::TsLitType(literal) => match &literal.lit {
                TsLit::Str(text) => constant(text.value.to_string_lossy().into()),
                TsLit::Number(value) => constant(number(value.value)),
                TsLit::Bool(value) => constant(value.value.into()),
                TsLit::Tpl(_) => of_kind("string"),
                TsLit::BigInt(_) => Schema::new(),
            },
            TsType::TsParenthesizedType(inner) => self.schema(&inner.type_ann),
            TsType::TsTypeOperator(inner) if inner.op == TsTypeOperatorOp::ReadOnly => self.schema(&inner.type_ann),
            TsType::TsArrayType(array) => schema_of(json!({ "type": "array", "items": self.schema(&array.elem_type) })),
            TsType::TsTupleType(tuple) => {
                let items = tuple.elem_types.iter().map(|item| &*item.ty);
                let fixed = items.take_while(|item| !item.is_ts_rest_type() && !item.is_ts_optional_type());
                let fixed: Vec<Schema> = fixed.map(|item| self.schema(item)).collect();
                if fixed.is_empty() {
                    of_kind("array")
                } else {
                    schema_of(json!({ "type": "array", "prefixItems": fixed }))
                }
            }
            TsType::TsTypeLit(literal) => self.object(&literal.members),
            TsType::TsUnionOrIntersectionType(TsUnionOrIntersectionType::TsUnionType(union)) => either(
                union.types.iter().filter(|choice| !is_undefined(choice)).map(|choice| self.schema(choice)).collect(),
            ),
            TsType::TsUnionOrIntersectionType(TsUnionOrIntersectionType::TsIntersectionType(all)) => {
                let parts: Vec<Schema> = all.types.iter().map(|part| self.schema(part)).collect();
                // A primitive's other parts only brand it, and an unknown part may be that primitive.
                match parts.iter().find(|part| !is_object(part)) {
                    Some(other) => other.clone(),
                    None => Shape::of(parts).into_schema(),
                }
            }
            TsType::TsTypeRef(reference) => {
                let arguments = reference.type_params.iter().flat_map(|list| &list.params);
                let arguments = arguments.map(|argument| self.schema(argument)).collect();
                reference.type_name.as_ident().map(|name| self.named(&name.sym, arguments)).unwrap_or_default()
            }
            _ => Schema::new(),
        }
    }

    fn named(&mut self, name: &str, arguments: Vec<Schema>) -> Schema {
        let declarations = self.declarations(name);
        if declarations.is_empty() {
            return built_in(name, arguments).unwrap_or_default();
        }
        self.steps += 1;
        if self.steps > MAX_STEPS || self.open.len() >= MAX_DEPTH || self.open.iter().any(|open| open == name) {
            return Schema::new();
        }
        self.open.push(name.to_owned());
        let mut parts = Vec::new();
        for declaration in declarations {
            match declaration {
                Decl::TsTypeAlias(alias) => parts.push(self.schema(&alias.type_ann)),
                Decl::TsEnum(enumeration) => parts.push(members_of(enumeration).unwrap_or_default()),
                Decl::TsInterface(interface) => {
                    let parents = interface.extends.iter().filter_map(|parent| parent.expr.as_ident());
                    parts.extend(parents.map(|parent| self.named(&parent.sym, Vec::new())));
                    parts.push(self.object(&interface.body.body));
                }
                _ => {}
            }
        }
        self.open.pop();
        if parts.len() == 1 { parts.remove(0) } else { Shape::of(parts).into_schema() }
    }

    fn object(&mut self, members: &[TsTypeElement]) -> Schema {
        let mut shape = Shape::default();
        for property in members.iter().filter_map(TsTypeElement::as_ts_property_signature) {
            let name = match &*property.key {
                Expr::Ident(name) if !property.computed => name.sym.to_string(),
                Expr::Lit(Lit::Str(name)) => name.value.to_string_lossy().into_owned(),
                _ => continue,
            };
            let annotation = property.type_ann.as_ref().map(|annotation| &*annotation.type_ann);
            let mut schema = annotation.map(|annotation| self.schema(annotation)).unwrap_or_default();
            if let Some(text) = Doc::before(self.source, property.start()).summary {
                schema.insert("description".to_owned(), text.into());
            }
            let is_required = !property.optional && !annotation.is_some_and(is_undefined_or_has_it);
            if shape.properties.insert(name.clone(), schema.into()).is_none() && is_required {
                shape.required.push(name.into());
            }
        }
        shape.into_schema()
    }
}

fn is_undefined(annotation: &TsType) -> bool {
    annotation.as_ts_keyword_type().is_some_and(|keyword| keyword.kind == TsKeywordTypeKind::TsUndefinedKeyword)
}

/// JSON says `undefined` by leaving a property out.
fn is_undefined_or_has_it(annotation: &TsType) -> bool {
    let union = annotation.as_ts_union_or_intersection_type().and_then(TsUnionOrIntersectionType::as_ts_union_type);
    is_undefined(annotation) || union.is_some_and(|union| union.types.iter().any(|choice| is_undefined(choice)))
}

fn members_of(enumeration: &TsEnumDecl) -> Option<Schema> {
    let mut next = 0.0;
    let values = enumeration.members.iter().map(|member| {
        let value = match member.init.as_deref() {
            Some(Expr::Lit(Lit::Str(text))) => return Some(constant(text.value.to_string_lossy().into())),
            Some(Expr::Lit(Lit::Num(given))) => given.value,
            Some(_) => return None,
            None => next,
        };
        next = value + 1.0;
        Some(constant(number(value)))
    });
    values.collect::<Option<_>>().map(either)
}

/// TypeScript's own generic types.
fn built_in(name: &str, arguments: Vec<Schema>) -> Option<Schema> {
    let mut arguments = arguments.into_iter();
    let (first, second) = (arguments.next()?, arguments.next());
    let keys = second.as_ref().and_then(|keys| keys.get("enum")?.as_array());
    Some(match name {
        "Array" | "ReadonlyArray" => schema_of(json!({ "type": "array", "items": first })),
        "Record" if first == of_kind("string") => {
            schema_of(json!({ "type": "object", "additionalProperties": second? }))
        }
        "Record" => of_kind("object"),
        "Readonly" | "NonNullable" => first,
        _ if !first.contains_key("properties") => return None,
        "Partial" => Shape { required: Vec::new(), ..Shape::of([first]) }.into_schema(),
        "Required" => {
            let properties = Shape::of([first]).properties;
            Shape { required: properties.keys().map(|name| name.as_str().into()).collect(), properties }.into_schema()
        }
        "Pick" | "Omit" => {
            let keys = keys?;
            Shape::of([first]).retain(|key| keys.contains(key) == (name == "Pick")).into_schema()
        }
        _ => return None,
    })
}
