//! Checks of plugins' dependencies on each other: cycles and versions.

use std::collections::HashMap;

use deno_semver::{Version, VersionReq};

use crate::error::{Error, ErrorCode, Result};

/// A plugin of a set, and the names that it depends on.
pub(crate) struct DependencyNode {
    pub name: String,
    pub dependencies: Vec<String>,
}

/// For each of `nodes`, the error of the cycle that it is in. A plugin that has not been read yet is `None`.
pub(crate) fn find_cycles(nodes: &[Option<DependencyNode>]) -> Vec<Option<Error>> {
    let by_name = nodes.iter().enumerate().rev().filter_map(|(i, node)| Some((node.as_ref()?.name.as_str(), i)));
    let (errors, is_visited) = (vec![None; nodes.len()], vec![false; nodes.len()]);
    let mut search = CycleSearch { nodes, by_name: by_name.collect(), path: Vec::new(), is_visited, errors };
    (0..nodes.len()).for_each(|index| search.visit(index));
    search.errors
}

struct CycleSearch<'a> {
    nodes: &'a [Option<DependencyNode>],
    by_name: HashMap<&'a str, usize>,
    path: Vec<usize>,
    is_visited: Vec<bool>,
    errors: Vec<Option<Error>>,
}

impl CycleSearch<'_> {
    fn visit(&mut self, index: usize) {
        if let Some(start) = self.path.iter().position(|open| *open == index) {
            let cycle = &self.path[start..];
            let names = cycle.iter().chain([&index]).filter_map(|i| Some(self.nodes[*i].as_ref()?.name.as_str()));
            let message =
                format!("plugins depend on each other in a cycle: {}", names.collect::<Vec<_>>().join(" -> "));
            cycle.iter().for_each(|i| self.errors[*i] = Some(Error::new(ErrorCode::LoadFailed, &message)));
        } else if !std::mem::replace(&mut self.is_visited[index], true) {
            self.path.push(index);
            for name in self.nodes[index].iter().flat_map(|node| &node.dependencies) {
                if let Some(&dependency) = self.by_name.get(name.as_str()) {
                    self.visit(dependency);
                }
            }
            self.path.pop();
        }
    }
}

/// Checks one dependency against the version that is loaded, if any is.
pub(crate) fn check_dependency(plugin: &str, dependency: &str, range: &str, loaded: Option<String>) -> Result<()> {
    let failed = |cause: String| {
        Error::new(ErrorCode::LoadFailed, format!("plugin \"{plugin}\" needs \"{dependency}\" {range}, {cause}"))
    };
    let version = loaded.ok_or_else(|| failed("which is not loaded".to_owned()).with_help("load or install it too"))?;
    if matches!(range, "" | "*") {
        return Ok(());
    }
    let required = VersionReq::parse_from_npm(range).ok().filter(|required| required.tag().is_none());
    let required = required.ok_or_else(|| failed("which is not a semver range".to_owned()))?;
    match Version::parse_from_npm(&version) {
        Ok(version) if required.matches(&version) => Ok(()),
        _ => Err(failed(format!("but version {version} is loaded"))),
    }
}
