//! Whether a source may have the name and the version that its plugin claims.

use super::fetch::{Source, without_credentials};
use crate::error::{Error, ErrorCode, Result};
use crate::host::{Host, check_dependency};
use crate::store::Store;
use crate::store::installed::{Installation, check_name};
use crate::store::record::Record;

/// Why a source is being installed.
#[derive(Clone, Copy)]
pub(super) enum Purpose<'a> {
    /// `replace` lets it take over from a plugin of the same name and another publisher.
    Install { replace: bool },
    /// With `check_only`, nothing is changed.
    Update { name: &'a str, check_only: bool },
    /// `dependents` are the plugins whose installs wait for this one, the nearest last.
    Dependency { name: &'a str, range: &'a str, dependents: &'a [String] },
}

/// Checks that `source` may be installed as `name`, and returns a summary of what that would do.
pub(super) async fn check_claim(
    host: &Host,
    source: &Source,
    name: &str,
    version: &str,
    purpose: Purpose<'_>,
) -> Result<String> {
    check_name(name)?;
    if let Purpose::Update { name: expected, .. } | Purpose::Dependency { name: expected, .. } = purpose
        && name != expected
    {
        return Err(Error::new(ErrorCode::LoadFailed, format!("{source} contains \"{name}\", not \"{expected}\"")));
    }
    let summary = format!("{name} {version} from {source}");
    let Some(previous) = Record::read(&host.store().plugin(name).record())?.installation else {
        let has_settings = host.storage().config.load(name).await.is_ok_and(|settings| !settings.is_empty());
        let inheritance = if has_settings { "\nIt gets the settings that are stored under its name." } else { "" };
        return Ok(summary + inheritance);
    };
    let from = without_credentials(&previous.source);
    if !is_successor(source.text(), &previous) && !matches!(purpose, Purpose::Install { replace: true }) {
        let message = format!("the name \"{name}\", with its settings and data, belongs to the plugin from {from}");
        let help = format!("give them to {source} with --replace, or run `plugcell remove --purge {name}` first");
        return Err(Error::new(ErrorCode::InvalidInput, message).with_help(help));
    }
    Ok(format!("{summary}\nIt gets the settings and data of {name} {} from {from}.", previous.version))
}

/// Checks that `version` is in the range of each plugin that needs `name`.
pub(super) fn check_version(store: &Store, name: &str, version: &str, purpose: Purpose<'_>) -> Result<()> {
    let mut dependents = store.dependents(name)?;
    if let Purpose::Dependency { range, dependents: [.., nearest], .. } = purpose {
        dependents.retain(|(dependent, _)| dependent != nearest);
        dependents.push((nearest.clone(), range.to_owned()));
    }
    for (dependent, range) in dependents {
        if check_dependency(&dependent, name, &range, Some(version.into())).is_err() {
            let message = format!("plugin \"{dependent}\" needs \"{name}\" {range}, and this is version {version}");
            return Err(Error::new(ErrorCode::LoadFailed, message));
        }
    }
    Ok(())
}

/// Whether `source` may take over the settings, data and grants of the installation `previous`.
pub(super) fn is_successor(source: &str, previous: &Installation) -> bool {
    Source::parse(source).is_ok_and(|new| Source::parse(&previous.source).is_ok_and(|old| new.succeeds(&old)))
}
