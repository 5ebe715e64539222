//! The file system as module resolution sees it: one `lstat` for each path, and a trace of the paths
//! that a result depends on.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use twox_hash::XxHash64;

/// The kernel's limit on the links in one path lookup.
const MAX_LINK_COUNT: usize = 40;
/// How long a thread reuses its lookups, unless [`end_memo`] comes first.
const MEMO_LIFETIME: Duration = Duration::from_secs(1);
/// Upper bounds on the granularity of timestamps, with and without fractions of a second.
const FINE_GRANULARITY: Duration = Duration::from_millis(12);
const COARSE_GRANULARITY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum FileKind {
    Missing,
    Directory,
    File,
}

/// What is at a path, after following links.
#[derive(Debug)]
pub(crate) struct Status {
    /// The path without links, `.` or `..`, whether or not its last components exist.
    pub real_path: PathBuf,
    pub kind: FileKind,
    /// See [`compute_stamp`].
    pub stamp: Option<u64>,
}

/// A lookup that a resolution depends on.
#[derive(Debug)]
pub(crate) struct Dependency {
    pub path: PathBuf,
    /// Whether the file's contents were used, and not only its existence.
    pub is_read: bool,
    pub fingerprint: u64,
}

struct Memo {
    created_at: Instant,
    statuses: HashMap<OsString, Rc<Status>>,
}

thread_local! {
    static MEMO: RefCell<Option<Memo>> = const { RefCell::new(None) };
    /// `None` outside [`trace`], and after [`abandon_trace`].
    static TRACE: RefCell<Option<Vec<Dependency>>> = const { RefCell::new(None) };
}

impl Status {
    /// A hash that changes with the result of the lookup, and if `is_read`, with the file's contents.
    pub fn compute_fingerprint(&self, is_read: bool) -> Option<u64> {
        let stamp = if is_read && self.kind == FileKind::File { self.stamp? } else { 0 };
        Some(XxHash64::oneshot(stamp ^ self.kind as u64, self.real_path.as_os_str().as_encoded_bytes()))
    }
}

/// A hash that changes with every write to a file. It is `None` if the last change is so recent that
/// another could get the same timestamp. No program can set `ctime`, so restoring `mtime` hides nothing.
pub(crate) fn compute_stamp(metadata: &Metadata) -> Option<u64> {
    let changed_at = UNIX_EPOCH + Duration::new(metadata.ctime().try_into().ok()?, metadata.ctime_nsec() as u32);
    let age = SystemTime::now().duration_since(changed_at).unwrap_or_else(|in_future| in_future.duration());
    let granularity = if metadata.ctime_nsec() == 0 { COARSE_GRANULARITY } else { FINE_GRANULARITY };
    let times = [metadata.mtime(), metadata.mtime_nsec(), metadata.ctime(), metadata.ctime_nsec()].map(|n| n as u64);
    let fields = [metadata.dev(), metadata.ino(), metadata.size(), times[0], times[1], times[2], times[3]];
    (age > granularity).then(|| XxHash64::oneshot(0, fields.map(u64::to_le_bytes).as_flattened()))
}

/// Makes this thread reuse the results of its lookups, for at most [`MEMO_LIFETIME`].
pub(crate) fn begin_memo() {
    MEMO.with_borrow_mut(|memo| {
        if memo.as_ref().is_none_or(|memo| memo.created_at.elapsed() > MEMO_LIFETIME) {
            *memo = Some(Memo { created_at: Instant::now(), statuses: HashMap::new() });
        }
    });
}

/// Discards the results of this thread's lookups. Returns whether [`begin_memo`] had been called.
pub(crate) fn end_memo() -> bool {
    MEMO.take().is_some()
}

/// Looks up `path`. It checks no grant, and adds nothing to the trace.
pub(crate) fn get_status(path: &Path) -> Rc<Status> {
    let mut remaining_links = MAX_LINK_COUNT;
    match path.is_absolute() {
        true => get_memoized_status(path, &mut remaining_links),
        false => get_memoized_status(&std::env::current_dir().unwrap_or_default().join(path), &mut remaining_links),
    }
}

fn get_memoized_status(path: &Path, remaining_links: &mut usize) -> Rc<Status> {
    MEMO.with_borrow(|memo| memo.as_ref()?.statuses.get(path.as_os_str()).cloned()).unwrap_or_else(|| {
        let status = read_status(path, remaining_links);
        MEMO.with_borrow_mut(|memo| memo.as_mut()?.statuses.insert(path.into(), Rc::clone(&status)));
        status
    })
}

fn read_status(path: &Path, remaining_links: &mut usize) -> Rc<Status> {
    let create = |real_path: PathBuf, kind| Rc::new(Status { real_path, kind, stamp: None });
    let Some(parent) = path.parent().map(|parent| get_memoized_status(parent, remaining_links)) else {
        return create(path.to_owned(), FileKind::Directory);
    };
    let is_searchable = parent.kind == FileKind::Directory;
    let Some(name) = path.file_name() else {
        let above = parent.real_path.parent().unwrap_or(&parent.real_path).to_owned();
        return create(above, if is_searchable { FileKind::Directory } else { FileKind::Missing });
    };
    let real_path = parent.real_path.join(name);
    match is_searchable.then(|| real_path.symlink_metadata().ok()).flatten() {
        Some(metadata) if metadata.is_symlink() && *remaining_links > 0 => {
            *remaining_links -= 1;
            let target = real_path.read_link().ok().map(|target| parent.real_path.join(target));
            let status = target.map(|target| get_memoized_status(&target, remaining_links));
            let existing = status.filter(|status| status.kind != FileKind::Missing);
            existing.unwrap_or_else(|| create(real_path, FileKind::Missing))
        }
        Some(metadata) if metadata.is_dir() => create(real_path, FileKind::Directory),
        Some(metadata) if metadata.is_file() => {
            Rc::new(Status { real_path, kind: FileKind::File, stamp: compute_stamp(&metadata) })
        }
        _ => create(real_path, FileKind::Missing),
    }
}

/// Looks up `path` if `is_allowed`, and adds it to the trace. A denied lookup abandons the trace.
pub(super) fn observe(path: &Path, is_read: bool, is_allowed: bool) -> Option<Rc<Status>> {
    let status = is_allowed.then(|| get_status(path));
    TRACE.with_borrow_mut(|trace| {
        let Some(dependencies) = trace else { return };
        match status.as_ref().and_then(|status| status.compute_fingerprint(is_read)) {
            Some(_) if dependencies.last().is_some_and(|last| last.is_read == is_read && last.path == path) => {}
            Some(fingerprint) => dependencies.push(Dependency { path: path.to_owned(), is_read, fingerprint }),
            None => *trace = None,
        }
    });
    status
}

/// Says that the result being computed depends on more than [`observe`] has seen.
pub(super) fn abandon_trace() {
    TRACE.set(None);
}

/// Returns the result of `resolve`, and all that it depends on, if that is known.
pub(crate) fn trace<T>(resolve: impl FnOnce() -> T) -> (T, Option<Vec<Dependency>>) {
    TRACE.set(Some(Vec::new()));
    (resolve(), TRACE.take())
}
