//! System calls that have no safe wrapper.

use std::ffi::CString;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use bytes::BytesMut;
use nix::errno::Errno;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use nix::unistd::{ForkResult, Pid};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::protocol::Exit;

/// Registers `descriptor` with the current runtime's reactor.
pub(crate) fn register_descriptor(
    descriptor: BorrowedFd<'_>,
    interest: Interest,
) -> io::Result<AsyncFd<BorrowedFd<'_>>> {
    // SAFETY: the borrow keeps the descriptor open for as long as the registration lives.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, interest) }?)
}

/// As [`register_descriptor`], for reading and writing a descriptor that the registration owns.
pub(crate) fn register_owned_descriptor(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the descriptor is closed only after the registration has ended.
    Ok(unsafe { AsyncFd::register(descriptor) }?)
}

/// Forks this process, which must have one thread. Gives the child's id to the parent.
pub(crate) fn fork() -> nix::Result<Option<Pid>> {
    // SAFETY: the template checks that it has one thread, and a new cell has started no other, so
    // no lock is held in the child.
    Ok(match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}

/// `kill(2)` with any signal number, real-time ones included.
pub(crate) fn send_signal(pid: i32, signal: i32) -> nix::Result<()> {
    // SAFETY: it has no preconditions.
    Errno::result(unsafe { libc::kill(pid, signal) }).map(drop)
}

/// Ends this process at once: no destructor, and no teardown of V8.
pub(crate) fn exit(code: i32) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Ends this process by the default action of signal `number`, so that its parent sees that signal.
pub(super) fn exit_by_signal(number: i32) -> ! {
    // SAFETY: the default action runs none of our code.
    unsafe {
        libc::signal(number, libc::SIG_DFL);
        libc::raise(number);
    }
    let _ = SigSet::empty().thread_set_mask();
    exit(128 + number)
}

/// A child that has ended, and how. It is left to be reaped.
pub(crate) fn find_zombie() -> Option<(Pid, Exit)> {
    // SAFETY: the call fills `info`, or leaves it zeroed when no child has ended.
    let (pid, code, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &raw mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
        (info.si_pid(), info.si_code, info.si_status())
    };
    let exit = match (code, status) {
        (libc::CLD_EXITED, super::fatal::OUT_OF_MEMORY) => Exit::OutOfMemory,
        (libc::CLD_EXITED, code) => Exit::Code(code),
        (_, number) => Exit::Signal(number),
    };
    (pid != 0).then_some((Pid::from_raw(pid), exit))
}

/// Closes every descriptor above the standard streams. No value that owns one may be used or dropped afterwards.
pub(crate) fn close_inherited() {
    // SAFETY: the template calls it before it opens anything, and a reaper exits without returning.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}

/// Replaces the environment of this process, which must have one thread.
pub(crate) fn set_environment(variables: &[(String, String)]) {
    unsafe extern "C" {
        fn tzset();
    }
    for (name, value) in variables {
        set_variable(name, Some(value));
    }
    if variables.iter().any(|(name, _)| name == "TZ") {
        // SAFETY: no other thread reads the time zone.
        unsafe { tzset() };
    }
}

/// Sets or removes a variable, exactly as a plugin's own `Deno.env.set` does.
pub(crate) fn set_variable(name: &str, value: Option<&str>) {
    let is_valid = |text: &str| CString::new(text).is_ok();
    // SAFETY: Rust's own readers take the same lock. Only a name lookup on another thread does
    // not, and a fault there would end this cell alone.
    match value {
        _ if name.is_empty() || name.contains('=') || !is_valid(name) => {}
        Some(value) if is_valid(value) => unsafe { std::env::set_var(name, value) },
        _ => unsafe { std::env::remove_var(name) },
    }
}

/// Calls `mask` with the index and the bytes of each of this process's arguments, the program's name
/// first, and stores the changed bytes where other processes read them, in `/proc/<pid>/cmdline`.
///
/// [`std::env::args`] reads the same memory, so take the arguments first.
pub(crate) fn overwrite_arguments(mask: impl Fn(usize, &mut [u8])) {
    // Without `/proc`, no other process can read them either.
    let Some((start, end)) = find_argument_range() else { return };
    let (pointer, length_without_terminator) = (std::ptr::with_exposed_provenance_mut::<u8>(start), end - start - 1);
    // SAFETY: the kernel put the arguments in this writable range of the stack, and no reference points into it.
    let arguments = unsafe { std::slice::from_raw_parts_mut(pointer, length_without_terminator) };
    for (index, argument) in arguments.split_mut(|byte| *byte == 0).enumerate() {
        mask(index, argument);
    }
}

/// `arg_start` and `arg_end`, fields 48 and 49 of `/proc/self/stat`.
fn find_argument_range() -> Option<(usize, usize)> {
    let stat = String::from_utf8_lossy(&std::fs::read("/proc/self/stat").ok()?).into_owned();
    // Field 3 follows the name, which is in parentheses and may contain anything.
    let fields = stat.rsplit_once(')')?.1.split_whitespace().skip(48 - 3);
    let mut addresses = fields.map_while(|field| field.parse::<usize>().ok());
    addresses.next().zip(addresses.next()).filter(|(start, end)| 0 < *start && start < end)
}

/// Undoes any blocking or ignoring of signals that this process inherited.
pub(crate) fn reset_signals() -> nix::Result<()> {
    for ignorable in [Signal::SIGCHLD, Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT] {
        // SAFETY: the default action runs none of our code.
        unsafe { signal(ignorable, SigHandler::SigDfl) }?;
    }
    SigSet::empty().thread_set_mask()
}

/// Drops all of this thread's capabilities but two that ordinary work needs, and that Landlock still bounds:
/// using files that others own, and listening on low ports.
pub(super) fn drop_capabilities() -> io::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    const KEPT: u32 = 1 << 1 | 1 << 10; // CAP_DAC_OVERRIDE, CAP_NET_BIND_SERVICE
    let mut header = [VERSION_3, 0];
    // The effective, permitted and inheritable sets, for the low and the high 32 capabilities.
    let mut sets = [[0_u32; 3]; 2];
    // SAFETY: both arrays have the layout that version 3 of these calls reads and writes.
    unsafe {
        Errno::result(libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()))?;
        sets = [[sets[0][0] & KEPT, sets[0][1] & KEPT, 0], [0; 3]];
        Errno::result(libc::syscall(libc::SYS_capset, header.as_mut_ptr(), sets.as_ptr()))?;
    }
    Ok(())
}

/// Whether the program exports Node-API to the addons that it loads, which takes a linker option.
pub(crate) fn exports_node_api() -> bool {
    // SAFETY: the name is terminated, and the result is only compared.
    !unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"napi_create_function".as_ptr()) }.is_null()
}

/// The highest version of Landlock that the kernel has, or 0.
pub(super) fn get_landlock_version() -> i32 {
    const GET_VERSION: u32 = 1;
    // SAFETY: with this flag the call reads no memory.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, GET_VERSION) }.max(0) as i32
}

/// The kernel's release, as `uname -r` prints it.
pub(crate) fn get_kernel_release() -> String {
    // SAFETY: all zeros is a valid `utsname`, and `uname` keeps each of its fields NUL-terminated.
    unsafe {
        let mut names: libc::utsname = std::mem::zeroed();
        libc::uname(&raw mut names);
        std::ffi::CStr::from_ptr(names.release.as_ptr()).to_string_lossy().into_owned()
    }
}

/// The version of the glibc that is loaded, such as `2.41`.
pub(crate) fn get_libc_version() -> String {
    // SAFETY: it returns a static NUL-terminated string.
    unsafe { std::ffi::CStr::from_ptr(libc::gnu_get_libc_version()) }.to_string_lossy().into_owned()
}

/// A number from the kernel's generator, which no fork can repeat.
pub(crate) fn random() -> u32 {
    let mut bytes = [0; 4];
    // SAFETY: it writes at most the length given.
    unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) };
    u32::from_ne_bytes(bytes)
}

/// How many cores this process may run on. It reads no file, so a cell can ask too.
pub(crate) fn usable_cores() -> usize {
    // SAFETY: an empty set is all zeroes, and the call writes at most the size given.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&set), &raw mut set);
        libc::CPU_COUNT(&set) as usize
    }
}

/// Appends what has arrived on a socket, without waiting and without first clearing the spare capacity.
pub(crate) fn receive_into(socket: BorrowedFd, buffer: &mut BytesMut) -> io::Result<usize> {
    let spare = buffer.spare_capacity_mut();
    // SAFETY: the kernel writes at most `spare.len()` bytes, and says how many it has initialised.
    unsafe {
        let count = libc::recv(socket.as_raw_fd(), spare.as_mut_ptr().cast(), spare.len(), libc::MSG_DONTWAIT);
        let count = Errno::result(count)? as usize;
        buffer.set_len(buffer.len() + count);
        Ok(count)
    }
}

/// Receives one datagram, and the descriptors that came with it.
pub(crate) fn receive_with_descriptors(socket: BorrowedFd, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let (mut space, mut slices) = (nix::cmsg_space!([RawFd; 3]), [IoSliceMut::new(buffer)]);
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut slices, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let descriptors = message.cmsgs()?.flat_map(|control| match control {
        ControlMessageOwned::ScmRights(descriptors) => descriptors,
        _ => Vec::new(),
    });
    // SAFETY: the kernel has just made these descriptors for this process, and nothing else owns them.
    Ok((message.bytes, descriptors.map(|raw| unsafe { OwnedFd::from_raw_fd(raw) }).collect()))
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::os::unix::ffi::OsStringExt;

    #[test]
    fn overwrite_arguments_visits_each_argument_by_index() {
        let visited = RefCell::new(Vec::new());
        super::overwrite_arguments(|index, bytes| visited.borrow_mut().push((index, bytes.to_vec())));
        let expected: Vec<_> = std::env::args_os().map(OsStringExt::into_vec).enumerate().collect();
        assert_eq!(visited.into_inner(), expected);
    }
}
