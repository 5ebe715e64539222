//! The user at the other end of a loopback TCP connection, from `sock_diag(7)`.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const LOOPBACK_INTERFACE_INDEX: u32 = 1;
const TCP_LISTEN: u8 = 10;
/// The size of `nlmsghdr` and `inet_diag_req_v2`.
const REQUEST_SIZE: u32 = 72;

// Offsets into a reply, which is `nlmsghdr` and then `inet_diag_msg` or `nlmsgerr`.
const TYPE_OFFSET: usize = 4;
const ERRNO_OFFSET: usize = 16;
const STATE_OFFSET: usize = 17;
const UID_OFFSET: usize = 80;
const INODE_OFFSET: usize = 84;

/// Returns the uid that owns the socket which is connected from `peer` to `local`, or `None` if no
/// process has such a socket open.
pub(super) fn find_peer_uid(peer: SocketAddr, local: SocketAddr) -> io::Result<Option<u32>> {
    let netlink =
        socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkSockDiag)?;
    send(netlink.as_raw_fd(), &encode_request(peer, local), MsgFlags::empty())?;
    // The kernel queues the reply during `send`. Bytes that it does not fill stay zero.
    let mut reply = [0; 512];
    recv(netlink.as_raw_fd(), &mut reply, MsgFlags::MSG_DONTWAIT)?;
    let read_word = |offset: usize| -> [u8; 4] { std::array::from_fn(|index| reply[offset + index]) };

    if u16::from_ne_bytes([reply[TYPE_OFFSET], reply[TYPE_OFFSET + 1]]) != SOCK_DIAG_BY_FAMILY {
        let errno = -i32::from_ne_bytes(read_word(ERRNO_OFFSET));
        return if errno == libc::ENOENT { Ok(None) } else { Err(io::Error::from_raw_os_error(errno)) };
    }
    // Without an exact match the kernel returns a listener on the peer's port. A closed socket has
    // inode 0, and may report uid 0 whoever owned it.
    let is_open_connection = reply[STATE_OFFSET] != TCP_LISTEN && u32::from_ne_bytes(read_word(INODE_OFFSET)) != 0;
    Ok(is_open_connection.then(|| u32::from_ne_bytes(read_word(UID_OFFSET))))
}

/// Encodes a query for the one socket whose source is `peer` and whose destination is `local`.
fn encode_request(peer: SocketAddr, local: SocketAddr) -> Vec<u8> {
    // The kernel indexes a connection between IPv4-mapped addresses as IPv4.
    let (source, destination) = (peer.ip().to_canonical(), local.ip().to_canonical());
    let family = if source.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let mut request = Vec::new();
    request.extend(REQUEST_SIZE.to_ne_bytes());
    request.extend(SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    request.extend((libc::NLM_F_REQUEST as u16).to_ne_bytes());
    request.extend([0_u8; 8]); // nlmsg_seq, nlmsg_pid
    request.extend([family as u8, libc::IPPROTO_TCP as u8, 0, 0]);
    request.extend(u32::MAX.to_ne_bytes()); // every state
    request.extend(peer.port().to_be_bytes());
    request.extend(local.port().to_be_bytes());
    request.extend(encode_address(source));
    request.extend(encode_address(destination));
    request.extend(LOOPBACK_INTERFACE_INDEX.to_ne_bytes());
    request.extend([0xff_u8; 8]); // INET_DIAG_NOCOOKIE
    request
}

fn encode_address(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn an_open_socket_has_its_owner_and_a_closed_one_has_none() {
        let has_ipv6 = TcpListener::bind("[::1]:0").is_ok();
        let ipv6_pairs = [("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::ffff:127.0.0.1", "127.0.0.1")];
        let pairs = ipv6_pairs.into_iter().filter(|_| has_ipv6).chain([("127.0.0.1", "127.0.0.1")]);
        for (server_ip, client_ip) in pairs {
            let listener = TcpListener::bind((server_ip, 0)).unwrap();
            let client = TcpStream::connect((client_ip, listener.local_addr().unwrap().port())).unwrap();
            let (server, peer) = listener.accept().unwrap();
            let local = server.local_addr().unwrap();
            assert_eq!(find_peer_uid(peer, local).unwrap(), Some(nix::unistd::geteuid().as_raw()), "{client_ip}");
            drop(client);
            assert_eq!(find_peer_uid(peer, local).unwrap(), None, "{client_ip}");
        }
    }

    #[test]
    fn a_listener_on_the_peer_s_port_is_not_the_peer() {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [peer, local] = listeners.each_ref().map(|listener| listener.local_addr().unwrap());
        assert_eq!(find_peer_uid(peer, local).unwrap(), None);
    }
}
