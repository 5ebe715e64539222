//! Which host names an address belongs to. A subprocess connects by address, and a grant is by name.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use hickory_proto::op::Message;
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, SockType, SockaddrStorage, getsockopt, recvmsg, sockopt};
use parking_lot::Mutex;

use crate::grants::net::is_private;
use crate::grants::{Grants, Hosts, NetScope, Permission};

const DNS_PORT: u16 = 53;
const MAX_ANSWER_SIZE: usize = 4096;
const MAX_ANSWER_COUNT: usize = 4096;
const MAX_OTHER_ANSWER_COUNT: usize = 256;
/// How long the host's own resolution of a name is reused.
const LOOKUP_TTL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct NameCache {
    /// The latest answers that subprocesses received for names that a grant or a denial covers.
    answers: Mutex<VecDeque<(IpAddr, String)>>,
    /// The latest answers for any other names. They allow nothing, and only let a denial name its host.
    other_answers: Mutex<VecDeque<(IpAddr, String)>>,
    /// The host's own resolutions of the names in the grants, each with its time.
    lookups: Mutex<HashMap<String, (Instant, Vec<IpAddr>)>>,
}

impl NameCache {
    /// Records the DNS answer at the head of `socket`'s queue, if there is one, and leaves it queued.
    ///
    /// Fails with the socket's pending error, which peeking consumes and the caller must still receive.
    pub fn record_queued_answer(&self, socket: BorrowedFd, grants: &Grants) -> nix::Result<()> {
        if getsockopt(&socket, sockopt::SockType) != Ok(SockType::Datagram) {
            return Ok(());
        }
        let mut packet = [0; MAX_ANSWER_SIZE];
        let (mut buffers, flags) =
            ([std::io::IoSliceMut::new(&mut packet)], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT);
        let (length, source) = match recvmsg::<SockaddrStorage>(socket.as_raw_fd(), &mut buffers, None, flags) {
            Ok(message) => (message.bytes, message.address.as_ref().and_then(to_socket_address)),
            Err(Errno::EAGAIN) => return Ok(()),
            Err(errno) => return Err(errno),
        };
        if source.is_some_and(is_resolver) {
            self.record_answer(&packet[..length], grants);
        }
        Ok(())
    }

    /// Records the addresses in the DNS response `packet` under the name that was asked for, whatever its aliases.
    fn record_answer(&self, packet: &[u8], grants: &Grants) {
        let Ok(message) = Message::from_vec(packet) else { return };
        let [query] = message.queries() else { return };
        let name = query.name().to_ascii().trim_end_matches('.').to_ascii_lowercase();
        let covers_name = |rule: &Permission| match rule {
            Permission::Net(Some(scope)) => {
                scope.covers(&NetScope { hosts: Hosts::Name(name.clone()), ..scope.clone() })
            }
            _ => false,
        };
        let is_covered = grants.allow.iter().chain(&grants.deny).any(covers_name);
        for address in message.answers().iter().filter_map(|record| record.data().ip_addr()) {
            if is_covered {
                self.insert_answer(address.to_canonical(), &name);
            } else {
                let mut answers = self.other_answers.lock();
                answers.truncate(MAX_OTHER_ANSWER_COUNT - 1);
                answers.push_front((address.to_canonical(), name.clone()));
            }
        }
    }

    /// The scope with the ungranted name that a subprocess last resolved to the public `address`, and its port.
    pub fn find_ungranted_scope(&self, address: SocketAddr) -> Option<NetScope> {
        let answers = self.other_answers.lock();
        let (_, name) = answers.iter().find(|(known, _)| *known == address.ip() && !is_private(*known))?;
        let scope: NetScope = format!("{name}:{}", address.port()).parse().ok()?;
        matches!(scope.hosts, Hosts::Name(_)).then_some(scope)
    }

    pub fn insert_answer(&self, address: IpAddr, name: &str) {
        let mut answers = self.answers.lock();
        answers.retain(|(known_address, known_name)| (*known_address, known_name.as_str()) != (address, name));
        answers.truncate(MAX_ANSWER_COUNT - 1);
        answers.push_front((address, name.to_owned()));
    }

    /// The names for which a subprocess received `address`.
    pub fn list_answered_names(&self, address: IpAddr) -> Vec<String> {
        self.answers.lock().iter().filter(|(known, _)| *known == address).map(|(_, name)| name.clone()).collect()
    }

    /// Whether the host resolves `name` to `address`. It may block.
    pub fn resolves_to(&self, name: &str, address: IpAddr) -> bool {
        if let Some((time, addresses)) = self.lookups.lock().get(name)
            && time.elapsed() < LOOKUP_TTL
        {
            return addresses.contains(&address);
        }
        let results = (name, 0).to_socket_addrs().into_iter().flatten();
        let addresses: Vec<IpAddr> = results.map(|result| result.ip().to_canonical()).collect();
        let is_match = addresses.contains(&address);
        self.lookups.lock().insert(name.to_owned(), (Instant::now(), addresses));
        is_match
    }
}

/// Whether `address` is the DNS port of one of the system's resolvers.
pub(super) fn is_resolver(address: SocketAddr) -> bool {
    address.port() == DNS_PORT
        && parse_resolvers(&fs::read_to_string("/etc/resolv.conf").unwrap_or_default())
            .contains(&address.ip().to_canonical())
}

/// The name servers in the text of `resolv.conf`. Without any, the C library uses loopback.
fn parse_resolvers(configuration: &str) -> Vec<IpAddr> {
    let parse_line = |line: &str| -> Option<IpAddr> {
        line.strip_prefix("nameserver")?.split_whitespace().next()?.split('%').next()?.parse().ok()
    };
    let resolvers: Vec<IpAddr> = configuration.lines().filter_map(parse_line).collect();
    if resolvers.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { resolvers }
}

fn to_socket_address(address: &SockaddrStorage) -> Option<SocketAddr> {
    let version_4 = address.as_sockaddr_in().map(|address| SocketAddr::from((address.ip(), address.port())));
    version_4.or_else(|| address.as_sockaddr_in6().map(|address| SocketAddr::from((address.ip(), address.port()))))
}

#[cfg(test)]
mod tests {
    use hickory_proto::op::Query;
    use hickory_proto::rr::{Name, RData, Record, RecordType};

    use super::*;

    const ADDRESS: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 7);

    fn encode_answer(name: &str) -> Vec<u8> {
        let mut message = Message::new();
        message.add_query(Query::query(Name::from_ascii(name).unwrap(), RecordType::A));
        message.add_answer(Record::from_rdata(Name::from_ascii("alias.test.").unwrap(), 60, RData::A(ADDRESS.into())));
        message.to_vec().unwrap()
    }

    #[test]
    fn answers_are_recorded_once_and_only_for_names_in_the_grants() {
        let grants = Grants { allow: ["net:*.example.test:443".parse().unwrap()].into(), ..Grants::default() };
        let cache = NameCache::default();
        for name in ["API.example.test.", "api.example.test.", "other.test."] {
            cache.record_answer(&encode_answer(name), &grants);
        }
        cache.record_answer(b"not a DNS message", &grants);
        assert_eq!(cache.list_answered_names(ADDRESS.into()), ["api.example.test"]);
    }

    #[test]
    fn resolvers_are_parsed_with_a_loopback_default() {
        let resolvers =
            parse_resolvers("# nameserver 192.0.2.1\nnameserver 192.0.2.2 # office\nnameserver fe80::1%eth0");
        assert_eq!(resolvers, ["192.0.2.2", "fe80::1"].map(|text| text.parse::<IpAddr>().unwrap()));
        assert_eq!(parse_resolvers("search example.test"), [IpAddr::from(Ipv4Addr::LOCALHOST)]);
    }
}
