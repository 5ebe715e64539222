//! Checking input against a plugin's JSON Schema, which is as untrusted as the plugin.

#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::collections::HashMap;

use jsonschema::{PatternOptions, Validator};
use serde_json::{Map, Value, json};

use crate::error::{Error, ErrorCode, Result};

/// Nested references can make a small schema cost exponential time. No real one needs this many.
const MAX_EXPANSION: usize = 100_000;
const MAX_DEPTH: usize = 200;
/// Only a pattern that looks ahead or refers back is matched by backtracking.
const MAX_BACKTRACKS: usize = 10_000;
/// How many of an input's faults one error lists.
const MAX_FAULTS: usize = 5;
/// How many invalid keywords are removed from one schema before it is refused.
const MAX_REMOVED_KEYWORDS: usize = 32;
/// A recursive schema may follow this many references, and this many more for each value of the input.
const BASE_STEPS: usize = 2000;
const STEPS_PER_VALUE: usize = 50;
/// A keyword that passes only while steps remain. It is the one way to interrupt the validator.
const STEP_KEYWORD: &str = "x-plugcell-step";
const REFERENCE_KEYWORDS: [&str; 3] = ["$ref", "$dynamicRef", "$recursiveRef"];
/// Keywords whose values are data, and not schemas.
const DATA_KEYWORDS: [&str; 4] = ["const", "default", "enum", "examples"];

thread_local! {
    static REMAINING_STEPS: Cell<usize> = const { Cell::new(usize::MAX) };
}

/// A compiled schema whose checks take time in proportion to the input.
#[derive(Debug)]
pub(crate) struct InputValidator {
    validator: Validator,
    is_recursive: bool,
}

impl InputValidator {
    pub fn is_valid(&self, input: &Value) -> bool {
        self.validate(input).is_ok()
    }

    pub fn validate(&self, input: &Value) -> Result<()> {
        let step_count =
            if self.is_recursive { BASE_STEPS + STEPS_PER_VALUE * count_values(input) } else { usize::MAX };
        REMAINING_STEPS.set(step_count);
        let is_valid = self.validator.is_valid(input);
        if REMAINING_STEPS.replace(step_count) == 0 {
            let message = format!("the schema needs more than {step_count} recursive steps to check it");
            return Err(Error::new(ErrorCode::LimitExceeded, message).with_help("nest the input less deeply"));
        }
        if is_valid {
            return Ok(());
        }
        let faults =
            self.validator.iter_errors(input).take(MAX_FAULTS).map(|fault| match fault.instance_path().as_str() {
                "" => format!("{:.300}", fault.to_string()),
                path => format!("{}: {:.300}", &path[1..], fault.to_string()),
            });
        Err(Error::new(ErrorCode::InvalidInput, faults.collect::<Vec<_>>().join("; ")))
    }
}

fn count_values(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count_values).sum(),
        Value::Object(members) => members.values().map(count_values).sum(),
        _ => 0,
    }
}

/// Why a schema does not compile, and the JSON pointer of the keyword at fault, where that is known.
struct Fault {
    message: String,
    pointer: Option<String>,
}

/// Compiles a schema with little backtracking, no references to other documents, and no explosive or endless ones within it.
pub(crate) fn compile(schema: &Value) -> Result<InputValidator, String> {
    try_compile(schema).map_err(|fault| fault.message)
}

/// Compiles `schema` without the keywords that are invalid, so that the rest is still enforced. Gives their faults too.
pub(super) fn compile_valid_part(schema: &Value) -> Result<(InputValidator, Vec<String>), String> {
    let (mut schema, mut faults) = (schema.clone(), Vec::new());
    loop {
        let Fault { message, pointer } = match try_compile(&schema) {
            Ok(validator) => return Ok((validator, faults)),
            Err(fault) => fault,
        };
        let was_removed = match pointer {
            Some(pointer) => remove_keyword(&mut schema, &pointer),
            None => remove_references(&mut schema),
        };
        if !was_removed || faults.len() == MAX_REMOVED_KEYWORDS {
            return Err(message);
        }
        faults.push(format!("{message:.200}"));
    }
}

fn try_compile(schema: &Value) -> Result<InputValidator, Fault> {
    let mut walk = ReferenceWalk::new(schema);
    walk.expand(schema, 0).map_err(|message| Fault { message, pointer: None })?;
    let build = |schema: &Value| {
        let options = jsonschema::options()
            .with_pattern_options(PatternOptions::fancy_regex().backtrack_limit(MAX_BACKTRACKS))
            .with_keyword(STEP_KEYWORD, |_, _, _| Ok(Box::new(StepCounter)));
        options.build(schema).map_err(|error| Fault {
            message: error.to_string(),
            pointer: Some(error.instance_path().as_str().to_owned()).filter(|pointer| !pointer.is_empty()),
        })
    };
    let mut validator = build(schema)?;
    if walk.is_recursive {
        validator = build(&add_step_counters(schema.clone()))?;
    }
    Ok(InputValidator { validator, is_recursive: walk.is_recursive })
}

struct StepCounter;

impl<'i> jsonschema::Keyword<'i> for StepCounter {
    fn validate(&self, instance: &'i Value) -> Result<(), jsonschema::ValidationError<'i>> {
        if self.is_valid(instance) { Ok(()) } else { Err(jsonschema::ValidationError::custom("no steps remain")) }
    }

    fn is_valid(&self, _: &'i Value) -> bool {
        REMAINING_STEPS.replace(REMAINING_STEPS.get().saturating_sub(1)) > 0
    }
}

/// Calls `visit` with each object of a schema that has a reference, the innermost first.
fn visit_references(schema: &mut Value, visit: &mut impl FnMut(&mut Map<String, Value>)) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|item| visit_references(item, visit)),
        Value::Object(members) => {
            for (key, value) in members.iter_mut() {
                match (key.as_str(), value) {
                    ("properties", Value::Object(each)) => {
                        each.values_mut().for_each(|member| visit_references(member, visit))
                    }
                    (key, _) if DATA_KEYWORDS.contains(&key) => {}
                    (_, value) => visit_references(value, visit),
                }
            }
            if REFERENCE_KEYWORDS.iter().any(|keyword| members.get(*keyword).is_some_and(Value::is_string)) {
                visit(members);
            }
        }
        _ => {}
    }
}

/// Makes each reference conditional on a remaining step.
fn add_step_counters(mut schema: Value) -> Value {
    visit_references(&mut schema, &mut |members| {
        let references: Map<_, _> =
            REFERENCE_KEYWORDS.iter().filter_map(|keyword| members.shift_remove_entry(*keyword)).collect();
        if let Value::Array(conditions) = members.entry("allOf").or_insert_with(|| json!([])) {
            conditions.push(json!({ "if": { STEP_KEYWORD: true }, "then": references, "else": false }));
        }
    });
    // Earlier drafts have no `if`.
    if schema["$schema"].as_str().is_some_and(|url| url.contains("draft-04") || url.contains("draft-06")) {
        schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    }
    schema
}

fn remove_references(schema: &mut Value) -> bool {
    let mut was_removed = false;
    visit_references(schema, &mut |members| {
        members.retain(|keyword, _| !REFERENCE_KEYWORDS.contains(&keyword.as_str()));
        was_removed = true;
    });
    was_removed || schema.as_object_mut().is_some_and(|members| members.shift_remove("$schema").is_some())
}

/// Removes the member at `pointer`, or for an item of an array, the member that contains it.
fn remove_keyword(schema: &mut Value, pointer: &str) -> bool {
    let Some((parent, token)) = pointer.rsplit_once('/') else { return false };
    match schema.pointer_mut(parent) {
        Some(Value::Object(members)) => members.shift_remove(&token.replace("~1", "/").replace("~0", "~")).is_some(),
        _ => remove_keyword(schema, parent),
    }
}

/// Walks a schema with its references followed.
struct ReferenceWalk<'a> {
    root: &'a Value,
    anchors: HashMap<&'a str, &'a Value>,
    /// The references being followed, each with the depth in the input at which it was.
    open: Vec<(&'a str, usize)>,
    remaining_count: usize,
    is_recursive: bool,
}

impl<'a> ReferenceWalk<'a> {
    fn new(root: &'a Value) -> Self {
        let (mut anchors, mut unvisited) = (HashMap::new(), vec![root]);
        while let Some(schema) = unvisited.pop() {
            let names = ["$anchor", "$dynamicAnchor", "$id"].into_iter().filter_map(|key| schema.get(key)?.as_str());
            anchors.extend(names.map(|name| (name.trim_start_matches('#'), schema)));
            unvisited.extend(schema.as_array().into_iter().flatten());
            unvisited.extend(schema.as_object().into_iter().flat_map(Map::values));
        }
        Self { root, anchors, open: Vec::new(), remaining_count: MAX_EXPANSION, is_recursive: false }
    }

    fn resolve(&self, target: &str) -> Option<&'a Value> {
        let (document, fragment) = target.split_once('#').unwrap_or((target, ""));
        let document = if document.is_empty() { self.root } else { self.anchors.get(document)? };
        let fragment = percent_encoding::percent_decode_str(fragment).decode_utf8().ok()?;
        document.pointer(&fragment).or_else(|| self.anchors.get(&*fragment).copied())
    }

    /// Recursion is allowed only where it descends into the input, which `input_depth` counts.
    fn expand(&mut self, schema: &'a Value, input_depth: usize) -> Result<(), String> {
        let remaining_count = self.remaining_count.checked_sub(1).filter(|_| self.open.len() < MAX_DEPTH);
        self.remaining_count = remaining_count.ok_or("its references expand too far")?;
        match schema {
            Value::Array(items) => items.iter().try_for_each(|item| self.expand(item, input_depth)),
            Value::Object(members) => members.iter().try_for_each(|(key, value)| match (key.as_str(), value) {
                (key, Value::String(target)) if REFERENCE_KEYWORDS.contains(&key) => self.follow(target, input_depth),
                (key, _) if DATA_KEYWORDS.contains(&key) => Ok(()),
                ("properties" | "patternProperties", Value::Object(each)) => {
                    each.values().try_for_each(|member| self.expand(member, input_depth + 1))
                }
                ("items" | "prefixItems" | "additionalProperties" | "contains", _) => {
                    self.expand(value, input_depth + 1)
                }
                _ => self.expand(value, input_depth),
            }),
            _ => Ok(()),
        }
    }

    fn follow(&mut self, target: &'a str, input_depth: usize) -> Result<(), String> {
        if let Some((_, depth)) = self.open.iter().find(|(followed, _)| *followed == target) {
            self.is_recursive = true;
            return if *depth < input_depth { Ok(()) } else { Err(format!("{target} refers to itself without end")) };
        }
        let schema = self.resolve(target).ok_or_else(|| format!("{target} is not in the schema"))?;
        self.open.push((target, input_depth));
        let result = self.expand(schema, input_depth);
        self.open.pop();
        result
    }
}

/// Whether `input` fits a schema that only lists types, properties and choices, as most do.
/// False says nothing. It spares a short run the milliseconds that the first compilation takes.
pub(super) fn is_trivially_valid(schema: &Value, input: &Value) -> bool {
    let Some(keywords) = schema.as_object() else { return false };
    keywords.iter().all(|(keyword, rule)| match (keyword.as_str(), rule, input) {
        ("description" | "title" | "default", ..) => true,
        ("type", Value::String(kind), _) => match input {
            Value::Null => kind == "null",
            Value::Bool(_) => kind == "boolean",
            Value::Number(number) => kind == "number" || kind == "integer" && !number.is_f64(),
            Value::String(_) => kind == "string",
            Value::Array(_) => kind == "array",
            Value::Object(_) => kind == "object",
        },
        ("enum", Value::Array(choices), _) => choices.contains(input),
        ("required", Value::Array(keys), Value::Object(members)) => {
            keys.iter().all(|key| key.as_str().is_some_and(|key| members.contains_key(key)))
        }
        ("properties", Value::Object(each), Value::Object(members)) => {
            each.iter().all(|(key, schema)| members.get(key).is_none_or(|member| is_trivially_valid(schema, member)))
        }
        _ => false,
    })
}
