//! Keeps one copy of a package for a peer and its dependents, where some version suits them all.

use super::Resolver;
use crate::store::remote::dependencies::Dependency;
use crate::store::remote::request::Request;

impl Resolver<'_> {
    /// If the copy that the dependents of the node at `index` use is outside the range of `peer`, replaces it
    /// everywhere with a version in that range and in all others. Does nothing if it is locked or pinned,
    /// or if there is no such version.
    pub(super) fn unify_peer(&mut self, index: usize, peer: &Dependency) -> Option<()> {
        let Dependency { alias, request, .. } = peer;
        let replaced_id =
            self.list_dependents(index).find_map(|dependent| self.nodes[dependent].find_target(alias))?.clone();
        let replaced = self.releases.get(&replaced_id)?;
        if replaced.name != request.name
            || request.accepts(&replaced.version)
            || self.context.locked.packages.contains_key(&replaced_id)
        {
            return None;
        }
        let mut requests = vec![request];
        for node in &self.nodes {
            for edge in node.edges.iter().filter(|edge| edge.target.as_ref().ok() == Some(&replaced_id)) {
                if node.pins.find_pin(&edge.dependency.alias, &edge.dependency.request).is_some() {
                    return None;
                }
                requests.push(&edge.dependency.request);
            }
        }
        let listing = self.listings.get(&request.name)?.as_ref()?.as_ref().ok()?;
        let exact = Request::new(&request.name, &listing.find_common_version(&requests)?.to_string()).ok()?;
        let (release, package_json) = self.context.registries.select_release(listing, &exact).ok()?;

        let dependent = self.nodes.iter().rfind(|node| node.id == replaced_id)?.dependent?;
        self.releases.remove(&replaced_id);
        let id = self.add_node(dependent, alias, release, &package_json);
        for edge in self.nodes.iter_mut().flat_map(|node| &mut node.edges) {
            if edge.target.as_ref().ok() == Some(&replaced_id) {
                edge.target = Ok(id.clone());
            }
        }
        Some(())
    }
}
