//! Grant matching as pure functions, on examples and on seeded random cases.

use std::collections::BTreeSet;
use std::net::IpAddr;

use fastrand::Rng;

use super::directories::BaseDirectories;
use super::net::is_private;
use super::resolve::{Choices, Risk, resolve};
use super::{Grants, NetScope, Permission, Permissions};

fn parse_permission(text: &str) -> Permission {
    text.parse().unwrap()
}

fn permissions(texts: &[&str]) -> Permissions {
    texts.iter().copied().map(parse_permission).collect()
}

fn create_directories() -> BaseDirectories {
    let workspace = Some("/no/work".into());
    BaseDirectories {
        workspace,
        store: "/no/home/.cortex".into(),
        home: Some("/no/home".into()),
        temp: "/no/tmp".into(),
    }
}

fn resolve_grants(allow: &[&str]) -> Grants {
    resolve(&Permissions::new(), &Choices { allow: permissions(allow), ..Choices::default() }, &create_directories())
        .unwrap()
        .grants
}

fn generate_permission(random: &mut Rng) -> Permission {
    let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
    let hosts = ["a.test", "b.a.test", "*.a.test", "xa.test", "localhost", "127.0.0.1", "[::1]", "10.0.0.1", "8.8.8.8"];
    let paths = ["", "/a", "/a/b", "/ab", "/b"];
    parse_permission(&match pick(&["socket", "url", "url", "read", "write", "other"]) {
        "socket" => format!("net:{}{}", pick(&hosts), pick(&["", ":80", ":443"])),
        "url" => {
            format!("fetch:{}://{}{}{}", pick(&["http", "https", "wss"]), pick(&hosts), pick(&["", ":8"]), pick(&paths))
        }
        "other" => {
            pick(&["net", "env", "env:A", "env:A*", "env:AB", "run", "run:git", "memory", "memory:read"]).to_owned()
        }
        kind => format!("{kind}:/no{}{}", pick(&["/work", "/tmp", "/etc", "/home", "/home/.cortex"]), pick(&paths)),
    })
}

#[test]
fn a_grant_covers_what_is_within_it_and_no_lookalike() {
    for (grant, within, lookalikes) in [
        (
            "fetch:https://api.example.com/v1",
            "fetch:https://API.example.com.:443/v1/a?b",
            "fetch:https://api.example.com.other.test/v1 fetch:https://api.example.com/v1evil fetch:http://api.example.com/v1 fetch:https://api.example.com:444/v1 fetch:https://api.example.com@other.test/v1 fetch:https://api.example.com/v1/..;/x net:api.example.com:443",
        ),
        (
            "fetch:https://example.com",
            "net:example.com:443",
            "net:example.com:80 net:example.com net:www.example.com:443",
        ),
        ("net:*.example.com", "fetch:wss://a.b.example.com/x", "net:example.com:80 net:badexample.com:80"),
        (
            "net",
            "net:example.com:25",
            "net:localhost:80 net:a.localhost:80 net:0x7f.1:80 net:169.254.169.254:80 net:unix:/run/a",
        ),
        ("read:/tmp", "read:/tmp/a/b", "read:/tmpfoo read:/ write:/tmp/a"),
        ("env:AWS_*", "env:AWS_REGION", "env:AWS env:MY_AWS_KEY"),
    ] {
        assert!(parse_permission(grant).covers(&parse_permission(within)), "{grant} should cover {within}");
        for other in lookalikes.split(' ') {
            assert!(!parse_permission(grant).covers(&parse_permission(other)), "{grant} should not cover {other}");
        }
    }
}

#[test]
fn addresses_are_private_however_they_are_carried() {
    let private = "0.0.0.0 10.1.2.3 100.64.0.1 127.9.9.9 169.254.169.254 172.31.0.1 192.168.1.1 224.0.0.1 255.255.255.255 \
        :: ::1 ::ffff:10.0.0.1 64:ff9b::7f00:1 2002:7f00:1:: fd00::1 fe80::1 ff02::1";
    let public = "1.1.1.1 172.32.0.1 100.128.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808";
    for (addresses, expected) in [(private, true), (public, false)] {
        for address in addresses.split(' ') {
            assert_eq!(is_private(address.parse().unwrap()), expected, "{address}");
        }
    }
}

/// Whether Deno's check after DNS lets a connection through.
fn passes_after_dns(grants: &Grants, address: IpAddr, port: u16) -> bool {
    let socket = NetScope::socket(address, Some(port)).to_string();
    let denies = |rule: &String| rule.parse().map_or(*rule == socket, |range: ipnet::IpNet| range.contains(&address));
    !grants.to_deno().deny_net.unwrap().iter().any(denies)
}

#[test]
fn a_public_name_never_leads_to_a_private_address_or_port_that_was_not_named() {
    let mut random = Rng::with_seed(1);
    for _ in 0..300 {
        let allow =
            (0..4).map(|_| generate_permission(&mut random)).chain([parse_permission("net:a.test:22")]).collect();
        let grants = Grants { allow, ..Grants::default() };
        for port in [8, 22, 80, 443, 6379, 9999] {
            let reached = grants.allows_net(&format!("a.test:{port}").parse().unwrap());
            for address in ["127.0.0.1", "::1", "10.0.0.1", "0.0.0.0"].map(|address| address.parse().unwrap()) {
                let is_named =
                    [None, Some(port)].iter().any(|port| grants.named_addresses().contains(&(address, *port)));
                assert!(
                    !reached || passes_after_dns(&grants, address, port) == is_named,
                    "{address}:{port} {grants:?}"
                );
            }
        }
    }
}

#[test]
fn a_range_without_some_addresses_holds_exactly_the_others() {
    let (mut random, range) = (Rng::with_seed(2), "10.0.0.0/24".parse().unwrap());
    for _ in 0..50 {
        let holes: BTreeSet<IpAddr> = (0..3).map(|_| [10, 0, 0, random.u8(..)].into()).collect();
        let parts = super::deno::without(range, &holes);
        for address in (0..=255).map(|last| IpAddr::from([10, 0, 0, last])) {
            assert_eq!(parts.iter().any(|part| part.contains(&address)), !holes.contains(&address));
        }
    }
}

#[test]
fn a_permission_reads_back_as_it_is_written() {
    let mut random = Rng::with_seed(3);
    for written in (0..1000).map(|_| generate_permission(&mut random)) {
        assert_eq!(parse_permission(&written.to_string()), written);
    }
}

#[test]
fn nothing_denied_sensitive_or_in_the_store_is_ever_granted_by_a_request() {
    let mut random = Rng::with_seed(4);
    for _ in 0..500 {
        let mut some = |count| (0..count).map(|_| generate_permission(&mut random)).collect::<Permissions>();
        let (requested, deny, accesses) = (some(6), some(2), some(30));
        let choices = Choices { deny: deny.clone(), ..Choices::default() };
        let grants = resolve(&requested, &choices, &create_directories()).unwrap().grants;
        for access in accesses.iter().filter(|access| grants.allows(access)) {
            assert!(requested.iter().any(|rule| rule.covers(access)), "{access} from {requested:?}");
            assert!(
                !deny.iter().any(|rule| rule.covers(access))
                    && !matches!(create_directories().classify(access), Risk::Sensitive),
                "{access} despite {deny:?}"
            );
        }
    }
}

#[test]
fn running_implies_the_workspace_and_a_preset_its_files() {
    let grants = resolve_grants(&["run:git", "preset:git"]);
    for implied in ["write:/no/work/a", "env:PATH", "read:/no/home/.gitconfig"] {
        assert!(grants.allows(&parse_permission(implied)), "{implied}");
    }
    assert!(!grants.allows(&parse_permission("read:/no/home/.ssh")));
}
