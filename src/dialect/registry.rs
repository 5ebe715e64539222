//! The descriptors of all dialects.

use super::descriptor::Descriptor;
use super::package::MANIFEST_FILES;
use super::{allternit, clarkos, cortex, dsh, mcp, timps};
use crate::protocol::Dialect;

/// Files in a plugin's root that affect how it loads in any dialect.
const PROJECT_FILES: [&str; 4] = ["package.json", "deno.json", "deno.jsonc", "tsconfig.json"];

/// A test file has no manifest or template of its own.
static TEST_DESCRIPTOR: Descriptor = Descriptor::new(Dialect::Test);

pub(crate) fn get_descriptor(dialect: Dialect) -> &'static Descriptor {
    match dialect {
        Dialect::Allternit => &allternit::DESCRIPTOR,
        Dialect::Clarkos => &clarkos::DESCRIPTOR,
        Dialect::Cortex => &cortex::DESCRIPTOR,
        Dialect::Dsh => &dsh::DESCRIPTOR,
        Dialect::Mcp => &mcp::DESCRIPTOR,
        Dialect::Timps => &timps::DESCRIPTOR,
        Dialect::Test => &TEST_DESCRIPTOR,
    }
}

/// Lists the descriptors of the plugin dialects in detection order: the first match wins.
pub(super) fn list_descriptors() -> impl Iterator<Item = &'static Descriptor> {
    [Dialect::Allternit, Dialect::Clarkos, Dialect::Cortex, Dialect::Dsh, Dialect::Timps]
        .into_iter()
        .map(get_descriptor)
}

/// Lists the environment variables that are set to a plugin's data directory. Every cell gets all of
/// them, because its dialect may be unknown until its code has run.
pub(crate) fn list_data_variables() -> impl Iterator<Item = &'static str> {
    list_descriptors().flat_map(|descriptor| descriptor.data_variables).copied()
}

/// Lists the files in a plugin's root that affect how it loads, although it does not import them.
pub(crate) fn list_watched_files() -> impl Iterator<Item = &'static str> {
    let dialect_files = list_descriptors().flat_map(|descriptor| descriptor.watched_files).copied();
    MANIFEST_FILES.into_iter().chain(PROJECT_FILES).chain(dialect_files)
}
