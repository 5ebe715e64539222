//! The real file system, behind a check of where each path really leads.
//!
//! Deno checks a path as it was written, and Landlock does not cover `stat` or `chmod`, so
//! without this a link could lead those out of the grants.

mod check;
mod known_directories;
mod links;
mod read_only_file;

use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use deno_runtime::deno_fs::{FileSystem, FsDirEntry, FsFileType, FsReadDirRc, OpenOptions, RealFs};
use deno_runtime::deno_io::fs::{File, FsResult, FsStat, FsStatFs};
use deno_runtime::deno_permissions::{CheckedPath, CheckedPathBuf};

pub(super) use self::check::{NULL_DEVICE, RANDOM_DEVICE, check_watch, get_last_denial, open_for_sqlite};
use self::check::{
    Usage, check_hard_link, check_open, check_path, check_recursive_copy, check_remove, check_rename,
    opens_for_writing, remember_denial,
};
pub(super) use self::known_directories::stat_known_directory;
use self::links::{check_symlink, lock_exclusive, lock_shared};
use self::read_only_file::ReadOnlyFile;
use super::protected::resolve_write_target;

#[derive(Debug)]
pub(super) struct GuardedFs;

/// Wraps a newly opened `file` unless its `options` have passed the check for writing.
fn guard_file(file: Rc<dyn File>, path: &Path, options: &OpenOptions) -> Rc<dyn File> {
    if opens_for_writing(options) { file } else { Rc::new(ReadOnlyFile { inner: file, path: path.to_owned() }) }
}

/// Opens `path`, which has passed its checks. Unlike Deno, it creates the missing target of a link.
fn open_file(path: &CheckedPath, options: OpenOptions) -> FsResult<Rc<dyn File>> {
    let follows_links = options.custom_flags.is_none_or(|flags| flags & libc::O_NOFOLLOW == 0);
    match RealFs.open_sync(path, options) {
        Err(error) if error.kind() == ErrorKind::NotFound && options.create && follows_links && path.is_symlink() => {
            RealFs.open_sync(&CheckedPath::unsafe_new(resolve_write_target(path).into()), options)
        }
        result => result,
    }
}

/// Runs `operation` on the blocking pool, so that a lock is never held across an `await`.
async fn run_blocking<T: Send + 'static>(operation: impl FnOnce() -> FsResult<T> + Send + 'static) -> FsResult<T> {
    tokio::task::spawn_blocking(operation).await?.inspect_err(remember_denial)
}

/// Whether opening `path` waits for another process or thread, and so must not hold the lock.
fn is_fifo(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.file_type().is_fifo())
}

/// Writes the whole `impl`, with each listed operation in its two forms: checked, then passed on.
macro_rules! guarded {
    ({ $($manual:tt)* } $($sync:ident $async:ident($($path:ident: $usage:ident),+ $(; $($arg:ident: $type:ty),+)?) -> $output:ty;)*) => {
        #[async_trait::async_trait(?Send)]
        impl FileSystem for GuardedFs {
            $($manual)*
            $(
                fn $sync(&self, $($path: &CheckedPath),+ $($(, $arg: $type)+)?) -> FsResult<$output> {
                    let _lock = lock_shared();
                    $(check_path($path, Usage::$usage)?;)+
                    RealFs.$sync($($path),+ $($(, $arg)+)?)
                }

                async fn $async(&self, $($path: CheckedPathBuf),+ $($(, $arg: $type)+)?) -> FsResult<$output> {
                    run_blocking(move || GuardedFs.$sync($(&$path.as_checked_path()),+ $($(, $arg)+)?)).await
                }
            )*
        }
    };
}

guarded! {
    {
        fn cwd(&self) -> FsResult<PathBuf> {
            RealFs.cwd()
        }

        fn tmp_dir(&self) -> FsResult<PathBuf> {
            RealFs.tmp_dir()
        }

        fn umask(&self, mask: Option<u32>) -> FsResult<u32> {
            RealFs.umask(mask)
        }

        fn chdir(&self, path: &CheckedPath) -> FsResult<()> {
            check_path(path, Usage::Read).and_then(|()| RealFs.chdir(path))
        }

        fn open_sync(&self, path: &CheckedPath, options: OpenOptions) -> FsResult<Rc<dyn File>> {
            // Landlock checks a read where the file is opened.
            let _lock = (opens_for_writing(&options) && !is_fifo(path)).then(lock_shared);
            check_open(path, &options)?;
            Ok(guard_file(open_file(path, options)?, path, &options))
        }

        async fn open_async<'a>(&'a self, path: CheckedPathBuf, options: OpenOptions) -> FsResult<Rc<dyn File>> {
            if opens_for_writing(&options) && !is_fifo(&path) {
                return self.open_sync(&path.as_checked_path(), options);
            }
            check_open(&path.as_checked_path(), &options)?;
            Ok(guard_file(RealFs.open_async(path.clone(), options).await?, &path, &options))
        }

        async fn read_file_async<'a>(&'a self, path: CheckedPathBuf, options: OpenOptions) -> FsResult<std::borrow::Cow<'static, [u8]>> {
            if opens_for_writing(&options) {
                return self.open_async(path, options).await?.read_all_async().await;
            }
            check_open(&path.as_checked_path(), &options)?;
            RealFs.read_file_async(path, options).await
        }

        async fn write_file_async<'a>(&'a self, path: CheckedPathBuf, options: OpenOptions, data: Box<[u8]>) -> FsResult<()> {
            run_blocking(move || GuardedFs.write_file_sync(&path.as_checked_path(), options, &data)).await
        }

        fn read_dir_sync(&self, path: &CheckedPath) -> FsResult<Vec<FsDirEntry>> {
            check_path(path, Usage::Read).and_then(|()| RealFs.read_dir_sync(path))
        }

        async fn read_dir_async(&self, path: CheckedPathBuf) -> FsResult<FsReadDirRc> {
            check_path(&path.as_checked_path(), Usage::Read)?;
            RealFs.read_dir_async(path).await
        }

        fn remove_sync(&self, path: &CheckedPath, recursive: bool) -> FsResult<()> {
            let _lock = lock_shared();
            check_remove(path, recursive).and_then(|()| RealFs.remove_sync(path, recursive))
        }

        async fn remove_async(&self, path: CheckedPathBuf, recursive: bool) -> FsResult<()> {
            run_blocking(move || GuardedFs.remove_sync(&path.as_checked_path(), recursive)).await
        }

        fn rename_sync(&self, from: &CheckedPath, to: &CheckedPath) -> FsResult<()> {
            let _lock = lock_exclusive();
            check_rename(from, to).and_then(|()| RealFs.rename_sync(from, to))
        }

        async fn rename_async(&self, from: CheckedPathBuf, to: CheckedPathBuf) -> FsResult<()> {
            run_blocking(move || GuardedFs.rename_sync(&from.as_checked_path(), &to.as_checked_path())).await
        }

        fn cp_sync(&self, from: &CheckedPath, to: &CheckedPath) -> FsResult<()> {
            let _lock = lock_exclusive();
            check_recursive_copy(from, to).and_then(|()| RealFs.cp_sync(from, to))
        }

        async fn cp_async(&self, from: CheckedPathBuf, to: CheckedPathBuf) -> FsResult<()> {
            run_blocking(move || GuardedFs.cp_sync(&from.as_checked_path(), &to.as_checked_path())).await
        }

        fn link_sync(&self, from: &CheckedPath, to: &CheckedPath) -> FsResult<()> {
            let _lock = lock_exclusive();
            check_hard_link(from, to).and_then(|()| RealFs.link_sync(from, to))
        }

        async fn link_async(&self, from: CheckedPathBuf, to: CheckedPathBuf) -> FsResult<()> {
            run_blocking(move || GuardedFs.link_sync(&from.as_checked_path(), &to.as_checked_path())).await
        }

        fn symlink_sync(&self, target: &CheckedPath, link: &CheckedPath, kind: Option<FsFileType>) -> FsResult<()> {
            let _lock = lock_exclusive();
            check_symlink(target, link).and_then(|()| RealFs.symlink_sync(target, link, kind))
        }

        async fn symlink_async(&self, target: CheckedPathBuf, link: CheckedPathBuf, kind: Option<FsFileType>) -> FsResult<()> {
            run_blocking(move || GuardedFs.symlink_sync(&target.as_checked_path(), &link.as_checked_path(), kind)).await
        }

        fn exists_sync(&self, path: &CheckedPath) -> bool {
            let _lock = lock_shared();
            check_path(path, Usage::Read).is_ok() && RealFs.exists_sync(path)
        }

        async fn exists_async(&self, path: CheckedPathBuf) -> FsResult<bool> {
            Ok(self.exists_sync(&path.as_checked_path()))
        }
    }
    stat_sync stat_async(path: Read) -> FsStat;
    lstat_sync lstat_async(path: ReadLink) -> FsStat;
    statfs_sync statfs_async(path: Read; bigint: bool) -> FsStatFs;
    realpath_sync realpath_async(path: Read) -> PathBuf;
    read_link_sync read_link_async(path: ReadLink) -> PathBuf;
    mkdir_sync mkdir_async(path: Write; recursive: bool, mode: Option<u32>) -> ();
    chmod_sync chmod_async(path: Write; mode: u32) -> ();
    lchmod_sync lchmod_async(path: WriteLink; mode: u32) -> ();
    chown_sync chown_async(path: Write; uid: Option<u32>, gid: Option<u32>) -> ();
    lchown_sync lchown_async(path: WriteLink; uid: Option<u32>, gid: Option<u32>) -> ();
    utime_sync utime_async(path: Write; atime: i64, atime_nanos: u32, mtime: i64, mtime_nanos: u32) -> ();
    lutime_sync lutime_async(path: WriteLink; atime: i64, atime_nanos: u32, mtime: i64, mtime_nanos: u32) -> ();
    truncate_sync truncate_async(path: Write; length: u64) -> ();
    rmdir_sync rmdir_async(path: WriteLink) -> ();
    copy_file_sync copy_file_async(from: Read, to: Write) -> ();
}
