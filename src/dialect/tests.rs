//! Dialect detection.

use serde_json::json;

use super::discovery::parse_manifest;
use super::registry::list_descriptors;
use crate::protocol::Dialect;

#[test]
fn a_manifest_selects_its_dialect_and_name() {
    let cases = [
        (json!({ "name": "a" }), None, "a"),
        (json!({ "name": "a", "id": "b", "kind": "esm" }), Some(Dialect::Cortex), "a"),
        (
            json!({ "name": "a", "id": "b", "runtime": "allternit-1", "capabilities": [] }),
            Some(Dialect::Allternit),
            "b",
        ),
        (json!({ "name": "a", "id": "", "dialect": "allternit" }), Some(Dialect::Allternit), "a"),
        (json!({ "name": "a", "kind": "esm", "dialect": "timps" }), Some(Dialect::Timps), "a"),
    ];
    for (raw, expected_dialect, expected_name) in cases {
        let manifest = parse_manifest(raw.as_object().unwrap().clone()).unwrap();
        assert_eq!((manifest.dialect, manifest.name.as_deref()), (expected_dialect, Some(expected_name)), "{raw}");
    }
}

#[test]
fn each_template_has_a_manifest_of_its_own_dialect() {
    for descriptor in list_descriptors() {
        let (_, text) = descriptor.template.files.iter().find(|(name, _)| *name == "manifest.json").unwrap();
        let manifest = parse_manifest(serde_json::from_str(text).unwrap()).unwrap();
        assert!(manifest.dialect.is_none_or(|dialect| dialect == descriptor.dialect), "{text}");
    }
}
