//! Removes from a resolved graph the packages that cannot be installed, and those that only they need.

use std::collections::{BTreeMap, HashMap};

use super::{Edge, Node, ROOT};
use crate::error::Error;
use crate::store::remote::dependencies::{Dependency, DependencyKind};
use crate::store::remote::lock::Release;
use crate::store::remote::tree::Unpacked;

#[derive(Default)]
pub(in crate::store::remote) struct Resolution {
    /// The id for each request of the plugin that was resolved.
    pub requests: BTreeMap<String, String>,
    /// The packages that are not locked yet.
    pub packages: Vec<(Release, Unpacked)>,
    /// The required dependencies of the plugin that cannot be installed.
    pub failures: Vec<(Dependency, Error)>,
}

/// `releases` has the release of each of `nodes`, by id.
pub(super) fn prune_graph(mut nodes: Vec<Node<'_>>, mut releases: BTreeMap<String, Release>) -> Resolution {
    let indices: HashMap<String, usize> =
        nodes.iter().enumerate().map(|(index, node)| (node.id.clone(), index)).collect();
    let find_error = |nodes: &[Node<'_>], edge: &Edge| match &edge.target {
        Ok(id) => nodes[*indices.get(id)?].error.clone(),
        Err(error) => Some(error.clone()),
    };
    let mut has_changed = true;
    while std::mem::take(&mut has_changed) {
        for index in (ROOT + 1..nodes.len()).rev() {
            let node = &nodes[index];
            let mut required = node.edges.iter().filter(|edge| edge.dependency.kind == DependencyKind::Required);
            if node.error.is_none()
                && let Some((edge, error)) = required.find_map(|edge| Some((edge, find_error(&nodes, edge)?)))
            {
                let error = error.context(format!("{} needs {}", node.id, edge.dependency.request));
                nodes[index].error = Some(error);
                has_changed = true;
            }
        }
    }

    // An abbreviated listing may omit `libc`, which only the unpacked `package.json` then shows.
    let is_for_other_platform = |id: &String| {
        let unpacked = indices.get(id).and_then(|index| nodes[*index].unpacked.as_ref());
        unpacked.is_some_and(|unpacked| !unpacked.supports_platform)
    };
    let find_usable_target = |edge: &Edge| {
        let id = edge.target.as_ref().ok().filter(|_| find_error(&nodes, edge).is_none())?;
        (edge.dependency.kind != DependencyKind::Optional || !is_for_other_platform(id)).then(|| id.clone())
    };
    let mut resolution = Resolution::default();
    for edge in &nodes[ROOT].edges {
        resolution.requests.extend(find_usable_target(edge).map(|id| (edge.dependency.request.to_string(), id)));
        let error = find_error(&nodes, edge).filter(|_| edge.dependency.kind == DependencyKind::Required);
        resolution.failures.extend(error.map(|error| (edge.dependency.clone(), error)));
    }
    let mut queue: Vec<String> = resolution.requests.values().cloned().collect();
    let mut reachable = Vec::new();
    while let Some(id) = queue.pop() {
        if let Some(&index) = indices.get(&id)
            && let Some(mut release) = releases.remove(&id)
        {
            for edge in &nodes[index].edges {
                release.dependencies.extend(find_usable_target(edge).map(|id| (edge.dependency.alias.clone(), id)));
            }
            queue.extend(release.dependencies.values().cloned());
            reachable.push((index, release));
        }
    }
    for (index, release) in reachable {
        resolution.packages.extend(nodes[index].unpacked.take().map(|unpacked| (release, unpacked)));
    }
    resolution
}
