//! A client's TCP stream, with a write timeout and accounting of the bytes that it has not read.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, Interval, interval_at};

use super::{IO_TIMEOUT, STALL_TIMEOUT};
use crate::serve::budget::{ByteBudget, Reservation};

/// The number of bytes read from a connection since the count was last reset.
#[derive(Clone, Default)]
pub(super) struct ReadCounter(Arc<AtomicUsize>);

impl ReadCounter {
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn reset(&self) {
        self.0.store(0, Relaxed);
    }
}

pub(super) struct ClientStream {
    stream: TcpStream,
    unsent: Arc<ByteBudget>,
    blocked_write: Option<BlockedWrite>,
    pub read_counter: ReadCounter,
    /// Kept here because an upgraded connection outlives the task that accepted it.
    _permit: Option<OwnedSemaphorePermit>,
}

struct BlockedWrite {
    deadline: Instant,
    checks: Interval,
    _reservation: Reservation,
}

impl ClientStream {
    pub fn new(stream: TcpStream, unsent: Arc<ByteBudget>, permit: Option<OwnedSemaphorePermit>) -> Self {
        // Small writes, such as streamed chunks, must not wait for the peer's acknowledgement.
        let _ = stream.set_nodelay(true);
        Self { stream, unsent, blocked_write: None, read_counter: ReadCounter::default(), _permit: permit }
    }

    /// Counts the `size` bytes of a blocked write as unsent. Fails after [`IO_TIMEOUT`], or after
    /// [`STALL_TIMEOUT`] if the server's total of unsent bytes is at its limit.
    fn poll_blocked_write(&mut self, context: &mut Context<'_>, size: usize) -> Poll<io::Result<usize>> {
        let blocked = self.blocked_write.get_or_insert_with(|| BlockedWrite {
            deadline: Instant::now() + IO_TIMEOUT,
            checks: interval_at(Instant::now() + STALL_TIMEOUT, STALL_TIMEOUT),
            _reservation: self.unsent.reserve(size),
        });
        while blocked.checks.poll_tick(context).is_ready() {
            if self.unsent.is_full() || Instant::now() >= blocked.deadline {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
        }
        Poll::Pending
    }
}

impl AsyncRead for ClientStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let initial_length = buffer.filled().len();
        let poll = Pin::new(&mut self.stream).poll_read(context, buffer);
        self.read_counter.0.fetch_add(buffer.filled().len() - initial_length, Relaxed);
        poll
    }
}

impl AsyncWrite for ClientStream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        if poll.is_pending() {
            return self.poll_blocked_write(context, slices.iter().map(|slice| slice.len()).sum());
        }
        self.blocked_write = None;
        poll
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
