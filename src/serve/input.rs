//! Models' APIs take only an object as a tool's arguments, and plugins' tools take any value.

use serde_json::{Map, Value, json};

use crate::protocol::schema;

/// The member of the arguments that contains an input which is not an object.
const INPUT_KEY: &str = "input";
/// Keywords that say nothing about which values fit.
const ANNOTATIONS: [&str; 5] = ["$schema", "default", "description", "examples", "title"];

/// How a tool's arguments stand for its input.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum ArgumentStyle {
    /// They are the input.
    Object,
    /// `{input}` contains it.
    Wrapped,
    /// The tool takes any value: `{input}` alone contains it, and other arguments are it.
    Either,
}

impl ArgumentStyle {
    pub fn from_schema(schema: &Value) -> Self {
        let Some(keywords) = schema.as_object() else { return Self::Either };
        match keywords.get("type") {
            Some(kind) if kind == "object" => Self::Object,
            None if keywords.contains_key("properties") => Self::Object,
            None if keywords.keys().all(|keyword| ANNOTATIONS.contains(&keyword.as_str())) => Self::Either,
            _ => Self::Wrapped,
        }
    }

    /// The input that some arguments stand for. REST may leave the wrapper out.
    pub fn to_input(self, arguments: Value) -> Value {
        match (self, arguments) {
            (Self::Wrapped, Value::Object(members)) if members.is_empty() => Value::Null,
            (Self::Wrapped | Self::Either, Value::Object(mut members)) if members.len() == 1 => {
                members.remove(INPUT_KEY).unwrap_or(Value::Object(members))
            }
            (_, arguments) => arguments,
        }
    }

    /// A valid schema of the arguments, whose root is an object. Clients refuse a whole list of
    /// tools for one that has another.
    pub fn build_schema(self, input: &Value) -> Map<String, Value> {
        let mut root = match self {
            Self::Either => {
                let description = "The input, if it is not an object. An object's members are given as arguments.";
                json!({ "type": "object", "properties": { INPUT_KEY: { "description": description } }, "additionalProperties": true })
            }
            Self::Wrapped => wrap_schema(input),
            Self::Object if is_valid(input) => input.clone(),
            Self::Object => repair_object_schema(input),
        };
        root["type"] = "object".into();
        if root.get("properties").is_none() {
            root["properties"] = json!({});
        }
        for property in root["properties"].as_object_mut().into_iter().flat_map(Map::values_mut) {
            if let Value::Bool(takes_any) = *property {
                *property = if takes_any { json!({}) } else { json!({ "not": {} }) };
            }
        }
        root.as_object_mut().map(std::mem::take).unwrap_or_default()
    }
}

/// Patterns are left out: the host cannot run one that looks ahead, and a client can.
fn is_valid(schema: &Value) -> bool {
    let mut schema = schema.clone();
    visit_objects(&mut schema, &|keywords| {
        if keywords.get("pattern").is_some_and(Value::is_string) {
            keywords.remove("pattern");
        }
    });
    schema::compile(&schema).is_ok()
}

/// Calls `change` with each object in a schema.
fn visit_objects(schema: &mut Value, change: &impl Fn(&mut Map<String, Value>)) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|item| visit_objects(item, change)),
        Value::Object(keywords) => {
            change(keywords);
            keywords.values_mut().for_each(|value| visit_objects(value, change));
        }
        _ => {}
    }
}

/// Keeps a schema's references pointing into it once it is at `pointer` in a larger document.
pub(super) fn rebase_references(schema: &mut Value, pointer: &str) {
    visit_objects(schema, &|keywords| {
        if let Some(Value::String(target)) = keywords.get_mut("$ref")
            && (target == "#" || target.starts_with("#/"))
        {
            target.insert_str(1, pointer);
        }
    });
    if let Value::Object(keywords) = schema {
        keywords.retain(|keyword, _| keyword != "$schema" && keyword != "$id");
    }
}

fn wrap_schema(input: &Value) -> Value {
    let mut inner = keep_valid_part(input);
    rebase_references(&mut inner, &format!("/properties/{INPUT_KEY}"));
    let mut root = json!({ "type": "object", "properties": { INPUT_KEY: inner } });
    if !is_valid(input) || !schema::compile(input).is_ok_and(|validator| validator.is_valid(&Value::Null)) {
        root["required"] = json!([INPUT_KEY]);
    }
    if let Some(dialect) = input.get("$schema").filter(|_| is_valid(input)) {
        root["$schema"] = dialect.clone();
    }
    root
}

/// The schema if it is valid, and else only its description.
fn keep_valid_part(schema: &Value) -> Value {
    match schema["description"].as_str() {
        _ if is_valid(schema) => schema.clone(),
        Some(description) => json!({ "description": description }),
        None => json!({}),
    }
}

/// Keeps the valid properties of an invalid object schema.
fn repair_object_schema(input: &Value) -> Value {
    let properties = input["properties"].as_object().into_iter().flatten();
    let properties: Map<_, _> = properties.map(|(name, property)| (name.clone(), keep_valid_part(property))).collect();
    let is_required =
        |name: &&String| input["required"].as_array().is_some_and(|names| names.iter().any(|other| other == *name));
    let required: Vec<&String> = properties.keys().filter(is_required).collect();
    json!({ "type": "object", "properties": properties, "required": required })
}
