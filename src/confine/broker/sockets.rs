//! Connects, binds and listens for subprocesses, at the addresses that the grants allow.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{SockType, getsockopt, sockopt};
use nix::sys::stat::{fchmod, fstat};
use parking_lot::Mutex;

use super::caller::{Caller, LIVENESS_INTERVAL_MS};
use super::names::is_resolver;
use super::paths::{CallerPath, PinnedFile};
use super::syscall::{Buffer, SocketCall};
use super::{Broker, Reply, net_policy, sys, to_errno};
use crate::grants::{Hosts, NetScope, Permission};
use crate::net::OwnerOnlyMarker;

/// How many bound sockets are remembered until they listen.
const MAX_BOUND_SOCKETS: usize = 1024;
/// The pause before another attempt on a Unix socket whose queue is full, which `poll` cannot wait for.
const RETRY_INTERVAL: Duration = Duration::from_millis(2);

/// Chromium connects a UDP socket to this address, and sends nothing, to learn whether IPv6 has a route.
const BROWSER_IPV6_PROBE: SocketAddr =
    SocketAddr::new(IpAddr::V6(Ipv6Addr::new(0x2001, 0x4860, 0x4860, 0, 0, 0, 0, 0x8888)), 443);

/// A parsed `sockaddr`.
#[derive(Debug, Eq, PartialEq)]
enum Address {
    Internet(SocketAddr),
    UnixPath(PathBuf),
    /// `AF_UNSPEC`.
    Unspecified,
}

impl Address {
    /// Fails with `EACCES` for an abstract Unix address, which no grant can name.
    fn parse(bytes: &[u8]) -> nix::Result<Self> {
        fn get_field<const N: usize>(bytes: &[u8], offset: usize) -> nix::Result<[u8; N]> {
            bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or(Errno::EINVAL)
        }
        let get_port = || get_field(bytes, 2).map(u16::from_be_bytes);
        match i32::from(u16::from_ne_bytes(get_field(bytes, 0)?)) {
            libc::AF_INET => Ok(Self::Internet((Ipv4Addr::from(get_field::<4>(bytes, 4)?), get_port()?).into())),
            libc::AF_INET6 => {
                let address = Ipv6Addr::from(get_field::<16>(bytes, 8)?).to_canonical();
                Ok(Self::Internet(SocketAddr::new(address, get_port()?)))
            }
            libc::AF_UNIX => match bytes[2..].split(|byte| *byte == 0).next() {
                None | Some([]) => Err(Errno::EACCES),
                Some(path) => Ok(Self::UnixPath(OsStr::from_bytes(path).into())),
            },
            libc::AF_UNSPEC => Ok(Self::Unspecified),
            _ => Err(Errno::EAFNOSUPPORT),
        }
    }
}

/// An allowed destination, as the host must pass it to the kernel.
#[derive(Default)]
pub(super) struct Destination {
    /// A `sockaddr`, or empty for the connected peer.
    pub bytes: Vec<u8>,
    /// The Unix socket that `bytes` is a magic link to.
    _pinned_socket: Option<PinnedFile>,
}

/// The inodes of the latest sockets that were bound to a granted address. Only those may listen,
/// because `listen` binds any other to a port on every interface.
#[derive(Default)]
pub(super) struct BoundSockets(Mutex<VecDeque<u64>>);

impl BoundSockets {
    fn insert(&self, inode: u64) {
        let mut inodes = self.0.lock();
        inodes.truncate(MAX_BOUND_SOCKETS - 1);
        inodes.push_front(inode);
    }
}

impl Broker {
    pub(super) fn handle_socket_call(&self, caller: &Caller, number: RawFd, call: SocketCall) -> nix::Result<Reply> {
        match call {
            SocketCall::Bind { address } => self.bind(caller, number, address),
            SocketCall::Connect { address } if self.is_cell(caller) => {
                if let Ok(Address::Internet(address)) = Address::parse(&read_address(caller, address)?) {
                    self.check_not_owner_only(address)?;
                }
                Ok(Reply::Continue)
            }
            _ if self.is_cell(caller) => Ok(Reply::Continue),
            SocketCall::Connect { address } => {
                Ok(Reply::defer(move |broker, caller| broker.connect(caller, number, address)))
            }
            SocketCall::Listen { backlog } => self.listen(caller, number, backlog),
            SocketCall::Send { .. } if self.may_send_directly(caller, number) => Ok(Reply::Continue),
            SocketCall::Send { messages, flags } => {
                Ok(Reply::defer(move |broker, caller| broker.send_messages(caller, number, messages, flags)))
            }
            SocketCall::ReceiveFrom => {
                if let Ok(socket) = caller.copy_descriptor(number) {
                    self.names.record_queued_answer(socket.as_fd(), &self.grants.load())?;
                }
                Ok(Reply::Continue)
            }
        }
    }

    /// Whether socket `number` can reach only its peer, and no other thread can replace it before the kernel sends.
    ///
    /// Chromium learns the id of a new process from the credentials of its first message, which would be the host's
    /// if the broker sent it.
    fn may_send_directly(&self, caller: &Caller, number: RawFd) -> bool {
        let is_connection_oriented = |socket: OwnedFd| {
            matches!(getsockopt(&socket, sockopt::SockType), Ok(SockType::Stream | SockType::SeqPacket))
        };
        self.config.rules.browser
            && caller.is_single_threaded()
            && caller.copy_descriptor(number).is_ok_and(is_connection_oriented)
    }

    /// A duplicate of the caller's socket, or `None` where the broker can only check a call and continue it.
    pub(super) fn copy_socket(&self, caller: &Caller, number: RawFd) -> nix::Result<Option<OwnedFd>> {
        self.can_copy_descriptors.then(|| caller.copy_descriptor(number)).transpose()
    }

    /// Checks and reports `bytes`, the `sockaddr` that a subprocess connects or sends to. It may resolve names.
    pub(super) fn check_destination(&self, caller: &Caller, bytes: Vec<u8>) -> nix::Result<Destination> {
        match Address::parse(&bytes)? {
            // Port 0 reaches nothing. `getaddrinfo` connects to it to sort its results, and copes with a failure.
            Address::Internet(address) if address.port() == 0 => Err(Errno::EACCES),
            Address::Internet(address) => {
                self.check_not_owner_only(address)?;
                let is_allowed = net_policy::may_connect(&self.grants.load(), &self.config.proxy, &self.names, address);
                if !is_allowed && self.config.rules.browser {
                    if address == BROWSER_IPV6_PROBE {
                        return Err(Errno::EACCES);
                    }
                    // It cannot resolve any name, and a grant for the resolver's address would not load the page.
                    if is_resolver(address) {
                        self.enforce_access(Permission::Net(None), false)?;
                    }
                }
                let permission = match self.names.find_ungranted_scope(address) {
                    Some(scope) if !is_allowed && !self.grants.load().reaches_public() => Permission::Net(Some(scope)),
                    _ => net_policy::to_permission(address),
                };
                self.enforce_access(permission, is_allowed)?;
                Ok(Destination { bytes, _pinned_socket: None })
            }
            Address::UnixPath(path) => {
                let socket = CallerPath::new(caller, libc::AT_FDCWD, &path)?.pin_file(true)?;
                self.check_unix_path(&socket.path)?;
                Ok(Destination { bytes: encode_unix_address(&socket.get_magic_link()), _pinned_socket: Some(socket) })
            }
            // An IPv4 socket would send to it as if it were `AF_INET`.
            Address::Unspecified => Err(Errno::EAFNOSUPPORT),
        }
    }

    fn connect(&self, caller: &Caller, number: RawFd, address: Buffer) -> nix::Result<Reply> {
        let bytes = read_address(caller, address)?;
        let destination = match Address::parse(&bytes)? {
            // This dissolves the socket's association.
            Address::Unspecified => Destination { bytes, _pinned_socket: None },
            _ => self.check_destination(caller, bytes)?,
        };
        let Some(socket) = self.copy_socket(caller, number)? else { return Ok(Reply::Continue) };
        let Some(waiter) = SocketWaiter::for_blocking_socket(caller, socket.as_fd())? else {
            return sys::connect(socket.as_fd(), &destination.bytes).map(|()| Reply::SUCCESS);
        };
        loop {
            match connect_without_blocking(socket.as_fd(), &destination.bytes) {
                // Once the socket is writable, the next attempt gives the result of the first.
                Err(Errno::EINPROGRESS | Errno::EALREADY) => waiter.wait_until_writable(Errno::EINPROGRESS)?,
                Err(Errno::EAGAIN) => waiter.wait_until_writable(Errno::EAGAIN)?,
                result => return result.map(|()| Reply::SUCCESS),
            }
        }
    }

    fn bind(&self, caller: &Caller, number: RawFd, address: Buffer) -> nix::Result<Reply> {
        let bytes = read_address(caller, address)?;
        let (bytes, entry, may_listen) = match Address::parse(&bytes)? {
            Address::UnixPath(path) => {
                let entry = CallerPath::new(caller, libc::AT_FDCWD, &path)?.pin_entry()?;
                self.check_unix_path(&entry.path)?;
                (encode_unix_address(&entry.parent.get_magic_link().join(&entry.name)), Some(entry), true)
            }
            _ if self.is_cell(caller) => return Ok(Reply::Continue),
            Address::Internet(address) => {
                let may_listen = net_policy::may_listen(&self.grants.load(), address);
                // Chromium's own DNS client binds random ports. Without it Chromium uses the C library's, whose
                // answers the broker sees, and without QUIC it uses TCP.
                let is_datagram = |socket: OwnedFd| getsockopt(&socket, sockopt::SockType) == Ok(SockType::Datagram);
                let is_fixed_port = !may_listen && address.port() != 0;
                if self.config.rules.browser && is_fixed_port && caller.copy_descriptor(number).is_ok_and(is_datagram) {
                    return Err(Errno::EACCES);
                }
                // A client may always let the kernel choose its address, as connecting does.
                if may_listen || !(address.ip().is_unspecified() && address.port() == 0) {
                    self.enforce_access(net_policy::to_permission(address), may_listen)?;
                }
                (bytes, None, may_listen)
            }
            Address::Unspecified => return Err(Errno::EAFNOSUPPORT),
        };
        let socket = self.copy_socket(caller, number)?;
        if let Some(socket) = &socket {
            if entry.is_some() {
                // The socket's file is created with the socket's mode.
                let status = fstat(socket)?;
                if status.st_mode & libc::S_IFMT != libc::S_IFSOCK {
                    return Err(Errno::ENOTSOCK);
                }
                fchmod(socket, caller.apply_umask(status.st_mode)?)?;
            }
            sys::bind(socket.as_fd(), &bytes)?;
        }
        if may_listen {
            self.bound_sockets.insert(get_inode(caller, number, socket.as_ref())?);
        }
        Ok(if socket.is_some() { Reply::SUCCESS } else { Reply::Continue })
    }

    fn listen(&self, caller: &Caller, number: RawFd, backlog: i32) -> nix::Result<Reply> {
        let socket = self.copy_socket(caller, number)?;
        let inode = get_inode(caller, number, socket.as_ref())?;
        if !self.bound_sockets.0.lock().contains(&inode) {
            self.enforce_access(net_policy::to_permission((Ipv4Addr::UNSPECIFIED, 0).into()), false)?;
        }
        socket.map_or(Ok(Reply::Continue), |socket| sys::listen(socket.as_fd(), backlog).map(|()| Reply::SUCCESS))
    }

    fn check_not_owner_only(&self, address: SocketAddr) -> nix::Result<()> {
        match OwnerOnlyMarker::is_held(address).map_err(to_errno)? {
            true => self.enforce_access(net_policy::to_permission(address), false),
            false => Ok(()),
        }
    }

    fn check_unix_path(&self, real_path: &Path) -> nix::Result<()> {
        let scope = NetScope { hosts: Hosts::Unix(real_path.to_owned()), port: None, secure: None, path: None };
        let permission = Permission::Net(Some(scope));
        let is_allowed = self.grants.load().allows(&permission);
        if self.config.rules.browser && !is_allowed {
            if real_path.starts_with(&self.config.temp_directory) {
                return Ok(());
            }
            // A browser looks for the desktop's services, and works without them.
            if real_path.starts_with("/run") {
                return Err(Errno::EACCES);
            }
        }
        self.enforce_access(permission, is_allowed)
    }

    /// Reports an access, and fails with `EACCES` unless `is_allowed`.
    fn enforce_access(&self, permission: Permission, is_allowed: bool) -> nix::Result<()> {
        self.report_access(permission, is_allowed);
        if is_allowed { Ok(()) } else { Err(Errno::EACCES) }
    }
}

/// Waits on a blocking socket as the kernel would, but only for as long as the caller does.
pub(super) struct SocketWaiter<'a> {
    caller: &'a Caller,
    socket: BorrowedFd<'a>,
    /// When the socket's `SO_SNDTIMEO` expires.
    deadline: Option<Instant>,
}

impl<'a> SocketWaiter<'a> {
    /// `None` if `socket` is non-blocking.
    pub fn for_blocking_socket(caller: &'a Caller, socket: BorrowedFd<'a>) -> nix::Result<Option<Self>> {
        let timeout = getsockopt(&socket, sockopt::SendTimeout)?;
        let timeout = Duration::from_secs(timeout.tv_sec() as u64) + Duration::from_micros(timeout.tv_usec() as u64);
        let deadline = Instant::now().checked_add(timeout).filter(|_| !timeout.is_zero());
        let is_blocking = fcntl(socket, FcntlArg::F_GETFL)? & libc::O_NONBLOCK == 0;
        Ok(is_blocking.then_some(Self { caller, socket, deadline }))
    }

    /// Returns when another attempt may succeed. Fails with `errno`, the last attempt's error, at the deadline.
    pub fn wait_until_writable(&self, errno: Errno) -> nix::Result<()> {
        let start = Instant::now();
        let _ = poll(&mut [PollFd::new(self.socket, PollFlags::POLLOUT)], LIVENESS_INTERVAL_MS);
        if errno == Errno::EAGAIN {
            thread::sleep(RETRY_INTERVAL.saturating_sub(start.elapsed()));
        }
        self.caller.check_pending()?;
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) { Err(errno) } else { Ok(()) }
    }
}

fn connect_without_blocking(socket: BorrowedFd, address: &[u8]) -> nix::Result<()> {
    let flags = OFlag::from_bits_retain(fcntl(socket, FcntlArg::F_GETFL)?);
    fcntl(socket, FcntlArg::F_SETFL(flags | OFlag::O_NONBLOCK))?;
    let result = sys::connect(socket, address);
    fcntl(socket, FcntlArg::F_SETFL(flags))?;
    result
}

/// The inode of the caller's socket `number`, from its duplicate `copy` if there is one.
fn get_inode(caller: &Caller, number: RawFd, copy: Option<&OwnedFd>) -> nix::Result<u64> {
    let status = match copy {
        Some(socket) => fstat(socket),
        None => fstat(caller.pin_descriptor(number)?),
    };
    Ok(status?.st_ino)
}

pub(super) fn read_address(caller: &Caller, address: Buffer) -> nix::Result<Vec<u8>> {
    if address.length > size_of::<libc::sockaddr_storage>() {
        return Err(Errno::EINVAL);
    }
    caller.read_bytes(address.address, address.length)
}

fn encode_unix_address(path: &Path) -> Vec<u8> {
    [&(libc::AF_UNIX as u16).to_ne_bytes()[..], path.as_os_str().as_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode(family: i32, rest: &[u8]) -> Vec<u8> {
        [&(family as u16).to_ne_bytes()[..], rest].concat()
    }

    #[test]
    fn an_ipv4_address_parses_the_same_when_it_is_mapped() {
        let expected = Ok(Address::Internet("127.0.0.2:8080".parse().unwrap()));
        assert_eq!(Address::parse(&encode(libc::AF_INET, &[0x1F, 0x90, 127, 0, 0, 2])), expected);
        let mapped = Ipv4Addr::new(127, 0, 0, 2).to_ipv6_mapped().octets();
        assert_eq!(
            Address::parse(&encode(libc::AF_INET6, &[&[0x1F, 0x90, 0, 0, 0, 0][..], &mapped].concat())),
            expected
        );
    }

    #[test]
    fn a_unix_path_ends_at_its_terminator() {
        let expected = Ok(Address::UnixPath("/run/a".into()));
        assert_eq!(Address::parse(&encode(libc::AF_UNIX, b"/run/a\0/b")), expected);
        assert_eq!(Address::parse(&encode_unix_address(Path::new("/run/a"))), expected);
    }

    #[test]
    fn abstract_truncated_and_unknown_addresses_are_errors() {
        assert_eq!(Address::parse(&encode(libc::AF_UNIX, b"\0name")), Err(Errno::EACCES));
        assert_eq!(Address::parse(&encode(libc::AF_UNIX, b"")), Err(Errno::EACCES));
        assert_eq!(Address::parse(&encode(libc::AF_INET, &[0, 80, 127])), Err(Errno::EINVAL));
        assert_eq!(Address::parse(&encode(libc::AF_NETLINK, &[0; 10])), Err(Errno::EAFNOSUPPORT));
        assert_eq!(Address::parse(&[]), Err(Errno::EINVAL));
    }
}
