//! `POST /v1/batch`: several calls in one request.

use std::sync::Arc;

use axum::http::StatusCode;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use super::allternit::{Job, JobResult};
use super::response::{HttpError, JsonBody, apply_retry_after, create_json_response};
use super::routes::Scope;
use crate::error::{Error, ErrorCode, Result};
use crate::limits::format_size;
use crate::serve::budget::{ByteBudget, Reservation};
use crate::serve::call_stream::measure_json;

const MAX_JOBS: usize = 1000;
const MAX_CONCURRENT_JOBS: usize = 256;
/// Bytes of JSON that the results of one batch may have together.
const MAX_RESULTS_SIZE: usize = 64 << 20;

#[derive(Deserialize)]
#[serde(expecting = "an object such as {\"jobs\": [{\"function\": \"name\", \"inputs\": {}}]}")]
pub(super) struct Batch {
    jobs: Vec<Job>,
}

#[derive(Serialize)]
struct BatchReport {
    results: Vec<JobReport>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct JobReport {
    function: String,
    success: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<JobResult>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after_ms: Option<u64>,
    #[serde(skip)]
    index: usize,
    #[serde(skip)]
    _reservation: Option<Reservation>,
}

/// The status is 503 only if every job was rejected, because only then is repeating the batch safe.
pub(super) async fn run_batch(scope: Scope, JsonBody(Batch { jobs }): JsonBody<Batch>) -> Result<Response, HttpError> {
    if jobs.len() > MAX_JOBS {
        return Err(HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("a batch may have at most {MAX_JOBS} jobs")));
    }
    let budget = ByteBudget::new(MAX_RESULTS_SIZE, Some(&scope.app.unsent));
    let runs: Vec<_> =
        jobs.into_iter().enumerate().map(|(index, job)| report_job(&scope, &budget, index, job)).collect();
    let mut results: Vec<JobReport> = stream::iter(runs).buffer_unordered(MAX_CONCURRENT_JOBS).collect().await;
    results.sort_unstable_by_key(|report| report.index);
    // `None` is less than any delay.
    let retry_after_ms = results.iter().map(|report| report.retry_after_ms).min().flatten();
    Ok(apply_retry_after(create_json_response(&BatchReport { results }), retry_after_ms))
}

async fn report_job(scope: &Scope, budget: &Arc<ByteBudget>, index: usize, job: Job) -> JobReport {
    let report = JobReport { function: job.function.clone(), index, ..JobReport::default() };
    match run_job(scope, budget, job).await {
        Ok((result, reservation)) => {
            JobReport { success: true, result: Some(result), _reservation: Some(reservation), ..report }
        }
        Err(error) => JobReport { error: Some(error.to_string()), retry_after_ms: error.retry_after_ms, ..report },
    }
}

async fn run_job(scope: &Scope, budget: &Arc<ByteBudget>, job: Job) -> Result<(JobResult, Reservation)> {
    if budget.is_full() {
        return Err(create_size_error("the job did not run"));
    }
    let call = scope.prepare_call(job).await?;
    let result = JobResult::from_call(call.into_raw().await)?;
    let reservation = budget.try_reserve(measure_json(&result));
    Ok((result, reservation.ok_or_else(|| create_size_error("the job ran, but its result was discarded"))?))
}

fn create_size_error(outcome: &str) -> Error {
    let message = format!("{outcome}: the batch's results are at their limit of {}", format_size(MAX_RESULTS_SIZE));
    Error::new(ErrorCode::LimitExceeded, message)
}
