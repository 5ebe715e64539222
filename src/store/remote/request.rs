//! A request for a package, as a specifier or a `package.json` spells it.

use std::collections::HashMap;
use std::fmt;
use std::sync::LazyLock;

use deno_semver::{Version, VersionReq};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::error::{Error, ErrorCode, Result};

/// npm's limit.
const MAX_NAME: usize = 214;

/// A package by its name on npm, where JSR's `@scope/name` is `@jsr/scope__name`.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub name: String,
    /// A range or a tag.
    pub range: VersionReq,
}

fn create_input_error(message: String) -> Error {
    Error::new(ErrorCode::InvalidInput, message)
}

/// A name becomes part of URLs and of paths, so it may hold nothing that means something there.
pub(crate) fn check_name(name: &str) -> Result<()> {
    let is_plain = |part: &str| {
        !part.is_empty()
            && !part.starts_with('.')
            && part.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._~".contains(&b))
    };
    let is_valid = match name.strip_prefix('@') {
        Some(scoped) => scoped.split_once('/').is_some_and(|(scope, name)| is_plain(scope) && is_plain(name)),
        None => is_plain(name) && name != "node_modules",
    };
    if is_valid && name.len() <= MAX_NAME {
        Ok(())
    } else {
        Err(create_input_error(format!("\"{name:.214}\" is not a package's name")))
    }
}

impl Request {
    pub fn new(name: &str, range: &str) -> Result<Self> {
        check_name(name)?;
        let range = VersionReq::parse_from_npm(if range.is_empty() { "*" } else { range }).map_err(|_| {
            create_input_error(format!("\"{range}\" is not a version, a semver range or a tag of {name}"))
                .with_help("packages come from a registry only, and not from a path, a URL or git")
        })?;
        Ok(Self { name: name.to_owned(), range })
    }

    /// Reads `npm:name[@range][/subpath]` or the same with `jsr:`, and returns the subpath too.
    pub fn parse(specifier: &str) -> Result<(Self, Option<String>)> {
        let (scheme, rest) = specifier.split_once(':').unwrap_or_default();
        let rest = rest.strip_prefix('/').unwrap_or(rest);
        let slash = rest.match_indices('/').nth(usize::from(rest.starts_with('@')));
        let (package, subpath) = slash.map_or((rest, ""), |(at, _)| (&rest[..at], &rest[at + 1..]));
        let (name, range) =
            package.rsplit_once('@').filter(|(name, _)| !name.is_empty()).unwrap_or((package, "latest"));
        if subpath.split(['/', '\\']).any(|segment| segment == "..") || subpath.starts_with('/') {
            return Err(create_input_error(format!("\"{subpath}\" leads outside the package {name}")));
        }
        let request = match (scheme, name.strip_prefix('@').and_then(|scoped| scoped.split_once('/'))) {
            ("jsr", Some((scope, name))) => Self::new(&format!("@jsr/{scope}__{name}"), range),
            ("jsr", None) => Err(create_input_error(format!("\"{name}\" is not a JSR package: expected @scope/name"))),
            _ => Self::new(name, range),
        };
        Ok((request?, (!subpath.is_empty()).then(|| subpath.to_owned())))
    }

    /// Reads one entry of `dependencies`, which may be an alias of another package.
    pub fn from_dependency(name: &str, value: &str) -> Result<Self> {
        match value.split_once(':') {
            Some(("jsr", range)) if !range.starts_with('@') => Ok(Self::parse(&format!("jsr:{name}@{range}"))?.0),
            Some(("npm" | "jsr", _)) => Ok(Self::parse(value)?.0),
            _ => Self::new(name, value),
        }
    }

    /// Whether a version is in the range. None is in a tag, which only the registry can tell.
    pub fn accepts(&self, version: &Version) -> bool {
        self.range.tag().is_none() && self.range.matches(version)
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.range)
    }
}

/// Whether the program carries a package, so that no cell would use a download of it.
pub(crate) fn is_built_in(name: &str) -> bool {
    #[derive(Deserialize)]
    struct Builtins {
        modules: HashMap<String, IgnoredAny>,
    }
    static BUILTINS: LazyLock<Builtins> = LazyLock::new(|| {
        serde_json::from_str(include_str!("../../../js/builtins.json")).expect("the build has read it")
    });
    BUILTINS.modules.contains_key(name)
}
