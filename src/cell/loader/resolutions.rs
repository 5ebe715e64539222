//! Resolves specifiers through the cache.
//!
//! A record is its result and the lookups that led to it: each file or directory that was found or
//! was missing, and each `package.json` that was read. It is used only if the current grants allow every
//! one of those lookups, and each still has the same result.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use url::Url;

use super::cache::Kind;
use crate::cell::Cell;
use crate::compile::lookup::{self, Dependency};
use crate::compile::resolve::{is_in_package, is_remote};
use crate::error::{Error, ErrorCode, Result};

/// The SDK with Zod, and the same without, for a module that does not take `z` from it.
const SDK: (&str, &str) = ("plugcell:///sdk/cortex/with-zod.ts", "plugcell:///sdk/cortex/mod.ts");

/// The result and a NUL; then for each dependency `is_read`, the fingerprint, the path and a NUL.
fn encode_record(result: &str, dependencies: &[Dependency]) -> Vec<u8> {
    let mut record = [result.as_bytes(), &[0]].concat();
    for Dependency { path, is_read, fingerprint } in dependencies {
        record.push(u8::from(*is_read));
        record.extend_from_slice(&fingerprint.to_le_bytes());
        record.extend_from_slice(path.as_os_str().as_bytes());
        record.push(0);
    }
    record
}

fn split_at_nul(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    memchr::memchr(0, bytes).map(|index| (&bytes[..index], &bytes[index + 1..]))
}

impl Cell {
    /// The result in `record`, if all its dependencies are unchanged.
    fn verify_resolution(&self, record: &[u8]) -> Option<String> {
        let (result, mut rest) = split_at_nul(record)?;
        while let Some((is_read, tail)) = rest.split_first() {
            let (fingerprint, tail) = tail.split_first_chunk::<8>()?;
            let (path, tail) = split_at_nul(tail)?;
            let (path, is_read) = (Path::new(OsStr::from_bytes(path)), *is_read != 0);
            let is_allowed = if is_read { self.may_read_package(path) } else { self.may_probe(path) };
            if !is_allowed || lookup::get_status(path).compute_fingerprint(is_read)? != u64::from_le_bytes(*fingerprint)
            {
                return None;
            }
            rest = tail;
        }
        String::from_utf8(result.to_owned()).ok()
    }

    fn find_resolution(&self, kind: Kind, name: &str) -> Option<String> {
        self.verify_resolution(&self.modules.cache.get(true, kind, name, 0)?)
    }

    /// Whether resolutions from a file are cached. The import map and `paths` apply outside packages,
    /// and are not traced. A small plugin resolves its own imports sooner than it opens the cache.
    fn caches_resolutions(&self, is_package: bool) -> bool {
        let has_no_aliases = || self.modules.resolver.project().is_ok_and(|project| !project.has_aliases());
        self.modules.is_sealed() && (is_package || self.modules.cache.is_mapped_file_in_use() && has_no_aliases())
    }

    fn resolve_through_cache(&self, specifier: &str, referrer: &Url) -> Result<Url> {
        let resolver = &self.modules.resolver;
        let is_cached = referrer.scheme() == "file" && self.caches_resolutions(is_in_package(referrer));
        // An empty specifier or a fragment is relative to the file, and all others to its directory.
        let directory = referrer.path().rsplit_once('/').filter(|_| is_cached && !specifier.starts_with(['#', '?']));
        let Some((directory, _)) = directory.filter(|_| !specifier.is_empty() && !specifier.starts_with("node:"))
        else {
            return resolver.resolve(specifier, referrer);
        };
        let name = [directory, specifier].join("\0");
        if let Some(url) = self.find_resolution(Kind::ImportResolution, &name).and_then(|url| Url::parse(&url).ok())
            && url.scheme() == "file"
        {
            return Ok(url);
        }
        let (result, dependencies) = lookup::trace(|| resolver.resolve(specifier, referrer));
        if let (Ok(url), Some(dependencies)) = (&result, dependencies)
            && url.scheme() == "file"
        {
            self.modules.cache.put(true, Kind::ImportResolution, &name, 0, &encode_record(url.as_str(), &dependencies));
        }
        result
    }

    pub(super) fn resolve(&self, specifier: &str, referrer: &Url) -> Result<Url> {
        lookup::begin_memo();
        let url = self.resolve_through_cache(specifier, referrer).or_else(|_| {
            // The plugin may have created the file since it was looked up.
            lookup::end_memo();
            lookup::begin_memo();
            self.modules.resolver.resolve(specifier, referrer)
        })?;
        if url.as_str() == SDK.0
            && let Some(importer) = self.modules.get_known_outline(referrer)
        {
            let mut imports = importer.imports.iter().filter(|import| import.specifier == specifier).peekable();
            let lacks_z = |names: &Vec<String>| names.iter().all(|name| name != "z");
            if imports.peek().is_some() && imports.all(|import| import.names.as_ref().is_some_and(lacks_z)) {
                return Url::parse(SDK.1).map_err(|cause| Error::new(ErrorCode::LoadFailed, cause));
            }
        }
        Ok(if is_remote(&url) { self.modules.downloaded(&url).unwrap_or(url) } else { url })
    }

    /// The real path that `require(request)` loads, or `None` to let Deno's resolver decide.
    /// `directories` and `extensions` are lists whose items are separated by NUL.
    pub(super) fn find_required(&self, request: &str, directories: &str, extensions: &str) -> Option<String> {
        lookup::begin_memo();
        let is_package = directories.split('\0').next()?.contains("/node_modules/");
        let name = self.caches_resolutions(is_package).then(|| [request, extensions, directories].join("\n"));
        if let Some(path) = name.as_ref().and_then(|name| self.find_resolution(Kind::RequireResolution, name)) {
            return Some(path);
        }
        let (directories, extensions) =
            (Vec::from_iter(directories.split('\0')), Vec::from_iter(extensions.split('\0')));
        let (path, dependencies) =
            lookup::trace(|| self.modules.resolver.find_required(request, &directories, &extensions));
        let path = path?.into_os_string().into_string().ok()?;
        if let (Some(name), Some(dependencies)) = (name, dependencies) {
            self.modules.cache.put(true, Kind::RequireResolution, &name, 0, &encode_record(&path, &dependencies));
        }
        Some(path)
    }

    /// `import.meta.resolve`, which may name a file or a directory that is no module.
    pub(super) fn locate(&self, specifier: &str, referrer: &Url) -> Result<Url> {
        let is_directory = matches!(specifier.rsplit('/').next(), Some("" | "." | ".."));
        let joined = referrer.join(specifier).ok().filter(|_| crate::compile::resolve::is_path_specifier(specifier));
        match (self.resolve(specifier, referrer), joined) {
            (result, Some(joined)) if is_directory || result.is_err() => Ok(joined),
            (Ok(url), _) if url.scheme() == "npm" => self.modules.locate_in_download(&url).unwrap_or(Ok(url)),
            (result, _) => result,
        }
    }
}
