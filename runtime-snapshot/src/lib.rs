//! The part of plugcell that its build script and its program share: the runtime's ops, and the
//! making of isolates and of their startup snapshot.
//!
//! Deno's extensions are generic, and slow to compile. They are instantiated here, once, so that a
//! change to plugcell itself does not compile them again.

mod build;
mod isolate;
mod ops;
mod packages;
mod require;
mod system;

pub use crate::build::build;
pub use crate::isolate::{NodeResolver, Parts, Snapshot, main_worker, node_resolver};
pub use crate::ops::Cell;
pub use crate::require::{FunctionSource, RequireHost};
pub use crate::system::{Destination, System};
