//! The TIMPS dialect.

use super::descriptor::{Descriptor, Template, include_template_files};
use crate::protocol::Dialect;

pub(super) static DESCRIPTOR: Descriptor = Descriptor {
    template: Template {
        files: include_template_files!("timps": "manifest.json", "index.ts", "index.test.ts"),
        sdk_types: &[include_str!("../../js/sdk/timps/types.ts")],
        sdk_package: Some("@timps-ai/plugin-sdk"),
    },
    ..Descriptor::new(Dialect::Timps)
};
