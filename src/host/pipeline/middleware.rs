//! A call's way through the policy and the hooks: gates, observers, wrappers and reviewers.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::{Approval, Execution, HookContext, Input, Outcome, Pipeline, Quoted, ToolCall};
use crate::error::{Error, ErrorCode, Result};
use crate::host::registry::PluginEntry;
use crate::host::runtime::{OnProgress, create_timeout_error};
use crate::protocol::catalog::Tool;
use crate::protocol::output::{Progress, RawOutput};

/// Bytes of progress that wait for a review. The rest is dropped.
const MAX_WITHHELD_PROGRESS: usize = 8 << 20;

/// A gate's reply.
#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(crate) enum Verdict {
    Allow { input: Option<Value> },
    Deny { reason: Option<String> },
    Ask { reason: Option<String>, input: Option<Value> },
}

#[derive(Serialize)]
struct FinishedCall<'a> {
    #[serde(flatten)]
    call: &'a ToolCall,
    outcome: &'a Outcome,
}

/// A call on its way through the wrappers.
#[derive(Clone)]
pub(super) struct MiddlewareChain {
    execution: Execution,
    call: Arc<ToolCall>,
    /// Those still to come, outermost first.
    wrappers: Vec<Arc<PluginEntry>>,
    has_tool_finished: Arc<AtomicBool>,
    /// Cancelled when the wrapper that may continue the call has returned, or its caller has left.
    abandoned: CancellationToken,
}

/// Withdraws a wrapper's right to continue a call.
struct ContinuationGuard<'a> {
    pipeline: &'a Pipeline,
    key: (Arc<str>, String),
}

impl Drop for ContinuationGuard<'_> {
    fn drop(&mut self) {
        let chain = self.pipeline.continuations.lock().remove(&self.key);
        // At the deadline the rest of the chain ends by itself, and as a timeout.
        chain
            .filter(|chain| chain.execution.deadline.instant > Instant::now())
            .inspect(|chain| chain.abandoned.cancel());
    }
}

/// Progress can show what a reviewer will redact from the result, so any with text waits for the review.
#[derive(Default)]
struct WithheldProgress {
    reports: Vec<Progress>,
    size: usize,
}

fn withhold_progress(forward: OnProgress, withheld: Arc<Mutex<WithheldProgress>>) -> OnProgress {
    Arc::new(move |progress| {
        let mut withheld = withheld.lock();
        if withheld.size == 0 && matches!(progress, Progress::Progress { message: None, .. }) {
            return forward(progress);
        }
        withheld.size += serde_json::to_string(&progress).map_or(0, |json| json.len());
        if withheld.size <= MAX_WITHHELD_PROGRESS {
            withheld.reports.push(progress);
        }
    })
}

fn create_veto(author: &str, call: &ToolCall, reason: &str) -> Error {
    Error::new(ErrorCode::Vetoed, format!("{author} refused \"{}\": {reason}", call.tool))
}

impl Execution {
    fn create_hook_context(&self) -> HookContext {
        HookContext { deadline: Some(self.deadline), timeout: None, origin: self.options.origin.clone() }
    }
}

impl Pipeline {
    pub(super) async fn call_with_hooks(
        self: &Arc<Self>,
        mut execution: Execution,
        tool: &Tool,
        mut call: ToolCall,
    ) -> Result<RawOutput> {
        let (hooks, owner) = (self.registry.get_hooks(), call.plugin.clone());
        hooks.check_guard_consent(&owner)?;
        self.check_policy(&call, &execution).await?;
        let list = |event| hooks.list_listeners(event, Some(&owner));
        let (reviewers, withheld) = (list("tool:review"), Arc::<Mutex<WithheldProgress>>::default());
        let on_progress = execution.options.on_progress.clone();
        if reviewers.iter().any(|reviewer| *reviewer.name != *owner) {
            execution.options.on_progress =
                on_progress.clone().map(|forward| withhold_progress(forward, Arc::clone(&withheld)));
        }

        let verdict = self.pass_gates(list("tool:gate"), tool, &mut call, &mut execution).await?;
        let (call, context) = (Arc::new(call), execution.create_hook_context());
        let mut outcome = Outcome::from(match verdict {
            Err(veto) => Err(veto),
            Ok(()) => {
                for observer in list("tool:before") {
                    context.notify(&observer, "tool:before", &*call).await;
                }
                let (has_tool_finished, abandoned) = Default::default();
                self.run_chain(MiddlewareChain {
                    execution,
                    call: Arc::clone(&call),
                    wrappers: list("tool:wrap"),
                    has_tool_finished,
                    abandoned,
                })
                .await
            }
        });
        if review_outcome(reviewers, &call, &mut outcome, &context).await
            && let Some(forward) = on_progress
        {
            std::mem::take(&mut withheld.lock().reports).into_iter().for_each(&*forward);
        }
        if let Some(finalizer) = list("tool:finalize").into_iter().find(|entry| *entry.name == *owner) {
            finalize_outcome(&finalizer, &call, &mut outcome, &context).await;
        }
        report_outcome(list("tool:after"), call, outcome, context).await
    }

    async fn check_policy(&self, call: &ToolCall, execution: &Execution) -> Result<()> {
        let Some(policy) = &self.policy else { return Ok(()) };
        let late = |_| {
            Error::new(
                ErrorCode::Timeout,
                format!("the host's policy did not answer in time, so \"{}\" did not run", call.tool),
            )
        };
        timeout_at(execution.deadline.instant, policy.check(call))
            .await
            .map_err(late)?
            .map_err(|reason| create_veto("the host", call, &reason))
    }

    /// The inner error is a gate's veto, which reviewers see. The outer one ends the call at once.
    async fn pass_gates(
        self: &Arc<Self>,
        gates: Vec<Arc<PluginEntry>>,
        tool: &Tool,
        call: &mut ToolCall,
        execution: &mut Execution,
    ) -> Result<Result<()>> {
        for gate in gates {
            let context = execution.create_hook_context();
            let refuse = |reason: &str| Ok(Err(create_veto(&format!("plugin \"{}\"", gate.name), call, reason)));
            let input = match context.send(&gate, "tool:gate", call).await {
                Err(error) if context.has_expired() || error.retry_after_ms.is_some() => {
                    return Err(error.context("the call did not run"));
                }
                Err(error) => return refuse(&format!("its gate failed: {error}")),
                Ok(None) => None,
                Ok(Some(Verdict::Allow { input })) => input,
                Ok(Some(Verdict::Deny { reason })) => return refuse(reason.as_deref().unwrap_or("denied")),
                Ok(Some(Verdict::Ask { reason, input })) => {
                    let (cause, asked_at) =
                        (reason.clone().unwrap_or_else(|| "it needs approval".to_owned()), Instant::now());
                    let approval = Approval {
                        plugin: gate.name.to_string(),
                        tool: call.tool.clone(),
                        reason,
                        session: call.session.clone(),
                    };
                    match self.request_approval(&approval, context.origin).await {
                        Some(true) => execution.deadline.instant += asked_at.elapsed(),
                        Some(false) => return refuse(&format!("{cause} (not approved)")),
                        None => return refuse(&format!("{cause} (there is nobody to ask)")),
                    }
                    input
                }
            };
            if let Some(input) = input.filter(|input| *input != call.input) {
                call.input = input;
                tool.validate_input(&call.input, drop)
                    .map_err(|error| error.context(format!("as \"{}\" rewrote it", gate.name)))?;
                self.check_policy(call, execution).await?;
            }
        }
        Ok(Ok(()))
    }

    /// Runs the next wrapper, or at the end the tool.
    fn run_chain(self: &Arc<Self>, mut chain: MiddlewareChain) -> BoxFuture<'_, Result<RawOutput>> {
        Box::pin(async move {
            let (call, deadline) = (Arc::clone(&chain.call), chain.execution.deadline);
            if chain.wrappers.is_empty() {
                let result = self
                    .execute(&chain.execution, &call.tool, Input::Value(Cow::Borrowed(&call.input)), Some(&call.id))
                    .await;
                chain.has_tool_finished.store(result.is_ok(), Relaxed);
                return result;
            }
            let wrapper = chain.wrappers.remove(0);
            // The call's deadline passes first, so that a slow tool is not held against the wrapper.
            let timeout = deadline.timeout.saturating_add(wrapper.get_instance().limits.hook_timeout);
            let context = HookContext { timeout: Some(timeout), ..chain.execution.create_hook_context() };
            let key = (Arc::clone(&wrapper.name), call.id.clone());
            self.continuations
                .lock()
                .insert(key.clone(), MiddlewareChain { abandoned: CancellationToken::new(), ..chain.clone() });
            let guard = ContinuationGuard { pipeline: self, key };
            let reply = context.send_with(&wrapper, "tool:wrap", &*call, Outcome::from_frame).await;
            drop(guard);
            match (reply, chain.has_tool_finished.load(Relaxed)) {
                (Ok(Some(outcome)), _) => outcome.into_result(),
                // Its new version has no wrapper, or it has been unloaded.
                (Ok(None), false) => self.run_chain(chain).await,
                (Ok(None), true) => Err(create_lost_result_error(&wrapper, "return", &"it gave no outcome")),
                (Err(error), true) if error.code == ErrorCode::Timeout => {
                    Err(create_lost_result_error(&wrapper, "return", &error))
                }
                (Err(_), false) if context.has_expired() => {
                    Err(create_timeout_error(&call.plugin, &Quoted(&call.tool), deadline.timeout))
                }
                (Err(error), _) => Err(error),
            }
        })
    }

    /// Serves a wrapper's `next`.
    pub async fn continue_call(self: &Arc<Self>, wrapper: Arc<str>, id: String) -> Result<Outcome> {
        let over = || Error::new(ErrorCode::NotFound, "that call is over, or is not this plugin's to wrap");
        let chain = self.continuations.lock().get(&(wrapper, id)).cloned().ok_or_else(over)?;
        let cancelled = || Err(Error::new(ErrorCode::Cancelled, "the call was cancelled"));
        Ok(chain.abandoned.clone().run_until_cancelled(self.run_chain(chain)).await.unwrap_or_else(cancelled).into())
    }

    /// How many calls are inside a wrapper.
    pub fn count_continuations(&self) -> usize {
        self.continuations.lock().len()
    }
}

fn create_lost_result_error(guard: &PluginEntry, verb: &str, cause: &dyn std::fmt::Display) -> Error {
    Error::new(ErrorCode::PluginError, format!("\"{}\" could not {verb} the result: {cause}", guard.name))
}

/// Lets each reviewer replace `outcome`. Says whether all left it as it was.
async fn review_outcome(
    reviewers: Vec<Arc<PluginEntry>>,
    call: &ToolCall,
    outcome: &mut Outcome,
    context: &HookContext,
) -> bool {
    let mut is_unchanged = true;
    for reviewer in reviewers {
        if context.has_expired() && outcome.has_error_code(ErrorCode::Timeout) {
            return false;
        }
        // A reviewer may be there to hide something, so its failure does not let the result through.
        let replacement = match context
            .send_with(&reviewer, "tool:review", &FinishedCall { call, outcome }, Outcome::from_frame)
            .await
        {
            Ok(None) => continue,
            Ok(Some(replacement)) => replacement,
            Err(error) if error.code == ErrorCode::Timeout => {
                Err(create_lost_result_error(&reviewer, "review", &error)).into()
            }
            Err(error) => Err(error.context(format!("\"{}\" could not review the result", reviewer.name))).into(),
        };
        outcome.apply_review(replacement);
        is_unchanged = false;
    }
    is_unchanged
}

/// Lets the tool's own plugin replace `outcome`. It can fail a successful call, but cannot undo a failure.
async fn finalize_outcome(owner: &PluginEntry, call: &ToolCall, outcome: &mut Outcome, context: &HookContext) {
    if context.has_expired() && outcome.has_error_code(ErrorCode::Timeout) {
        return;
    }
    match context.send_with(owner, "tool:finalize", &FinishedCall { call, outcome }, Outcome::from_frame).await {
        Ok(Some(replacement)) if outcome.is_ok() || !replacement.is_ok() => *outcome = replacement,
        Err(error) if outcome.is_ok() => *outcome = Err(create_lost_result_error(owner, "finalize", &error)).into(),
        _ => {}
    }
}

/// Tells the observers of `outcome`, and gives it to the caller by the deadline, even if they take longer.
async fn report_outcome(
    observers: Vec<Arc<PluginEntry>>,
    call: Arc<ToolCall>,
    outcome: Outcome,
    mut context: HookContext,
) -> Result<RawOutput> {
    if let Some(deadline) = context.deadline.take().filter(|_| !observers.is_empty()) {
        let payload =
            serde_json::value::to_raw_value(&FinishedCall { call: &call, outcome: &outcome }).expect("it is JSON");
        let notify_all = async move {
            for observer in observers {
                context.notify(&observer, "tool:after", &payload).await;
            }
        };
        let _ = timeout_at(deadline.instant, tokio::spawn(notify_all)).await;
    }
    outcome.into_result()
}
