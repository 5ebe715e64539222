//! Copies the packages that a plugin needs from its own workspace.

use std::path::Path;

use super::copy::copy_package;
use crate::dialect::Package;
use crate::error::Result;
use crate::store::workspace::{find_workspace_root, list_siblings};

/// Copies the workspace packages that `package` lists, and those that they list, to the `node_modules` of
/// its copy in `destination`. The directory `store` is left out.
pub(super) fn copy_siblings(package: &Package, store: &Path, destination: &Path) -> Result<()> {
    let Some(workspace_root) = find_workspace_root(&package.root) else { return Ok(()) };
    for (name, root) in list_siblings(workspace_root, &package.root) {
        let copy = destination.join("node_modules").join(name);
        if !copy.exists() {
            // A library whose `exports` has only subpaths has no entry.
            let without_entry = |_| Package { root: root.clone(), entry: root.join("package.json"), ..package.clone() };
            copy_package(&Package::open(&root).unwrap_or_else(without_entry), store, &copy)?;
        }
    }
    Ok(())
}
