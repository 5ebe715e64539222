//! The members of `manifest.json` that every dialect shares, as one [`Manifest`].

pub(crate) mod permissions;
pub(crate) mod settings;
#[cfg(test)]
mod tests;
pub(crate) mod tsconfig;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::Value;

pub use self::settings::{Panel, Setting};
use crate::error::{Error, ErrorCode, Result};
use crate::grants::{Permission, Permissions};
use crate::json::{Object, text};
use crate::protocol::Dialect;

/// What can be known of a plugin without running it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Manifest {
    pub name: Option<String>,
    pub version: Option<String>,
    pub description: Option<String>,
    /// Where the files show it; else the cell tells from the exports.
    pub dialect: Option<Dialect>,
    pub entry: Option<String>,
    /// The entry if the operator overrides whether it is an MCP server: its `bin`, or else its main module.
    pub alternate_entry: Option<PathBuf>,
    /// Which export is the plugin, if its installation selected one.
    pub export: Option<String>,
    pub permissions: Permissions,
    /// Other plugins by name, each with a semver range.
    pub dependencies: BTreeMap<String, String>,
    pub settings: Vec<Setting>,
    pub defaults: Object,
    pub panels: Vec<Panel>,
    /// The file as it was written, where there is one.
    pub raw: Option<Object>,
    /// What the dialect's reader has for its adapter.
    pub extra: Value,
}

impl Manifest {
    /// Parses the shared members of `raw`. `dialect` is set only if `raw` names it.
    pub fn parse(raw: Object) -> Result<Self> {
        let owned = |key| Ok::<_, Error>(text(&raw, key)?.filter(|text| !text.is_empty()).map(str::to_owned));
        if let Some(kind @ ("mcp" | "wasm")) = text(&raw, "kind")? {
            return Err(Error::new(
                ErrorCode::LoadFailed,
                format!("its kind is \"{kind}\", and only \"esm\" runs here"),
            ));
        }
        let dialect = text(&raw, "dialect")?.map(str::parse::<Dialect>).transpose();
        let dialect = dialect.map_err(|error| error.with_code(ErrorCode::LoadFailed))?;
        let mut permissions = permissions::from_declaration(raw.get("permissions"))?;
        // A scoped list says what a capability of the same kind means.
        let scoped: Vec<_> = permissions.iter().map(std::mem::discriminant).collect();
        let mut unscoped = permissions::from_capabilities(raw.get("capabilities"))?;
        unscoped
            .retain(|rule| matches!(rule, Permission::Service(_)) || !scoped.contains(&std::mem::discriminant(rule)));
        permissions.append(&mut unscoped);

        let dependencies = raw.get("dependencies").and_then(Value::as_object).into_iter().flatten();
        let settings = settings::settings(&raw);
        Ok(Self {
            name: owned("name")?,
            version: owned("version")?,
            description: owned("description")?,
            dialect,
            entry: owned("entryPoint")?,
            alternate_entry: None,
            export: None,
            permissions,
            dependencies: dependencies
                .map(|(name, range)| (name.clone(), range.as_str().unwrap_or("*").into()))
                .collect(),
            defaults: settings::defaults(&raw, &settings),
            settings,
            panels: settings::panels(&raw),
            raw: Some(raw),
            extra: Value::Null,
        })
    }
}
