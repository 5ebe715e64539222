//! Marks a listening address as its owner's alone, for every plugcell process on the machine.
//!
//! A cell runs as the same user as a server, so the server cannot tell it from its owner by uid.
//! The marker is an abstract Unix socket named after the address. It has the same scope as a loopback
//! address, one network namespace, and it disappears with its process.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr as UnixAddress, UnixDatagram};

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
const UNSPECIFIED: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V6(Ipv6Addr::UNSPECIFIED)];

/// While it exists, the syscall broker refuses connections from cells and subprocesses to its address.
#[derive(Debug)]
pub(crate) struct OwnerOnlyMarker {
    _socket: UnixDatagram,
}

impl OwnerOnlyMarker {
    /// Marks `address`, which a server has bound. Fails with `AddrInUse` if it is marked already.
    pub fn acquire(address: SocketAddr) -> io::Result<Self> {
        Ok(Self { _socket: UnixDatagram::bind_addr(&to_marker_address(address.ip(), address.port())?)? })
    }

    /// Whether a connection to `destination` could reach a marked address.
    pub fn is_held(destination: SocketAddr) -> io::Result<bool> {
        let probe = UnixDatagram::unbound()?;
        for ip in list_reachable_listeners(destination.ip().to_canonical()) {
            match probe.connect_addr(&to_marker_address(ip, destination.port())?) {
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {}
                result => return result.map(|()| true),
            }
        }
        Ok(false)
    }
}

/// The addresses at which a local listener can receive a connection to `destination`.
fn list_reachable_listeners(destination: IpAddr) -> Vec<IpAddr> {
    match destination {
        _ if destination.is_unspecified() => [LOOPBACK, UNSPECIFIED].concat(),
        _ if destination.is_loopback() => [&[destination][..], &UNSPECIFIED].concat(),
        _ => vec![destination],
    }
}

fn to_marker_address(ip: IpAddr, port: u16) -> io::Result<UnixAddress> {
    UnixAddress::from_abstract_name(format!("plugcell/owner-only/{}", SocketAddr::new(ip.to_canonical(), port)))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_marker_covers_every_spelling_of_its_address_and_no_other_address() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let is_held =
            |ip: &str| OwnerOnlyMarker::is_held(SocketAddr::new(ip.parse().unwrap(), address.port())).unwrap();
        assert!(!is_held("127.0.0.1"));
        let _marker = OwnerOnlyMarker::acquire(address).unwrap();
        assert_eq!(["127.0.0.1", "::ffff:127.0.0.1", "0.0.0.0", "::"].map(is_held), [true; 4]);
        assert_eq!(["127.0.0.2", "::1"].map(is_held), [false; 2]);
        assert_eq!(OwnerOnlyMarker::acquire(address).unwrap_err().kind(), io::ErrorKind::AddrInUse);
    }
}
