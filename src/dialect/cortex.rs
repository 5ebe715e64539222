//! The CortexPrism dialect.

use super::descriptor::{Descriptor, Template, include_template_files};
use crate::grants::Service;
use crate::protocol::Dialect;

pub(super) static DESCRIPTOR: Descriptor = Descriptor {
    implied_services: &[Service::MemoryRead],
    has_standalone_manifest: true,
    matches_manifest: |raw| ["kind", "capabilities", "cliCommands"].iter().any(|key| raw.contains_key(*key)),
    template: Template {
        files: include_template_files!("cortex": "manifest.json", "mod.ts", "mod.test.ts"),
        sdk_types: &[include_str!("../../templates/types/cortex.d.ts")],
        sdk_package: None,
    },
    ..Descriptor::new(Dialect::Cortex)
};
