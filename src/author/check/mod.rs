//! Compares a plugin's manifest with its code.

mod permissions;
mod tools;
mod uses;
mod write;

use serde::Serialize;
use serde_json::Value;

use super::graph::{Graph, is_built_in, is_own};
use super::scratch::{Operator, Scratch};
use super::{manifest, shown};
use crate::dialect::Package;
use crate::error::{Error, ErrorCode, Result};
use crate::grants::Permissions;
use crate::json::Object;

/// The JSON Schema of `manifest.json`.
pub(crate) const SCHEMA: &str = include_str!("../../../docs/manifest.schema.json");

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    BadManifest,
    UnresolvedImport,
    LoadFailed,
    ToolMismatch,
    BadSchema,
    UndeclaredPermission,
    UnusedPermission,
}

#[derive(Debug, Serialize)]
pub(crate) struct Finding {
    /// A warning does not fail the check.
    #[serde(skip)]
    pub is_error: bool,
    pub code: Kind,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub help: Option<String>,
}

impl Finding {
    fn error(code: Kind, message: String) -> Self {
        Self { is_error: true, code, message, help: None }
    }

    fn warning(code: Kind, message: String) -> Self {
        Self { is_error: false, ..Self::error(code, message) }
    }

    pub fn of(code: Kind, error: Error) -> Self {
        let failure = error.into_failure();
        Self { help: failure.help, ..Self::error(code, failure.message) }
    }
}

/// What a plugin's code shows without being started.
struct Survey {
    uses: Vec<uses::Use>,
    /// The permissions that it declares itself.
    in_code: Permissions,
}

impl Survey {
    async fn of(scratch: &Scratch<'_, impl Operator>, package: &Package, graph: &Graph) -> Result<Self> {
        Ok(Self { uses: uses::find(graph)?, in_code: scratch.survey(package).await?.1 })
    }
}

fn manifest_faults(package: &Package, raw: &Object) -> Result<Vec<Finding>> {
    let unusable = |cause: String| Error::new(ErrorCode::Unavailable, format!("the manifest's schema: {cause}"));
    let rules = serde_json::from_str(SCHEMA).map_err(|cause| unusable(cause.to_string()))?;
    let (validator, raw) =
        (jsonschema::validator_for(&rules).map_err(|cause| unusable(cause.to_string()))?, Value::Object(raw.clone()));
    let faults = validator
        .iter_errors(&raw)
        .map(|fault| format!("at \"{}\", {:.300}", fault.instance_path(), fault.to_string()));
    let missing = package.manifest.panels.iter().filter(|panel| !package.root.join(&panel.html_path).is_file());
    let missing = missing.map(|panel| format!("the panel \"{}\" has no file {}", panel.id, panel.html_path));
    let file = shown(&manifest::path(package));
    Ok(faults.chain(missing).map(|fault| Finding::error(Kind::BadManifest, format!("{file}: {fault}"))).collect())
}

/// Adds what it finds, and stops at a fault that keeps it from looking further.
async fn inspect(scratch: &Scratch<'_, impl Operator>, package: &Package, findings: &mut Vec<Finding>) -> Result<()> {
    let raw = package.manifest.raw.as_ref();
    findings.extend(raw.map(|raw| manifest_faults(package, raw)).transpose()?.into_iter().flatten());
    let graph = Graph::read(package, None).await?;
    let unresolved = |(error, is_optional): (Error, bool)| Finding {
        is_error: !is_optional,
        ..Finding::of(Kind::UnresolvedImport, error)
    };
    findings.extend(graph.unresolved().map(unresolved));
    if graph.unresolved().any(|(_, is_optional)| !is_optional) {
        return Ok(());
    }

    let Survey { uses, in_code } = Survey::of(scratch, package, &graph).await?;
    let (declared, directories) = (&package.manifest.permissions | &in_code, scratch.host.directories());
    findings.extend(permissions::undeclared(&package.name(), &declared, &uses, directories)?);
    // A dependency could be what uses them.
    let mut targets = graph.modules.values().flat_map(|module| &module.links).flat_map(|link| &link.target);
    if targets.all(|url| is_own(url) || is_built_in(url)) {
        findings.extend(permissions::unused(&declared, &uses, directories));
    }

    let catalog = scratch.describe(scratch.locate(package.clone())).await?.catalog;
    findings.extend(raw.into_iter().flat_map(|raw| tools::differences(raw, &catalog)));
    findings.extend(catalog.tools.iter().flat_map(tools::bad_schemas));
    Ok(())
}

pub(crate) async fn check(operator: &impl Operator, package: &Package) -> Result<Vec<Finding>> {
    let scratch = Scratch::start(operator, package, |builder| builder).await?;
    let mut findings = Vec::new();
    if let Err(error) = inspect(&scratch, package, &mut findings).await {
        findings.push(Finding::of(Kind::LoadFailed, error));
    }
    scratch.stop().await.map(|()| findings)
}

/// Generates or updates the manifest. Gives the members that it changed.
pub(crate) async fn write_manifest(operator: &impl Operator, package: &Package) -> Result<Vec<String>> {
    // A manifest gives its plugin the whole directory, so it must be the directory's plugin.
    let owner = if package.lone { Package::open(&package.root).ok() } else { Some(package.clone()) };
    let package = &owner.filter(|owner| owner.entry == package.entry).ok_or_else(|| {
        Error::new(
            ErrorCode::InvalidInput,
            format!("{} has no directory of its own for a manifest", shown(&package.entry)),
        )
        .with_help("move it into one, as mod.ts or index.ts")
    })?;
    let scratch = Scratch::start(operator, package, |builder| builder).await?;
    let written = async {
        let survey = Survey::of(&scratch, package, &Graph::read(package, None).await?).await?;
        let plugin = scratch.describe(scratch.locate(package.clone())).await?;
        write::write(operator, package, (&survey, &plugin), scratch.host.directories()).await
    }
    .await;
    scratch.stop().await.and(written)
}
