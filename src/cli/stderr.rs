//! Writes to stderr from a thread of its own, so that a reader that stalls blocks nothing else.

use std::collections::VecDeque;
use std::io::{ErrorKind, Write};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// The queue length in bytes at which plugins' output is dropped.
const MAX_OUTPUT_BYTES: usize = 8 << 20;
/// The same for the command's own messages, which plugins' output therefore cannot displace.
const MAX_MESSAGE_BYTES: usize = MAX_OUTPUT_BYTES + (1 << 20);
/// Small enough that a slow reader shows progress.
const CHUNK_BYTES: usize = 16 << 10;
/// How long a flush waits without any progress.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);
const WOULD_BLOCK_DELAY: Duration = Duration::from_millis(5);

static QUEUE: Mutex<Queue> = Mutex::new(Queue::new());
static HAS_DATA: Condvar = Condvar::new();
static HAS_PROGRESS: Condvar = Condvar::new();

struct Queue {
    /// Bytes stay here until they are written.
    bytes: VecDeque<u8>,
    dropped_count: u64,
    has_writer: bool,
    /// Whether a flush timed out, with no progress since.
    is_stalled: bool,
}

impl Queue {
    const fn new() -> Self {
        Self { bytes: VecDeque::new(), dropped_count: 0, has_writer: false, is_stalled: false }
    }

    fn push(&mut self, text: &str, limit: usize) {
        if self.bytes.len() >= limit {
            self.dropped_count += 1;
        } else {
            self.report_dropped();
            self.bytes.extend(text.as_bytes());
        }
    }

    fn report_dropped(&mut self) {
        let count = std::mem::take(&mut self.dropped_count);
        if count > 0 {
            self.bytes.extend(format!("warning: {count} messages were dropped because stderr was not read\n").bytes());
        }
    }

    /// The next bytes to write: whole lines if possible, since other processes may share the stream.
    fn peek_chunk(&self) -> Vec<u8> {
        let mut chunk: Vec<u8> = self.bytes.iter().take(CHUNK_BYTES).copied().collect();
        chunk.truncate(memchr::memrchr(b'\n', &chunk).map_or(chunk.len(), |index| index + 1));
        chunk
    }

    fn consume(&mut self, byte_count: usize) {
        self.bytes.drain(..byte_count);
        self.is_stalled = false;
        if self.bytes.is_empty() {
            self.bytes.shrink_to(CHUNK_BYTES);
            self.report_dropped();
        }
    }
}

/// Queues a plugin's logs or progress.
pub(super) fn write_output(text: &str) {
    enqueue(text, MAX_OUTPUT_BYTES);
}

/// Queues a note, an error or a prompt.
pub(super) fn write_message(text: &str) {
    enqueue(text, MAX_MESSAGE_BYTES);
}

fn enqueue(text: &str, limit: usize) {
    let mut queue = QUEUE.lock();
    queue.push(text, limit);
    if !queue.has_writer {
        queue.has_writer = std::thread::Builder::new().name("stderr".to_owned()).spawn(run_writer).is_ok();
    }
    HAS_DATA.notify_one();
}

/// Waits until the queue is written, unless the reader has stalled.
pub(super) fn flush() {
    let (mut queue, start) = (QUEUE.lock(), Instant::now());
    if !queue.has_writer {
        // No thread could be started, as under a process limit.
        let _ = std::io::stderr().write_all(&Vec::from(std::mem::take(&mut queue.bytes)));
    }
    while !queue.bytes.is_empty() && !queue.is_stalled && start.elapsed() < FLUSH_TIMEOUT {
        queue.is_stalled = HAS_PROGRESS.wait_for(&mut queue, STALL_TIMEOUT).timed_out();
    }
}

fn run_writer() {
    loop {
        let mut queue = QUEUE.lock();
        while queue.bytes.is_empty() {
            HAS_DATA.wait(&mut queue);
        }
        let chunk = queue.peek_chunk();
        drop(queue);
        match std::io::stderr().write(&chunk) {
            // The parent process may have made the descriptor non-blocking.
            Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                std::thread::sleep(WOULD_BLOCK_DELAY);
            }
            result => {
                // After any other error the reader is gone, and the chunk is discarded.
                QUEUE.lock().consume(result.ok().filter(|written| *written > 0).unwrap_or(chunk.len()));
                HAS_PROGRESS.notify_all();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(queue: &mut Queue) -> String {
        let mut written = Vec::new();
        while !queue.bytes.is_empty() {
            let chunk = queue.peek_chunk();
            queue.consume(chunk.len());
            written.extend(chunk);
        }
        String::from_utf8(written).unwrap()
    }

    #[test]
    fn dropped_messages_are_counted_where_they_would_have_been() {
        let mut queue = Queue::new();
        for (text, limit) in [("first\n", 4), ("a\n", 4), ("b\n", 4), ("error\n", 100), ("c\n", 4)] {
            queue.push(text, limit);
        }
        let format_warning = |count| format!("warning: {count} messages were dropped because stderr was not read\n");
        assert_eq!(drain(&mut queue), format!("first\n{}error\n{}", format_warning(2), format_warning(1)));
    }

    #[test]
    fn a_line_longer_than_a_chunk_is_written_whole() {
        let (mut queue, text) = (Queue::new(), "é".repeat(CHUNK_BYTES) + "\nprompt? ");
        queue.push(&text, 1);
        assert_eq!(drain(&mut queue), text);
    }
}
