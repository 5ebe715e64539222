//! Results as a person reads them.

use std::path::Path;
use std::time::Duration;

use url::Url;

use super::results::{FileReport, Outcome, Report, Status};
use crate::author::shown;
use crate::error::Error;

/// A longer line is minified code, and would show nothing.
const MAX_EXCERPT: usize = 200;

fn indented(text: &str) -> String {
    text.lines().map(|line| if line.is_empty() { "\n".to_owned() } else { format!("  {line}\n") }).collect()
}

fn listing(test: &Outcome) -> String {
    let status = match test.status {
        Status::Passed => "ok     ",
        Status::Failed => "FAILED ",
        Status::Ignored => "ignored",
    };
    let time = if test.duration_ms < 1.0 { String::new() } else { format!(" ({:.0}ms)", test.duration_ms) };
    let steps: String = test.steps.iter().map(|step| indented(&listing(step))).collect();
    format!("{status} {}{time}\n{steps}", test.name)
}

/// One line for each of a file's tests and steps.
pub(crate) fn file(report: &FileReport) -> String {
    format!("{}\n{}", shown(&report.path), indented(&report.tests.iter().map(listing).collect::<String>()))
}

/// Where a frame of a stack is, if that is in a file.
struct Frame<'a> {
    before: &'a str,
    file: std::path::PathBuf,
    line: usize,
    column: usize,
}

impl<'a> Frame<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (before, location) = text.split_at(text.find("file://")?);
        let mut parts = location.strip_suffix(')').unwrap_or(location).rsplitn(3, ':');
        let (column, line) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
        Some(Self { before, file: Url::parse(parts.next()?).ok()?.to_file_path().ok()?, line, column })
    }

    fn describe(&self) -> String {
        let close = if self.before.ends_with('(') { ")" } else { "" };
        format!("{}{}:{}:{}{close}", self.before, shown(&self.file), self.line, self.column)
    }

    /// The line of source, with a caret. A stack is the plugin's word, so it shows only the plugin's files.
    fn excerpt(&self, root: &Path) -> Option<String> {
        let file = self.file.canonicalize().ok().filter(|file| file.starts_with(root) && file.is_file())?;
        let source = std::fs::read_to_string(file).ok()?;
        let line = source.lines().nth(self.line.checked_sub(1)?).filter(|line| line.len() <= MAX_EXCERPT)?;
        let lead = line.chars().take(self.column.saturating_sub(1)).map(|c| if c == '\t' { c } else { ' ' });
        let number = self.line.to_string();
        Some(format!("{number} | {line}\n{} | {}^", " ".repeat(number.len()), lead.collect::<String>()))
    }
}

/// An error's message, the author's line, and the frames above it.
pub(super) fn explain(error: &Error, root: &Path) -> String {
    let class = error.name.as_deref().map(|name| format!("{name}: ")).unwrap_or_default();
    let stack = error.stack.iter().flat_map(|stack| stack.lines());
    let frames: Vec<&str> = stack.filter(|line| line.starts_with("    at ")).map(str::trim_start).collect();
    let mut parts = vec![format!("{class}{}", error.message.trim_end())];
    parts.extend(frames.iter().find_map(|frame| Frame::parse(frame)?.excerpt(root)));
    let mut lines: Vec<String> = frames
        .iter()
        .map(|text| Frame::parse(text).map_or_else(|| (*text).to_owned(), |frame| frame.describe()))
        .collect();
    let causes = std::iter::successors(error.cause.as_ref(), |cause| cause.get("cause"));
    lines.extend(causes.map(|cause| format!("cause: {}", cause.get("message").unwrap_or(cause))));
    lines.extend(error.help.iter().map(|help| format!("help: {help}")));
    parts.extend((!lines.is_empty()).then(|| lines.join("\n")));
    parts.join("\n\n")
}

/// Each failure in full.
pub(crate) fn failures(report: &Report) -> String {
    let mut text = String::new();
    for file in &report.files {
        for (name, test) in file.tests.iter().flat_map(Outcome::with_steps) {
            for error in &test.errors {
                text +=
                    &format!("\nFAILED {name} ({})\n\n{}", shown(&file.path), indented(&explain(error, &file.root)));
            }
        }
    }
    text
}

/// The failures, and then the totals.
pub(crate) fn summary(report: &Report, took: Duration) -> String {
    let [passed, failed, ignored] =
        [Status::Passed, Status::Failed, Status::Ignored].map(|status| report.count(status));
    let verdict = if report.is_success() { "ok" } else { "FAILED" };
    let (failures, took) = (failures(report), took.as_millis());
    format!("{failures}\n{verdict}: {passed} passed, {failed} failed, {ignored} ignored ({took}ms)")
}
