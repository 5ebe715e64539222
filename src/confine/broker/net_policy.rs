//! Decides which internet addresses a subprocess may use.

use std::net::SocketAddr;

use super::names::{NameCache, is_resolver};
use crate::grants::kernel::has_host_name;
use crate::grants::net::is_private;
use crate::grants::{Grants, Hosts, NetScope, Permission, Permissions};
use crate::net::parse_proxy_urls;

pub(super) fn to_permission(address: SocketAddr) -> Permission {
    Permission::Net(Some(NetScope::socket(address.ip(), Some(address.port()))))
}

/// Whether a subprocess may connect or send to `address`. `proxy` has the host's proxy variables.
/// It may block to resolve names.
pub(super) fn may_connect(grants: &Grants, proxy: &[(String, String)], names: &NameCache, address: SocketAddr) -> bool {
    let (ip, port) = (address.ip(), address.port());
    let answered_names = names.list_answered_names(ip);
    // Whether a rule in `rules` covers a name of the address that passes `is_eligible`.
    let covers_by_name = |rules: &Permissions, is_eligible: &dyn Fn(&str) -> bool| {
        let covers_answer = |scope: &NetScope, name: &String| {
            is_eligible(name) && scope.covers(&NetScope { hosts: Hosts::Name(name.clone()), ..scope.clone() })
        };
        let resolves_in_host = |scope: &NetScope| match &scope.hosts {
            Hosts::Name(name) => is_eligible(name) && names.resolves_to(name, ip),
            _ => false,
        };
        list_socket_scopes(rules, port).any(|scope| answered_names.iter().any(|name| covers_answer(scope, name)))
            || list_socket_scopes(rules, port).any(resolves_in_host)
    };
    let is_proxy = || {
        let mut hosts = parse_proxy_urls(proxy)
            .filter_map(|url| NetScope::of_url(&url).filter(|scope| scope.port == Some(port)).map(|scope| scope.hosts));
        hosts.any(|host| match host {
            Hosts::Name(name) => names.resolves_to(&name, ip),
            other => other == Hosts::Address(ip),
        })
    };
    let may_resolve = || grants.reaches_public() || grants.net_scopes().any(has_host_name);

    if is_denied(grants, address) || covers_by_name(&grants.deny, &|_| true) {
        return false;
    }
    is_named(grants, address)
        || grants.reaches_public() && !is_private(ip)
        || may_resolve() && is_resolver(address)
        || grants.has_network() && is_proxy()
        || covers_by_name(&grants.allow, &|name| {
            !is_private(ip) || grants.trusted_names.iter().any(|trusted| trusted == name)
        })
}

/// Whether a subprocess may bind to `address` and listen there. Only a grant that names it allows that.
pub(super) fn may_listen(grants: &Grants, address: SocketAddr) -> bool {
    is_named(grants, address) && !is_denied(grants, address)
}

fn is_named(grants: &Grants, address: SocketAddr) -> bool {
    list_socket_scopes(&grants.allow, address.port()).any(|scope| names_address(scope, address))
}

fn is_denied(grants: &Grants, address: SocketAddr) -> bool {
    list_socket_scopes(&grants.deny, address.port()).any(|scope| names_address(scope, address))
}

/// Whether `scope` names the IP address of `address` with no DNS.
fn names_address(scope: &NetScope, address: SocketAddr) -> bool {
    scope.hosts == Hosts::Address(address.ip()) || scope.hosts.private_addresses().contains(&address.ip())
}

/// The scopes in `rules` that apply to a socket on `port`. One with a URL path applies to none.
fn list_socket_scopes(rules: &Permissions, port: u16) -> impl Iterator<Item = &NetScope> {
    rules.iter().filter_map(move |rule| match rule {
        Permission::Net(Some(scope)) if scope.path.is_none() && scope.port.is_none_or(|own| own == port) => Some(scope),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_grants(allow: &str, deny: &str) -> Grants {
        let parse = |texts: &str| texts.split_whitespace().map(|text| text.parse().unwrap()).collect();
        Grants { allow: parse(allow), deny: parse(deny), ..Grants::default() }
    }

    /// The grants have wildcards and addresses only, so that no test resolves a name.
    #[test]
    fn connections_follow_addresses_answers_and_denials() {
        let names = NameCache::default();
        names.insert_answer([203, 0, 113, 7].into(), "api.example.test");
        names.insert_answer([10, 0, 0, 7].into(), "internal.example.test");
        for (allow, deny, address, expected) in [
            ("net:127.0.0.1:80", "", "127.0.0.1:80", true),
            ("net:127.0.0.1:80", "", "127.0.0.2:80", false),
            ("net:127.0.0.1:80", "", "127.0.0.1:81", false),
            ("net:127.0.0.1", "net:127.0.0.1:81", "127.0.0.1:81", false),
            ("fetch:http://127.0.0.1/v1", "", "127.0.0.1:80", false),
            ("net", "", "203.0.113.8:25", true),
            ("net", "", "10.0.0.7:80", false),
            ("net", "net:*.example.test", "203.0.113.7:80", false),
            ("net:*.example.test:443", "", "203.0.113.7:443", true),
            ("net:*.example.test:443", "", "203.0.113.7:80", false),
            ("net:*.example.test:443", "", "203.0.113.8:443", false),
            ("net:*.example.test:443", "", "10.0.0.7:443", false),
        ] {
            let is_allowed = may_connect(&create_grants(allow, deny), &[], &names, address.parse().unwrap());
            assert_eq!(is_allowed, expected, "{address} with {allow:?} and without {deny:?}");
        }
        let trusted_names = vec!["internal.example.test".to_owned()];
        let grants = Grants { trusted_names, ..create_grants("net:*.example.test", "") };
        assert!(may_connect(&grants, &[], &names, "10.0.0.7:443".parse().unwrap()));
    }

    #[test]
    fn the_proxy_is_reachable_on_its_port_only() {
        let (grants, names) = (create_grants("net", ""), NameCache::default());
        let proxy = [("HTTPS_PROXY".to_owned(), "10.0.0.1:3128".to_owned())];
        assert!(may_connect(&grants, &proxy, &names, "10.0.0.1:3128".parse().unwrap()));
        assert!(!may_connect(&grants, &proxy, &names, "10.0.0.1:22".parse().unwrap()));
    }

    #[test]
    fn listening_needs_a_grant_that_names_the_address() {
        assert!(may_listen(&create_grants("net:localhost:80", ""), "[::1]:80".parse().unwrap()));
        assert!(!may_listen(&create_grants("net:localhost:80", ""), "0.0.0.0:80".parse().unwrap()));
        assert!(!may_listen(&create_grants("net", ""), "203.0.113.7:80".parse().unwrap()));
    }
}
