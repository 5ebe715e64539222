//! Compares the fast path with the compiled validator on random schemas and inputs.

use fastrand::Rng;
use serde_json::{Map, Value, json};

use super::{compile, is_trivially_valid};

const SCHEMA_COUNT: u64 = 2000;
const INPUTS_PER_SCHEMA: usize = 50;
/// One is also a keyword, which the fast path must not take it for.
const KEYS: [&str; 3] = ["a", "b", "type"];
const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];

fn choose_keys(rng: &mut Rng) -> Vec<String> {
    KEYS.into_iter().filter(|_| rng.bool()).map(str::to_owned).collect()
}

fn generate_value(rng: &mut Rng, depth: usize) -> Value {
    match rng.u32(..if depth == 0 { 6 } else { 12 }) {
        0 => Value::Null,
        1 => Value::from(rng.bool()),
        2 => Value::from(rng.i64(-1..3)),
        3 => Value::from([-0.0, 1.0, 1.5, 1e30_f64][rng.usize(..4)]),
        4 => [Value::from(u64::MAX), Value::from(i64::MIN)][rng.usize(..2)].clone(),
        5 => Value::from(["", "a", "1"][rng.usize(..3)]),
        6 => generate_array(rng, depth - 1),
        _ => Value::Object(choose_keys(rng).into_iter().map(|key| (key, generate_value(rng, depth - 1))).collect()),
    }
}

fn generate_array(rng: &mut Rng, depth: usize) -> Value {
    let length = rng.usize(..4);
    Value::Array((0..length).map(|_| generate_value(rng, depth)).collect())
}

/// A valid schema. Some of its keywords are ones that the fast path does not implement.
fn generate_schema(rng: &mut Rng, depth: usize) -> Value {
    if rng.u32(..20) == 0 {
        return Value::from(rng.bool());
    }
    let mut schema = Map::new();
    for _ in 0..rng.usize(1..4) {
        let (keyword, rule) = match rng.u32(..20) {
            0..4 => ("type", json!(TYPES[rng.usize(..TYPES.len())])),
            4..6 => ("enum", json!([generate_value(rng, 0), generate_value(rng, 1)])),
            6..8 => ("required", json!(choose_keys(rng))),
            8..13 if depth > 0 => {
                let properties = choose_keys(rng).into_iter().map(|key| (key, generate_schema(rng, depth - 1)));
                ("properties", Value::Object(properties.collect()))
            }
            13 => ("default", generate_value(rng, 1)),
            14 => ("type", json!(["string", "null"])),
            15 => ("minimum", json!(1)),
            16 => ("maxLength", json!(0)),
            17 => ("additionalProperties", json!(false)),
            18 => ("items", json!({ "type": "string" })),
            _ => ("description", json!("text")),
        };
        schema.insert(keyword.to_owned(), rule);
    }
    Value::Object(schema)
}

#[test]
fn validator_accepts_every_input_that_the_fast_path_accepts() {
    let (mut fast_path_count, mut invalid_count) = (0, 0);
    for seed in 0..SCHEMA_COUNT {
        let mut rng = Rng::with_seed(seed);
        let schema = generate_schema(&mut rng, 2);
        let validator = compile(&schema).unwrap_or_else(|cause| panic!("seed {seed}: {schema}: {cause}"));
        for _ in 0..INPUTS_PER_SCHEMA {
            let input = generate_value(&mut rng, 2);
            let (is_accepted, is_valid) = (is_trivially_valid(&schema, &input), validator.is_valid(&input));
            assert!(is_valid || !is_accepted, "seed {seed}: only the fast path accepts {input} for {schema}");
            fast_path_count += usize::from(is_accepted);
            invalid_count += usize::from(!is_valid);
        }
    }
    assert!(fast_path_count >= 2000, "the fast path accepted only {fast_path_count} inputs");
    assert!(invalid_count >= 2000, "the validator refused only {invalid_count} inputs");
}
