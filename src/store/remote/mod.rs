//! Modules from npm, JSR and URLs: downloaded by the host, kept per plugin, and locked by hash.

mod dependencies;
pub(crate) mod http;
mod integrity;
mod listing;
mod lock;
pub(crate) mod npmrc;
mod overrides;
mod packages;
pub(crate) mod pins;
mod project;
pub(crate) mod registry;
pub(crate) mod request;
mod resolve;
mod tree;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use deno_ast::MediaType;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;
use url::Url;

use self::http::{Download, DownloadScope, Http, format_url};
use self::lock::{Entries, LockFile, LockedModule};
use self::registry::Registries;
use self::request::Request;
use super::{VersionDir, files};
use crate::dialect::Package;
use crate::digest::to_hex;
use crate::error::{Error, ErrorCode, Result};
use crate::grants::{Grants, Permission};
use crate::protocol::spec::Fetched;

/// How many downloads of each kind one plugin has running at once.
const PARALLEL_DOWNLOADS: usize = 16;
const MAX_SPECIFIER: usize = 4096;
/// A file beside the directory of a plugin that came from a registry.
pub(crate) const PUBLISHED_MARKER: &str = ".published";

/// The plugin that imports a module, which determines what may be downloaded.
#[derive(Clone, Copy)]
pub(crate) struct Importer<'a> {
    pub name: &'a str,
    pub version: &'a VersionDir,
    pub package: &'a Package,
    pub grants: &'a Grants,
    /// Whether the plugin's code has started to run. Until then any public address will do; from
    /// then on a specifier must be locked already, or be covered by a network grant.
    pub running: bool,
    /// Called for each URL that `grants` denies.
    pub on_denial: &'a (dyn Fn(Permission) + Sync),
}

/// Downloads modules. It builds its HTTP client on first use.
#[derive(Default)]
pub(crate) struct Remote {
    pub http: Http,
    /// The `.npmrc` of the project that the operator installs from.
    pub project_npmrc: Mutex<Option<PathBuf>>,
    /// By the path of the lock file.
    caches: Mutex<HashMap<PathBuf, Arc<ModuleCache>>>,
}

/// What the concurrent requests of one plugin share.
struct ModuleCache {
    lock: Mutex<LockFile>,
    downloads: Semaphore,
    /// Separate, so that resolution never waits behind tarballs.
    listing_downloads: Semaphore,
    /// Packages are resolved one request at a time, in order, so that they agree on what they share.
    resolution: tokio::sync::Mutex<()>,
}

impl Remote {
    /// Returns the files of an `npm:`, `jsr:`, `https:` or `http:` specifier, under `importer.version.modules()`.
    pub async fn fetch(&self, importer: &Importer<'_>, specifier: &str) -> Result<Fetched> {
        let invalid =
            |why: String| Error::new(ErrorCode::InvalidInput, format!("cannot import \"{specifier:.200}\": {why}"));
        // An install locks all that the code imports. More could only come from files that it has written since.
        let importer = Importer { running: importer.running || importer.version.is_installed(), ..*importer };
        match specifier.split_once(':') {
            _ if specifier.len() > MAX_SPECIFIER => Err(invalid(format!("it is longer than {MAX_SPECIFIER} bytes"))),
            Some(("npm" | "jsr", _)) => {
                let (request, subpath) = Request::parse(specifier)?;
                Ok(Fetched::Package { directory: self.fetch_package(importer, &request).await?, subpath })
            }
            Some(("http" | "https", _)) => {
                let mut url = Url::parse(specifier).map_err(|cause| invalid(cause.to_string()))?;
                url.set_fragment(None);
                self.fetch_module(importer, &url).await
            }
            _ => Err(invalid("expected npm:, jsr:, https: or http:".to_owned())),
        }
    }

    pub fn read_registries<'a>(&'a self, importer: Option<Importer<'a>>) -> Result<Registries<'a>> {
        Registries::read(&self.http, self.project_npmrc.lock().as_deref(), importer)
    }

    fn get_cache(&self, version: &VersionDir) -> Arc<ModuleCache> {
        let (path, mut caches) = (version.lock_file(), self.caches.lock());
        if let Some(cache) = caches.get(&path) {
            return Arc::clone(cache);
        }
        // Every update adds a version, so drop the caches of the versions that have been removed.
        caches.retain(|path, cache| Arc::strong_count(cache) > 1 || path.exists());
        let cache = Arc::new(ModuleCache {
            lock: Mutex::new(LockFile::new(path.clone())),
            downloads: Semaphore::new(PARALLEL_DOWNLOADS),
            listing_downloads: Semaphore::new(PARALLEL_DOWNLOADS),
            resolution: tokio::sync::Mutex::default(),
        });
        caches.insert(path, Arc::clone(&cache));
        cache
    }

    async fn fetch_module(&self, importer: Importer<'_>, url: &Url) -> Result<Fetched> {
        let (cache, directory) = (self.get_cache(importer.version), importer.version.modules().join("url"));
        let fetched =
            |module: &LockedModule| Fetched::Module { url: module.url.clone(), file: directory.join(&module.file) };
        let locked = cache.lock.lock().read()?.modules.get(url.as_str()).cloned();
        if let Some(module) = locked.as_ref().filter(|module| directory.join(&module.file).is_file()) {
            return Ok(fetched(module));
        }
        let _permit = cache.downloads.acquire().await;
        let importer = Importer { running: importer.running && locked.is_none(), ..importer };
        let download = self.http.get(url, DownloadScope { importer: Some(importer), trusted: None }).await?;
        let module = match locked {
            Some(module) => module,
            None => {
                let file = format!("{}{}", to_hex(&Sha256::digest(url.as_str())[..16]), detect_extension(&download)?);
                let module =
                    LockedModule { url: download.url.clone(), integrity: integrity::compute(&download.bytes), file };
                let new = Entries { modules: [(url.to_string(), module)].into(), ..Entries::default() };
                // Another process may have locked it meanwhile, and then its hash stands.
                cache.lock.lock().append(new)?.modules[url.as_str()].clone()
            }
        };
        if !integrity::matches(&module.integrity, &download.bytes) {
            let help = format!(
                "if that is expected, install the plugin again, or for a path remove {}",
                importer.version.lock_file().display()
            );
            return Err(create_integrity_error(format_url(url).as_str(), &module.integrity).with_help(help));
        }
        let file = directory.join(&module.file);
        files::run_blocking(move || files::replace(&file, &download.bytes)).await?;
        Ok(fetched(&module))
    }
}

/// The extension, with its dot, that gives a download's language.
pub(crate) fn detect_extension(download: &Download) -> Result<&'static str> {
    let stated = MediaType::from_specifier_and_content_type(&download.url, download.content_type.as_deref());
    let is_page = download.content_type.as_deref().is_some_and(|kind| kind.starts_with("text/html"));
    // Plain file servers call TypeScript a video or a translation, so the path decides.
    let language =
        if stated == MediaType::Unknown && !is_page { MediaType::from_specifier(&download.url) } else { stated };
    match language {
        MediaType::Wasm => Ok(".wasm"),
        MediaType::JavaScript | MediaType::Mjs | MediaType::Cjs => Ok(language.as_ts_extension()),
        _ if language.is_emittable() || language.is_typed() => Ok(language.as_ts_extension()),
        _ => {
            let kind = download.content_type.as_deref().unwrap_or("of no stated type");
            let message =
                format!("{} is not JavaScript, TypeScript or JSON: it is {kind:.80}", format_url(&download.url));
            Err(Error::new(ErrorCode::LoadFailed, message))
        }
    }
}

fn create_integrity_error(what: &str, integrity: &str) -> Error {
    Error::new(
        ErrorCode::LoadFailed,
        format!("{what} fails its integrity check: the download does not have the hash {integrity}"),
    )
}
