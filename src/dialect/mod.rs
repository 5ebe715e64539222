//! What differs between plugin ecosystems outside a cell, and the discovery of a plugin's files.
//!
//! A new dialect is a variant of [`Dialect`](crate::protocol::Dialect), a descriptor that
//! `registry.rs` lists, and an adapter in `js/dialects/`.

mod allternit;
pub(crate) mod clarkos;
mod cortex;
pub(crate) mod descriptor;
mod discovery;
mod dsh;
pub(crate) mod mcp;
mod package;
mod registry;
#[cfg(test)]
mod tests;
mod timps;

pub(crate) use self::discovery::{parse_manifest, read_list};
pub(crate) use self::package::{MANIFEST_FILES, Package};
pub(crate) use self::registry::{get_descriptor, list_data_variables, list_watched_files};
