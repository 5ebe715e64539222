//! The packages that a plugin needs from its own npm, Yarn or pnpm workspace, which no registry may have.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::json::{Object, read_object};

const DEPENDENCY_LISTS: [&str; 3] = ["dependencies", "optionalDependencies", "peerDependencies"];

/// The nearest directory above `package_root` that declares a workspace.
pub(crate) fn find_workspace_root(package_root: &Path) -> Option<&Path> {
    package_root.ancestors().skip(1).find(|directory| {
        directory.join("pnpm-workspace.yaml").is_file() || read_package_json(directory).contains_key("workspaces")
    })
}

/// The name and real directory of each package in `workspace_root` that the one in `package_root` lists,
/// directly or through another of them.
pub(crate) fn list_siblings(workspace_root: &Path, package_root: &Path) -> Vec<(String, PathBuf)> {
    let (mut siblings, mut queue) = (Vec::<(String, PathBuf)>::new(), vec![package_root.to_owned()]);
    while let Some(dependent) = queue.pop() {
        let package_json = read_package_json(&dependent);
        let lists = DEPENDENCY_LISTS.iter().filter_map(|list| package_json.get(*list)?.as_object());
        for name in lists.flat_map(Object::keys) {
            if siblings.iter().all(|(known, _)| known != name)
                && let Some(directory) = find_sibling(workspace_root, &dependent, name)
                && !package_root.starts_with(&directory)
            {
                queue.push(directory.clone());
                siblings.push((name.clone(), directory));
            }
        }
    }
    siblings
}

fn read_package_json(directory: &Path) -> Object {
    let path = Some(directory.join("package.json")).filter(|path| path.is_file());
    path.and_then(|path| read_object(&path).ok()?).unwrap_or_default()
}

/// Returns the real directory of the dependency `name` of `dependent`, if it is a package of that name in
/// `workspace_root`. A link to any other directory must not give the plugin its files.
fn find_sibling(workspace_root: &Path, dependent: &Path, name: &str) -> Option<PathBuf> {
    if !Path::new(name).components().all(|part| matches!(part, std::path::Component::Normal(_))) {
        return None;
    }
    let mut candidates = dependent.ancestors().map(|directory| directory.join("node_modules").join(name));
    let directory = candidates.find(|candidate| candidate.is_dir())?.canonicalize().ok()?;
    let is_member = directory.strip_prefix(workspace_root).ok()?.iter().all(|part| part != "node_modules");
    (is_member && read_package_json(&directory).get("name").and_then(Value::as_str) == Some(name)).then_some(directory)
}
