//! One plugin's log records and audit records, with its secrets masked.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use serde_json::Value;
use tokio::time::Instant;

use super::audit;
use super::denial::{derive_grants, format_grant_command, is_probe, remove_covered};
use super::events::{Audit, Event};
use super::history::{Denial, DenialHistory, Remedy};
use super::sink::EventSink;
use crate::error::{Error, ErrorCode};
use crate::grants::directories::BaseDirectories;
use crate::grants::resolve::Resolution;
use crate::grants::{Permission, Permissions, explain_denial, get_store_help};
use crate::limits::format_size;
use crate::protocol::log::{Level, LogRecord};
use crate::secrets::Masker;
use crate::store::PluginDir;
use crate::time::format_now;

/// A cell that has this many records dropped with no quiet second between is flooding.
const MAX_DROPPED: u64 = 1_000_000;
/// Each record of the rate limit allows this many bytes, and the limit is never below [`MIN_BYTE_RATE`].
const BYTES_PER_RECORD: usize = 4 << 10;
const MIN_BYTE_RATE: usize = 2 << 20;

/// The current second's use of the rate limit.
struct RateWindow {
    start: Instant,
    record_count: u32,
    byte_count: usize,
    has_dropped: bool,
    /// Carried over while every second drops some.
    dropped_count: u64,
}

/// What the command that grants an MCP server a permission needs to name.
pub(crate) struct GrantTarget {
    /// The server's installed name, path or install source.
    pub plugin: String,
    pub directories: BaseDirectories,
}

pub(crate) struct PluginLogger {
    name: RwLock<Arc<str>>,
    pub sink: Arc<EventSink>,
    pub masker: Masker,
    audit_path: PathBuf,
    data_directory: PathBuf,
    record_rate: u32,
    window: Mutex<RateWindow>,
    pub denials: Mutex<DenialHistory>,
    /// Set for an MCP server, which has no manifest in which to ask for a permission.
    pub grant_target: OnceLock<GrantTarget>,
}

impl PluginLogger {
    pub fn new(name: &str, sink: Arc<EventSink>, dir: &PluginDir, record_rate: u32) -> Self {
        let window =
            RateWindow { start: Instant::now(), record_count: 0, byte_count: 0, has_dropped: false, dropped_count: 0 };
        Self {
            name: RwLock::new(name.into()),
            sink,
            masker: Masker::default(),
            audit_path: dir.audit(),
            data_directory: dir.data(),
            record_rate,
            window: Mutex::new(window),
            denials: Mutex::default(),
            grant_target: OnceLock::new(),
        }
    }

    pub fn get_name(&self) -> Arc<str> {
        self.name.read().clone()
    }

    pub fn set_name(&self, name: Arc<str>) {
        *self.name.write() = name;
    }

    /// Counts a record of `size` bytes against the rate limit, and says whether it fits.
    pub fn admit_record(&self, size: usize) -> bool {
        let byte_rate = (self.record_rate as usize).saturating_mul(BYTES_PER_RECORD).max(MIN_BYTE_RATE);
        let mut window = self.window.lock();
        if window.start.elapsed() >= Duration::from_secs(1) {
            let dropped_count = if window.has_dropped { window.dropped_count } else { 0 };
            *window =
                RateWindow { start: Instant::now(), record_count: 0, byte_count: 0, has_dropped: false, dropped_count };
        }
        if window.record_count < self.record_rate && window.byte_count + size <= byte_rate {
            window.record_count += 1;
            window.byte_count += size;
            return true;
        }
        window.dropped_count += 1;
        if !std::mem::replace(&mut window.has_dropped, true) {
            let limit = match window.record_count < self.record_rate {
                true => format!("{} of log records", format_size(byte_rate)),
                false => format!("{} log records", self.record_rate),
            };
            self.warn(format!("over {limit} in a second: the rest are dropped (--max-log-rate)"));
        }
        false
    }

    /// Whether the cell is flooding. If so the count starts again, for the cell that replaces it.
    pub fn take_flood(&self) -> bool {
        let mut window = self.window.lock();
        window.dropped_count > MAX_DROPPED && std::mem::take(&mut window.dropped_count) > 0
    }

    /// Writes a record, whatever the rate.
    pub fn write(&self, level: Level, mut message: String, mut fields: Option<Value>) {
        self.masker.mask_text(&mut message);
        fields.iter_mut().for_each(|fields| self.masker.mask_value(fields));
        self.sink.write_log(LogRecord { plugin: self.get_name().to_string(), level, message, fields });
    }

    pub fn warn(&self, message: impl Into<String>) {
        self.write(Level::Warn, message.into(), None);
    }

    /// Writes a warning that the plugin can provoke, unless it is over its rate.
    pub fn warn_within_rate(&self, message: String) {
        if self.admit_record(message.len()) {
            self.warn(message);
        }
    }

    /// Adds an access to the audit trail, which no rate limits, and a new denial to the log as well.
    pub fn record_access(
        &self,
        access: Permission,
        allowed: bool,
        resolution: &Resolution,
        directories: &BaseDirectories,
    ) {
        let mut text = access.to_string();
        self.masker.mask_text(&mut text);
        let (access, plugin) = (text.parse().unwrap_or(access), self.get_name().to_string());
        if !allowed {
            self.record_denial(&access, resolution, directories);
        }
        let audit = Audit { time: format_now(), plugin, access, allowed };
        if let Err(error) = audit::append_record(&self.audit_path, &audit) {
            self.warn_within_rate(format!("cannot write the audit trail: {error}"));
        }
        self.sink.publish(|| Event::Audit(audit));
    }

    fn record_denial(&self, access: &Permission, resolution: &Resolution, directories: &BaseDirectories) {
        let mut error = explain_denial(&self.get_name(), access, &resolution.withheld_rules);
        let mut grants = Permissions::new();
        if let Some(help) = get_store_help(access, &directories.store, &self.data_directory) {
            error = error.with_help(help);
        } else if let Some(GrantTarget { plugin, .. }) = self.grant_target.get() {
            grants = derive_grants(access, &resolution.grants.deny, directories);
            error = error.with_help(match grants.is_empty() {
                true => "no grant allows it: the operator denied it".to_owned(),
                false => format!("allow it with: {}", format_grant_command(plugin, &grants, directories)),
            });
        }
        let message = format!("denied: may not {}; {}", access.deed(), error.help.as_deref().unwrap_or_default());
        let is_probe = is_probe(access, directories);
        // All URLs of an origin need the same grant.
        let key = match access {
            Permission::Net(Some(scope)) => Permission::Net(Some(scope.origin())),
            other => other.clone(),
        };
        let denial = Denial { time: Instant::now(), access: access.clone(), is_probe, grants, error };
        let is_new = self.denials.lock().add(denial, key);
        // A repeated denial counts against the rate too, so that a flood of them is detected.
        if self.admit_record(message.len()) && is_new {
            self.write(if is_probe { Level::Debug } else { Level::Warn }, message, None);
        }
    }

    /// For an MCP server, what allows the denials since `start` that probably caused the failure `message`.
    pub fn find_remedy(&self, message: &str, start: Instant) -> Option<Remedy> {
        let GrantTarget { plugin, directories } = self.grant_target.get()?;
        let denials = self.denials.lock();
        let mut causes = denials.find_causes(message, start);
        causes.retain(|denial| !denial.grants.is_empty());
        let access = causes.first()?.access.clone();
        let grants = remove_covered(causes.iter().flat_map(|denial| denial.grants.iter().cloned()).collect());
        let deeds = causes.iter().map(|denial| format!("may not {}", denial.access.deed()));
        let unreported = deeds.filter(|deed| !message.contains(deed.as_str()));
        let mut help: String = unreported.map(|deed| format!("\"{}\" {deed}. ", self.get_name())).collect();
        help.push_str(&format!("The user can allow it with:\n{}", format_grant_command(plugin, &grants, directories)));
        Some(Remedy { access, grants, help })
    }

    /// Adds to the `error` of an MCP server the command that allows what it was denied since `start`.
    pub fn add_remedy(&self, error: Error, start: Instant) -> Error {
        use ErrorCode::{Cancelled, LimitExceeded, OutOfMemory, Vetoed};
        let is_unrelated = matches!(error.code, Cancelled | LimitExceeded | OutOfMemory | Vetoed);
        match self.find_remedy(&error.message, start).filter(|_| !is_unrelated && error.permission.is_none()) {
            Some(Remedy { access, help, .. }) => error.with_permission(access).with_help(help),
            None => error,
        }
    }

    /// Makes the error of a call that began at `start` fit to show: masked, and with its likely cause.
    pub fn explain_error(&self, error: Error, start: Instant) -> Error {
        let error = self.attribute_to_denial(self.add_remedy(self.masker.mask_error(error), start), start);
        // Landlock's refusals reach a subprocess as plain errors, which say nothing of grants.
        let is_refusal = error.permission.is_none()
            && ["EACCES", "Permission denied"].iter().any(|text| error.message.contains(text));
        match error.code {
            ErrorCode::PluginError if is_refusal && error.help.is_none() => error.with_help(
                "subprocesses are confined to the plugin's grants; it may need --allow-read, --allow-write, --allow-run or --allow-net",
            ),
            ErrorCode::Timeout if error.help.is_none() => error.with_help("allow more time with --timeout"),
            _ => error,
        }
    }

    /// A denial often reaches the caller in other words: wrapped by the plugin, by `import()`, or
    /// by `execSync`, which drops it. This restores the code and help of one since `start`.
    fn attribute_to_denial(&self, error: Error, start: Instant) -> Error {
        if error.code != ErrorCode::PluginError || error.permission.is_some() {
            return error;
        }
        let denials = self.denials.lock();
        let cause = denials.find_causes(&error.message, start).first().copied();
        let Some(Denial { access, error: denial, .. }) = cause else { return error };
        let (error, help) = (error.with_permission(access), denial.help.clone().unwrap_or_default());
        match (error.message.contains(&format!("may not {}", access.deed())), access) {
            // An MCP server's own message has no help, and no grant allows this access.
            (true, _) if self.grant_target.get().is_some() => error.with_help(help),
            (true, _) if error.value.is_none() => error.with_code(denial.code),
            (true, _) => error,
            (false, Permission::Run(_)) if error.value.is_none() => {
                error.context(denial).with_code(denial.code).with_help(help)
            }
            (false, _) => error.with_help(format!("{denial}: {help}")),
        }
    }
}
