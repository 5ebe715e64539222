//! What came of the tests.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::author::shown;
use crate::error::Error;
use crate::host::Audit;

#[derive(Clone, Copy, Debug, Eq, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Status {
    Passed,
    Failed,
    Ignored,
}

/// One test or step, as `js/dialects/test/run.ts` reports it.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Outcome {
    pub name: String,
    pub status: Status,
    pub duration_ms: f64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<Error>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Outcome>,
}

impl Outcome {
    /// Itself and its steps at any depth, each named with those above it.
    pub fn with_steps(&self) -> Vec<(String, &Self)> {
        let inner =
            self.steps.iter().flat_map(Self::with_steps).map(|(name, step)| (format!("{} > {name}", self.name), step));
        std::iter::once((self.name.clone(), self)).chain(inner).collect()
    }
}

#[derive(Debug)]
pub(crate) struct FileReport {
    pub path: PathBuf,
    /// Its plugin's directory.
    pub root: PathBuf,
    pub tests: Vec<Outcome>,
    /// Whether `only` kept the file's other tests from running.
    pub focused: bool,
    /// What it tried, where that was recorded.
    pub accesses: Vec<Audit>,
}

impl FileReport {
    pub fn count(&self, status: Status) -> usize {
        self.tests.iter().filter(|test| test.status == status).count()
    }
}

#[derive(Debug)]
pub(crate) struct Report {
    pub files: Vec<FileReport>,
}

impl Report {
    pub fn count(&self, status: Status) -> usize {
        self.files.iter().map(|file| file.count(status)).sum()
    }

    /// Why the run fails although no test did.
    pub fn objection(&self) -> Option<&'static str> {
        if self.files.is_empty() {
            Some("no tests found: name a file test.ts, NAME.test.ts or NAME_test.ts, or put it under __tests__")
        } else if self.files.iter().all(|file| file.tests.is_empty()) {
            Some("no tests found: the test files have none, or --filter matches none")
        } else {
            self.files.iter().any(|file| file.focused).then_some("the run fails because `only` was used")
        }
    }

    pub fn is_success(&self) -> bool {
        self.count(Status::Failed) == 0 && self.objection().is_none()
    }

    pub fn to_json(&self) -> Value {
        let tests = self.files.iter().flat_map(|file| {
            file.tests.iter().map(|test| {
                let mut json = json!(test);
                json["file"] = shown(&file.path).into();
                json
            })
        });
        let [passed, failed, ignored] =
            [Status::Passed, Status::Failed, Status::Ignored].map(|status| self.count(status));
        let mut json =
            json!({ "passed": passed, "failed": failed, "ignored": ignored, "tests": tests.collect::<Vec<_>>() });
        if let Some(objection) = self.objection() {
            json["error"] = objection.into();
        }
        json
    }
}
