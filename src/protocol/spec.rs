//! What the Rust side of a cell is told, and asks for.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use url::Url;

use crate::grants::kernel::KernelRules;
use crate::grants::{Grants, Permission, Permissions};
use crate::limits::Limits;

/// Where distributions keep their bundle of certificate authorities.
pub(crate) const SYSTEM_CERTIFICATES: [&str; 2] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];

/// The variables that choose the default locale, as ICU reads them: the first that is set applies.
pub(crate) const LOCALE_VARIABLES: [&str; 3] = ["LC_ALL", "LC_MESSAGES", "LANG"];
/// The name of the link that cells have as `process.execPath`. Started by it, the program runs a script as Node would.
pub(crate) const CHILD_PROGRAM_NAME: &str = "node";
/// The path at which the syscall broker gives such a child its spec.
pub(crate) const CHILD_SPEC_PATH: &str = "/dev/plugcell/spec";
/// The child reports a denial to the broker by opening this prefix, followed by the permission.
pub(crate) const CHILD_DENIAL_PREFIX: &str = "/dev/plugcell/denied/";

/// The first message to a cell: all that it needs to confine itself.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Spec {
    pub name: String,
    pub root: PathBuf,
    pub entry: PathBuf,
    /// Whether `root` is only where a lone file's imports are looked for.
    pub lone: bool,
    /// Whether the entry is a program: it runs as the main module, and the cell ends when it does.
    pub is_main: bool,
    pub store: PathBuf,
    pub data_directory: PathBuf,
    pub cache: PathBuf,
    /// From `tsconfig.json` and its bases, which may be outside the grants. With `None` the cell reads that
    /// file itself, and reports why it is invalid.
    pub compiler_options: Option<crate::json::Object>,
    pub working_dir: PathBuf,
    pub environment: Vec<(String, String)>,
    /// The operator's locale, such as `de_DE.UTF-8`.
    pub locale: Option<String>,
    /// A short link to the plugin's temp directory, where `TMPDIR` would otherwise be too long for a Unix socket.
    pub temp_alias: Option<PathBuf>,
    /// The value of `process.execPath`.
    pub node: Option<PathBuf>,
    /// The real paths of programs, and of directories of them, that a run grant names by their file name.
    pub program_paths: Vec<PathBuf>,
    pub grants: Grants,
    /// What the plugin asks for and lacks consent to. It changes only the help of a denial.
    pub withheld: Permissions,
    /// `None` when the operator chose to run unconfined.
    pub kernel: Option<Confinement>,
    pub limits: Limits,
    /// Files of certificates to trust besides the built-in roots.
    pub certificates: Vec<PathBuf>,
    /// The host's proxy variables. They are for the HTTP clients, and not for the plugin to read.
    pub proxy: Vec<(String, String)>,
    /// Whether to report every access, and not only denials.
    pub audit: bool,
}

impl Spec {
    /// The JSON that a child started by `process.execPath` gets, if the cell may start one. Any subprocess
    /// can read it, so it has no variables and no proxy credentials.
    pub fn to_child_json(&self) -> Option<String> {
        if !self.grants.allows(&Permission::Run(Some(CHILD_PROGRAM_NAME.to_owned()))) {
            return None;
        }
        let remove_credentials = |(name, value): &(String, String)| {
            let Some((before, host)) = value.rsplit_once('@') else { return (name.clone(), value.clone()) };
            (name.clone(), format!("{}://{host}", before.split_once("://").map_or("http", |(scheme, _)| scheme)))
        };
        let proxy = self.proxy.iter().map(remove_credentials).collect();
        serde_json::to_string(&Self { environment: Vec::new(), kernel: None, proxy, audit: false, ..self.clone() }).ok()
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Confinement {
    /// The version of Landlock to use.
    pub abi: i32,
    pub rules: KernelRules,
}

/// The `access` notice.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Access {
    pub permission: Permission,
    pub allowed: bool,
}

/// The reply to `modules.fetch`, for one specifier.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) enum Fetched {
    /// One module. `url` is where it was found after redirects, and what its own imports are
    /// relative to. The extension of `file` gives its language.
    Module { url: Url, file: PathBuf },
    /// An npm package, in a `node_modules` tree where its dependencies resolve, and the part of
    /// the specifier after its name and version.
    Package { directory: PathBuf, subpath: Option<String> },
}
