//! Opens a path as a [`Package`]: finds its root, manifest and entry, and detects its dialect.

use std::path::Path;

use serde_json::Value;

use super::mcp;
use super::package::{MANIFEST_FILES, Package, find_entry};
use super::registry::{get_descriptor, list_descriptors};
use crate::error::{Error, ErrorCode, Result};
use crate::json::{Object, read_object, text};
use crate::manifest::Manifest;
use crate::protocol::Dialect;

/// A file under one of these belongs to the package above it.
const SOURCE_DIRECTORIES: [&str; 3] = ["src", "lib", "dist"];

fn create_load_error(message: String) -> Error {
    Error::new(ErrorCode::LoadFailed, message)
}

/// Parses a manifest. If `raw` does not name its dialect, the dialect is detected from its members.
pub(crate) fn parse_manifest(raw: Object) -> Result<Manifest> {
    let mut manifest = Manifest::parse(raw)?;
    let Some(raw) = &manifest.raw else { return Ok(manifest) };
    let detect = || list_descriptors().find(|descriptor| (descriptor.matches_manifest)(raw));
    if let Some(descriptor) = manifest.dialect.map(get_descriptor).or_else(detect) {
        let name = text(raw, descriptor.name_key)?.filter(|name| !name.is_empty());
        manifest.name = name.map(str::to_owned).or(manifest.name);
        manifest.dialect = Some(descriptor.dialect);
    }
    Ok(manifest)
}

/// Reads the plugins that the file at `path` lists, in order. Returns `None` if it is no dialect's
/// list. Each package has a unique `row` and a name.
pub(crate) fn read_list(path: &Path) -> Result<Option<Vec<Package>>> {
    list_descriptors().find_map(|descriptor| (descriptor.read_list)(path).transpose()).transpose()
}

impl Package {
    /// Opens a directory, an entry file or a manifest.
    pub fn open(path: &Path) -> Result<Self> {
        let path = path.canonicalize().map_err(|error| {
            Error::new(ErrorCode::NotFound, format!("cannot open the plugin {}: {error}", path.display()))
        })?;
        let directory = path.parent().unwrap_or(&path);
        if path.is_dir() {
            Self::open_directory(&path, None)
        } else if path.extension().is_some_and(|extension| extension == "json") {
            Self::open_directory(directory, None)
        } else if let Some(root) = find_package_root(&path)? {
            Self::open_directory(root, Some(&path))
        } else {
            let dialect = mcp::is_server_script(&path).then_some(Dialect::Mcp);
            let manifest = Manifest { dialect, ..Manifest::default() };
            Ok(Self { root: directory.to_owned(), entry: path, lone: true, manifest, row: None })
        }
    }

    /// Opens a directory that is the plugin's own. Both paths must be real.
    pub fn open_directory(root: &Path, entry: Option<&Path>) -> Result<Self> {
        let mut manifest = Manifest::default();
        for path in MANIFEST_FILES.map(|name| root.join(name)) {
            if let Some(raw) = read_object(&path)?.filter(|raw| !mcp::is_bundle_manifest(raw)) {
                manifest = parse_manifest(raw).map_err(|error| error.context(path.display()))?;
                break;
            }
        }
        let is_complete = manifest.entry.is_some()
            && manifest.dialect.is_some_and(|dialect| get_descriptor(dialect).has_standalone_manifest);
        let package_json =
            if is_complete { None } else { read_object(&root.join("package.json"))? }.unwrap_or_default();
        for descriptor in list_descriptors() {
            (descriptor.read_package)(root, &package_json, &mut manifest)?;
        }
        let field = |key: &str| package_json.get(key).and_then(Value::as_str).map(str::to_owned);
        manifest.name = manifest.name.or_else(|| field("name"));
        manifest.version = manifest.version.or_else(|| field("version"));
        manifest.description = manifest.description.or_else(|| field("description"));

        let is_named = entry.is_some() || manifest.entry.is_some();
        let mut entry = match (entry, &manifest.entry) {
            (Some(entry), _) => Some(entry.to_owned()),
            (None, Some(named)) => Some(root.join(named).canonicalize().map_err(|error| {
                create_load_error(format!(
                    "{}: the manifest's entryPoint cannot be opened: {error}",
                    root.join(named).display()
                ))
            })?),
            (None, None) => find_entry(root, &package_json),
        };
        let is_unclaimed = manifest.dialect.is_none() && manifest.raw.is_none();
        if is_unclaimed || !is_named && package_json.contains_key("bin") {
            let (is_server, bin) = mcp::detect_in_package(root, &package_json, entry.as_deref(), is_named);
            manifest.dialect =
                manifest.dialect.or((is_server && (is_unclaimed || entry.is_none())).then_some(Dialect::Mcp));
            manifest.alternate_entry = bin;
            if manifest.dialect == Some(Dialect::Mcp) && manifest.alternate_entry.is_some() {
                std::mem::swap(&mut entry, &mut manifest.alternate_entry);
            }
            manifest.alternate_entry.take_if(|alternate| !alternate.starts_with(root));
        }
        let entry = entry.ok_or_else(|| {
            create_load_error(format!("{} has no entry file", root.display()))
                .with_help("add mod.ts or index.ts, or name the file as entryPoint in manifest.json")
        })?;
        if !entry.starts_with(root) {
            return Err(create_load_error(format!(
                "the entry {} is outside the plugin's directory {}",
                entry.display(),
                root.display()
            )));
        }
        Ok(Self { root: root.to_owned(), entry, lone: false, manifest, row: None })
    }
}

/// The directory whose package a file is part of. A stray `package.json` above it does not make it so.
fn find_package_root(file: &Path) -> Result<Option<&Path>> {
    for (height, directory) in file.ancestors().skip(1).take(5).enumerate() {
        let has_manifest = MANIFEST_FILES.iter().any(|name| directory.join(name).is_file());
        let package_json = read_object(&directory.join("package.json"))?;
        if has_manifest || package_json.is_some() {
            let in_sources = SOURCE_DIRECTORIES.iter().any(|name| file.starts_with(directory.join(name)));
            let package_json = package_json.unwrap_or_default();
            let is_entry = || {
                find_entry(directory, &package_json).as_deref() == Some(file)
                    || mcp::detect_in_package(directory, &package_json, Some(file), true).0
            };
            return Ok((has_manifest && height == 0 || in_sources || is_entry()).then_some(directory));
        }
    }
    Ok(None)
}
