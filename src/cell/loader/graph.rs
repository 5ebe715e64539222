//! A plugin's modules: which it may read, and what must be downloaded first.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use deno_ast::MediaType;
use parking_lot::Mutex;
use serde_json::json;
use url::Url;

use super::cache::{Cache, SealedFile};
use super::sources::{Code, Text};
use crate::cell::{CELL, Cell};
use crate::compile::lookup;
use crate::compile::project::split_package;
use crate::compile::resolve::{Resolver, format_remote_specifier, is_in_package, is_remote};
use crate::compile::transpile::{Outline, format_url};
use crate::embedded::is_warmable;
use crate::error::{Error, ErrorCode, Result};
use crate::grants::Permission;
use crate::grants::kernel::FileAccess;
use crate::protocol::spec::{Fetched, Spec};

/// A value, after the version of the source that it was derived from.
type Versioned<T> = (Option<u64>, T);

pub(in crate::cell) struct Modules {
    pub(super) resolver: Resolver,
    pub(super) cache: Cache,
    /// Each parsed module's outline, with the version of its source.
    pub(super) outlines: Mutex<HashMap<Url, Versioned<Arc<Outline>>>>,
    /// Code that came with an outline, until V8 takes it.
    pub(super) unloaded_code: Mutex<HashMap<Url, Versioned<Code>>>,
    pub(super) source_maps: Mutex<HashMap<String, Text>>,
    /// What the host has downloaded: each specifier's module, and each such module's file.
    remote: Mutex<HashMap<Url, (Url, Option<PathBuf>)>>,
    /// The directories of the npm packages among those, each with the `name@range` that asked for it.
    packages: Mutex<BTreeMap<PathBuf, BTreeSet<String>>>,
    /// The local files that the entry was found to import.
    files: Mutex<BTreeSet<PathBuf>>,
    /// The program's own modules that it uses, which the template may evaluate for later cells.
    pub(super) builtins: Mutex<Vec<String>>,
    /// Whether the plugin's code may have started to run.
    sealed: AtomicBool,
}

impl Modules {
    pub fn new(spec: &Spec, sealed_file: Option<SealedFile>) -> Self {
        let may_probe = |path: &Path| CELL.get().is_some_and(|cell| cell.may_probe(path));
        Self {
            resolver: Resolver::new(spec.root.clone(), super::create_package_reader(), may_probe)
                .with_compiler_options(spec.compiler_options.clone()),
            cache: Cache::new(spec, sealed_file),
            outlines: Mutex::default(),
            unloaded_code: Mutex::default(),
            source_maps: Mutex::default(),
            remote: Mutex::default(),
            packages: Mutex::default(),
            files: Mutex::default(),
            builtins: Mutex::default(),
            sealed: AtomicBool::new(false),
        }
    }

    pub(super) fn is_sealed(&self) -> bool {
        self.sealed.load(Ordering::Relaxed)
    }

    pub(super) fn get_known_outline(&self, url: &Url) -> Option<Arc<Outline>> {
        self.outlines.lock().get(url).map(|(_, outline)| Arc::clone(outline))
    }

    pub(in crate::cell) fn get_source_map(&self, url: &str) -> Option<String> {
        self.source_maps.lock().get(url).map(|source_map| source_map.to_string())
    }

    pub(super) fn is_imported_file(&self, real_path: &Path) -> bool {
        self.files.lock().contains(real_path)
    }

    /// Notes that the entry imports the file at `real_path`, unless the plugin's code may have run.
    pub(super) fn add_imported_file(&self, real_path: &Path) {
        if !self.is_sealed() {
            self.files.lock().insert(real_path.to_owned());
        }
    }

    /// The file that an `npm:` URL names, if another specifier has had its package downloaded.
    pub(super) fn locate_in_download(&self, url: &Url) -> Option<Result<Url>> {
        let specifier = format_remote_specifier(url);
        let (request, subpath) = split_npm_specifier(&specifier);
        let directory = self.packages.lock().iter().find(|(_, requests)| requests.contains(request))?.0.clone();
        Some(self.resolver.resolve_in_package(&directory, subpath.strip_prefix('/')))
    }

    /// The downloaded package that a bare specifier names.
    pub(in crate::cell) fn package(&self, specifier: &str) -> Option<PathBuf> {
        let tail = Path::new("node_modules").join(split_package(specifier).0);
        self.packages.lock().keys().find(|directory| directory.ends_with(&tail)).cloned()
    }

    pub(super) fn downloaded(&self, url: &Url) -> Option<Url> {
        self.remote.lock().get(url).map(|(found, _)| found.clone())
    }
}

/// Splits `npm:name@range/path` into `name@range` and `/path`.
fn split_npm_specifier(specifier: &str) -> (&str, &str) {
    split_package(specifier.trim_start_matches("npm:").trim_start_matches('/'))
}

pub(super) fn failed(url: &Url, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::LoadFailed, format!("{}: {cause}", format_url(url)))
}

impl Cell {
    /// The file behind a local or a downloaded module.
    pub(super) fn file_of(&self, url: &Url) -> Result<PathBuf> {
        let downloaded = self.modules.remote.lock().get(url).and_then(|(_, file)| file.clone());
        downloaded.or_else(|| url.to_file_path().ok()).ok_or_else(|| failed(url, "it has not been downloaded"))
    }

    pub(super) fn media_type(&self, url: &Url) -> Result<MediaType> {
        Ok(MediaType::from_path(&self.file_of(url)?))
    }

    /// Has the host download modules. Gives each one's URL, or why there is none.
    pub(super) async fn download(&self, urls: &[Url]) -> Result<Vec<Result<Url>>> {
        let specifiers = urls.iter().map(format_remote_specifier);
        let results: Vec<Result<Fetched>> = self.link.request("modules.fetch", &specifiers.collect()).await?;
        let register = |(asked, fetched): (&Url, Result<Fetched>)| {
            let (url, file) = match fetched? {
                Fetched::Module { url, file } => (url, Some(file)),
                Fetched::Package { directory, subpath } => {
                    let request = split_npm_specifier(&format_remote_specifier(asked)).0.to_owned();
                    self.modules.packages.lock().entry(directory.clone()).or_default().insert(request);
                    (self.modules.resolver.resolve_in_package(&directory, subpath.as_deref())?, None)
                }
            };
            self.modules
                .remote
                .lock()
                .extend([asked.clone(), url.clone()].map(|key| (key, (url.clone(), file.clone()))));
            Ok(url)
        };
        Ok(urls.iter().zip(results).map(register).collect())
    }

    /// Follows imports from `roots`, each with whether it is optional, so that a fault is reported
    /// where it was written, and all that is remote is here before any code runs. Packages are left
    /// to load as they go.
    async fn walk(&self, roots: impl Iterator<Item = (Url, bool)>) -> Result<()> {
        let mut seen = HashSet::new();
        let mut queue: Vec<Step> = roots.map(|(url, is_optional)| Step { url, from: None, is_optional }).collect();
        while !queue.is_empty() {
            let mut missing = Vec::new();
            while let Some(step) = queue.pop() {
                if is_remote(&step.url) && self.modules.downloaded(&step.url).is_none() {
                    missing.push(step);
                } else if seen.insert((step.url.clone(), step.is_optional)) {
                    step.check_result(self.visit(&step, &mut queue))?;
                }
            }
            if !missing.is_empty() {
                let found = self.download(&missing.iter().map(|step| step.url.clone()).collect::<Vec<_>>()).await?;
                for (step, url) in missing.into_iter().zip(found) {
                    step.check_result(url.map(|url| queue.push(Step { url, ..step.clone() })))?;
                }
            }
        }
        Ok(())
    }

    fn visit(&self, step: &Step, queue: &mut Vec<Step>) -> Result<()> {
        let url = &step.url;
        if url.scheme() == "node" && is_warmable(url.as_str()) {
            self.modules.builtins.lock().push(url.to_string());
        }
        if !matches!(url.scheme(), "file" | "https" | "http") {
            return Ok(());
        }
        // A package is not walked, only noted by the file that is imported of it.
        if url.scheme() == "file" && is_in_package(url) && step.from.is_some() {
            let file = url.to_file_path().ok().map(|file| lookup::get_status(&file).real_path.clone());
            self.modules.files.lock().extend(file.filter(|file| self.grants.load().allows_read(file)));
            return Ok(());
        }
        // What the plugin may have written itself is no reason to download anything.
        let file = self.file_of(url)?;
        let is_writable =
            !file.starts_with(&self.spec.root) && self.grants.load().allows(&Permission::Write(Some(file.clone())));
        if is_writable || step.is_optional && !self.may_read(&file) {
            return Ok(());
        }
        if matches!(self.media_type(url)?, MediaType::Json | MediaType::Wasm | MediaType::Unknown)
            && step.from.is_some()
        {
            return self.open_source(url).map(drop);
        }
        let outline = self.get_outline(&self.open_source(url)?)?;
        let located = outline.located.iter().filter_map(|specifier| self.resolve(specifier, url).ok());
        let packages = located.filter(|found| found.scheme() == "npm");
        queue.extend(packages.map(|found| Step { url: found, from: Some(format_url(url)), is_optional: true }));
        for import in &outline.imports {
            let from = Some(format!("{}:{}:{}", format_url(url), import.position.0, import.position.1));
            let next = Step { url: url.clone(), from, is_optional: step.is_optional || import.is_optional };
            let resolved = self.resolve(&import.specifier, url);
            next.check_result(resolved.map(|url| {
                let is_usable = !import.is_required || !is_remote(&url) || url.scheme() == "npm";
                queue.extend(is_usable.then(|| Step { url, ..next.clone() }));
            }))?;
        }
        Ok(())
    }

    /// Tells the host which of the program's modules this cell has had to evaluate for itself.
    pub(in crate::cell) fn report_builtins(&self) {
        let builtins = std::mem::take(&mut *self.modules.builtins.lock());
        if !builtins.is_empty() {
            self.link.post("modules.used", &json!(builtins));
        }
    }

    /// Readies a module to be imported. The first call ends the time in which no plugin code has run.
    pub(super) async fn prepare(&self, url: Url, others: &[String]) -> Result<()> {
        let entry = Url::from_file_path(&self.spec.entry).ok().filter(|entry| *entry != url);
        let others = others.iter().filter_map(|other| Some((self.resolve(other, &url).ok()?, true)));
        self.walk(others.chain(entry.into_iter().chain([url.clone()]).map(|url| (url, false)))).await?;
        if self.modules.sealed.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        self.modules.cache.seal();
        let files = self.modules.files.lock().clone();
        if let Some(confinement) = self.spec.kernel.as_ref().filter(|_| self.spec.lone) {
            let mut narrowed = confinement.clone();
            narrowed.rules.files.extend(files.iter().map(|file| (file.clone(), FileAccess::Read)));
            crate::confine::restrict(&narrowed).map_err(|cause| Error::new(ErrorCode::LoadFailed, cause))?;
        }
        self.link.post("modules.seal", &json!(files));
        Ok(())
    }
}

/// A module that the walk has yet to look at.
#[derive(Clone)]
struct Step {
    url: Url,
    /// Where it is imported.
    from: Option<String>,
    /// Whether it is reached only by code that may never run, or may catch the failure.
    is_optional: bool,
}

impl Step {
    fn check_result(&self, result: Result<()>) -> Result<()> {
        match (result, &self.from) {
            (Err(_), _) if self.is_optional => Ok(()),
            (Err(error), Some(from)) if !error.message.starts_with(&format_url(&self.url)) => Err(error.context(from)),
            (result, _) => result,
        }
    }
}
