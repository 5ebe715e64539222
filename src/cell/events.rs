//! A cell's event loop: the host's messages, Deno's loop and V8's own tasks, on one thread.

use std::future::poll_fn;
use std::io;
use std::os::fd::AsFd;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::task::Poll;
use std::time::Duration;

use crate::confine::raw;
use tokio::io::Interest;
use tokio::runtime::Runtime;
use tokio::time::Instant;

use super::isolate::Isolate;
use super::{Cell, debugger};
use crate::protocol::spec::Spec;
use crate::protocol::{DEBUGGER_METHOD, MAIN_METHOD};
use crate::transport::body;
use crate::transport::frame::{Decoder, Frame, Kind};
use crate::transport::spin::Spin;
use crate::transport::stream::Transport;

/// Nothing wakes the loop for V8's own tasks, so while a call is pending it looks this often.
const PUMP_INTERVAL: Duration = Duration::from_millis(10);
/// After this long without a message, a cell that has grown gives its memory back.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a busy cell compares its live memory with its limit.
const MEMORY_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// How many messages in a row may go before timers and sockets get their turn.
const MAX_BATCH_SIZE: usize = 64;

pub(super) fn runtime() -> io::Result<Runtime> {
    // A thread's stack counts against the memory limit.
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(8)
        .thread_stack_size(1 << 20)
        .build()
}

/// What has come from the host, which is trusted.
pub(super) struct Inbox {
    decoder: Decoder,
    /// Present once a debugger's thread has taken over the socket.
    relayed: Option<mpsc::Receiver<Frame>>,
}

impl Default for Inbox {
    fn default() -> Self {
        Self { decoder: Decoder::new(u32::MAX as usize), relayed: None }
    }
}

impl Inbox {
    /// Takes in all that has arrived.
    pub fn fill(&mut self, line: &Transport) -> io::Result<()> {
        while self.relayed.is_none() && line.receive(&mut self.decoder)? {}
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.decoder.is_empty()
    }

    /// The next frame that is here, or is here after `look`.
    fn next(&mut self, look: impl FnOnce(&mut Decoder)) -> Option<Frame> {
        if let Some(relayed) = &self.relayed {
            return relayed.try_recv().ok();
        }
        self.decoder.next().ok()?.or_else(|| {
            look(&mut self.decoder);
            self.decoder.next().ok()?
        })
    }

    pub fn wait_for_spec(&mut self, line: &Transport) -> io::Result<Spec> {
        Ok(serde_json::from_slice(&self.wait(line)?.json)?)
    }

    pub fn wait(&mut self, line: &Transport) -> io::Result<Frame> {
        loop {
            line.close_buffer(&mut self.decoder);
            if let Some(frame) = self.next(|_| {}) {
                return Ok(frame);
            }
            line.wait(None);
            self.fill(line)?;
        }
    }
}

/// Serves the host until it closes the channel.
pub(super) fn run(
    runtime: &Runtime,
    isolate: &'static mut Isolate,
    cell: &'static Cell,
    mut inbox: Inbox,
) -> io::Result<()> {
    // Waking the runtime's main future takes two system calls, and waking a task takes none.
    let serve_all = async move {
        while serve(isolate, cell, &mut inbox).await? == Interruption::MainRequested {
            isolate.start_main_module(&cell.spec.entry).await?;
        }
        io::Result::Ok(())
    };
    runtime.block_on(async { deno_core::unsync::spawn(serve_all).await? })
}

#[derive(Eq, PartialEq)]
enum Interruption {
    Closed,
    MainRequested,
}

async fn serve(isolate: &mut Isolate, cell: &'static Cell, inbox: &mut Inbox) -> io::Result<Interruption> {
    let link = &cell.link;
    let readiness = raw::register_descriptor(link.line.as_fd(), Interest::READABLE)?;
    let (spin, mut timer) = (Spin::default(), pin!(tokio::time::sleep(IDLE_TIMEOUT)));
    let (mut request_count, mut last_busy, mut is_trimmed) = (0_u32, Instant::now(), false);
    let mut last_memory_check = last_busy;
    // Adds the time since `start` to the cell's busy time, and returns the current time.
    let record_busy_time = |start: Instant| {
        let now = Instant::now();
        link.line.add_busy_time(now - start);
        now
    };

    poll_fn(|cx| {
        // Cleared before reading, so that whatever comes after the last read wakes this again.
        while let Poll::Ready(mut ready) = readiness.poll_read_ready(cx)? {
            let is_closed = ready.ready().is_read_closed();
            ready.clear_ready();
            if is_closed || inbox.fill(&link.line).is_err() {
                return Poll::Ready(Ok(Interruption::Closed));
            }
        }
        // The latest clock reading, which is also the start of the next busy interval.
        let mut now = Instant::now();
        let mut next = inbox.next(|decoder| link.line.close_buffer(decoder)).inspect(|_| spin.learn(now - last_busy));
        if next.is_none() {
            isolate.turn(cx);
            now = record_busy_time(now);
            // A program's work arrives on its own descriptors, and not as messages.
            if cell.spec.is_main && (is_trimmed || !timer.is_elapsed()) {
                (last_busy, is_trimmed) = (now, false);
            }
        }
        let mut batch_size = 0;
        while let Some(frame) = next {
            if frame.method == DEBUGGER_METHOD {
                let taken = (frame, std::mem::take(&mut *inbox));
                inbox.relayed = Some(debugger::relay(cell, isolate.inspector(), taken, cx.waker().clone())?);
            } else if frame.kind == Kind::Notice && frame.method == MAIN_METHOD {
                return Poll::Ready(Ok(Interruption::MainRequested));
            } else if frame.kind == Kind::Notice && frame.method == "grants" {
                isolate.narrow_grants(cell, body::decode(&frame)?)?;
            } else if frame.kind == Kind::Notice && frame.method == "withheld" {
                cell.withheld.store(std::sync::Arc::new(body::decode(&frame)?));
            } else if let Some(frame) = link.claim(frame) {
                if frame.kind == Kind::Request {
                    request_count = request_count.wrapping_add(1);
                    link.line.set_last_request_id(frame.id);
                }
                isolate.deliver(&frame);
            }
            batch_size += 1;
            // Messages that came together share a turn.
            next = (batch_size < MAX_BATCH_SIZE).then(|| inbox.next(|_| {})).flatten();
            if next.is_some() {
                continue;
            }
            isolate.turn(cx);
            now = record_busy_time(now);
            (last_busy, is_trimmed) = (now, false);
            if batch_size == MAX_BATCH_SIZE {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            // A call that is still running has work for this thread's other tasks.
            let is_free = request_count == link.answered.load(Ordering::Relaxed);
            let mut poll_buffer = || inbox.next(|decoder| link.line.poll_buffer(decoder));
            next = poll_buffer().or_else(|| is_free.then(|| spin.poll(poll_buffer)).flatten());
            next = next.or_else(|| inbox.next(|decoder| link.line.close_buffer(decoder)));
            // Polling is not busy time.
            now = Instant::now();
        }

        if now - last_memory_check > MEMORY_CHECK_INTERVAL {
            isolate.enforce_memory_limit(cell.spec.limits.memory);
            last_memory_check = now;
        }
        cell.report_builtins();
        let is_serving = request_count != link.answered.load(Ordering::Relaxed);
        if is_serving && (timer.is_elapsed() || timer.deadline() > now + PUMP_INTERVAL) {
            timer.as_mut().reset(now + PUMP_INTERVAL);
        } else if !is_trimmed && timer.is_elapsed() {
            is_trimmed = now - last_busy >= IDLE_TIMEOUT;
            if is_trimmed { isolate.trim_memory() } else { timer.as_mut().reset(last_busy + IDLE_TIMEOUT) }
        }
        if (is_serving || !is_trimmed) && timer.as_mut().poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    })
    .await
}
