//! From an install source to a plugin's files.

pub(crate) mod copy;
mod download;
mod git;
mod offline;
pub(crate) mod selection;
mod source;
mod workspace;

use std::path::Path;
use std::{env, fs};

use serde_json::Value;
use sha2::{Digest, Sha256};

use self::source::Kind;
pub(crate) use self::source::{Source, without_credentials};
use crate::dialect::Package;
use crate::dialect::read_list;
use crate::digest::to_hex;
use crate::error::{AtPath, Error, ErrorCode, Result};
use crate::json::Object;
use crate::store::remote::{PUBLISHED_MARKER, Remote};
use crate::store::{Located, Store, files};

/// The directory of a download that is never replaced.
const FIRST_DOWNLOAD: &str = "first";

impl Source {
    /// Brings its files into the directory `scratch`, except that a lone file stays where it is: only
    /// loading it tells which others it needs.
    pub async fn stage(&self, store: &Store, remote: &Remote, scratch: &Path) -> Result<Package> {
        // A plugin that states no name goes by its directory's.
        let directory = scratch.join("code").join(self.get_label());
        files::create_private_dir(&scratch.join("code"))?;
        let package = match &self.kind {
            Kind::Path(path) => stage_local(path, store, &scratch.join("code")).await?,
            _ => {
                let found = download::download(self, remote, &scratch.join("download")).await?;
                fs::rename(found, &directory).at(&directory)?;
                if self.is_package() {
                    files::open_private(&directory.with_file_name(PUBLISHED_MARKER))?;
                }
                Package::open(&directory).map_err(|error| error.relocate(&directory, &self.to_string()))?
            }
        };
        package.manifest.raw.iter().try_for_each(|manifest| check_hash(manifest, &package.entry))?;
        Ok(package)
    }

    /// What its directory is called in messages.
    pub fn origin(&self) -> String {
        let package = if let Kind::Path(path) = &self.kind { Package::open(path).ok() } else { None };
        package.map_or_else(|| self.to_string(), |package| package.root.display().to_string())
    }

    /// The key that it has when it is run without being installed. Like a path's, it is no other plugin's.
    pub fn key(&self) -> String {
        format!("{:.48}+{}", self.get_label(), to_hex(&Sha256::digest(self.text())[..8]))
    }

    /// Finds it to run it without installing it. A download is kept, and used from then on.
    pub async fn locate(&self, store: &Store, remote: &Remote) -> Result<Located> {
        let key = self.key();
        let version = match &self.kind {
            Kind::Path(path) => return store.locate(path),
            Kind::Archive(path) => to_hex(&Sha256::digest(fs::read(path).at(path)?)[..8]),
            _ => FIRST_DOWNLOAD.to_owned(),
        };
        let downloads = store.plugin(&key).downloads();
        let directory = downloads.join(version).join(self.get_label());
        if !directory.is_dir() {
            let _lock = files::lock_when_free(&downloads).await?;
            if !directory.is_dir() {
                files::remove(&downloads)?;
                let scratch = downloads.join("new");
                let staged = self.stage_download(store, remote, &scratch).await;
                let parent = directory.parent().unwrap_or(&directory);
                let moved = staged.and_then(|()| fs::rename(scratch.join("code"), parent).at(parent));
                files::remove(&scratch).and(moved)?;
            }
        }
        Ok(Located::new(store, key, Package::open(&directory)?))
    }

    /// As [`Self::stage`], but a package falls back to an earlier download if its registry is unavailable.
    async fn stage_download(&self, store: &Store, remote: &Remote, scratch: &Path) -> Result<()> {
        let (staged, directory) = (self.stage(store, remote, scratch).await, store.plugin(&self.key()));
        match (&self.kind, staged) {
            (Kind::Package(request), Ok(package)) => offline::record_release(&directory.downloads(), request, &package),
            (Kind::Package(request), Err(error)) if error.code == ErrorCode::Unavailable => {
                let earlier = offline::find_download(store, request).ok_or(error)?;
                offline::copy_download(earlier, directory, scratch.to_owned()).await
            }
            (_, staged) => staged.map(drop),
        }
    }
}

async fn stage_local(path: &Path, store: &Store, into: &Path) -> Result<Package> {
    if read_list(path)?.is_some() {
        let error = Error::new(ErrorCode::InvalidInput, format!("{} is a list of plugins", path.display()));
        return Err(error.with_help("install each of them, or run the list from where it is"));
    }
    let mut package = Package::open(path)?;
    // A directory that contains the user's home is no plugin's own, whatever files are in it.
    package.lone |= env::home_dir().is_some_and(|home| home.starts_with(&package.root));
    if package.lone {
        return Ok(package);
    }
    let directory = into.join(package.root.file_name().unwrap_or_default());
    let entry = directory.join(package.entry.strip_prefix(&package.root).at(path)?);
    let is_entry_named = !path.is_dir();
    let (to, store) = (directory.clone(), store.root().to_owned());
    files::run_blocking(move || {
        copy::copy_package(&package, &store, &to)?;
        workspace::copy_siblings(&package, &store, &to)
    })
    .await?;
    let staged = Package::open_directory(&directory, Some(&entry))?;
    // Only a package that was opened without an entry knows its alternate one.
    let reopened =
        Package::open_directory(&directory, None).ok().filter(|found| !is_entry_named && found.entry == entry);
    Ok(reopened.unwrap_or(staged))
}

/// A manifest's `hash` is the SHA-256 of the entry file, in hexadecimal.
fn check_hash(manifest: &Object, entry: &Path) -> Result<()> {
    let Some(stated) = manifest.get("hash").and_then(Value::as_str).filter(|hash| !hash.is_empty()) else {
        return Ok(());
    };
    let actual = to_hex(&Sha256::digest(fs::read(entry).at(entry)?));
    if stated.trim_start_matches("sha256:").trim_start_matches("sha256-").eq_ignore_ascii_case(&actual) {
        return Ok(());
    }
    let file = entry.file_name().unwrap_or_default().display();
    let message =
        format!("{file} fails its integrity check: its SHA-256 is {actual}, and the manifest's hash is {stated:.100}");
    Err(Error::new(ErrorCode::LoadFailed, message))
}
