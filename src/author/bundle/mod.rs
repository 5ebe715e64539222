//! A plugin and all that it imports as one ES module. What plugcell builds in stays an import.

mod commonjs;
mod link;
mod obstacles;
mod unit;

use std::path::{Path, PathBuf};

use serde_json::json;

use super::graph::Graph;
use super::scratch::{Operator, Scratch};
use super::{file_stem, save};
use crate::dialect::Package;
use crate::error::{AtPath, Error, ErrorCode, Result};
use crate::store::Located;

pub(crate) struct Bundle {
    pub code: String,
    pub modules: usize,
    /// What the plugin's other files say, and the bundle does not.
    pub left_behind: Vec<String>,
}

fn refused(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::InvalidInput, format!("cannot bundle {what}"))
        .with_help("`plugcell pack` keeps a plugin's files as they are")
}

pub(crate) fn usual_path(package: &Package) -> PathBuf {
    package.root.join("dist").join(format!("{}.js", file_stem(&package.name())))
}

/// Bundles a plugin to a file, but only once the bundle has been seen to load as its source does.
pub(crate) async fn bundle(operator: &impl Operator, package: &Package, output: Option<&Path>) -> Result<Bundle> {
    let scratch = Scratch::start(operator, package, |builder| builder).await?;
    let bundled = build(&scratch, package, output).await;
    scratch.stop().await.and(bundled)
}

async fn build(scratch: &Scratch<'_, impl Operator>, package: &Package, output: Option<&Path>) -> Result<Bundle> {
    let located = scratch.locate(package.clone());
    scratch.restore_downloads(&located);
    let graph = Graph::read(package, Some(&located.version)).await?;
    if let Some((error, _)) = graph.unresolved().find(|(_, is_optional)| !is_optional) {
        return Err(error);
    }
    let real_output = output.and_then(|path| url::Url::from_file_path(path.canonicalize().ok()?).ok());
    if let Some(source) = real_output.filter(|url| graph.modules.contains_key(url)) {
        return Err(Error::new(
            ErrorCode::InvalidInput,
            format!("the bundle would replace its own source, {}", source.path()),
        ));
    }
    graph.modules.values().try_for_each(obstacles::check)?;
    let code = link::link(&graph)?;

    let (_, declared) = scratch.survey(package).await?;
    verify(scratch, located, &code).await?;
    output.map(|path| save(path, code.as_bytes())).transpose()?;
    let manifest = &package.manifest;
    let mut left_behind: Vec<String> =
        manifest.permissions.difference(&declared).map(|rule| format!("the permission {rule}")).collect();
    let parts = [
        ("settings", !manifest.settings.is_empty()),
        ("panels", !manifest.panels.is_empty()),
        ("commands", manifest.raw.as_ref().is_some_and(|raw| raw.contains_key("cliCommands"))),
        ("bundle patch", !manifest.extra.is_null()),
    ];
    left_behind.extend(parts.iter().filter(|(_, has)| *has).map(|(part, _)| format!("its {part}")));
    Ok(Bundle { code, modules: graph.modules.len(), left_behind })
}

/// Loads the bundle away from its sources. A plugin that cannot start without settings is only evaluated.
async fn verify(scratch: &Scratch<'_, impl Operator>, source: Located, code: &str) -> Result<()> {
    let directory = tempfile::tempdir().at(&std::env::temp_dir())?;
    let root = directory.path().canonicalize().at(directory.path())?;
    let mut alone = Package { entry: root.join("bundle.js"), root, lone: false, ..source.package.clone() };
    alone.manifest.name = Some(source.package.name());
    std::fs::write(&alone.entry, code).at(&alone.entry)?;

    let broken = |error: Error| refused(format!("this plugin, whose bundle does not load: {error}"));
    let Ok(original) = scratch.describe(source).await else {
        return scratch.survey(&alone).await.map(drop).map_err(broken);
    };
    let bundled = scratch.describe(scratch.locate(alone)).await.map_err(broken)?;
    match json!(original.catalog) == json!(bundled.catalog) {
        true => Ok(()),
        false => Err(refused("this plugin, whose bundle does not offer the same tools as its source")),
    }
}
