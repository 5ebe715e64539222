//! Starts the host for a session, and keeps it in step with the store.

use std::sync::Arc;

use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::sync::broadcast::{self, error::RecvError};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::peer::Peer;
use super::services::ClientCapabilities;
use super::{Operator, methods};
use crate::error::Result;
use crate::host::LoadResult;
use crate::host::{Event, Load};
use crate::install::follow::{Selector, StoreWatcher};
use crate::serve::Directory;
use crate::serve::loading::start_plugins;

/// Events are dropped, and counted, while the client has this many bytes of unread lines.
const MAX_EVENT_BACKLOG: usize = 16 << 20;

/// The host of a session, and the tasks that run beside it.
pub(super) struct RunningHost {
    pub directory: Directory,
    /// The result of `initialize`.
    pub initialize_result: Value,
    /// The error that fails every request, if a guard lacks the consent that it needs.
    pub guard_consent: Result<()>,
    tasks: TaskTracker,
    /// Cancelled after the host has shut down.
    stopped: CancellationToken,
}

/// Adds the operator's consent to `load`, or else a prompt that asks the client.
pub(super) fn add_consent(load: Load, operator: &dyn Operator, client: &ClientCapabilities, peer: &Arc<Peer>) -> Load {
    if operator.accepts_all() { load.accept_all() } else { load.ask(client.create_consent_prompt(peer)) }
}

impl RunningHost {
    /// Builds the host and starts the operator's plugins. It follows the store until `ending` is cancelled.
    pub async fn start(
        operator: &Arc<dyn Operator>,
        client: ClientCapabilities,
        peer: &Arc<Peer>,
        ending: &CancellationToken,
    ) -> Result<Self> {
        let host = client.add_services(operator.builder().limits(operator.limits()), peer).build().await?;
        let (tasks, stopped) = (TaskTracker::new(), CancellationToken::new());
        let events = client.events.then(|| host.events());
        let watcher = StoreWatcher::new(&host, create_selector(operator, client.clone(), peer));
        let loads = operator.first_loads(&host).await?;
        let loads: Vec<_> = loads.into_iter().map(|load| add_consent(load, &**operator, &client, peer)).collect();
        if let Some(events) = events {
            tasks.spawn(forward_events(events, Arc::clone(peer), stopped.clone()));
        }
        let watcher = watcher.with_initial_loads(loads.clone());

        let (results, mut pending) = start_plugins(&host, loads).await;
        results.iter().for_each(|result| report_failure(&**operator, result));
        let mut initialize_result = methods::summarize_loads(results);
        initialize_result["version"] = env!("CARGO_PKG_VERSION").into();

        tasks.spawn(ending.clone().run_until_cancelled_owned(follow_store(watcher, Arc::clone(operator))));
        let operator = Arc::clone(operator);
        tasks.spawn(ending.clone().run_until_cancelled_owned(async move {
            while let Some(result) = pending.next().await {
                report_failure(&*operator, &result);
            }
        }));
        let guard_consent = host.check_guard_consent();
        Ok(Self { directory: Directory::new(host), initialize_result, guard_consent, tasks, stopped })
    }

    /// Shuts the host down, and sends its remaining events.
    pub async fn shut_down(&self) -> Result<()> {
        let result = self.directory.host().shutdown().await;
        self.stopped.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.guard_consent.clone().and(result)
    }
}

fn create_selector(operator: &Arc<dyn Operator>, client: ClientCapabilities, peer: &Arc<Peer>) -> Selector {
    if !operator.serves_enabled_plugins() {
        return None;
    }
    let (operator, peer) = (Arc::clone(operator), Arc::clone(peer));
    Some(Arc::new(move |load: Load| operator.apply(load).map(|load| add_consent(load, &*operator, &client, &peer))))
}

fn report_failure(operator: &dyn Operator, (source, result): &LoadResult) {
    if let Err(error) = result {
        operator.report(source, error);
    }
}

async fn follow_store(mut watcher: StoreWatcher, operator: Arc<dyn Operator>) {
    loop {
        for change in watcher.next().await {
            operator.report_change(&change.to_string());
        }
    }
}

/// Sends the host's events until it has stopped and none is left.
async fn forward_events(mut events: broadcast::Receiver<Event>, peer: Arc<Peer>, stopped: CancellationToken) {
    let mut lost_count = 0;
    loop {
        let event = tokio::select! {
            biased;
            event = tokio::task::unconstrained(events.recv()) => event,
            () = stopped.cancelled() => return,
        };
        match event {
            Err(RecvError::Closed) => return,
            Err(RecvError::Lagged(count)) => lost_count += count,
            Ok(_) if peer.writer.queued.used() > MAX_EVENT_BACKLOG => lost_count += 1,
            Ok(event) => {
                if lost_count > 0 {
                    peer.notify("event", &json!({ "event": "lost", "count": std::mem::take(&mut lost_count) }));
                }
                peer.notify("event", &event);
            }
        }
    }
}
