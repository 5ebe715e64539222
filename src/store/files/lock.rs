//! Advisory locks between processes and threads. `flock` has no timeout, so every wait polls.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::open_private;
use crate::error::{Error, Result};

/// The timeout for a lock that is held during one read or write.
pub(crate) const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout for a lock that is held during a download or an installation.
const LONG_LOCK_TIMEOUT: Duration = Duration::from_secs(600);
const MIN_POLL_INTERVAL: Duration = Duration::from_micros(50);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(2);
const LONG_POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum LockMode {
    Shared,
    Exclusive,
}

/// Locks `<path>.lock` exclusively until the returned file is dropped. Blocks for at most [`LOCK_TIMEOUT`].
pub(crate) fn lock(path: &Path) -> Result<File> {
    let path = get_lock_path(path);
    let file = open_private(&path)?;
    wait_for_lock(&file, &path, LockMode::Exclusive, LOCK_TIMEOUT)?;
    Ok(file)
}

/// As [`lock`], but returns `None` at once if the lock is held.
pub(crate) fn try_lock(path: &Path) -> Result<Option<File>> {
    let path = get_lock_path(path);
    let file = open_private(&path)?;
    Ok(try_lock_file(&file, &path, LockMode::Exclusive)?.then_some(file))
}

/// As [`lock`], for a lock that is held long: the wait blocks no thread, and can be cancelled.
pub(crate) async fn lock_when_free(path: &Path) -> Result<File> {
    let start = Instant::now();
    while start.elapsed() < LONG_LOCK_TIMEOUT {
        match try_lock(path)? {
            Some(file) => return Ok(file),
            None => tokio::time::sleep(LONG_POLL_INTERVAL).await,
        }
    }
    Err(create_timeout_error(&get_lock_path(path), LONG_LOCK_TIMEOUT))
}

/// Locks `file` itself, blocking for at most `timeout`. `path` names it in errors.
pub(crate) fn wait_for_lock(file: &File, path: &Path, mode: LockMode, timeout: Duration) -> Result<()> {
    let (start, mut interval) = (Instant::now(), MIN_POLL_INTERVAL);
    while !try_lock_file(file, path, mode)? {
        if start.elapsed() >= timeout {
            return Err(create_timeout_error(path, timeout));
        }
        std::thread::sleep(interval);
        interval = MAX_POLL_INTERVAL.min(interval * 2);
    }
    Ok(())
}

fn try_lock_file(file: &File, path: &Path, mode: LockMode) -> Result<bool> {
    let result = match mode {
        LockMode::Shared => file.try_lock_shared(),
        LockMode::Exclusive => file.try_lock(),
    };
    match result {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(cause)) => Err(Error::storage(path, cause)),
    }
}

fn get_lock_path(path: &Path) -> PathBuf {
    path.with_added_extension("lock")
}

fn create_timeout_error(path: &Path, timeout: Duration) -> Error {
    Error::storage(path, format!("timed out after {timeout:?} waiting for the file's lock"))
        .with_help("another process holds it and may be suspended; `lslocks` shows which")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_timeout_names_the_file() {
        let root = tempfile::tempdir().unwrap();
        let _held = lock(&root.path().join("data")).unwrap();
        let path = root.path().join("data.lock");
        let file = File::open(&path).unwrap();
        let error = wait_for_lock(&file, &path, LockMode::Shared, Duration::from_millis(5)).unwrap_err();
        assert!(error.message.contains("data.lock: timed out after 5ms"), "{error}");
    }
}
