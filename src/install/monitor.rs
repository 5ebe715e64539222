//! Detects that settings, or a decision about any plugin, changed on disk.
//!
//! Two paths show every change: `config.json`, and `data/plugins`, whose mtime `Record::update` sets.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tokio::net::unix::pipe;
use tokio::time::{sleep, timeout};

use crate::store::Store;

/// Covers a store that does not exist yet, a symlinked `config.json`, and file systems or limits that rule out inotify.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Larger than any one event, as a read of inotify requires.
const EVENT_BUFFER_BYTES: usize = 4096;

/// A file's inode, size and mtime, if it exists.
type FileStamp = Option<(u64, u64, i64, i64)>;

/// An inotify instance whose events only serve as wake-ups.
struct EventSource {
    inotify: Inotify,
    /// The same descriptor, registered with tokio. Unlike `AsyncFd`, this needs no unsafe code.
    events: pipe::Receiver,
}

impl EventSource {
    fn open() -> io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
        let events = pipe::Receiver::from_owned_fd_unchecked(inotify.as_fd().try_clone_to_owned()?)?;
        Ok(Self { inotify, events })
    }

    /// Waits for an event, and discards all that are queued.
    async fn wait(&self) -> io::Result<()> {
        self.events.readable().await?;
        let mut buffer = [0; EVENT_BUFFER_BYTES];
        loop {
            match self.events.try_read(&mut buffer) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                result => result?,
            };
        }
    }
}

pub(super) struct StoreMonitor {
    store: Store,
    source: Option<EventSource>,
    stamps: [FileStamp; 2],
}

impl StoreMonitor {
    /// Requires a tokio runtime.
    pub fn new(store: &Store) -> Self {
        let monitor = Self { store: store.clone(), source: EventSource::open().ok(), stamps: read_stamps(store) };
        monitor.add_watches();
        monitor
    }

    /// Whether anything changed since the last call, or since the monitor was created.
    pub fn take_change(&mut self) -> bool {
        let stamps = read_stamps(&self.store);
        let has_changed = std::mem::replace(&mut self.stamps, stamps) != stamps;
        if has_changed {
            // The directories may be new.
            self.add_watches();
        }
        has_changed
    }

    /// Waits for an inotify event, or for [`POLL_INTERVAL`]. It is cancel safe.
    pub async fn wait(&self) {
        let Some(source) = &self.source else { return sleep(POLL_INTERVAL).await };
        if let Ok(Err(_)) = timeout(POLL_INTERVAL, source.wait()).await {
            sleep(POLL_INTERVAL).await;
        }
    }

    fn add_watches(&self) {
        let Some(EventSource { inotify, .. }) = &self.source else { return };
        let entries = AddWatchFlags::IN_MOVE | AddWatchFlags::IN_DELETE | AddWatchFlags::IN_CREATE;
        // The kernel reports a change of the mtime alone as `IN_MODIFY`.
        let times = AddWatchFlags::IN_ATTRIB | AddWatchFlags::IN_MODIFY;
        let _ = inotify.add_watch(self.store.root(), entries | AddWatchFlags::IN_CLOSE_WRITE);
        let _ = inotify.add_watch(&self.store.plugins(), entries | times);
    }
}

fn read_stamps(store: &Store) -> [FileStamp; 2] {
    let read = |path: &Path| path.metadata().ok().map(|file| (file.ino(), file.len(), file.mtime(), file.mtime_nsec()));
    [read(&store.config_file()), read(&store.plugins())]
}
