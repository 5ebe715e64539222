//! Results as JUnit XML, in which a step is a test case too.

use super::results::{FileReport, Outcome, Report, Status};
use super::text::explain;
use crate::author::shown;

/// XML has no way at all to write most control characters.
fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '<' | '>' | '&' | '"' | '\n' | '\t' | '\r' => escaped += &format!("&#{};", u32::from(c)),
            '\0'..='\x1f' | '\u{fffe}' | '\u{ffff}' => escaped.extend(c.escape_unicode()),
            _ => escaped.push(c),
        }
    }
    escaped
}

fn totals<'a>(files: impl IntoIterator<Item = &'a FileReport>) -> String {
    let tests: Vec<&Outcome> = files.into_iter().flat_map(|file| &file.tests).collect();
    let cases: Vec<Status> = tests.iter().flat_map(|test| test.with_steps()).map(|(_, case)| case.status).collect();
    let count = |wanted| cases.iter().filter(|status| **status == wanted).count();
    let seconds = tests.iter().fold(0.0, |sum, test| sum + test.duration_ms) / 1000.0;
    let (failures, skipped) = (count(Status::Failed), count(Status::Ignored));
    format!(r#"tests="{}" failures="{failures}" errors="0" skipped="{skipped}" time="{seconds:.3}""#, cases.len())
}

fn case(file: &FileReport, name: &str, test: &Outcome) -> String {
    let verdict = match test.status {
        Status::Passed => String::new(),
        Status::Ignored => "<skipped/>".to_owned(),
        Status::Failed => {
            let headline =
                test.errors.first().and_then(|error| error.message.lines().next()).unwrap_or("a step failed");
            let details: Vec<String> = test.errors.iter().map(|error| explain(error, &file.root)).collect();
            format!(r#"<failure message="{}">{}</failure>"#, escape(headline), escape(&details.join("\n\n")))
        }
    };
    let (name, class, seconds) = (escape(name), escape(&shown(&file.path)), test.duration_ms / 1000.0);
    format!("    <testcase name=\"{name}\" classname=\"{class}\" time=\"{seconds:.3}\">{verdict}</testcase>\n")
}

pub(crate) fn render(report: &Report) -> String {
    let mut xml = format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {}>\n", totals(&report.files));
    for file in &report.files {
        xml += &format!("  <testsuite name=\"{}\" {}>\n", escape(&shown(&file.path)), totals([file]));
        xml.extend(file.tests.iter().flat_map(Outcome::with_steps).map(|(name, test)| case(file, &name, test)));
        xml += "  </testsuite>\n";
    }
    xml + "</testsuites>\n"
}
