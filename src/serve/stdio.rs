//! Standard input and output without tokio's detour through a thread pool, where they allow it.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;

pub(crate) type Input = Box<dyn AsyncRead + Send + Unpin>;
pub(crate) type Output = Box<dyn AsyncWrite + Send + Unpin>;

/// Pipes, and the socket pairs that Node gives a child, are polled. Files and terminals are not.
pub(crate) fn open() -> (Input, Output) {
    let input = register_descriptor(io::stdin().as_fd(), |fd, is_socket| -> io::Result<Input> {
        Ok(if is_socket { Box::new(wrap_socket(fd)?) } else { Box::new(pipe::Receiver::from_owned_fd(fd)?) })
    });
    let output = register_descriptor(io::stdout().as_fd(), |fd, is_socket| -> io::Result<Output> {
        Ok(if is_socket { Box::new(wrap_socket(fd)?) } else { Box::new(pipe::Sender::from_owned_fd(fd)?) })
    });
    (input.unwrap_or_else(|| Box::new(tokio::io::stdin())), output.unwrap_or_else(|| Box::new(tokio::io::stdout())))
}

fn register_descriptor<T>(fd: BorrowedFd<'_>, wrap: impl FnOnce(OwnedFd, bool) -> io::Result<T>) -> Option<T> {
    let (file, metadata) = duplicate_with_metadata(fd)?;
    // After `2>&1` the logs' blocking writes would become non-blocking too, and fail.
    let identity = |metadata: &Metadata| (metadata.dev(), metadata.ino());
    if duplicate_with_metadata(io::stderr().as_fd()).is_some_and(|(_, logs)| identity(&logs) == identity(&metadata)) {
        return None;
    }
    wrap(file.into(), metadata.file_type().is_socket()).ok()
}

fn duplicate_with_metadata(fd: BorrowedFd<'_>) -> Option<(File, Metadata)> {
    let file = File::from(fd.try_clone_to_owned().ok()?);
    file.metadata().ok().map(|metadata| (file, metadata))
}

fn wrap_socket(fd: OwnedFd) -> io::Result<UnixStream> {
    let socket = std::os::unix::net::UnixStream::from(fd);
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}
