//! A file that was opened only for reading. The kernel allows `fchmod`, `fchown` and `futimens` on any
//! descriptor, so these need the same check as a write to the file's path.

use std::borrow::Cow;
use std::io::SeekFrom;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::rc::Rc;

use deno_core::{BufMutView, BufView, ResourceHandleFd, WriteOutcome};
use deno_runtime::deno_io::fs::{File, FsResult, FsStat};
use deno_runtime::deno_permissions::CheckedPath;

use super::check::{Usage, check_path};
use super::links::lock_shared;

pub(super) struct ReadOnlyFile {
    pub inner: Rc<dyn File>,
    /// The absolute path that it was opened by.
    pub path: PathBuf,
}

impl ReadOnlyFile {
    fn check_write(&self) -> FsResult<()> {
        let _lock = lock_shared();
        check_path(&CheckedPath::unsafe_new(Cow::Borrowed(&self.path)), Usage::Write)?;
        // A link on the path may lead to another file by now.
        let (opened, current) = (Rc::clone(&self.inner).stat_sync()?, self.path.metadata()?);
        match (opened.dev, opened.ino) == (current.dev(), Some(current.ino())) {
            true => Ok(()),
            false => Err(std::io::Error::from_raw_os_error(libc::EACCES).into()),
        }
    }
}

/// Implements `File` by delegation to `inner`. Each `checked` operation calls `check_write` first.
macro_rules! delegate_file {
    (
        checked { $($checked_sync:ident $checked_async:ident($($checked_arg:ident: $checked_type:ty),*);)* }
        blocking { $($sync:ident($($sync_arg:ident: $sync_type:ty),*) -> $sync_output:ty;)* }
        asynchronous { $($async:ident($($async_arg:ident: $async_type:ty),*) -> $async_output:ty;)* }
    ) => {
        #[async_trait::async_trait(?Send)]
        impl File for ReadOnlyFile {
            fn maybe_path(&self) -> Option<&Path> {
                self.inner.maybe_path()
            }

            fn try_clone_inner(self: Rc<Self>) -> FsResult<Rc<dyn File>> {
                Ok(Rc::new(Self { inner: Rc::clone(&self.inner).try_clone_inner()?, path: self.path.clone() }))
            }

            $(
                fn $checked_sync(self: Rc<Self>, $($checked_arg: $checked_type),*) -> FsResult<()> {
                    self.check_write()?;
                    Rc::clone(&self.inner).$checked_sync($($checked_arg),*)
                }

                async fn $checked_async(self: Rc<Self>, $($checked_arg: $checked_type),*) -> FsResult<()> {
                    self.check_write()?;
                    Rc::clone(&self.inner).$checked_async($($checked_arg),*).await
                }
            )*
            $(
                fn $sync(self: Rc<Self>, $($sync_arg: $sync_type),*) -> $sync_output {
                    Rc::clone(&self.inner).$sync($($sync_arg),*)
                }
            )*
            $(
                async fn $async(self: Rc<Self>, $($async_arg: $async_type),*) -> $async_output {
                    Rc::clone(&self.inner).$async($($async_arg),*).await
                }
            )*
        }
    };
}

delegate_file! {
    checked {
        chmod_sync chmod_async(mode: u32);
        chown_sync chown_async(uid: Option<u32>, gid: Option<u32>);
        utime_sync utime_async(atime: i64, atime_nanos: u32, mtime: i64, mtime_nanos: u32);
    }
    blocking {
        read_sync(buffer: &mut [u8]) -> FsResult<usize>;
        read_at_sync(buffer: &mut [u8], position: u64) -> FsResult<usize>;
        read_all_sync() -> FsResult<Cow<'static, [u8]>>;
        write_sync(buffer: &[u8]) -> FsResult<usize>;
        write_at_sync(buffer: &[u8], position: u64) -> FsResult<usize>;
        write_all_sync(buffer: &[u8]) -> FsResult<()>;
        seek_sync(position: SeekFrom) -> FsResult<u64>;
        datasync_sync() -> FsResult<()>;
        sync_sync() -> FsResult<()>;
        stat_sync() -> FsResult<FsStat>;
        lock_sync(exclusive: bool) -> FsResult<()>;
        try_lock_sync(exclusive: bool) -> FsResult<bool>;
        unlock_sync() -> FsResult<()>;
        truncate_sync(length: u64) -> FsResult<()>;
        as_stdio() -> FsResult<Stdio>;
        backing_fd() -> Option<ResourceHandleFd>;
    }
    asynchronous {
        read_byob(buffer: BufMutView) -> FsResult<(usize, BufMutView)>;
        read_at_async(buffer: BufMutView, position: u64) -> FsResult<(usize, BufMutView)>;
        read_all_async() -> FsResult<Cow<'static, [u8]>>;
        write(buffer: BufView) -> FsResult<WriteOutcome>;
        write_all(buffer: BufView) -> FsResult<()>;
        seek_async(position: SeekFrom) -> FsResult<u64>;
        datasync_async() -> FsResult<()>;
        sync_async() -> FsResult<()>;
        stat_async() -> FsResult<FsStat>;
        lock_async(exclusive: bool) -> FsResult<()>;
        try_lock_async(exclusive: bool) -> FsResult<bool>;
        unlock_async() -> FsResult<()>;
        truncate_async(length: u64) -> FsResult<()>;
    }
}
