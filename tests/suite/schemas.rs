//! Capabilities' schemas and descriptions, read from Zod schemas, TypeScript types and doc comments.

use serde_json::{Value, json};

use crate::support::World;

fn tools(files: &[(&str, &str)]) -> Value {
    let world = World::new();
    world.run(&["inspect", "--json", &world.plugin("typed", files)]).ok().json()["tools"].take()
}

/// The schema of the one capability, whose input has this type.
fn schema_of(declarations: &str, annotation: &str) -> Value {
    let source = format!("{declarations}\nexport default {{ capabilities: {{ run(input: {annotation}) {{}} }} }};");
    tools(&[("mod.ts", &source)])[0]["inputSchema"].take()
}

#[test]
fn a_doc_comment_and_a_parameter_type_describe_a_capability() {
    let source = "export default () => ({ capabilities: {
        /**
         * Counts the words
         * of a text.
         * @param text - What to count.
         */
        count: async (text: string) => 0,
    } });";
    let tool = &tools(&[("mod.ts", source)])[0];
    assert_eq!(tool["description"], "Counts the words of a text.");
    assert_eq!(tool["inputSchema"], json!({ "type": "string", "description": "What to count." }));
}

#[test]
fn interfaces_aliases_and_enums_are_followed() {
    let declarations = "enum Unit { C = 'c', F = 'f' }
        type Detail = 'low' | 'high';
        interface Place { /** Its name. */ city: string }
        interface Query extends Place { unit?: Unit; detail: Detail | undefined; days: readonly number[] }";
    let properties = json!({
        "city": { "type": "string", "description": "Its name." },
        "unit": { "type": "string", "enum": ["c", "f"] },
        "detail": { "type": "string", "enum": ["low", "high"] },
        "days": { "type": "array", "items": { "type": "number" } },
    });
    assert_eq!(
        schema_of(declarations, "Query"),
        json!({ "type": "object", "properties": properties, "required": ["city", "days"] })
    );
}

#[test]
fn utility_types_change_which_properties_are_required() {
    let schema = schema_of("type A = { a: string; b: string; c: string }", "Partial<Omit<A, 'c'>> & Pick<A, 'b'>");
    assert_eq!(schema["required"], json!(["b"]));
    assert_eq!(schema["properties"], json!({ "a": { "type": "string" }, "b": { "type": "string" } }));
}

#[test]
fn a_type_that_is_not_understood_accepts_anything() {
    assert_eq!(schema_of("import type { Far } from './far.ts';", "Far | string"), json!({}));
    assert_eq!(schema_of("interface Tree { left?: Tree }", "Tree")["properties"], json!({ "left": {} }));
}

#[test]
fn types_that_double_at_each_level_still_load() {
    let levels: String = (0..60).map(|n| format!("type T{n} = {{ a: T{0}; b: T{0}; c: T{0} }};\n", n + 1)).collect();
    assert_eq!(schema_of(&levels, "T0")["type"], "object");
}

#[test]
fn the_zod_schema_that_parses_the_input_is_published_and_enforced() {
    let source = "import { z } from '@cortexprism/plugin-sdk';
        const Search = z.object({ query: z.string().min(1), limit: z.number().default(5) });
        export default { capabilities: { async search(raw: unknown) { return Search.parse(raw).limit; } } };";
    let world = World::new();
    let plugin = world.plugin("search", &[("mod.ts", source)]);
    let schema = &world.run(&["inspect", "--json", &plugin]).json()["tools"][0]["inputSchema"];
    assert_eq!((&schema["required"], &schema["properties"]["limit"]["default"]), (&json!(["query"]), &json!(5)));
    assert_eq!(world.value(&[&plugin, "search", "query=rust", "limit=2"]), 2);
    assert_eq!(world.call(&[&plugin, "search", r#"{"query": ""}"#])["error"]["code"], "invalid_input");
}

#[test]
fn a_schema_that_only_some_inputs_meet_is_not_published() {
    let source = "import { z } from 'zod';
        const Long = z.object({ query: z.string() });
        export default { capabilities: { find: (raw) => typeof raw === 'string' ? raw : Long.parse(raw).query } };";
    assert_eq!(tools(&[("mod.js", source)])[0]["inputSchema"], json!({}));
}

#[test]
fn a_capability_from_another_file_is_not_confused_with_its_namesake() {
    let tools = tools(&[
        (
            "mod.ts",
            "import { find } from './a.ts'; import './b.ts'; export default { capabilities: { search: find } };",
        ),
        ("a.ts", "/** Finds. */ export async function find(query: string) {}"),
        ("b.ts", "/** Other. */ export function find(id: number) {} export function search(id: number) {}"),
    ]);
    assert_eq!((&tools[0]["description"], &tools[0]["inputSchema"]), (&json!("Finds."), &json!({ "type": "string" })));
}
