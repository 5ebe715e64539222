//! The stream of bytes between the host and one cell: a socket, and a shared page as a fast path.
//!
//! The system calls of a socket take longer than all the rest of a small call. So a reader that is
//! awake opens its *buffer* in that page, and the writer puts short messages there instead. The buffer
//! takes one only when the reader has had every byte before it, which keeps the stream in order.
//!
//! The other side can write anything to the page. That can spoil only its own stream, which the
//! [`Decoder`] does not trust.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{MsgFlags, send, setsockopt, sockopt};

use super::control;
use super::frame::Decoder;
use crate::confine::raw;
use crate::confine::shared::{SharedBuffer, SharedPage};

/// With less, a large message puts its writer to sleep many times. The kernel may cap it.
const SOCKET_BUFFER: usize = 1 << 20;

/// A buffer's state is the reader's position in the stream, this flag, and how many bytes it contains.
const OPEN: u64 = 1 << 31;

impl SharedBuffer {
    /// Adds the bytes that come at `position` in the stream, if it can.
    fn put(&self, position: u32, bytes: &[u8]) -> bool {
        let state = self.state.load(Acquire);
        let (start, length) = ((state >> 32) as u32, state as u16);
        let room = self.bytes.get(usize::from(length)..usize::from(length) + bytes.len());
        let Some(room) = room.filter(|_| state & OPEN != 0 && start.wrapping_add(length.into()) == position) else {
            return false;
        };
        room.iter().zip(bytes).for_each(|(slot, byte)| slot.store(*byte, Relaxed));
        self.state.compare_exchange(state, state + bytes.len() as u64, AcqRel, Relaxed).is_ok()
    }

    /// Closes it, and gives what it contains.
    fn take(&self) -> impl ExactSizeIterator<Item = u8> {
        let length = self.state.swap(0, AcqRel) as u16;
        self.bytes.iter().take(length.into()).map(|byte| byte.load(Relaxed))
    }
}

/// One end. Its user lets one thread write at a time, and one read.
pub(crate) struct Transport {
    socket: UnixStream,
    /// The host's, and the cell's.
    buffers: SharedPage,
    is_cell: bool,
    /// How far each direction has come, in bytes.
    sent: AtomicU32,
    received: AtomicU32,
    is_open: AtomicBool,
}

impl Transport {
    /// The host's end, and the socket from which a cell makes its own.
    pub fn pair() -> io::Result<(Self, UnixStream)> {
        Self::pair_with(Vec::new())
    }

    /// The host's end, and the socket from which a cell makes its own and receives `descriptors`.
    pub fn pair_with(mut descriptors: Vec<OwnedFd>) -> io::Result<(Self, UnixStream)> {
        let ((ours, theirs), (buffers, memory)) = (UnixStream::pair()?, SharedPage::create()?);
        descriptors.push(memory);
        control::send(ours.as_fd(), &(), &descriptors)?;
        Ok((Self::new(ours, buffers, false), theirs))
    }

    /// A cell's end.
    #[cfg(test)]
    pub fn accept(socket: UnixStream) -> io::Result<Self> {
        Self::accept_with_descriptors(socket).map(|(transport, _)| transport)
    }

    /// A cell's end, and the descriptors that the host has sent with it.
    pub fn accept_with_descriptors(socket: UnixStream) -> io::Result<(Self, Vec<OwnedFd>)> {
        let ((), mut descriptors) = control::receive(socket.as_fd())?;
        let memory = descriptors.pop().ok_or(io::ErrorKind::InvalidData)?;
        Ok((Self::new(socket, SharedPage::open(&memory)?, true), descriptors))
    }

    fn new(socket: UnixStream, buffers: SharedPage, is_cell: bool) -> Self {
        let _ = setsockopt(&socket, sockopt::SndBuf, &SOCKET_BUFFER);
        let (sent, received, is_open) = Default::default();
        Self { socket, buffers, is_cell, sent, received, is_open }
    }

    fn get_own_buffer(&self) -> &SharedBuffer {
        &self.buffers[usize::from(self.is_cell)]
    }

    /// Sends what there is room for, and gives its length. A cell waits for room, and the host never does.
    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        let (buffer, position) = (&self.buffers[usize::from(!self.is_cell)], self.sent.load(Relaxed));
        let mut count = bytes.len();
        if !buffer.put(position, bytes) {
            let flags = if self.is_cell { MsgFlags::empty() } else { MsgFlags::MSG_DONTWAIT };
            count = send(self.socket.as_raw_fd(), bytes, flags | MsgFlags::MSG_NOSIGNAL)?;
            buffer.has_socket_data.store(1, Release);
        }
        self.sent.store(position.wrapping_add(count as u32), Relaxed);
        Ok(count)
    }

    fn advance(&self, count: usize) {
        self.received.store(self.received.load(Relaxed).wrapping_add(count as u32), Relaxed);
    }

    /// Moves what has arrived into the decoder, without waiting, and says whether more may be there.
    /// The end of the stream is an error.
    pub fn receive(&self, decoder: &mut Decoder) -> io::Result<bool> {
        self.close_buffer(decoder);
        self.get_own_buffer().has_socket_data.swap(0, AcqRel);
        let buffer = decoder.room();
        let room = buffer.capacity() - buffer.len();
        match raw::receive_into(self.socket.as_fd(), buffer) {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(count) => {
                self.advance(count);
                self.get_own_buffer().has_socket_data.fetch_or((count == room).into(), Relaxed);
                Ok(count == room)
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Receives with no system call, unless the writer has used the socket, and leaves the buffer open.
    /// What goes there wakes nobody, so the caller must [`Transport::close_buffer`] before it sleeps.
    pub fn poll_buffer(&self, decoder: &mut Decoder) {
        let buffer = self.get_own_buffer();
        if buffer.has_socket_data.load(Acquire) != 0 {
            // An error is for whoever watches the socket to find.
            let _ = self.receive(decoder);
        } else if buffer.state.load(Relaxed) as u16 != 0 {
            self.close_buffer(decoder);
        }
        if !self.is_open.load(Relaxed) {
            self.is_open.store(true, Relaxed);
            buffer.state.store(u64::from(self.received.load(Relaxed)) << 32 | OPEN, Release);
        }
    }

    /// Closes the buffer, and moves what it contains into the decoder.
    pub fn close_buffer(&self, decoder: &mut Decoder) {
        if self.is_open.load(Relaxed) {
            self.is_open.store(false, Relaxed);
            let bytes = self.get_own_buffer().take();
            self.advance(bytes.len());
            decoder.room().extend(bytes);
        }
    }

    /// Adds to the time that the cell has spent running JavaScript.
    pub fn add_busy_time(&self, elapsed: Duration) {
        self.buffers[1].busy_nanos.fetch_add(elapsed.as_nanos() as u64, Relaxed);
    }

    /// What the cell has reported with [`Transport::add_busy_time`]. A false value affects only its own calls.
    pub fn get_busy_time(&self) -> Duration {
        Duration::from_nanos(self.buffers[1].busy_nanos.load(Relaxed))
    }

    /// Tells the host that the cell begins to serve the request `id`.
    pub fn set_last_request_id(&self, id: u32) {
        self.buffers[1].last_request_id.store(id, Relaxed);
    }

    /// Whether the cell has begun to serve the request `id`. Ids grow, and wrap around.
    pub fn has_begun_request(&self, id: u32) -> bool {
        self.buffers[1].last_request_id.load(Relaxed).wrapping_sub(id) < u32::MAX / 2
    }

    /// Blocks until the socket has something to read, or for as long as given.
    pub fn wait(&self, timeout: Option<Duration>) {
        let _ = ppoll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], timeout.map(Into::into), None);
    }
}

impl AsFd for Transport {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
