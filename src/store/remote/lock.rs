//! A plugin's lock file: what each specifier stood for when it was first downloaded.
//!
//! After its header, each line adds the entries of one download, so that a line's cost does not
//! depend on the file's size. The first entry for a key stands. A torn last line counts for nothing.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use deno_semver::Version;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::error::{AtPath, Error, ErrorCode, Result};
use crate::store::files;

const HEADER: &[u8] = b"{\"plugcellLock\":1}\n";
/// How many URLs and requests one plugin may lock. It also ends a server's endless chain of imports.
const MAX_ENTRIES: usize = 10_000;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct LockedModule {
    /// Where it was found, after redirects.
    pub url: Url,
    pub integrity: String,
    /// Its name in `modules/url/`.
    pub file: String,
}

/// One version of an npm package.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Release {
    pub name: String,
    pub version: Version,
    pub tarball: Url,
    pub integrity: String,
    /// The hash in npm's lock file, which the first download must have as well as the registry's.
    #[serde(skip)]
    pub pinned_integrity: Option<String>,
    /// The id of what each name that it imports stands for.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub dependencies: BTreeMap<String, String>,
}

impl Release {
    pub fn id(&self) -> String {
        format!("{}@{}", self.name, self.version)
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Entries {
    /// By the URL that was imported.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub modules: BTreeMap<String, LockedModule>,
    /// The id that each `name@range` stands for.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub requests: BTreeMap<String, String>,
    /// By id.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub packages: BTreeMap<String, Release>,
}

impl Entries {
    pub fn merge(&mut self, later: Self) {
        fn add<T>(known: &mut BTreeMap<String, T>, later: BTreeMap<String, T>) {
            for (key, value) in later {
                known.entry(key).or_insert(value);
            }
        }
        add(&mut self.modules, later.modules);
        add(&mut self.requests, later.requests);
        add(&mut self.packages, later.packages);
    }
}

/// The file, and its contents for as long as it has not changed.
#[derive(Debug)]
pub(super) struct LockFile {
    path: PathBuf,
    entries: Entries,
    fingerprint: Option<(u64, u64, i64, i64)>,
    /// The length of its whole lines.
    length: usize,
}

fn get_fingerprint(file: Metadata) -> (u64, u64, i64, i64) {
    (file.ino(), file.len(), file.mtime(), file.mtime_nsec())
}

impl LockFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, entries: Entries::default(), fingerprint: None, length: 0 }
    }

    pub fn read(&mut self) -> Result<&Entries> {
        let current = fs::metadata(&self.path).ok().map(get_fingerprint);
        if current != self.fingerprint {
            let mut bytes = match fs::read(&self.path) {
                Err(cause) if cause.kind() == io::ErrorKind::NotFound => Vec::new(),
                read => read.at(&self.path)?,
            };
            bytes.truncate(memchr::memrchr(b'\n', &bytes).map_or(0, |end| end + 1));
            (self.entries, self.fingerprint, self.length) = (self.parse(&bytes)?, current, bytes.len());
        }
        Ok(&self.entries)
    }

    fn parse(&self, bytes: &[u8]) -> Result<Entries> {
        let damaged = |cause: &dyn std::fmt::Display| {
            Error::storage(&self.path, format!("the file is damaged: {cause}"))
                .with_help("it has been left as it is; install the plugin again, or for a path remove the file")
        };
        let lines = match bytes.strip_prefix(HEADER) {
            None if !bytes.is_empty() => return Err(damaged(&"or a newer plugcell wrote it")),
            lines => lines.unwrap_or_default(),
        };
        let mut entries = Entries::default();
        for line in serde_json::Deserializer::from_slice(lines).into_iter() {
            entries.merge(line.map_err(|cause| damaged(&cause))?);
        }
        Ok(entries)
    }

    /// Adds a line, and returns all that is locked now.
    pub fn append(&mut self, new: Entries) -> Result<&Entries> {
        let mut file = files::open_private(&self.path)?;
        file.lock().at(&self.path)?;
        let known = self.read()?;
        if known.modules.len() + known.requests.len() >= MAX_ENTRIES {
            let message = format!("a plugin may import at most {MAX_ENTRIES} remote modules");
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        let mut line = if self.length == 0 { HEADER.to_vec() } else { Vec::new() };
        serde_json::to_writer(&mut line, &new).at(&self.path)?;
        line.push(b'\n');
        file.set_len(self.length as u64).and_then(|()| file.write_all(&line)).at(&self.path)?;
        (self.fingerprint, self.length) = (file.metadata().ok().map(get_fingerprint), self.length + line.len());
        self.entries.merge(new);
        Ok(&self.entries)
    }
}
