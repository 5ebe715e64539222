//! The Allternit dialect.

use serde_json::Value;

use super::descriptor::{Descriptor, Template, include_template_files};
use crate::protocol::Dialect;

pub(super) static DESCRIPTOR: Descriptor = Descriptor {
    name_key: "id",
    matches_manifest: |raw| {
        raw.get("runtime").and_then(Value::as_str).is_some_and(|name| name.starts_with("allternit"))
    },
    template: Template {
        files: include_template_files!("allternit": "manifest.json", "src/index.ts", "src/index.test.ts"),
        sdk_types: &[
            include_str!("../../js/sdk/allternit/types.ts"),
            include_str!("../../templates/types/allternit.d.ts"),
        ],
        sdk_package: Some("@allternit/plugin-sdk"),
    },
    ..Descriptor::new(Dialect::Allternit)
};
