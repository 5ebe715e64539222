//! From a specifier to a module's URL, as TypeScript, Deno and Node each would have it.

mod packages;

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use deno_runtime::deno_node::is_builtin_node_module;
use node_resolver::{NodeResolutionKind, PackageJsonResolver, ResolutionMode};
use plugcell_runtime_snapshot::{NodeResolver, node_resolver};
use sys_traits::impls::RealSys;
use url::Url;

use super::lookup::{self, FileKind, Status};
use super::project::{Project, find_listed_dependency, split_package};
use crate::embedded;
use crate::error::{Error, ErrorCode, Result};
use crate::json::Object;

const EXTENSIONS: [&str; 9] = ["ts", "tsx", "js", "jsx", "mts", "mjs", "cts", "cjs", "json"];

pub(crate) struct Resolver {
    root: PathBuf,
    compiler_options: Option<Object>,
    project: OnceLock<Result<Project>>,
    packages: Arc<PackageJsonResolver<RealSys>>,
    node: NodeResolver,
    /// Whether a path may be looked at. One that may not resolves to itself, and fails to load.
    may_probe: fn(&Path) -> bool,
}

fn unresolved(specifier: &str, why: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::LoadFailed, format!("cannot import \"{specifier}\": {why}"))
}

fn parse(specifier: &str) -> Result<Url> {
    Url::parse(specifier).map_err(|cause| unresolved(specifier, cause))
}

/// Whether the host must download a module before it can be loaded.
pub(crate) fn is_remote(url: &Url) -> bool {
    matches!(url.scheme(), "npm" | "jsr" | "https" | "http")
}

/// Whether `url` is in an installed package, to which the plugin's import map and `paths` do not apply.
pub(crate) fn is_in_package(url: &Url) -> bool {
    url.path().contains("/node_modules/")
}

/// Whether `specifier` is a relative or an absolute path.
pub(crate) fn is_path_specifier(specifier: &str) -> bool {
    matches!(specifier, "." | "..") || ["./", "../", "/"].iter().any(|start| specifier.starts_with(start))
}

/// The specifier of a remote module. A URL cannot hold the spaces, carets and bars of a range as they are.
pub(crate) fn format_remote_specifier(url: &Url) -> String {
    match url.scheme() {
        "npm" | "jsr" => url.as_str().replace("%20", " ").replace("%5E", "^").replace("%3E", ">").replace("%3C", "<"),
        _ => url.to_string(),
    }
}

/// The built-in module that stands for a package in any of its spellings and versions.
fn builtin(specifier: &str) -> Option<&'static str> {
    let versioned = specifier.strip_prefix("npm:").or_else(|| specifier.strip_prefix("jsr:"));
    let (package, subpath) = match specifier.strip_prefix("https://deno.land/std").and_then(|rest| rest.split_once('/'))
    {
        Some((_, path)) => return builtin(&format!("@std/{path}")),
        None => split_package(versioned.unwrap_or(specifier).trim_start_matches('/')),
    };
    let name = package.rfind('@').filter(|at| *at > 0).map_or(package, |at| &package[..at]);
    let subpath = if name.starts_with("@std/") { subpath.trim_end_matches(".ts") } else { subpath };
    embedded::named(&format!("{name}{subpath}")).or_else(|| embedded::named(name).filter(|_| name.starts_with("@std/")))
}

/// Resolves what needs no file: Node's modules, the program's own, and their imports.
pub(crate) fn resolve_builtin(specifier: &str, referrer: &str) -> Option<Result<Url>> {
    let within = embedded::path_of(referrer);
    let embedded = |path: &str| Some(parse(&embedded::url_of(path)));
    let node_name = specifier.strip_prefix("node:").unwrap_or(specifier);
    if node_name == "module" && within.is_some_and(|path| path.starts_with("npm/")) {
        return embedded("sdk/embedded-require.ts");
    }
    if let Some(path) = builtin(specifier) {
        return embedded(path);
    }
    // These names are modules of Node's only with their prefix.
    let needs_prefix = matches!(specifier, "test" | "test/reporters" | "sqlite" | "sea");
    if is_builtin_node_module(node_name) && !needs_prefix {
        return Some(parse(&format!("node:{node_name}")));
    }
    match within {
        _ if specifier.starts_with("node:") => Some(Err(unresolved(specifier, "Node has no such module"))),
        _ if embedded::path_of(specifier).is_some() => Some(parse(specifier)),
        Some(_) if specifier.starts_with('.') => {
            Some(parse(referrer).and_then(|base| base.join(specifier).map_err(|e| unresolved(specifier, e))))
        }
        Some(_) => embedded::fallback(specifier).and_then(embedded),
        None => None,
    }
}

impl Resolver {
    pub fn new(root: PathBuf, packages: Arc<PackageJsonResolver<RealSys>>, may_probe: fn(&Path) -> bool) -> Self {
        Self {
            root,
            compiler_options: None,
            project: OnceLock::new(),
            node: node_resolver(Arc::clone(&packages)),
            packages,
            may_probe,
        }
    }

    /// Uses `compiler_options`, if given, instead of reading `tsconfig.json`.
    pub fn with_compiler_options(self, compiler_options: Option<Object>) -> Self {
        Self { compiler_options, ..self }
    }

    /// Looks up `path` and traces that, or gives `None` if it may not be looked at.
    fn look_up(&self, path: &Path) -> Option<Rc<Status>> {
        lookup::observe(path, false, (self.may_probe)(path))
    }

    /// The file that a path means: itself, its TypeScript source, itself with an extension, or its index.
    fn probe(&self, path: &Path) -> Option<PathBuf> {
        let status = self.look_up(path)?;
        if status.kind == FileKind::File {
            return Some(status.real_path.clone());
        }
        let sources: &[&str] = match path.extension().and_then(|extension| extension.to_str()) {
            Some("js" | "jsx") => &["ts", "tsx"],
            Some("mjs") => &["mts"],
            Some("cjs") => &["cts"],
            _ => &[],
        };
        let extended = |stem: PathBuf| EXTENSIONS.iter().map(move |extension| stem.with_added_extension(extension));
        let candidates = sources.iter().map(|source| path.with_extension(source)).chain(extended(path.to_owned()));
        let mut statuses = candidates.chain(extended(path.join("index"))).filter_map(|path| self.look_up(&path));
        statuses.find(|status| status.kind == FileKind::File).map(|status| status.real_path.clone())
    }

    pub fn project(&self) -> Result<&Project> {
        self.project
            .get_or_init(|| Project::read(&self.root, self.compiler_options.clone()))
            .as_ref()
            .map_err(Error::clone)
    }

    /// Gives a `file:`, `node:` or `plugcell:` URL, or one that [`is_remote`].
    pub fn resolve(&self, specifier: &str, referrer: &Url) -> Result<Url> {
        let is_own = is_remote(referrer) || referrer.scheme() == "file" && !is_in_package(referrer);
        let import_map = if is_own { self.project()?.import_map.as_ref() } else { None };
        let mapped = import_map.and_then(|map| map.resolve(specifier, referrer).ok());
        // The import map overrides Node's module names. It does not override an embedded SDK's name,
        // because plugins map `cortex/plugins` to type declarations that they do not ship.
        let effective = mapped.as_ref().filter(|_| builtin(specifier).is_none()).map_or(specifier, Url::as_str);
        if let Some(found) = resolve_builtin(effective, referrer.as_str()) {
            return found;
        }
        let url = match mapped {
            Some(url) => url,
            None if is_path_specifier(specifier) => {
                referrer.join(specifier).map_err(|cause| unresolved(specifier, cause))?
            }
            None => match Url::parse(specifier) {
                Ok(url) => url,
                Err(_) => return self.resolve_bare(specifier, referrer, is_own),
            },
        };
        match url.scheme() {
            "file" if is_remote(referrer) => {
                Err(unresolved(specifier, "a downloaded module may not import a local file"))
            }
            "file" => self.resolve_file(specifier, url),
            "npm" | "jsr" | "https" | "http" | "data" | "blob" => Ok(url),
            scheme => Err(unresolved(specifier, format!("\"{scheme}:\" is not a scheme of modules"))),
        }
    }

    fn resolve_file(&self, specifier: &str, url: Url) -> Result<Url> {
        let path = url.to_file_path().map_err(|()| unresolved(specifier, "it is not a local path"))?;
        if let Some(mut found) = self.probe(&path).and_then(|path| Url::from_file_path(path).ok()) {
            found.set_query(url.query());
            return Ok(found);
        }
        match embedded::for_missing(&path.with_extension("")) {
            Some(builtin) => parse(&embedded::url_of(builtin)),
            None if (self.may_probe)(&path) => Err(unresolved(specifier, format!("{} does not exist", path.display()))),
            None => Ok(url),
        }
    }

    fn resolve_bare(&self, specifier: &str, referrer: &Url, is_own: bool) -> Result<Url> {
        let aliases = if is_own { self.project()?.candidates(specifier) } else { Vec::new() };
        let aliases = aliases.iter().filter_map(|path| self.probe(path));
        if let Some(url) =
            aliases.filter_map(|path| Url::from_file_path(path).ok()).find(|url| !url.path().ends_with(".d.ts"))
        {
            return Ok(url);
        }
        let here;
        let base = if referrer.scheme() == "file" {
            referrer
        } else {
            here = Url::from_file_path(self.root.join("mod.ts"))
                .map_err(|()| unresolved(specifier, "the plugin has no directory"))?;
            &here
        };
        let imported = base.to_file_path().ok().and_then(|file| self.find_imported(specifier, &file));
        if let Some(url) = imported.and_then(|path| Url::from_file_path(self.probe(&path)?).ok()) {
            return Ok(url);
        }
        lookup::abandon_trace();
        let cause = match self.node.resolve(specifier, base, ResolutionMode::Import, NodeResolutionKind::Execution) {
            Ok(found) => {
                return self.resolve_file(specifier, found.into_url().map_err(|cause| unresolved(specifier, cause))?);
            }
            Err(cause) => cause,
        };
        let (name, subpath) = split_package(specifier);
        if !subpath.is_empty()
            && let Some(found) = self.probe_in_package(name, subpath, base)
        {
            return Ok(found);
        }
        let listed = find_listed_dependency(&self.root, specifier).filter(|_| is_own);
        match (listed, embedded::fallback(specifier)) {
            (Some(listed), _) => parse(&listed),
            (_, Some(builtin)) => parse(&embedded::url_of(builtin)),
            _ => Err(unresolved(specifier, cause)
                .with_help("install it, list it in package.json or deno.json, or import it as npm:NAME")),
        }
    }

    /// Bundlers and TypeScript find `package/file` without its extension, where Node does not.
    fn probe_in_package(&self, name: &str, subpath: &str, base: &Url) -> Option<Url> {
        let referrer = base.to_file_path().ok()?;
        let mut paths =
            referrer.ancestors().map(|directory| directory.join("node_modules").join(name).join(&subpath[1..]));
        Url::from_file_path(paths.find_map(|path| self.probe(&path))?).ok()
    }

    /// The module of a downloaded package that the rest of its specifier names.
    pub fn resolve_in_package(&self, directory: &Path, subpath: Option<&str>) -> Result<Url> {
        let specifier = directory.join(subpath.unwrap_or_default()).display().to_string();
        let (mode, kind) = (ResolutionMode::Import, NodeResolutionKind::Execution);
        let found = self.node.resolve_package_subpath_from_deno_module(directory, subpath, None, mode, kind);
        let url = found
            .map_err(|cause| unresolved(&specifier, cause))?
            .into_url()
            .map_err(|cause| unresolved(&specifier, cause))?;
        self.resolve_file(&specifier, url)
    }

    /// The file that `require` would load, for finding the names that a CommonJS module passes on.
    pub fn resolve_required(&self, specifier: &str, referrer: &Url) -> Option<Url> {
        if specifier.starts_with('.') {
            return self.resolve_file(specifier, referrer.join(specifier).ok()?).ok();
        }
        let file = referrer.to_file_path().ok();
        let directories =
            file.iter().flat_map(|file| file.ancestors().skip(1)).filter(|path| !path.ends_with("node_modules"));
        let directories: Vec<_> = directories.map(|directory| directory.join("node_modules")).collect();
        let directories: Vec<&str> = directories.iter().filter_map(|directory| directory.to_str()).collect();
        if let Some(path) = self.find_required(specifier, &directories, &[".js", ".cjs", ".json"]) {
            return Url::from_file_path(path).ok();
        }
        self.node
            .resolve(specifier, referrer, ResolutionMode::Require, NodeResolutionKind::Execution)
            .ok()?
            .into_url()
            .ok()
    }
}
