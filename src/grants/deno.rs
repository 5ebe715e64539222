//! Grants as Deno's permission lists, which every `Deno.*`, `node:*` and web API checks in Rust.
//!
//! Deno checks a network access twice: the name before DNS, and the address after it. The second
//! check can only deny, so it is given every private range but the addresses that the grants name,
//! and for those every port that a public name could reach them on.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use deno_runtime::deno_permissions::PermissionsOptions;
use ipnet::IpNet;

use super::net::PRIVATE_RANGES;
use super::{Grants, Hosts, NetScope, Permission, Permissions, scopes};

/// What a URL that the grants allow is passed off as, since Deno's lists know no schemes or paths.
pub(crate) const GRANTED_URL: &str = "vsock:4294967295:1";

/// The ports that a grant for any port keeps for names, when a private address is named too: that
/// address must be denied on each of the others, and Deno cannot deny a range of ports.
const SERVICE_PORTS: [u16; 20] =
    [21, 22, 25, 53, 80, 110, 143, 443, 465, 587, 993, 995, 1883, 3306, 5432, 5671, 6379, 8080, 8443, 27017];

/// Facts about the machine that ordinary programs read, and that identify nobody's data.
const HARMLESS_SYS: [&str; 16] = [
    "hostname",
    "osRelease",
    "osUptime",
    "loadavg",
    "systemMemoryInfo",
    "uid",
    "gid",
    "cpus",
    "homedir",
    "getegid",
    "statfs",
    "userInfo",
    "umask",
    "ca",
    "getPriority",
    // For `dns.getServers()`. A cell lists only the loopback interface.
    "networkInterfaces",
];

const UNSPECIFIED: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V6(Ipv6Addr::UNSPECIFIED)];

impl Grants {
    /// The private addresses that the grants name, each with its port, or with none for any.
    pub fn named_addresses(&self) -> BTreeSet<(IpAddr, Option<u16>)> {
        let with_port = |scope: &NetScope| {
            let port = scope.port;
            scope.hosts.private_addresses().into_iter().map(move |address| (address, port))
        };
        let mut named: BTreeSet<_> = self.net_scopes().flat_map(with_port).collect();
        // A UDP client binds a port of the kernel's choice before it can send.
        if self.net_scopes().any(|scope| scope.secure.is_none()) && (!self.is_open_ended() || !named.is_empty()) {
            named.extend(UNSPECIFIED.map(|address| (address, Some(0))));
        }
        named
    }

    /// Whether some public name may be reached on any port.
    fn is_open_ended(&self) -> bool {
        self.reaches_public() || self.net_scopes().any(is_open_ended)
    }

    /// Whether a name or an address may be looked up and connected to.
    pub fn allows_net(&self, access: &NetScope) -> bool {
        let guarded = || {
            matches!(access.hosts, Hosts::Address(_))
                || access.port.is_some_and(|port| SERVICE_PORTS.contains(&port))
                || self.net_scopes().any(|scope| !is_open_ended(scope) && scope.covers(access))
                || self.named_addresses().is_empty()
        };
        self.allows(&Permission::Net(Some(access.clone()))) && guarded()
    }

    fn denied_addresses(&self) -> Vec<String> {
        let named = self.named_addresses();
        let addresses: BTreeSet<IpAddr> = named.iter().map(|(address, _)| *address).collect();
        let ranges = PRIVATE_RANGES.iter().flat_map(|range| without(*range, &addresses));
        let mut ports: BTreeSet<u16> = self.net_scopes().filter_map(|scope| scope.port).collect();
        if self.is_open_ended() {
            ports.extend(SERVICE_PORTS);
        }
        let other_ports = addresses.iter().filter(|address| !named.contains(&(**address, None))).flat_map(|address| {
            let others = ports.iter().filter(|port| !named.contains(&(*address, Some(**port))));
            others.map(|port| NetScope::socket(*address, Some(*port)).to_string())
        });
        let by_operator = scopes(&self.deny).filter(|scope| scope.path.is_none()).map(socket_rule);
        ranges.map(|range| range.to_string()).chain(other_ports).chain(by_operator).collect()
    }

    pub fn to_deno(&self) -> PermissionsOptions {
        let paths = |rules: &Permissions, read: bool| {
            let of_kind = rules.iter().filter(|rule| matches!(rule, Permission::Read(_)) == read);
            list(of_kind.filter_map(Permission::path).map(|path| path.display().to_string()))
        };
        // Deno sorts its rules with a comparison that is not transitive, so a denial can come before a grant inside it.
        // The store's denial is such a one, and matters only where a grant contains it.
        let is_effective = |denial: &&Permission| self.allow.iter().any(|rule| rule.covers(denial));
        let denials: Permissions = self.deny.iter().filter(is_effective).cloned().collect();
        let sockets =
            self.net_scopes().filter(|scope| scope.path.is_none() && !is_open_ended(scope)).flat_map(|scope| {
                let addresses = scope.hosts.private_addresses().into_iter();
                addresses.map(|address| NetScope::socket(address, scope.port).to_string()).chain([socket_rule(scope)])
            });
        let binds = self.named_addresses().into_iter().filter(|(_, port)| *port == Some(0));
        let binds = binds.map(|(address, port)| NetScope::socket(address, port).to_string());
        let denied_programs = self.deny.iter().filter_map(|rule| match rule {
            Permission::Run(program) => program.clone(),
            _ => None,
        });
        PermissionsOptions {
            // The cell's environment contains only what is granted.
            allow_env: Some(Vec::new()),
            allow_read: paths(&self.allow, true),
            deny_read: paths(&denials, true),
            allow_write: paths(&self.allow, false),
            deny_write: paths(&denials, false),
            allow_net: list(sockets.chain(binds).chain([GRANTED_URL.to_owned()])),
            deny_net: self.has_network().then(|| self.denied_addresses()),
            allow_run: match self.programs() {
                None => Some(Vec::new()),
                Some(programs) if programs.is_empty() => None,
                // `exec` and `execSync` need the shell. The kernel limits what that starts.
                Some(programs) => list(programs.into_iter().chain(["sh", "/bin/sh"]).map(str::to_owned)),
            },
            deny_run: list(denied_programs),
            allow_sys: list(HARMLESS_SYS.map(str::to_owned).into_iter()),
            // What the lists leave open goes to the cell's own prompter, which asks the grants.
            prompt: self.is_open_ended() || self.may_run() && self.programs().is_some(),
            ..Default::default()
        }
    }
}

fn is_open_ended(scope: &NetScope) -> bool {
    scope.port.is_none() && matches!(scope.hosts, Hosts::Name(_) | Hosts::Under(_)) && !scope.is_private()
}

/// To Deno an empty list means everything.
fn list(items: impl Iterator<Item = String>) -> Option<Vec<String>> {
    Some(items.collect::<Vec<_>>()).filter(|items| !items.is_empty())
}

fn socket_rule(scope: &NetScope) -> String {
    NetScope { secure: None, ..scope.origin() }.to_string()
}

/// The ranges that together contain all of `range` but `holes`.
pub(super) fn without(range: IpNet, holes: &BTreeSet<IpAddr>) -> Vec<IpNet> {
    if !holes.iter().any(|hole| range.contains(hole)) {
        return vec![range];
    }
    range.subnets(range.prefix_len() + 1).into_iter().flatten().flat_map(|half| without(half, holes)).collect()
}
