//! The operator's choices for one load.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::dialect::read_list;
use crate::error::{Error, ErrorCode, Result};
use crate::grants::Permissions;
use crate::json::Object;
use crate::limits::Limits;
use crate::protocol::Dialect;
use crate::store::{Located, Store};

type Ask = dyn Fn(&str, &Permissions) -> bool + Send + Sync;

/// What becomes of a plugin's requests that need consent.
#[derive(Clone, Default)]
pub(crate) enum Consent {
    #[default]
    Withhold,
    Accept,
    /// Called with the plugin's name and its new requests. It may block.
    Ask(Arc<Ask>),
}

#[derive(Clone, Default)]
pub(crate) struct LoadOptions {
    pub allow: Permissions,
    pub deny: Permissions,
    pub consent: Consent,
    pub settings: Object,
    pub limits: Option<Limits>,
    pub dialect: Option<Dialect>,
    pub export: Option<String>,
    pub threaded: bool,
    pub lazy: bool,
    /// How long an MCP server may go unused before it is stopped.
    pub idle_timeout: Option<Duration>,
    /// Gives the plugin's code neither the network nor the user's data, whatever is granted.
    pub describe_only: bool,
}

/// Where a plugin's files are found, at each load and reload.
#[derive(Clone, Debug)]
pub(crate) enum Source {
    /// A path or an installed name.
    Named(PathBuf),
    /// One row of a list of plugins.
    Row(PathBuf, Option<String>),
    Located(Box<Located>),
}

impl Source {
    /// What the operator named: a path or an installed name.
    pub fn get_path(&self) -> PathBuf {
        match self {
            Self::Named(path) | Self::Row(path, _) => path.clone(),
            Self::Located(located) => located.package.entry.clone(),
        }
    }

    /// The argument with which a command finds `located` from any working directory.
    pub fn format_argument(&self, located: &Located) -> String {
        if located.version.is_installed() || located.candidate.is_some() {
            return located.key.clone();
        }
        let path = self.get_path();
        located.origin.clone().unwrap_or_else(|| std::path::absolute(&path).unwrap_or(path).display().to_string())
    }

    pub fn locate(&self, store: &Store) -> Result<Located> {
        match self {
            Self::Named(name) => store.locate(name),
            Self::Located(located) => Ok((**located).clone()),
            Self::Row(list, row) => {
                let package = read_list(list)?.into_iter().flatten().find(|package| package.row == *row);
                let unlisted =
                    || Error::new(ErrorCode::NotFound, format!("{} no longer lists this plugin", list.display()));
                package.map(|package| Located::by_path(store, package)).ok_or_else(unlisted)
            }
        }
    }
}
