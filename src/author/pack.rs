//! A plugin's files as an `.allp`: a zip archive with `manifest.json` at its root.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{Cursor, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use zip::write::SimpleFileOptions;

use super::graph::Graph;
use super::scratch::{Operator, Scratch};
use super::test::is_test;
use super::{bundle, file_stem, manifest};
use crate::dialect::Package;
use crate::error::{AtPath, Error, ErrorCode, Result};
use crate::install::fetch::selection::{self, NodeModules};
use crate::store::remote::npmrc;
use crate::store::{Located, archive};

const MANIFEST: &str = "manifest.json";

pub(crate) struct Packed {
    pub bytes: Vec<u8>,
    pub files: Vec<String>,
}

struct Member {
    contents: Vec<u8>,
    is_executable: bool,
}

pub(crate) fn usual_name(package: &Package) -> PathBuf {
    let version = package.manifest.version.as_ref().map(|version| format!("-{version}")).unwrap_or_default();
    format!("{}.allp", file_stem(&format!("{}{version}", package.name()))).into()
}

fn create_pack_error(path: &Path, why: &str) -> Error {
    Error::new(ErrorCode::InvalidInput, format!("cannot pack {}: {why}", path.display()))
}

/// Returns the files that an install copies, except the packages, hidden files, tests, bundle and earlier archives.
fn list_files(package: &Package, store: &Path) -> Result<Vec<PathBuf>> {
    let bundle = bundle::usual_path(package);
    let is_hidden = |name: &OsStr| {
        name.as_encoded_bytes().starts_with(b".") && name != selection::ENV_EXAMPLE && name != npmrc::FILE_NAME
    };
    let is_packed = |path: &PathBuf| {
        let relative = path.strip_prefix(&package.root).unwrap_or(path);
        let is_archive = path.extension().is_some_and(|extension| extension == "allp");
        !(relative.iter().any(is_hidden) || is_archive || is_test(relative) || *path == bundle)
    };
    Ok(selection::select_files(package, store, NodeModules::Exclude)?.into_iter().filter(is_packed).collect())
}

fn read_member(path: &Path, root: &Path) -> Result<(String, Member)> {
    let redacted = selection::read_redacted(path)?;
    // A redacted file is rewritten, so it may be a link to one elsewhere.
    let real = if redacted.is_some() { path.to_owned() } else { path.canonicalize().at(path)? };
    let (Ok(name), true) = (path.strip_prefix(root), real.starts_with(root)) else {
        return Err(create_pack_error(path, "it is, or links to, something outside the plugin's directory"));
    };
    let metadata = real.metadata().at(path)?;
    let name = name.to_str().ok_or_else(|| create_pack_error(path, "its name is not UTF-8"))?;
    if !metadata.is_file() {
        return Err(create_pack_error(path, "it is neither a file nor a link to one"));
    }
    let contents = redacted.map_or_else(|| fs::read(real).at(path), |text| Ok(text.into_bytes()))?;
    Ok((name.to_owned(), Member { contents, is_executable: metadata.permissions().mode() & 0o111 != 0 }))
}

/// The same files always give the same bytes.
fn compress(members: &BTreeMap<String, Member>) -> zip::result::ZipResult<Vec<u8>> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, Member { contents, is_executable }) in members {
        let mode = if *is_executable { 0o755 } else { 0o644 };
        zip.start_file(
            name,
            SimpleFileOptions::default().last_modified_time(zip::DateTime::default()).unix_permissions(mode),
        )?;
        zip.write_all(contents)?;
    }
    Ok(zip.finish()?.into_inner())
}

/// Packs a plugin, and checks that what was packed loads by itself.
pub(crate) async fn pack(operator: &impl Operator, package: &Package) -> Result<Packed> {
    let store = operator.store()?;
    let scratch = Scratch::start(operator, package, |builder| builder).await?;
    let packed = build_archive(&scratch, package, store.root()).await;
    scratch.stop().await.and(packed)
}

async fn build_archive(scratch: &Scratch<'_, impl Operator>, package: &Package, store: &Path) -> Result<Packed> {
    let graph = Graph::read(package, None).await?;
    if let Some((error, _)) = graph.unresolved().find(|(_, is_optional)| !is_optional) {
        return Err(error);
    }
    let mut paths = if package.lone { Vec::new() } else { list_files(package, store)? };
    paths.extend(graph.modules.keys().filter_map(|url| url.to_file_path().ok()));
    let mut members = paths.iter().map(|path| read_member(path, &package.root)).collect::<Result<BTreeMap<_, _>>>()?;
    if !members.contains_key(MANIFEST) {
        let raw = match &package.manifest.raw {
            Some(raw) => raw.clone(),
            None => manifest::generate(
                package,
                &scratch.describe(Located::by_path(scratch.host.store(), package.clone())).await?,
            ),
        };
        let contents = format!("{:#}\n", serde_json::Value::Object(raw)).into_bytes();
        members.insert(MANIFEST.to_owned(), Member { contents, is_executable: false });
    }
    let bytes = compress(&members).at(&package.root)?;

    let directory = tempfile::tempdir().at(&std::env::temp_dir())?;
    let unpacked = Package::open(&archive::unpack(&bytes, directory.path())?)?;
    scratch.survey(&unpacked).await.map_err(|error| error.context("the packed plugin does not load"))?;
    Ok(Packed { bytes, files: members.into_keys().collect() })
}
