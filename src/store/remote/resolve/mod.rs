//! Resolves packages and their dependencies as npm does, and downloads each as soon as it is selected.
//!
//! Packages are expanded breadth first and in the order of their names, so the result does not depend on the order
//! in which downloads end. No listing is downloaded for a package that is locked, built in, or only an optional peer.

mod peers;
mod prune;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::iter::successors;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use serde_json::Value;

pub(super) use self::prune::Resolution;
use super::ModuleCache;
use super::dependencies::{Dependency, DependencyKind, is_bundled, parse_dependencies, supports_platform};
use super::listing::Listing;
use super::lock::{Entries, Release};
use super::overrides::Overrides;
use super::pins::{Pins, SHRINKWRAP_FILE};
use super::registry::Registries;
use super::request::Request;
use super::tree::{PackageTree, Unpacked};
use crate::error::{Error, ErrorCode, Result};

const MAX_PACKAGES: usize = 5000;
/// The index of the plugin's own node.
const ROOT: usize = 0;

/// What a resolution reads, and where it downloads.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub registries: &'a Registries<'a>,
    pub cache: &'a ModuleCache,
    pub tree: &'a PackageTree,
    pub locked: &'a Entries,
}

struct Edge {
    dependency: Dependency,
    /// The id of the selected package.
    target: Result<String>,
}

/// The plugin, or a selected package that is not locked.
struct Node<'a> {
    /// Empty for the plugin.
    id: String,
    /// The index of the node that first needed it.
    dependent: Option<usize>,
    unresolved: VecDeque<Dependency>,
    optional_peers: Vec<Dependency>,
    edges: Vec<Edge>,
    overrides: Overrides<'a>,
    pins: Pins,
    /// Whether its dependencies wait for the `npm-shrinkwrap.json` in its tarball.
    awaits_shrinkwrap: bool,
    unpacked: Option<Unpacked>,
    /// Why it cannot be installed.
    error: Option<Error>,
}

enum Completion {
    /// With the package's name.
    Listing(String, Result<Listing>),
    /// With the node's index.
    Tarball(usize, Result<Unpacked>),
}

struct Resolver<'a> {
    context: Context<'a>,
    /// The locked and the selected packages, by id.
    releases: BTreeMap<String, Release>,
    nodes: Vec<Node<'a>>,
    /// By package name. A value is `None` during its download.
    listings: HashMap<String, Option<Result<Listing>>>,
    downloads: FuturesUnordered<BoxFuture<'a, Completion>>,
}

/// Resolves and unpacks `dependencies`, which are the plugin's, under its `overrides` and `pins`.
pub(super) async fn resolve<'a>(
    context: Context<'a>,
    dependencies: Vec<Dependency>,
    overrides: Overrides<'a>,
    pins: Pins,
) -> Result<Resolution> {
    let mut resolver = Resolver {
        context,
        releases: context.locked.packages.clone(),
        nodes: vec![Node::new(String::new(), None, dependencies, overrides, pins)],
        listings: HashMap::new(),
        downloads: FuturesUnordered::new(),
    };
    resolver.request_listings(ROOT);
    let mut next_index = ROOT;
    loop {
        while next_index < resolver.nodes.len() && resolver.expand_node(next_index) {
            next_index += 1;
        }
        if resolver.nodes.len().max(resolver.listings.len()) > MAX_PACKAGES {
            return Err(Error::new(ErrorCode::LimitExceeded, format!("it needs more than {MAX_PACKAGES} packages")));
        }
        match resolver.downloads.next().await {
            Some(Completion::Listing(name, listing)) => drop(resolver.listings.insert(name, Some(listing))),
            Some(Completion::Tarball(index, unpacked)) => resolver.complete_node(index, unpacked),
            None => break,
        }
    }
    resolver.link_optional_peers();
    Ok(prune::prune_graph(resolver.nodes, resolver.releases))
}

/// Returns the highest version in `packages` that `request` accepts.
pub(super) fn find_highest<'a>(packages: &'a BTreeMap<String, Release>, request: &Request) -> Option<&'a Release> {
    let prefix = format!("{}@", request.name);
    let from_name = packages.range(prefix..).map(|(_, release)| release);
    let versions = from_name.take_while(|release| release.name == request.name);
    versions.filter(|release| request.accepts(&release.version)).max_by_key(|release| &release.version)
}

impl<'a> Node<'a> {
    fn new(
        id: String,
        dependent: Option<usize>,
        dependencies: Vec<Dependency>,
        overrides: Overrides<'a>,
        pins: Pins,
    ) -> Self {
        let (optional_peers, mut unresolved): (Vec<_>, Vec<_>) =
            dependencies.into_iter().partition(|dependency| dependency.kind == DependencyKind::OptionalPeer);
        unresolved.sort_by_key(|dependency| dependency.kind == DependencyKind::Peer);
        Self {
            id,
            dependent,
            unresolved: unresolved.into(),
            optional_peers,
            edges: Vec::new(),
            overrides,
            pins,
            awaits_shrinkwrap: false,
            unpacked: None,
            error: None,
        }
    }

    /// Returns the id of the package that this one imports as `alias`.
    fn find_target(&self, alias: &str) -> Option<&String> {
        self.edges.iter().find(|edge| edge.dependency.alias == alias)?.target.as_ref().ok()
    }
}

impl Resolver<'_> {
    /// Returns the indices of the nodes through which the node at `index` was first needed, the nearest first.
    fn list_dependents(&self, index: usize) -> impl Iterator<Item = usize> {
        successors(self.nodes[index].dependent, |index| self.nodes[*index].dependent)
    }

    /// Returns the id of the locked or selected package that the node at `index` uses for `dependency`.
    fn find_existing(&self, index: usize, dependency: &Dependency) -> Option<String> {
        let Dependency { alias, request, kind } = dependency;
        if index == ROOT
            && let Some(id) = self.context.locked.requests.get(&request.to_string())
        {
            return Some(id.clone());
        }
        if let Some(pin) = self.nodes[index].pins.find_pin(alias, request) {
            return Some(format!("{}@{}", request.name, pin.version)).filter(|id| self.releases.contains_key(id));
        }
        let is_accepted = |id: &&String| {
            let release = self.releases.get(*id);
            release.is_some_and(|release| release.name == request.name && request.accepts(&release.version))
        };
        let nearest =
            self.list_dependents(index).filter_map(|index| self.nodes[index].find_target(alias)).find(is_accepted);
        // For a package that the plugin lists, the plugin's version of a peer applies even outside the peer's range.
        let is_peer = matches!(kind, DependencyKind::Peer | DependencyKind::OptionalPeer);
        let is_listed = self.nodes[index].dependent == Some(ROOT);
        let shared = nearest.or_else(|| self.nodes[ROOT].find_target(alias).filter(|_| is_peer && is_listed));
        shared.cloned().or_else(|| find_highest(&self.releases, request).map(Release::id))
    }

    /// Starts to download the listings that the node at `index` will need.
    fn request_listings(&mut self, index: usize) {
        let unresolved = self.nodes[index].unresolved.iter();
        let missing = unresolved.filter(|dependency| self.find_existing(index, dependency).is_none());
        for name in missing.map(|dependency| dependency.request.name.clone()).collect::<Vec<_>>() {
            self.request_listing(name);
        }
    }

    fn request_listing(&mut self, name: String) {
        if self.listings.contains_key(&name) {
            return;
        }
        self.listings.insert(name.clone(), None);
        let Context { registries, cache, .. } = self.context;
        self.downloads.push(Box::pin(async move {
            let _permit = cache.listing_downloads.acquire().await;
            let listing = registries.fetch_listing(&name).await;
            Completion::Listing(name, listing)
        }));
    }

    /// Resolves the dependencies of the node at `index`. Returns false if one has to wait for a download.
    fn expand_node(&mut self, index: usize) -> bool {
        if self.nodes[index].awaits_shrinkwrap {
            return false;
        }
        while let Some(dependency) = self.nodes[index].unresolved.pop_front() {
            if dependency.kind == DependencyKind::Peer {
                self.unify_peer(index, &dependency);
            }
            let target = if let Some(id) = self.find_existing(index, &dependency) {
                Ok(id)
            } else if let Some(Some(listing)) = self.listings.get(&dependency.request.name) {
                let listing = listing.as_ref().map_err(Error::clone);
                let selected = listing.and_then(|listing| self.select_release(index, &dependency, listing));
                selected.map(|(release, package_json)| self.add_node(index, &dependency.alias, release, &package_json))
            } else {
                self.request_listing(dependency.request.name.clone());
                self.nodes[index].unresolved.push_front(dependency);
                return false;
            };
            self.nodes[index].edges.push(Edge { dependency, target });
        }
        true
    }

    /// Returns the release in `listing` for a `dependency` of the node at `index`, and its `package.json`.
    fn select_release(&self, index: usize, dependency: &Dependency, listing: &Listing) -> Result<(Release, Value)> {
        let Dependency { alias, request, kind } = dependency;
        let pin = self.nodes[index].pins.find_pin(alias, request);
        let pinned = pin.map(|pin| Request::new(&request.name, &pin.version.to_string())).transpose()?;
        let (mut release, package_json) =
            self.context.registries.select_release(listing, pinned.as_ref().unwrap_or(request))?;
        if *kind != DependencyKind::Required && !supports_platform(&package_json) {
            return Err(Error::new(ErrorCode::NotFound, format!("{} is for another platform", release.id())));
        }
        release.pinned_integrity = pin.and_then(|pin| pin.integrity.clone());
        Ok((release, package_json))
    }

    /// Adds `release`, which the node at `dependent` imports as `alias`, and starts its downloads. Returns its id.
    fn add_node(&mut self, dependent: usize, alias: &str, release: Release, package_json: &Value) -> String {
        let (id, index) = (release.id(), self.nodes.len());
        if self.releases.contains_key(&id) {
            return id;
        }
        let overrides = self.nodes[dependent].overrides.enter_package(alias, &release.version);
        let (dependencies, errors) = parse_dependencies(
            package_json,
            |alias| is_bundled(package_json, alias),
            |alias, range| overrides.find_range(alias, range),
        );
        let pins = self.nodes[dependent].pins.enter_package(alias);
        let mut node = Node::new(id.clone(), Some(dependent), dependencies, overrides, pins);
        node.awaits_shrinkwrap = package_json["_hasShrinkwrap"] == true;
        node.error = errors.into_iter().next().map(|error| error.context(format!("the dependencies of {id}")));
        self.nodes.push(node);
        self.releases.insert(id.clone(), release.clone());

        self.request_listings(index);
        let Context { registries, cache, tree, .. } = self.context;
        self.downloads.push(Box::pin(async move {
            Completion::Tarball(index, tree.download_release(registries, cache, release).await)
        }));
        id
    }

    fn complete_node(&mut self, index: usize, unpacked: Result<Unpacked>) {
        let node = &mut self.nodes[index];
        match unpacked {
            Ok(unpacked) => {
                if node.awaits_shrinkwrap {
                    node.pins = Pins::read(&unpacked.get_directory(), &[SHRINKWRAP_FILE]);
                }
                node.unpacked = Some(unpacked);
            }
            Err(error) => node.error = Some(error),
        }
        node.awaits_shrinkwrap = false;
    }

    fn link_optional_peers(&mut self) {
        for index in 0..self.nodes.len() {
            for dependency in std::mem::take(&mut self.nodes[index].optional_peers) {
                if let Some(id) = self.find_existing(index, &dependency) {
                    self.nodes[index].edges.push(Edge { dependency, target: Ok(id) });
                }
            }
        }
    }
}
