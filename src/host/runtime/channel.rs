//! Requests and replies over one cell's socket. All that arrives on it is untrusted.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use crate::confine::raw;
use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::sync::{Notify, oneshot};

use super::{OnProgress, PendingReply};
use crate::error::{Error, ErrorCode, Result};
use crate::limits::format_size;
use crate::transport::body::{self, Body};
use crate::transport::control;
use crate::transport::frame::{Decoder, Frame, FrameWriter, Kind};
use crate::transport::spin::Spin;
use crate::transport::stream::Transport;

/// Reading pauses while this many of the cell's requests wait to be served.
const MAX_WAITING_REQUESTS: usize = 1024;
/// A cell may leave this many of the largest messages unread, or send that much progress in one call.
const FLOOD_FACTOR: usize = 4;

/// More reads than a full socket takes.
const MAX_READS: usize = 1024;

/// Copying a request of up to this size costs less than a write of its own.
const SMALL_REQUEST: usize = 1024;
/// After this many replies in a row that callers read themselves, the pump stops watching the
/// socket, until a call has to wait or none has come for this long.
const BUSY_STREAK: u32 = 16;
const PUMP_PAUSE: Duration = Duration::from_millis(2);

type NoticeHandler = Box<dyn Fn(&Frame) -> Result<(), ChannelError> + Send + Sync>;

/// Why a cell's channel is of no more use.
#[derive(Debug)]
pub(crate) enum ChannelError {
    Closed,
    /// What the cell did wrong, to follow "it sent".
    Violation(String),
}

struct Waiter {
    reply: oneshot::Sender<Frame>,
    on_progress: Option<OnProgress>,
    progress_size: usize,
}

#[derive(Default)]
struct Outbox {
    /// What the socket has had no room for.
    frames: VecDeque<Bytes>,
    /// Requests that come after those, and have not been offered to it.
    batched: Vec<u8>,
    /// The bytes in `frames`.
    unsent_size: usize,
    /// Bytes that the cell asked for since it last caught up.
    unread_replies: usize,
}

pub(crate) struct Channel {
    transport: Transport,
    limit: usize,
    decoder: Mutex<Decoder>,
    outbox: Mutex<Outbox>,
    waiters: Mutex<Option<HashMap<u32, Waiter>>>,
    /// The cell's requests and cancellations, in order.
    requests: Mutex<VecDeque<Frame>>,
    last_id: AtomicU32,
    handle_notice: NoticeHandler,
    /// While set, the next bytes on the socket come with a descriptor, which a plain read would discard.
    expects_listener: AtomicBool,
    failure: OnceLock<ChannelError>,
    pub spin: Spin,
    /// How many replies in a row callers have read themselves.
    polled: AtomicU32,
    wake_pump: Notify,
    wake_server: Notify,
}

impl Channel {
    pub fn new(transport: Transport, limit: usize, handle_notice: NoticeHandler) -> Self {
        Self {
            transport,
            limit,
            decoder: Mutex::new(Decoder::new(limit)),
            outbox: Mutex::default(),
            waiters: Mutex::new(Some(HashMap::new())),
            requests: Mutex::default(),
            last_id: AtomicU32::new(0),
            handle_notice,
            expects_listener: AtomicBool::new(false),
            failure: OnceLock::new(),
            spin: Spin::default(),
            polled: AtomicU32::new(0),
            wake_pump: Notify::new(),
            wake_server: Notify::new(),
        }
    }

    /// Sends a request, or if it is small has it wait for [`Channel::flush_and_poll`], so that several can go
    /// in one write. The receiver fails once the channel is closed.
    pub fn enqueue(
        &self,
        method: &str,
        body: &dyn Body,
        on_progress: Option<OnProgress>,
        is_limited: bool,
    ) -> Result<PendingReply> {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
        let frame = body::encode(Kind::Request, id, method, body);
        if is_limited && frame.len() > self.limit {
            let (size, limit) = (format_size(frame.len()), format_size(self.limit));
            return Err(Error::new(
                ErrorCode::LimitExceeded,
                format!("the input is {size}, over the limit of {limit}"),
            )
            .with_help("raise it with --max-message"));
        }
        if is_limited && self.outbox.lock().unsent_size > self.get_flood_limit() {
            let message = format!("the plugin has not read the last {} of input", format_size(self.get_flood_limit()));
            let error = Error::new(ErrorCode::Unavailable, message).with_retry_after(Duration::from_secs(1));
            return Err(error.with_help("the limit is four times --max-message"));
        }
        let (reply, receiver) = oneshot::channel();
        if let Some(waiters) = self.waiters.lock().as_mut() {
            waiters.insert(id, Waiter { reply, on_progress, progress_size: 0 });
        }
        match frame.len() {
            ..SMALL_REQUEST => {
                let batched = &mut self.outbox.lock().batched;
                frame.pieces().for_each(|piece| batched.extend_from_slice(piece));
            }
            _ => self.write(frame.pieces(), false),
        }
        Ok(PendingReply { id, receiver })
    }

    /// Sends anything but a request.
    pub fn send(&self, kind: Kind, id: u32, method: &str, body: &dyn Body) {
        self.write(body::encode(kind, id, method, body).pieces(), !matches!(kind, Kind::Notice | Kind::Cancel));
    }

    /// Sends the first message, which is JSON for the cell's Rust side.
    pub fn send_spec(&self, json: &str) {
        let mut writer = FrameWriter::new(Kind::Notice, 0, "spec");
        writer.text(json);
        self.write(writer.finish(Vec::new()).pieces(), false);
    }

    fn write<'a>(&self, pieces: impl Iterator<Item = &'a [u8]>, is_reply: bool) {
        let Outbox { frames, batched, unsent_size, unread_replies } = &mut *self.outbox.lock();
        let mut write_piece = |piece: &[u8]| {
            let sent = if frames.is_empty() && !piece.is_empty() { self.transport.send(piece).unwrap_or(0) } else { 0 };
            frames.extend((sent < piece.len()).then(|| Bytes::copy_from_slice(&piece[sent..])));
            *unsent_size += piece.len() - sent;
            piece.len() - sent
        };
        write_piece(&std::mem::take(batched));
        let unsent: usize = pieces.map(write_piece).sum();
        if frames.is_empty() {
            return;
        }
        if is_reply && *unread_replies > self.get_flood_limit() {
            return self.fail(ChannelError::Violation("a flood of requests, and did not read the replies".to_owned()));
        }
        *unread_replies += if is_reply { unsent } else { 0 };
        self.wake_pump.notify_one();
    }

    fn get_flood_limit(&self) -> usize {
        self.limit.max(16 << 20).saturating_mul(FLOOD_FACTOR)
    }

    fn flush(&self) -> io::Result<()> {
        let mut outbox = self.outbox.lock();
        while let Some(frame) = outbox.frames.front_mut() {
            let sent = self.transport.send(frame)?;
            frame.advance(sent);
            outbox.frames.pop_front_if(|frame| frame.is_empty());
            outbox.unsent_size -= sent;
        }
        outbox.unread_replies = 0;
        Ok(())
    }

    pub fn fail(&self, cause: ChannelError) {
        let _ = self.failure.set(cause);
        self.wake_pump.notify_one();
    }

    fn is_backed_up(&self) -> bool {
        let requests = self.requests.lock();
        requests.len() >= MAX_WAITING_REQUESTS || requests.iter().map(Frame::size).sum::<usize>() >= self.limit
    }

    /// Keeps the socket unread until [`Channel::receive_listener`].
    pub fn expect_listener(&self) {
        self.expects_listener.store(true, Ordering::Relaxed);
    }

    /// Receives the cell's process id and its seccomp listener, which come before any frame.
    pub async fn receive_listener(&self) -> io::Result<(i32, OwnedFd)> {
        let socket = raw::register_descriptor(self.transport.as_fd(), Interest::READABLE | Interest::WRITABLE)?;
        // The cell needs the whole spec first.
        socket.async_io(Interest::WRITABLE, |_| self.flush()).await?;
        let received = socket.async_io(Interest::READABLE, |socket| control::try_receive(*socket)).await;
        self.expects_listener.store(false, Ordering::Relaxed);
        let (pid, mut descriptors) = received?;
        Ok((pid, descriptors.pop().ok_or(io::ErrorKind::InvalidData)?))
    }

    pub fn has_begun_request(&self, id: u32) -> bool {
        self.transport.has_begun_request(id)
    }

    pub fn get_busy_time(&self) -> Duration {
        self.transport.get_busy_time()
    }

    /// Dispatches what has arrived, within a bound that a cell which keeps writing cannot move.
    pub fn read_available(&self) {
        let _ = (0..MAX_READS).try_for_each(|_| self.read());
    }

    /// Reads once, and dispatches each whole frame. `WouldBlock` means there is no more.
    fn read(&self) -> io::Result<()> {
        match self.receive_frames(Transport::receive).unwrap_or(Ok(false))? {
            _ if self.failure.get().is_some() => Err(io::ErrorKind::InvalidData.into()),
            true => Ok(()),
            false => Err(io::ErrorKind::WouldBlock.into()),
        }
    }

    /// Dispatches each frame that is whole after `receive`.
    fn receive_frames<T>(&self, receive: fn(&Transport, &mut Decoder) -> T) -> Option<T> {
        if self.expects_listener.load(Ordering::Relaxed) {
            return None;
        }
        let mut decoder = self.decoder.lock();
        let result = receive(&self.transport, &mut decoder);
        while let Some(next) = decoder.next().transpose() {
            let next = next.map_err(|malformed| ChannelError::Violation(malformed.to_string()));
            if let Err(cause) = next.and_then(|frame| self.dispatch(frame)) {
                self.fail(cause);
            }
            if self.failure.get().is_some() {
                break;
            }
        }
        Some(result)
    }

    fn dispatch(&self, frame: Frame) -> Result<(), ChannelError> {
        let unsolicited = || ChannelError::Violation("a reply to no request".to_owned());
        match frame.kind {
            Kind::Notice => (self.handle_notice)(&frame)?,
            Kind::Request | Kind::Cancel => {
                self.requests.lock().push_back(frame);
                self.wake_server.notify_one();
            }
            Kind::Reply | Kind::Failure => {
                let waiter = self.waiters.lock().as_mut().and_then(|waiters| waiters.remove(&frame.id));
                let _ = waiter.ok_or_else(unsolicited)?.reply.send(frame);
            }
            Kind::Progress => {
                let mut waiters = self.waiters.lock();
                let Some(waiter) = waiters.as_mut().and_then(|waiters| waiters.get_mut(&frame.id)) else {
                    return Ok(());
                };
                waiter.progress_size += frame.size();
                if waiter.progress_size > self.limit.saturating_mul(FLOOD_FACTOR) {
                    return Err(ChannelError::Violation("a flood of progress".to_owned()));
                }
                let on_progress = waiter.on_progress.clone();
                drop(waiters);
                if let Some(on_progress) = on_progress {
                    // A plugin can pass anything for its progress, which is no violation.
                    body::decode_bounded(&frame).into_iter().for_each(&*on_progress);
                }
            }
        }
        Ok(())
    }

    /// Sends the requests that are waiting, and polls for a reply that is likely to come at once.
    /// Otherwise the pump has to deliver it.
    ///
    /// Of several callers none polls, since their threads have other work. If they are batched
    /// on one thread, the last polls for all.
    pub fn flush_and_poll(&self, pending: &mut PendingReply, is_batched: bool) -> Option<Frame> {
        let should_poll = match is_batched {
            true => self.last_id.load(Ordering::Relaxed) == pending.id,
            false => self.waiters.lock().as_ref().is_some_and(|waiters| waiters.len() <= 1),
        };
        // The cell may take this core, and answer, before the write returns.
        self.receive_frames(Transport::poll_buffer);
        self.write(std::iter::empty(), false);
        let mut poll_reply = || {
            self.receive_frames(Transport::poll_buffer);
            pending.try_take()
        };
        let polled = should_poll.then(|| self.spin.poll(&mut poll_reply)).flatten();
        self.receive_frames(Transport::close_buffer);
        let frame =
            polled.or_else(|| pending.try_take()).or_else(|| should_poll.then(|| self.block_briefly(pending))?);
        let has_changed_mode = match frame {
            Some(_) => self.polled.fetch_add(1, Ordering::Relaxed) == BUSY_STREAK,
            None => self.polled.swap(0, Ordering::Relaxed) > BUSY_STREAK,
        };
        if has_changed_mode {
            self.wake_pump.notify_one();
        }
        frame
    }

    /// Blocks briefly on the socket. Through the runtime, one thread would have to wake another.
    fn block_briefly(&self, pending: &mut PendingReply) -> Option<Frame> {
        self.spin.block_briefly(|longest| {
            self.transport.wait(Some(longest));
            let _ = self.read();
            pending.try_take()
        })
    }

    /// Moves bytes in both directions until the channel is of no more use.
    pub async fn pump(&self) -> &ChannelError {
        while self.watch().await.is_ok() && self.failure.get().is_none() {
            self.pause().await;
        }
        self.failure.get_or_init(|| ChannelError::Closed)
    }

    /// Serves the socket until it breaks, or until callers are polling it themselves.
    async fn watch(&self) -> io::Result<()> {
        let socket = raw::register_descriptor(self.transport.as_fd(), Interest::READABLE | Interest::WRITABLE)?;
        while self.failure.get().is_none() {
            let (may_read, must_write) = (!self.is_backed_up(), !self.outbox.lock().frames.is_empty());
            if !must_write && self.polled.load(Ordering::Relaxed) > BUSY_STREAK {
                break;
            }
            tokio::select! {
                read = socket.async_io(Interest::READABLE, |_| self.read()), if may_read => read?,
                // A cell that has gone is noticed by reading, after its last frames.
                flushed = socket.async_io(Interest::WRITABLE, |_| self.flush()), if must_write => {
                    flushed.unwrap_or_else(|_| *self.outbox.lock() = Outbox::default());
                }
                () = self.wake_pump.notified() => {}
            }
        }
        Ok(())
    }

    /// While the socket is watched, each reply wakes a thread that then has nothing to do.
    async fn pause(&self) {
        let mut seen = 0;
        while std::mem::replace(&mut seen, self.polled.load(Ordering::Relaxed)) < seen
            && tokio::time::timeout(PUMP_PAUSE, self.wake_pump.notified()).await.is_err()
        {}
        self.polled.store(0, Ordering::Relaxed);
    }

    /// The cell's waiting requests and cancellations, in order.
    pub fn take_requests(&self) -> VecDeque<Frame> {
        let was_backed_up = self.is_backed_up();
        let requests = std::mem::take(&mut *self.requests.lock());
        if was_backed_up || requests.len() > 1 {
            self.wake_pump.notify_one();
        }
        requests
    }

    pub fn has_requests(&self) -> bool {
        !self.requests.lock().is_empty()
    }

    pub async fn wait_for_request(&self) {
        self.wake_server.notified().await;
    }

    /// Fails every request, now and later.
    pub fn close(&self) {
        self.fail(ChannelError::Closed);
        self.waiters.lock().take();
    }
}

impl From<serde_json::Error> for ChannelError {
    fn from(error: serde_json::Error) -> Self {
        Self::Violation(format!("a malformed message ({error})"))
    }
}
