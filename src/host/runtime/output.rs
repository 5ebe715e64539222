//! Turns what a cell and its subprocesses print into log records, line by line.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::host::telemetry::PluginLogger;
use crate::protocol::log::Level;

/// A longer line is cut into records of this size.
const MAX_LINE: usize = 1 << 20;
/// A pipe buffers this much, so one read of it takes all that a dead cell left.
const PIPE_SIZE: usize = 1 << 16;
/// How many of the latest lines are kept, and how many bytes of each.
const TAIL_LINE_COUNT: usize = 40;
const TAIL_LINE_SIZE: usize = 500;

pub(super) struct OutputReader<'a> {
    pipe: AsyncFd<OwnedFd>,
    logger: &'a PluginLogger,
    partial: Vec<u8>,
    /// The latest line that tells of a fatal error.
    fatal: String,
    /// The latest lines, masked.
    tail: VecDeque<String>,
}

impl<'a> OutputReader<'a> {
    pub fn new(pipe: AsyncFd<OwnedFd>, logger: &'a PluginLogger) -> Self {
        Self { pipe, logger, partial: Vec::new(), fatal: String::new(), tail: VecDeque::new() }
    }

    /// Never returns: the channel says when the cell has gone.
    pub async fn forward(&mut self) {
        while let Ok(bytes) = self.pipe.async_io(Interest::READABLE, read).await {
            self.append(&bytes);
        }
        std::future::pending().await
    }

    pub fn drain(&mut self) {
        self.append(&read(self.pipe.get_ref()).unwrap_or_default());
        if !self.partial.is_empty() {
            self.end_line();
        }
    }

    pub fn get_fatal_line(&self) -> &str {
        &self.fatal
    }

    pub fn take_tail(&mut self) -> String {
        Vec::from(std::mem::take(&mut self.tail)).join("\n")
    }

    fn append(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.partial.extend_from_slice(piece.strip_suffix(b"\n").unwrap_or(piece));
            if piece.ends_with(b"\n") || self.partial.len() >= MAX_LINE {
                self.end_line();
            }
        }
    }

    fn end_line(&mut self) {
        let mut line = String::from_utf8_lossy(&std::mem::take(&mut self.partial)).into_owned();
        if line.starts_with("# Fatal") || line.starts_with("memory allocation of") {
            self.fatal.clone_from(&line);
        }
        if self.logger.admit_record(line.len()) {
            // A secret that is cut in two would no longer be found.
            self.logger.masker.mask_text(&mut line);
            if self.tail.len() == TAIL_LINE_COUNT {
                self.tail.pop_front();
            }
            self.tail.push_back(line[..line.floor_char_boundary(TAIL_LINE_SIZE)].to_owned());
            self.logger.write(Level::Output, line, None);
        }
    }
}

fn read(pipe: &OwnedFd) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; PIPE_SIZE];
    match nix::unistd::read(pipe, &mut bytes)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        count => {
            bytes.truncate(count);
            Ok(bytes)
        }
    }
}
