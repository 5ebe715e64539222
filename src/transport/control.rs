//! What the host and the template say to each other: one datagram a message.

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use nix::sys::socket::{ControlMessage, MsgFlags, recv, sendmsg};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::confine::raw;
use crate::protocol::Exit;

/// The host's own number for a cell.
pub(crate) type CellId = u64;

#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Order {
    /// Comes with the cell's channel, and the pipe for its output.
    Fork { id: CellId, threaded: bool },
    /// Ends a cell and all that it started.
    Kill { id: CellId },
    /// Does once what each later cell would otherwise do for itself.
    WarmUp { confined: bool },
    /// Evaluates one of the program's own modules, so that later cells start with it.
    Preload { module: String },
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Report {
    Started { id: CellId, pid: i32 },
    Ended { id: CellId, exit: Exit },
}

pub(crate) fn send(socket: BorrowedFd, message: &impl Serialize, descriptors: &[OwnedFd]) -> io::Result<()> {
    let raw: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
    let rights = [ControlMessage::ScmRights(&raw)];
    let bytes = serde_json::to_vec(message)?;
    let control = if raw.is_empty() { &[][..] } else { &rights };
    sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(&bytes)], control, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

/// The next message and its descriptors. The end of the stream is an error.
pub(crate) fn receive<T: DeserializeOwned>(socket: BorrowedFd) -> io::Result<(T, Vec<OwnedFd>)> {
    let mut buffer = [0; 512];
    match raw::receive_with_descriptors(socket, &mut buffer)? {
        (0, _) => Err(io::ErrorKind::UnexpectedEof.into()),
        (length, descriptors) => Ok((serde_json::from_slice(&buffer[..length])?, descriptors)),
    }
}

/// As [`receive`], but fails with `WouldBlock` if no message is there.
pub(crate) fn try_receive<T: DeserializeOwned>(socket: BorrowedFd) -> io::Result<(T, Vec<OwnedFd>)> {
    recv(socket.as_raw_fd(), &mut [0], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT)?;
    receive(socket)
}
