//! Turns each kind of source that is not a plain path into a directory.

use std::fs;
use std::path::{Path, PathBuf};

use deno_semver::Version;
use serde_json::{Value, json};
use url::Url;

use super::source::{Kind, Source};
use super::{check_hash, git};
use crate::dialect::parse_manifest;
use crate::dialect::{MANIFEST_FILES, Package};
use crate::error::{Error, ErrorCode, Result};
use crate::json::{Object, parse_object, text};
use crate::store::archive::{self, Format};
use crate::store::files;
use crate::store::remote::http::{Download, DownloadScope, format_url};
use crate::store::remote::request::Request;
use crate::store::remote::{Remote, detect_extension};

/// Returns the directory, which is `into` or is inside it.
pub(super) async fn download(source: &Source, remote: &Remote, into: &Path) -> Result<PathBuf> {
    match &source.kind {
        Kind::Path(path) | Kind::Archive(path) => {
            let missing = |cause| Error::new(ErrorCode::NotFound, format!("cannot open {}: {cause}", path.display()));
            let directory =
                unpack(fs::read(path).map_err(missing)?, into).await.map_err(|error| error.context(source))?;
            if path.extension().is_some_and(|extension| extension == "allp") && !has_manifest(&directory) {
                return Err(Error::new(ErrorCode::InvalidInput, format!("{source} has no manifest.json at its root")));
            }
            Ok(directory)
        }
        Kind::Package(request) => download_package(remote, request, into).await,
        Kind::Git { repository, reference } => git::check_out(repository, reference.as_deref(), into).await,
        Kind::Url(url) => {
            let server = Server { remote, url, into };
            match server.get(url).await? {
                found if Format::detect(&found.bytes).is_some() => unpack(found.bytes, into).await,
                found if detect_extension(&found)? == ".json" => {
                    server.download_listed(read_listing(&found)?, &found.url).await
                }
                found => write_module(&found, into),
            }
        }
        Kind::Marketplace { server, request } => {
            let url = join(server, &format!("api/marketplace/plugins/{}/download", request.name))?;
            let server = Server { remote, url: &url, into };
            let listing = read_listing(&server.get(&url).await?)?;
            let version = text(&listing, "version")?.unwrap_or("0.0.0");
            let is_any = matches!(request.range.version_text(), "*" | "latest");
            if !is_any && !Version::parse_from_npm(version).is_ok_and(|version| request.accepts(&version)) {
                let message =
                    format!("the marketplace has {} {version}, which does not match {}", request.name, request.range);
                return Err(Error::new(ErrorCode::NotFound, message));
            }
            server.download_listed(listing, &url).await
        }
    }
}

async fn unpack(bytes: Vec<u8>, into: &Path) -> Result<PathBuf> {
    let into = into.to_owned();
    files::run_blocking(move || archive::unpack(&bytes, &into)).await
}

async fn download_package(remote: &Remote, request: &Request, into: &Path) -> Result<PathBuf> {
    let registries = remote.read_registries(None)?;
    let listing = registries.fetch_listing(&request.name).await?;
    let (release, package_json) = registries.select_release(&listing, request)?;
    let (tarball, directory) = (registries.fetch_tarball(&release).await?, into.to_owned());
    files::run_blocking(move || {
        archive::unpack_package(&tarball, &directory).map_err(|error| error.context(release.id()))?;
        archive::mark_bins_executable(&directory, &package_json);
        Ok(directory)
    })
    .await
}

fn write_module(module: &Download, into: &Path) -> Result<PathBuf> {
    let file = format!("mod{}", detect_extension(module)?);
    files::replace(&into.join(&file), &module.bytes)?;
    files::replace(&into.join("package.json"), json!({ "main": file }).to_string().as_bytes())?;
    Ok(into.to_owned())
}

fn has_manifest(directory: &Path) -> bool {
    MANIFEST_FILES.iter().any(|name| directory.join(name).is_file())
}

fn join(base: &Url, reference: &str) -> Result<Url> {
    base.join(reference).map_err(|cause| Error::new(ErrorCode::InvalidInput, format!("\"{reference:.200}\": {cause}")))
}

fn read_listing(found: &Download) -> Result<Object> {
    let url = format_url(&found.url);
    let listing = parse_object(&String::from_utf8_lossy(&found.bytes), url.as_str().as_ref())?;
    parse_manifest(listing.clone()).map_err(|error| error.context(url))?;
    Ok(listing)
}

/// The server that the operator named. What it points to elsewhere must be public.
struct Server<'a> {
    remote: &'a Remote,
    url: &'a Url,
    into: &'a Path,
}

impl Server<'_> {
    async fn get(&self, url: &Url) -> Result<Download> {
        self.remote.http.get(url, DownloadScope { importer: None, trusted: Some(self.url) }).await
    }

    /// The code of a manifest that was found at `base`, with that manifest unless it brings its own.
    async fn download_listed(&self, mut listing: Object, base: &Url) -> Result<PathBuf> {
        let (directory, has_its_entry) = self.download_code(&listing, base).await?;
        if has_manifest(&directory) {
            check_hash(&listing, &Package::open(&directory)?.entry)?;
            return Ok(directory);
        }
        if !has_its_entry {
            listing.remove("entryPoint");
        }
        files::replace(&directory.join("manifest.json"), format!("{:#}\n", Value::Object(listing)).as_bytes())?;
        Ok(directory)
    }

    /// A listing holds no code. Returns the directory, and whether `entryPoint` is a path in it.
    async fn download_code(&self, listing: &Object, base: &Url) -> Result<(PathBuf, bool)> {
        let entry = text(listing, "entryPoint")?.unwrap_or("mod.ts");
        if entry.starts_with("npm:") || entry.starts_with("jsr:") {
            return Ok((download_package(self.remote, &Request::parse(entry)?.0, self.into).await?, false));
        }
        let mut urls = vec![join(base, "package")?, join(base, entry)?];
        let homepage = ["homepage", "repository"].iter().find_map(|key| Url::parse(listing.get(*key)?.as_str()?).ok());
        if let Some(homepage) = homepage {
            let repository = homepage.as_str().trim_end_matches('/').trim_end_matches(".git");
            let tag = text(listing, "version")?.map(|version| format!("tags/v{version}"));
            for reference in tag.into_iter().chain(["heads/main".to_owned()]) {
                urls.push(join(base, &format!("{repository}/archive/refs/{reference}.tar.gz"))?);
            }
        }
        for (index, url) in urls.iter().enumerate() {
            match self.get(url).await {
                Ok(found) if Format::detect(&found.bytes).is_some() => {
                    let directory = unpack(found.bytes, self.into).await?;
                    let has_its_entry = directory.join(entry).is_file();
                    return Ok((directory, has_its_entry));
                }
                Ok(found) if index == 1 && detect_extension(&found).is_ok_and(|extension| extension != ".json") => {
                    return Ok((write_module(&found, self.into)?, false));
                }
                Err(error) if error.code != ErrorCode::NotFound => return Err(error),
                // Some sites answer every path with a page.
                _ => {}
            }
        }
        let tried: Vec<String> = urls.iter().map(|url| format_url(url).into()).collect();
        Err(Error::new(ErrorCode::NotFound, format!("the plugin's code is at none of {}", tried.join(", "))))
    }
}
