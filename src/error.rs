//! The one error type: a code to match on, and a message for a person.

use std::fmt;
use std::ops::Deref;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// How many of the known names the error for an unknown one lists.
const MAX_LISTED_NAMES: usize = 30;
/// How many of them it compares with the unknown one.
const MAX_COMPARED_NAMES: usize = 2000;

/// A result whose error is plugcell's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong. In JSON these are spelled in snake case.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorCode {
    /// There is no such plugin, tool or command.
    NotFound,
    /// The input does not fit the tool's schema, or an argument is malformed.
    InvalidInput,
    /// The plugin tried something that its grants do not cover.
    PermissionDenied,
    /// A deadline passed.
    Timeout,
    /// The caller gave up.
    Cancelled,
    /// The plugin passed its memory limit.
    OutOfMemory,
    /// The plugin's cell ended.
    Crashed,
    /// The host's policy or another plugin's gate refused the call.
    Vetoed,
    /// The plugin threw, or reported failure.
    PluginError,
    /// The plugin could not be read, compiled or started.
    LoadFailed,
    /// A stated limit other than time and memory was passed.
    LimitExceeded,
    /// Something that the operation needs is not configured or cannot be reached.
    Unavailable,
    /// Stored data could not be read or written.
    Storage,
}

/// The parts of an [`Error`].
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS), ts(optional_fields))]
#[non_exhaustive]
pub struct Failure {
    /// What kind of thing went wrong.
    pub code: ErrorCode,
    /// What went wrong.
    pub message: String,
    /// What the reader can do about it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub help: Option<String>,
    /// The JavaScript stack, in the author's files and lines.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stack: Option<String>,
    /// The class of the error that the plugin threw.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// That error's `status`, as an `HttpError` has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<i64>,
    /// That error's `cause`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Value>,
    /// What the plugin returned, when it reported the failure instead of throwing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, ts(type = "unknown"))]
    pub value: Option<Value>,
    /// Present if the call did not run, and may succeed when it is repeated after this many milliseconds.
    #[serde(default, rename = "retryAfterMs", skip_serializing_if = "Option::is_none")]
    pub retry_after_ms: Option<u64>,
    /// The permission that was denied during the call, such as `net:example.com:443`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub permission: Option<String>,
}

/// Any failure of the host or of a plugin. It dereferences to its [`Failure`], so callers
/// match on `error.code`.
#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
#[serde(transparent)]
#[error("{}", .0.message)]
pub struct Error(Box<Failure>);

impl Error {
    /// An error with only a code and a message.
    pub fn new(code: ErrorCode, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self(Box::new(Failure {
            code,
            message,
            help: None,
            stack: None,
            name: None,
            status: None,
            cause: None,
            value: None,
            retry_after_ms: None,
            permission: None,
        }))
    }

    /// Adds advice.
    #[must_use]
    pub fn with_help(mut self, help: impl fmt::Display) -> Self {
        self.0.help = Some(help.to_string());
        self
    }

    /// Attaches what was returned along with the failure.
    #[must_use]
    pub fn with_value(mut self, value: Value) -> Self {
        self.0.value = Some(value);
        self
    }

    pub(crate) fn with_permission(mut self, permission: impl fmt::Display) -> Self {
        self.0.permission = Some(permission.to_string());
        self
    }

    /// Marks the operation as safe to repeat after `delay`.
    #[must_use]
    pub fn with_retry_after(mut self, delay: Duration) -> Self {
        self.0.retry_after_ms = Some(u64::try_from(delay.as_millis()).unwrap_or(u64::MAX).max(1));
        self
    }

    /// Puts what was being done before the message.
    #[must_use]
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// Converts the error into its parts.
    pub fn into_failure(self) -> Failure {
        *self.0
    }

    /// Names files by where they came from, instead of by the directory that contains a copy of them.
    pub(crate) fn relocate(mut self, copy: &Path, origin: &str) -> Self {
        let Failure { message, help, stack, .. } = &mut *self.0;
        for text in help.iter_mut().chain(stack).chain([message]) {
            *text = text.replace(&*copy.to_string_lossy(), origin);
        }
        self
    }

    pub(crate) fn with_code(mut self, code: ErrorCode) -> Self {
        self.0.code = code;
        self
    }

    pub(crate) fn storage(path: &Path, cause: impl fmt::Display) -> Self {
        Self::new(ErrorCode::Storage, format!("{}: {cause}", path.display()))
    }

    /// Says that `name` is none of `known`, and which of those was probably meant.
    pub(crate) fn unknown<'a>(owner: &str, noun: &str, name: &str, known: impl Iterator<Item = &'a str>) -> Self {
        let (total_count, _) = known.size_hint();
        let known: Vec<&str> = known.take(MAX_COMPARED_NAMES).collect();
        let error = Self::new(ErrorCode::NotFound, format!("{owner} has no {noun} named \"{name:.200}\""));
        let lowercase = format!("{name:.200}").to_lowercase();
        let score = |other: &str| strsim::jaro_winkler(&lowercase, &format!("{other:.200}").to_lowercase());
        match known.iter().map(|other| (score(other), other)).max_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((0.75.., nearest)) => Self::new(error.code, format!("{error}; did you mean \"{nearest:.200}\"?")),
            Some(_) => {
                let mut names: Vec<_> = known.iter().take(MAX_LISTED_NAMES).map(|name| format!("{name:.80}")).collect();
                let omitted_count = total_count.max(known.len()) - names.len();
                names.extend((omitted_count > 0).then(|| format!("and {omitted_count} more")));
                error.with_help(format!("it has: {}", names.join(", ")))
            }
            None => error.with_help(format!("it has no {noun}s")),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self(Box::new(failure))
    }
}

impl Deref for Error {
    type Target = Failure;

    fn deref(&self) -> &Failure {
        &self.0
    }
}

impl fmt::Display for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Names the file in the error of an operation on it.
pub(crate) trait AtPath<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: fmt::Display> AtPath<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::storage(path, cause))
    }
}
