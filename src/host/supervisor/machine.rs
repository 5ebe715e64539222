//! The states of a plugin, and the task that moves it between them.
//!
//! ```text
//! Idle ──request──> Backoff ──> Starting ──> Ready ──reload──> Draining ──> Ready
//!  ^                               │           │
//!  └──────────── failed ───────────┴── ended, faulty or unused  any state ──> Stopped
//! ```
//!
//! A process that must be replaced while callers still use it is *retired*: it finishes their
//! requests in the background, and the plugin moves on without it.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::worker::{OwnedRuntime, Worker, WorkerLease, create_overdue_error};
use super::{FinalStep, Launcher, SharedState};
use crate::error::{Error, ErrorCode, Result};

/// The wait before the third start in a row with no request answered. It doubles from there.
const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// How long an old process gets to finish, before a new one starts beside it.
const OVERLAP_DELAY: Duration = Duration::from_millis(300);
/// How much longer it gets if the new one could not start beside it. New requests wait meanwhile.
const RETRY_DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
const MIN_IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// How many requests may wait for a process.
const MAX_WAITERS: usize = 1 << 16;

type Reply<T> = oneshot::Sender<Result<T>>;

pub(super) enum Command {
    Acquire(Reply<WorkerLease>),
    Replace(Replacement),
    Stop(StopRequest),
}

/// A new version, evaluated and not yet activated.
pub(super) struct Replacement {
    pub launcher: Arc<dyn Launcher>,
    pub runtime: OwnedRuntime,
    /// False once it has failed to start beside the old version.
    pub may_overlap: bool,
    pub reply: Reply<()>,
}

pub(super) struct StopRequest {
    pub drain: bool,
    pub final_step: Option<FinalStep>,
    pub reply: Reply<()>,
}

/// An activated process.
struct Active {
    worker: Arc<Worker>,
    runtime: OwnedRuntime,
}

impl Active {
    fn new(runtime: OwnedRuntime) -> Self {
        Self { worker: Arc::new(Worker::new(Arc::clone(&runtime.0))), runtime }
    }
}

enum State {
    /// No process, and no request for one.
    Idle,
    /// Processes keep ending, so the next start waits.
    Backoff(Duration),
    Starting,
    Ready(Active),
    /// New requests wait while the old version, if it runs, gives way to the new.
    Draining(Option<Active>, Replacement),
    Stopped(Option<Active>),
}

/// The commands that have been received and not yet served.
struct Mailbox {
    receiver: mpsc::UnboundedReceiver<Command>,
    waiters: VecDeque<Reply<WorkerLease>>,
    replacements: VecDeque<Replacement>,
    stop: Option<StopRequest>,
}

impl Mailbox {
    async fn receive(&mut self) {
        match self.receiver.recv().await {
            Some(Command::Acquire(waiter)) => self.add_waiter(waiter),
            Some(Command::Replace(replacement)) => self.replacements.push_back(replacement),
            Some(Command::Stop(request)) => drop(self.stop.get_or_insert(request)),
            // The supervisor has been dropped, which aborts this task.
            None => std::future::pending().await,
        }
    }

    fn add_waiter(&mut self, waiter: Reply<WorkerLease>) {
        while self.waiters.pop_front_if(|waiter| waiter.is_closed()).is_some() {}
        if self.waiters.len() < MAX_WAITERS {
            return self.waiters.push_back(waiter);
        }
        let message = format!("{MAX_WAITERS} requests are waiting for the plugin to start, which is the limit");
        let _ = waiter.send(Err(Error::new(ErrorCode::Unavailable, message).with_retry_after(Duration::from_secs(1))));
    }

    /// Receives commands while `work` runs. Gives it up, with `None`, if the plugin is to stop.
    async fn run_unless_stopped<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        while self.stop.is_none() {
            tokio::select! {
                biased;
                result = &mut work => return Some(result),
                () = self.receive() => {}
            }
        }
        None
    }
}

pub(super) struct Machine {
    shared: Arc<SharedState>,
    launcher: Arc<dyn Launcher>,
    mailbox: Mailbox,
    retired: JoinSet<()>,
    /// Starts since a process last answered a request.
    failed_start_count: u32,
    /// Whether the next start replaces a process that ended.
    is_restart: bool,
}

impl Machine {
    pub fn new(
        shared: Arc<SharedState>,
        launcher: Arc<dyn Launcher>,
        receiver: mpsc::UnboundedReceiver<Command>,
    ) -> Self {
        let mailbox = Mailbox { receiver, waiters: VecDeque::new(), replacements: VecDeque::new(), stop: None };
        Self { shared, launcher, mailbox, retired: JoinSet::new(), failed_start_count: 0, is_restart: false }
    }

    /// Publishes `runtime` before it returns, so that the first call need not wait for the task.
    pub fn run(mut self, runtime: Option<OwnedRuntime>) -> impl Future<Output = ()> {
        let active = runtime.map(Active::new);
        self.shared.ready.store(active.as_ref().map(|active| Arc::clone(&active.worker)));
        let mut state = active.map_or(State::Idle, State::Ready);
        async move {
            loop {
                while self.retired.try_join_next().is_some() {}
                state = match state {
                    State::Idle => self.wait_while_idle().await,
                    State::Backoff(delay) => self.back_off(delay).await,
                    State::Starting => Box::pin(self.start()).await,
                    State::Ready(active) => self.serve(active).await,
                    State::Draining(old, replacement) => Box::pin(self.replace(old, replacement)).await,
                    State::Stopped(active) => return Box::pin(self.stop(active)).await,
                };
            }
        }
    }

    async fn wait_while_idle(&mut self) -> State {
        loop {
            self.mailbox.waiters.retain(|waiter| !waiter.is_closed());
            if self.mailbox.stop.is_some() {
                return State::Stopped(None);
            }
            if let Some(replacement) = self.mailbox.replacements.pop_front() {
                return State::Draining(None, replacement);
            }
            if !self.mailbox.waiters.is_empty() {
                let doublings = self.failed_start_count.checked_sub(2);
                return doublings.map_or(State::Starting, |count| {
                    State::Backoff(MAX_BACKOFF.min(FIRST_BACKOFF * (1 << count.min(8))))
                });
            }
            self.mailbox.receive().await;
        }
    }

    async fn back_off(&mut self, delay: Duration) -> State {
        self.mailbox.run_unless_stopped(sleep(delay)).await.map_or(State::Idle, |()| State::Starting)
    }

    async fn start(&mut self) -> State {
        self.failed_start_count = self.failed_start_count.saturating_add(1);
        self.shared.restart_count.fetch_add(std::mem::take(&mut self.is_restart).into(), Relaxed);
        let (launcher, retired) = (&*self.launcher, &mut self.retired);
        let launch = async || activate(OwnedRuntime::new(launcher.spawn().await?)).await;
        let start = async {
            let overlaps = timeout(OVERLAP_DELAY, wait_for_all(retired)).await.is_err();
            match launch().await {
                // A retired process may still have what the plugin needs alone, such as a port.
                Err(_) if overlaps => wait_for_all(retired).await,
                result => return result,
            }
            launch().await
        };
        match self.mailbox.run_unless_stopped(start).await {
            Some(Ok(active)) => self.enter_ready(active),
            Some(Err(error)) => {
                self.mailbox.waiters.drain(..).for_each(|waiter| drop(waiter.send(Err(error.clone()))));
                State::Idle
            }
            None => State::Idle,
        }
    }

    fn enter_ready(&mut self, active: Active) -> State {
        self.launcher.publish();
        active.worker.set_closed(false);
        self.shared.ready.store(Some(Arc::clone(&active.worker)));
        State::Ready(active)
    }

    async fn serve(&mut self, active: Active) -> State {
        let worker = Arc::clone(&active.worker);
        let mut exit = worker.runtime.wait();
        while worker.runtime.is_alive() && !worker.is_faulty() {
            if self.mailbox.stop.is_some() {
                return State::Stopped(Some(active));
            }
            while worker.is_available()
                && let Some(waiter) = self.mailbox.waiters.pop_front()
            {
                let _ = waiter.send(Ok(Arc::clone(&worker).lease()));
            }
            if let Some(replacement) = self.mailbox.replacements.pop_front() {
                return State::Draining(Some(active), replacement);
            }
            let idle_deadline = worker.runtime.get_idle_deadline();
            if idle_deadline.is_some_and(|deadline| deadline <= Instant::now()) && worker.get_lease_count() == 0 {
                self.failed_start_count = 0;
                self.retire(active);
                return State::Idle;
            }
            let idle = async {
                match idle_deadline {
                    Some(deadline) => sleep_until(deadline.max(Instant::now() + MIN_IDLE_CHECK_INTERVAL)).await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                _ = &mut exit => break,
                () = idle => {}
                () = worker.changed.notified() => {}
                () = self.mailbox.receive() => {}
            }
        }
        if worker.reply_count.load(Relaxed) > 0 {
            self.failed_start_count = 0;
        }
        self.is_restart = true;
        self.retire(active);
        State::Idle
    }

    /// Lets a process finish its requests in the background. Only a healthy one then runs its clean-up.
    fn retire(&mut self, Active { worker, runtime }: Active) {
        self.shared.ready.store(None);
        let name = Arc::clone(&self.shared.name);
        self.retired.spawn(async move {
            worker.drain().await;
            match (worker.is_faulty(), worker.runtime.is_alive()) {
                (true, _) => worker.runtime.stop(create_overdue_error(&name)),
                (false, true) => worker.runtime.deactivate().await,
                // Stopping it would hide why it ended.
                (false, false) => drop(worker.runtime.wait().await),
            }
            runtime.finish().await;
        });
    }

    /// The old version cleans up before the new one starts, so that the new one sees all its state.
    /// If its calls take long, the new one starts beside it instead.
    async fn replace(&mut self, old: Option<Active>, replacement: Replacement) -> State {
        let Replacement { launcher, runtime, may_overlap, reply } = replacement;
        let limit = if may_overlap { OVERLAP_DELAY } else { RETRY_DRAIN_TIMEOUT };
        let drain = async {
            match &old {
                Some(old) => timeout(limit, old.worker.drain()).await.is_ok(),
                None => timeout(limit, wait_for_all(&mut self.retired)).await.is_ok(),
            }
        };
        let Some(is_drained) = self.mailbox.run_unless_stopped(drain).await else { return State::Stopped(old) };
        let mut old = old;
        if let Some(faulty) = old.take_if(|old| old.worker.is_faulty() || !old.runtime.0.is_alive()) {
            self.retire(faulty);
        }
        // A stop waits for this clean-up, as it would for its own.
        if let Some(old) = old.as_ref().filter(|_| is_drained) {
            old.runtime.0.deactivate().await;
        }
        let Some(activated) = self.mailbox.run_unless_stopped(activate(runtime)).await else {
            return State::Stopped(old.filter(|_| !is_drained));
        };
        let error = match activated {
            Ok(new) => {
                old.filter(|_| !is_drained).into_iter().for_each(|old| self.retire(old));
                (self.launcher, self.failed_start_count, self.is_restart) = (launcher, 0, false);
                let state = self.enter_ready(new);
                let _ = reply.send(Ok(()));
                return state;
            }
            // The old version may still have what the plugin needs alone, such as a port.
            Err(_) if !is_drained && may_overlap => match self.mailbox.run_unless_stopped(launcher.spawn()).await {
                Some(Ok(runtime)) => {
                    let runtime = OwnedRuntime::new(runtime);
                    return State::Draining(old, Replacement { launcher, runtime, may_overlap: false, reply });
                }
                Some(Err(error)) => error,
                None => return State::Stopped(old),
            },
            Err(error) => error,
        };
        let state = self.resume(old, is_drained).await;
        let _ = reply.send(Err(error));
        state
    }

    /// Only the old process still has the old code, so it goes on after a failed replacement.
    async fn resume(&mut self, old: Option<Active>, was_deactivated: bool) -> State {
        match old {
            Some(old)
                if !was_deactivated
                    || matches!(self.mailbox.run_unless_stopped(old.runtime.0.activate()).await, Some(Ok(()))) =>
            {
                self.enter_ready(old)
            }
            _ => {
                self.shared.ready.store(None);
                State::Idle
            }
        }
    }

    async fn stop(mut self, active: Option<Active>) {
        let Some(StopRequest { drain, final_step, reply }) = self.mailbox.stop.take() else { return };
        self.shared.ready.store(None);
        drop(self.mailbox);
        let mut result = Ok(());
        if let Some(Active { worker, runtime }) = active {
            worker.set_closed(true);
            if drain {
                worker.drain().await;
            } else {
                worker.wait_for_suspects().await;
            }
            if !worker.is_faulty() {
                worker.runtime.deactivate().await;
            }
            if let Some(step) = final_step {
                result = step(Arc::clone(&worker.runtime)).await;
            }
            runtime.finish().await;
        }
        let _ = timeout(if drain { Duration::MAX } else { OVERLAP_DELAY }, wait_for_all(&mut self.retired)).await;
        let _ = reply.send(result);
    }
}

/// A process that fails has ended when this returns, so that what it printed comes before the error.
async fn activate(runtime: OwnedRuntime) -> Result<Active> {
    match runtime.0.activate().await {
        Ok(()) => Ok(Active::new(runtime)),
        Err(error) => {
            runtime.finish().await;
            Err(error)
        }
    }
}

async fn wait_for_all(tasks: &mut JoinSet<()>) {
    while tasks.join_next().await.is_some() {}
}
