//! What the command writes: results to stdout, and everything else to stderr.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{IsTerminal, Write};

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;

use super::{Verdict, stderr};
use crate::error::{Error, ErrorCode, Result};
use crate::protocol::log::{Level, Log, LogRecord};
use crate::{Output, Progress, result_to_json};

/// How many warnings about denials are deferred. Later ones are printed at once.
const MAX_DEFERRED_DENIALS: usize = 16;

/// The warnings about denials that wait for the result of a call, or `None` if they do not wait.
static DEFERRED_DENIALS: Mutex<Option<Vec<String>>> = Mutex::new(None);

/// Defers the warnings about denials until the command has a result, whose error may report them itself.
pub(super) fn defer_denials() {
    *DEFERRED_DENIALS.lock() = Some(Vec::new());
}

/// Prints the deferred warnings, except those about the denial that `error` reports.
pub(super) fn flush_denials(error: Option<&Error>) {
    let report =
        error.map(|error| format!("{error} {}", error.help.as_deref().unwrap_or_default())).unwrap_or_default();
    let is_reported = |line: &str| {
        let denial = line.split_once("denied: ").and_then(|(_, rest)| rest.split_once("; "));
        denial.is_some_and(|(denial, _)| report.contains(denial))
    };
    let lines = DEFERRED_DENIALS.lock().take().unwrap_or_default();
    lines.iter().filter(|line| !is_reported(line)).for_each(|line| write_plugin_line(line));
}

/// A plugin's text must not drive the terminal.
fn escape_controls(text: &str) -> Cow<'_, str> {
    let is_control = |c: char| c.is_control() && !matches!(c, '\n' | '\t');
    if !text.contains(is_control) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.replace("\r\n", "\n").chars() {
        if is_control(c) { escaped.extend(c.escape_default()) } else { escaped.push(c) }
    }
    escaped.into()
}

/// Writes a line to stdout. A reader that has gone is not an error.
pub(super) fn line(text: &str) {
    flush_denials(None);
    // Where both streams have one destination, earlier logs come first.
    stderr::flush();
    let mut stdout = std::io::stdout().lock();
    let text = if stdout.is_terminal() { escape_controls(text) } else { text.into() };
    let _ = writeln!(stdout, "{}", text.strip_suffix('\n').unwrap_or(&text));
}

/// Writes JSON to stdout: indented for a person, and on one line for a program.
pub(super) fn json(value: &Value) {
    line(&if std::io::stdout().is_terminal() { format!("{value:#}") } else { value.to_string() });
}

/// Writes a line to stderr.
pub(super) fn note(text: &str) {
    stderr::write_message(&format!("{}\n", escape_controls(text)));
}

/// Writes a plugin's line to stderr.
fn write_plugin_line(text: &str) {
    stderr::write_output(&format!("{}\n", escape_controls(text)));
}

/// Writes the outcome of a command to stdout.
pub(super) fn outcome(outcome: &(impl Display + Serialize), as_json: bool) {
    if as_json { json(&serde_json::json!(outcome)) } else { line(&outcome.to_string()) }
}

pub(super) fn error(error: Error, as_json: bool) {
    if as_json {
        return json(&result_to_json(Err(error)));
    }
    flush_denials(Some(&error));
    let class = error.name.as_deref().filter(|name| *name != "Error" && error.code != ErrorCode::PermissionDenied);
    let mut lines = vec![format!("error: {}{error}", class.map(|name| format!("{name}: ")).unwrap_or_default())];
    let frames = error.stack.iter().flat_map(|stack| stack.lines()).filter(|line| line.starts_with("    at "));
    lines.extend(frames.map(|frame| frame[2..].replace("file://", "")));
    let causes = std::iter::successors(error.cause.as_ref(), |cause| cause.get("cause"));
    lines.extend(
        causes.map(|cause| {
            format!("cause: {}", cause["message"].as_str().map_or_else(|| cause.to_string(), str::to_owned))
        }),
    );
    lines.extend(error.help.iter().map(|help| format!("help: {}", help.replace('\n', "\n      "))));
    note(&lines.join("\n"));
}

/// Prints a call's result. Returns an error that means it could not be run as asked.
pub(super) fn result(result: Result<Output>, as_json: bool) -> Result<Verdict> {
    match result {
        Ok(output) if as_json => json(&result_to_json(Ok(output))),
        Ok(output) if output.value.is_null() && output.text() == "null" => {}
        Ok(output) => line(&output.text()),
        Err(failure) if matches!(failure.code, ErrorCode::NotFound | ErrorCode::InvalidInput) => return Err(failure),
        Err(failure) => {
            error(failure, as_json);
            return Ok(Verdict::Failure);
        }
    }
    Ok(Verdict::Success)
}

/// Shows a running call's progress on stderr.
pub(super) fn progress(progress: Progress) {
    match progress {
        Progress::Progress { progress, total, message } => {
            let total = total.map(|total| format!("/{total}")).unwrap_or_default();
            write_plugin_line(format!("[{progress}{total}] {}", message.unwrap_or_default()).trim_end());
        }
        Progress::Chunk { text } => stderr::write_output(&escape_controls(&text)),
        Progress::Ui { kind, data } => match data.as_str().or_else(|| data["text"].as_str()) {
            Some(text) => write_plugin_line(text),
            None => write_plugin_line(&format!("[{kind}] {:.400}", data.to_string())),
        },
    }
}

/// Plugins' logs, on stderr.
pub(super) struct Stderr {
    pub debug: bool,
}

impl Log for Stderr {
    fn write(&self, LogRecord { plugin, level, message, fields }: &LogRecord) {
        let level = match level {
            Level::Debug if !self.debug => return,
            Level::Output => return write_plugin_line(message),
            Level::Debug => "debug",
            Level::Info => "info",
            Level::Warn => "warn",
            Level::Error => "error",
        };
        let fields = fields.as_ref().map(|fields| format!(" {fields}")).unwrap_or_default();
        let line = format!("{level} [{plugin}] {message}{fields}");
        match DEFERRED_DENIALS.lock().as_mut().filter(|_| level == "warn" && message.starts_with("denied: ")) {
            Some(deferred) if deferred.len() < MAX_DEFERRED_DENIALS => deferred.push(line),
            _ => write_plugin_line(&line),
        }
    }
}
