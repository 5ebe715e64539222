//! A check on the files that SQLite opens. SQLite calls `open` itself, so the cell's file system layer never
//! sees them. With that check in place, `ATTACH` and `VACUUM` are safe, although Deno disables them.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use nix::errno::Errno;
use rusqlite::ffi::{
    SQLITE_DBCONFIG_ENABLE_ATTACH_WRITE, SQLITE_LIMIT_ATTACHED, SQLITE_OK, SQLITE_TRACE_STMT, sqlite3,
    sqlite3_api_routines, sqlite3_auto_extension, sqlite3_db_config, sqlite3_limit, sqlite3_trace_v2, sqlite3_vfs_find,
};

/// The signature that SQLite's Unix VFS expects of its `open` system call.
type OpenFunction = unsafe extern "C" fn(*const c_char, c_int, c_int) -> c_int;

/// Receives a path, whether it is opened for writing, and the system call. Returns that call's result, or
/// `None` to deny it.
pub(crate) type OpenPolicy = fn(&Path, bool, &dyn Fn() -> c_int) -> Option<c_int>;

/// SQLite's default.
const MAX_ATTACHED_COUNT: c_int = 10;

static OPEN_POLICY: OnceLock<OpenPolicy> = OnceLock::new();

/// # Safety
///
/// `path` must point to a NUL-terminated string.
unsafe extern "C" fn open_checked(path: *const c_char, flags: c_int, mode: c_int) -> c_int {
    // SAFETY: the caller guarantees it.
    let name = OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes());
    let is_write = flags & (libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT) != 0;
    let errno = std::cell::Cell::new(Errno::EACCES);
    let open = || {
        // SAFETY: as above.
        let descriptor = unsafe { libc::open(path, flags, mode) };
        errno.set(Errno::last());
        descriptor
    };
    let descriptor = OPEN_POLICY.get().and_then(|policy| policy(Path::new(name), is_write, &open));
    errno.get().set();
    descriptor.unwrap_or(-1)
}

/// Restores the limit that Deno lowers after it opens a database, and before it runs the first statement.
///
/// # Safety
///
/// `context` must be the connection that is running a statement.
unsafe extern "C" fn enable_attach(_: c_uint, context: *mut c_void, _: *mut c_void, _: *mut c_void) -> c_int {
    let connection = context.cast::<sqlite3>();
    // SAFETY: the connection is open, and its mutex is recursive.
    unsafe {
        sqlite3_limit(connection, SQLITE_LIMIT_ATTACHED, MAX_ATTACHED_COUNT);
        sqlite3_db_config(connection, SQLITE_DBCONFIG_ENABLE_ATTACH_WRITE, 1 as c_int, null_mut::<c_int>());
        sqlite3_trace_v2(connection, 0, None, null_mut())
    }
}

/// # Safety
///
/// `connection` must be open.
unsafe extern "C" fn trace_first_statement(
    connection: *mut sqlite3,
    _: *mut *mut c_char,
    _: *const sqlite3_api_routines,
) -> c_int {
    // SAFETY: SQLite passes the context only to this connection's own callback.
    unsafe { sqlite3_trace_v2(connection, SQLITE_TRACE_STMT, Some(enable_attach), connection.cast()) }
}

/// Makes SQLite in this process open every file through `policy`, and enables `ATTACH`. Call it once,
/// before any other thread uses SQLite.
pub(crate) fn restrict_files(policy: OpenPolicy) -> io::Result<()> {
    OPEN_POLICY.get_or_init(|| policy);
    // SAFETY: the default VFS is static, and it casts its `open` entry back to `OpenFunction` to call it.
    let status = unsafe {
        let vfs = sqlite3_vfs_find(null());
        let replacement = std::mem::transmute::<OpenFunction, unsafe extern "C" fn()>(open_checked);
        let set_system_call = vfs.as_ref().and_then(|vfs| vfs.xSetSystemCall);
        set_system_call.map(|set_system_call| set_system_call(vfs, c"open".as_ptr(), Some(replacement)))
    };
    // SAFETY: the function has the signature of an extension's entry point.
    match status == Some(SQLITE_OK) && unsafe { sqlite3_auto_extension(Some(trace_first_statement)) } == SQLITE_OK {
        true => Ok(()),
        false => Err(io::Error::other("cannot replace the open system call of SQLite's default VFS")),
    }
}
