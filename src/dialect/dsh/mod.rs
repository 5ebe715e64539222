//! The DeepSeek Harness dialect.

mod packaging;
mod rows;
mod yaml;

use super::descriptor::{Descriptor, Template, include_template_files};
use crate::error::{Error, ErrorCode};
use crate::protocol::Dialect;

pub(super) static DESCRIPTOR: Descriptor = Descriptor {
    registers_guards_dynamically: true,
    data_variables: &["DSH_HOME"],
    watched_files: &["cordis.patch.yml"],
    read_package: packaging::read_package,
    read_list: packaging::read_list,
    template: Template {
        files: include_template_files!("dsh": "manifest.json", "package.json", "src/index.ts", "src/index.test.ts"),
        sdk_types: &[include_str!("../../../templates/types/dsh.d.ts")],
        sdk_package: None,
    },
    ..Descriptor::new(Dialect::Dsh)
};

fn create_load_error(message: String) -> Error {
    Error::new(ErrorCode::LoadFailed, message)
}
