//! Module parsing, transpilation and resolution, shared by a cell's loader and the author's commands.

mod fields;
pub(crate) mod lookup;
pub(crate) mod package_json;
pub(crate) mod project;
mod require_names;
pub(crate) mod resolve;
mod signatures;
mod subclasses;
pub(crate) mod transpile;
pub(crate) mod wrap;
