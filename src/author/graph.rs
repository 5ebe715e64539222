//! A plugin's modules and what each imports, found as its cell would find them.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use deno_ast::MediaType;
use url::Url;

use crate::compile::package_json;
use crate::compile::resolve::{Resolver, format_remote_specifier, is_remote};
use crate::compile::transpile::{Compiled, Import, compile, format_url};
use crate::dialect::Package;
use crate::error::{Error, ErrorCode, Result};
use crate::grants::Grants;
use crate::json::strip_bom;
use crate::protocol::spec::Fetched;
use crate::store::VersionDir;
use crate::store::remote::{Importer, Remote};

pub(super) struct Link {
    pub import: Import,
    pub target: Result<Url>,
}

pub(super) struct Module {
    pub url: Url,
    pub media_type: MediaType,
    pub source: String,
    /// Empty for what is not a script.
    pub compiled: Compiled,
    pub links: Vec<Link>,
}

impl Module {
    /// A line and a column of this module, as messages show them.
    pub fn at(&self, (line, column): (usize, usize)) -> String {
        let name = self.url.to_file_path().map_or_else(|()| format_url(&self.url), |path| super::shown(&path));
        format!("{name}:{line}:{column}")
    }

    pub fn is_script(&self) -> bool {
        !matches!(self.media_type, MediaType::Json | MediaType::Wasm | MediaType::Unknown)
    }
}

/// Whether a module is the plugin's own, and not a package, a download or one that is built in.
pub(super) fn is_own(url: &Url) -> bool {
    url.scheme() == "file" && !url.path().contains("/node_modules/")
}

pub(super) fn is_built_in(url: &Url) -> bool {
    matches!(url.scheme(), "node" | "plugcell" | "data")
}

pub(super) struct Graph {
    pub entry: Url,
    pub modules: BTreeMap<Url, Module>,
    pub resolver: Resolver,
}

/// Where the modules that are not the plugin's own are downloaded to.
struct Downloads<'a> {
    remote: Remote,
    importer: Importer<'a>,
    files: HashMap<Url, PathBuf>,
}

impl Graph {
    /// The plugin's own modules. With `version` to download into, all that they import as well.
    pub async fn read(package: &Package, version: Option<&VersionDir>) -> Result<Self> {
        let unnamed = |()| Error::new(ErrorCode::LoadFailed, format!("{} has no URL", package.entry.display()));
        let entry = Url::from_file_path(&package.entry).map_err(unnamed)?;
        let resolver = Resolver::new(package.root.clone(), package_json::create_reader(|_| true), |_| true);
        let mut graph = Self { entry: entry.clone(), modules: BTreeMap::new(), resolver };
        let (name, grants) = (package.name(), Grants::default());
        let mut downloads = version.map(|version| Downloads {
            remote: Remote::default(),
            importer: Importer { name: &name, version, package, grants: &grants, running: false, on_denial: &drop },
            files: HashMap::new(),
        });

        let mut queue = vec![entry];
        while let Some(url) = queue.pop() {
            if graph.modules.contains_key(&url) {
                continue;
            }
            let file = downloads.as_ref().and_then(|downloads| downloads.files.get(&url).cloned());
            let mut module = graph.read_module(&url, file.or_else(|| url.to_file_path().ok()).unwrap_or_default())?;
            for import in module.compiled.outline.imports.clone() {
                let mut target = graph.resolve(&import, &url);
                if let (Some(downloads), Ok(remote)) = (&mut downloads, target.clone())
                    && is_remote(&remote)
                {
                    target = graph.download(downloads, &remote).await;
                }
                let is_followed = |url: &&Url| is_own(url) || downloads.is_some() && !is_built_in(url);
                queue.extend(target.iter().filter(is_followed).cloned());
                module.links.push(Link { import, target });
            }
            graph.modules.insert(url, module);
        }
        Ok(graph)
    }

    fn read_module(&self, url: &Url, file: PathBuf) -> Result<Module> {
        let bytes = std::fs::read(&file)
            .map_err(|cause| Error::new(ErrorCode::LoadFailed, format!("{}: {cause}", format_url(url))))?;
        let source = strip_bom(&String::from_utf8_lossy(&bytes)).to_owned();
        let media_type = match MediaType::from_path(&file) {
            MediaType::Unknown if file.extension().is_none() => MediaType::JavaScript,
            known => known,
        };
        let mut module =
            Module { url: url.clone(), media_type, source, compiled: Compiled::default(), links: Vec::new() };
        if module.is_script() {
            module.compiled = compile(url, &module.source, media_type, &self.resolver.project()?.syntax)?;
        }
        Ok(module)
    }

    /// A package can offer `require` another file than `import`.
    fn resolve(&self, import: &Import, referrer: &Url) -> Result<Url> {
        let imported = self.resolver.resolve(&import.specifier, referrer);
        let may_differ = import.is_required && !imported.as_ref().is_ok_and(is_built_in);
        may_differ.then(|| self.resolver.resolve_required(&import.specifier, referrer)).flatten().map_or(imported, Ok)
    }

    async fn download(&self, downloads: &mut Downloads<'_>, url: &Url) -> Result<Url> {
        match downloads.remote.fetch(&downloads.importer, &format_remote_specifier(url)).await? {
            Fetched::Package { directory, subpath } => self.resolver.resolve_in_package(&directory, subpath.as_deref()),
            Fetched::Module { url, file } => {
                downloads.files.insert(url.clone(), file);
                Ok(url)
            }
        }
    }

    /// Each import that leads nowhere, with its position, and whether the code can catch that.
    pub fn unresolved(&self) -> impl Iterator<Item = (Error, bool)> {
        self.modules.values().flat_map(|module| {
            module.links.iter().filter_map(|Link { import, target }| {
                Some((target.as_ref().err()?.clone().context(module.at(import.position)), import.is_optional))
            })
        })
    }
}
