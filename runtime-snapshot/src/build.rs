//! Makes the startup snapshot, and the tables of sources that the program carries beside it.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use deno_core::{Extension, ExtensionFileSource};
use deno_runtime::ops::bootstrap::SnapshotOptions;
use deno_runtime::snapshot::{LazyExtensionFile, LazyExtensionFileKind, create_runtime_snapshot};
use deno_runtime::transpile::maybe_transpile_source;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::ops;
use crate::packages::{self, Pin};

const SOURCE_DIRECTORIES: [&str; 4] = ["runtime", "dialects", "sdk", "ui"];
const BASE_URL: &str = "plugcell:///";
const SNAPSHOT_ROOT: &str = "runtime/main.ts";
/// Only a `node:` or `ext:` module may import Deno's internals, so this one goes by such a name.
const NATIVE: (&str, &str) = ("runtime/native.ts", "node:plugcell");

/// Evaluated first, as the start of the extension's entry.
const WARM: &str = "runtime/warm.ts";

type Table = BTreeMap<String, String>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Builtins {
    modules: Table,
    fallbacks: Table,
    missing_paths: Table,
    packages: BTreeMap<String, Pin>,
}

/// Writes `snapshot.bin` and `embedded.rs` into `output_directory`, from the TypeScript in `js`.
pub fn build(js: &Path, output_directory: &Path) -> Result<()> {
    for watched in SOURCE_DIRECTORIES.into_iter().chain(["builtins.json"]) {
        println!("cargo:rerun-if-changed={}", js.join(watched).display());
    }
    let builtins: Builtins =
        serde_json::from_str(&read_text(&js.join("builtins.json"))?).context("js/builtins.json is invalid")?;
    let mut files = compile_sources(js)?;
    let (scripts, modules) = write_snapshot(&files, output_directory)?;
    files.extend(packages::fetch(builtins.packages.iter(), &output_directory.join("packages"))?);

    let hash = files.values().fold(Sha256::new(), Digest::chain_update).finalize();
    let hash = u64::from_be_bytes(hash[..8].try_into()?);
    let mut rust = format!("pub const HASH: &str = \"{hash:016x}\";\n");
    let Builtins { modules: names, fallbacks, missing_paths, .. } = builtins;
    let tables = [
        ("FILES", files),
        ("NAMES", names),
        ("FALLBACKS", fallbacks),
        ("MISSING_PATHS", missing_paths),
        ("DENO_SCRIPTS", scripts),
        ("DENO_MODULES", modules),
    ];
    // Sorted by key, for binary search.
    for (name, table) in tables {
        writeln!(rust, "pub static {name}: &[(&str, &str)] = &{:?};", Vec::from_iter(table))?;
    }
    Ok(fs::write(output_directory.join("embedded.rs"), rust)?)
}

fn read_text(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

fn transpile(specifier: &str, source: String) -> Result<String> {
    let (code, _) = maybe_transpile_source(specifier.to_owned().into(), source.into())
        .with_context(|| format!("cannot transpile {specifier}"))?;
    Ok(code.as_str().to_owned())
}

/// Our own files by their path under `js`, with TypeScript compiled.
fn compile_sources(js: &Path) -> Result<Table> {
    let mut files = Table::new();
    for entry in SOURCE_DIRECTORIES
        .iter()
        .map(|name| js.join(name))
        .filter(|directory| directory.exists())
        .flat_map(walkdir::WalkDir::new)
    {
        let path = entry?.into_path();
        let name = path.strip_prefix(js)?.display().to_string();
        match path.extension().and_then(|extension| extension.to_str()) {
            Some("ts") if !name.ends_with(".d.ts") => {
                files.insert(name.clone(), transpile(&format!("{BASE_URL}{name}"), read_text(&path)?)?);
            }
            Some("html" | "css" | "svg") => drop(files.insert(name, read_text(&path)?)),
            _ => {}
        }
    }
    Ok(files)
}

/// Adds `name` and its transitive imports to `found`. The compiler puts each import on a line of its own.
fn collect_imports(name: String, files: &Table, found: &mut BTreeSet<String>) -> Result<()> {
    let base = deno_core::url::Url::parse(&format!("{BASE_URL}{name}"))?;
    let code = files.get(&name).with_context(|| format!("js/{name} is imported, and does not exist"))?;
    if found.insert(name) {
        let imports = code.lines().filter(|line| line.starts_with("import ") || line.starts_with("export "));
        for specifier in imports.filter_map(|line| line.strip_suffix(".ts\";")?.rsplit('"').next()) {
            collect_imports(format!("{}.ts", &base.join(specifier)?.path()[1..]), files, found)?;
        }
    }
    Ok(())
}

/// Writes the snapshot, and returns Deno's scripts and modules that it left out.
fn write_snapshot(files: &Table, output_directory: &Path) -> Result<(Table, Table)> {
    let mut included = BTreeSet::new();
    collect_imports(SNAPSHOT_ROOT.to_owned(), files, &mut included)?;
    let entry = format!("{}import \"{BASE_URL}{SNAPSHOT_ROOT}\";", files[WARM]);
    let sources = included.iter().map(|name| (format!("{BASE_URL}{name}"), &files[name]));
    let sources =
        sources.chain([(NATIVE.1.to_owned(), &files[NATIVE.0]), ("ext:plugcell/entry.js".to_owned(), &entry)]);
    let sources = sources.map(|(url, code)| ExtensionFileSource::new_computed(url.leak(), code.as_str().into()));
    let extension = Extension {
        esm_files: Cow::Owned(sources.collect()),
        esm_entry_point: Some("ext:plugcell/entry.js"),
        ..ops::extension()
    };
    let options = SnapshotOptions { target: std::env::var("TARGET")?, ..SnapshotOptions::default() };
    let snapshot = create_runtime_snapshot(output_directory.join("snapshot.bin"), options, vec![extension]);

    let is_unnamed = |file: &&LazyExtensionFile| {
        file.kind == LazyExtensionFileKind::Esm
            && snapshot.consumed_lazy_specifiers.contains(&file.specifier)
            && !entry.contains(&format!("import \"{}\";", file.specifier))
    };
    let unnamed: Vec<_> = snapshot.lazy_extension_files.iter().filter(is_unnamed).map(|file| &file.specifier).collect();
    ensure!(unnamed.is_empty(), "js/{WARM} must also import {unnamed:?}");

    let (mut scripts, mut modules) = (Table::new(), Table::new());
    for file in snapshot.lazy_extension_files {
        if !snapshot.consumed_lazy_specifiers.contains(&file.specifier) {
            let code = transpile(&file.specifier, read_text(&file.path)?)?;
            match file.kind {
                LazyExtensionFileKind::Js => scripts.insert(file.specifier, deno_core::wrap_lazy_ext_script(&code)),
                LazyExtensionFileKind::Esm => modules.insert(file.specifier, code),
            };
        }
    }
    Ok((scripts, modules))
}
