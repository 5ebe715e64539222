//! Network scopes, and which addresses count as private.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::LazyLock;

use ipnet::IpNet;
use url::Url;

/// Every range that does not lead to the public internet, or that can carry one that does not.
pub(crate) static PRIVATE_RANGES: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let ranges = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 \
        192.168.0.0/16 198.18.0.0/15 224.0.0.0/3 ::/96 64:ff9b:1::/48 2002::/16 fc00::/7 fe80::/9 ff00::/8";
    let direct: Vec<IpNet> = ranges.split(' ').map(|range| range.parse().expect("a valid range")).collect();
    // A NAT64 gateway turns 64:ff9b::a.b.c.d into a.b.c.d.
    let translated = direct.iter().filter_map(|range| match range {
        IpNet::V4(v4) => {
            let address = Ipv6Addr::from_bits(0x0064_ff9b << 96 | u128::from(v4.addr().to_bits()));
            IpNet::new(address.into(), 96 + v4.prefix_len()).ok()
        }
        IpNet::V6(_) => None,
    });
    translated.chain(direct.iter().copied()).collect()
});

pub(crate) fn is_private(address: IpAddr) -> bool {
    PRIVATE_RANGES.iter().any(|range| range.contains(&address.to_canonical()))
}

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// The host part of a [`NetScope`].
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Hosts {
    /// One name.
    Name(String),
    /// Every name under this one: `*.example.com`.
    Under(String),
    /// One address.
    Address(IpAddr),
    /// One Unix socket.
    Unix(PathBuf),
}

impl Hosts {
    /// The private addresses that this names outright, with no DNS.
    pub(crate) fn private_addresses(&self) -> Vec<IpAddr> {
        match self {
            Self::Address(address) if is_private(*address) => vec![*address],
            Self::Name(name) | Self::Under(name) if name == "localhost" || name.ends_with(".localhost") => {
                LOOPBACK.to_vec()
            }
            _ => Vec::new(),
        }
    }

    fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            _ if self == other => true,
            (Self::Under(parent), Self::Name(name) | Self::Under(name)) => {
                name.strip_suffix(parent.as_str()).is_some_and(|rest| rest.ends_with('.'))
            }
            (Self::Name(name), Self::Address(address)) => name == "localhost" && LOOPBACK.contains(address),
            _ => false,
        }
    }
}

/// Where on the network: `example.com`, `*.example.com:443`, `https://example.com/v1` or `unix:/path`.
///
/// An access is a scope too: a socket has a host and a port, and a fetch has every part.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct NetScope {
    /// Which hosts.
    pub hosts: Hosts,
    /// Which port, or any.
    pub port: Option<u16>,
    /// Whether URLs must use TLS (`https`, `wss`), must not (`http`, `ws`), or may do either.
    pub secure: Option<bool>,
    /// A prefix of URLs' paths, by whole segments. With one, there are no plain sockets.
    pub path: Option<String>,
}

impl NetScope {
    pub(crate) fn socket(address: IpAddr, port: Option<u16>) -> Self {
        Self { hosts: Hosts::Address(address.to_canonical()), port, secure: None, path: None }
    }

    pub(crate) fn of_url(url: &Url) -> Option<Self> {
        let hosts = match url.host()? {
            url::Host::Ipv4(address) => Hosts::Address(address.into()),
            url::Host::Ipv6(address) => Hosts::Address(address.to_canonical()),
            // Under a scheme that the URL standard does not know, a host is not normalised.
            url::Host::Domain(name) => match url::Host::parse(name.trim_end_matches('.')).ok()? {
                url::Host::Domain(name) => match name.strip_prefix("*.") {
                    Some(parent) => Hosts::Under(parent.to_owned()),
                    None => Hosts::Name(name),
                },
                address => Hosts::Address(address.to_string().parse().ok()?),
            },
        };
        let secure = match url.scheme() {
            "https" | "wss" => Some(true),
            "http" | "ws" => Some(false),
            _ => None,
        };
        let path = url.path().trim_end_matches("/*").trim_end_matches('/');
        let path = (secure.is_some() && !path.is_empty()).then(|| path.to_owned());
        Some(Self { hosts, port: url.port_or_known_default(), secure, path })
    }

    /// The same scope without its path.
    #[must_use]
    pub fn origin(&self) -> Self {
        Self { path: None, ..self.clone() }
    }

    /// Whether this is a Unix socket, or names a loopback, private or link-local address.
    pub fn is_private(&self) -> bool {
        matches!(self.hosts, Hosts::Unix(_)) || !self.hosts.private_addresses().is_empty()
    }

    pub(crate) fn covers(&self, other: &Self) -> bool {
        let path_fits = match (&self.path, &other.path) {
            (None, _) => true,
            (Some(_), None) => false,
            (Some(prefix), Some(path)) => path
                .strip_prefix(prefix.as_str())
                .is_some_and(|rest| (rest.is_empty() || rest.starts_with('/')) && !may_climb(rest)),
        };
        self.hosts.covers(&other.hosts)
            && self.port.is_none_or(|port| other.port == Some(port))
            && self.secure.zip(other.secure).is_none_or(|(ours, theirs)| ours == theirs)
            && path_fits
    }
}

/// Servers that decode a path before they route it read `..%2f` and `..;` as a step up.
fn may_climb(path: &str) -> bool {
    let decoded = path.to_lowercase().replace("%2e", ".").replace("%2f", "/").replace("%5c", "/");
    decoded.split(['/', ';']).any(|segment| segment == "..")
}

impl FromStr for NetScope {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(path) = text.strip_prefix("unix:") {
            let hosts = Hosts::Unix(PathBuf::from(path));
            return Ok(Self { hosts, port: None, secure: None, path: None });
        }
        if let Ok(address) = text.parse() {
            return Ok(Self::socket(address, None));
        }
        let url = if text.contains("://") { Url::parse(text) } else { Url::parse(&format!("tcp://{text}")) };
        let plain = |url: &Url| url.scheme() != "tcp" || matches!(url.path(), "" | "/");
        let named = |scope: &Self| match &scope.hosts {
            Hosts::Name(name) | Hosts::Under(name) => name.split('.').all(|label| {
                !label.is_empty() && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
            }),
            _ => true,
        };
        url.ok().filter(plain).as_ref().and_then(Self::of_url).filter(named).ok_or_else(|| {
            format!("\"{text}\" is not a host, a host:port, a URL such as https://example.com/v1, or unix:/path")
        })
    }
}

impl fmt::Display for Hosts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => write!(f, "{name}"),
            Self::Under(parent) => write!(f, "*.{parent}"),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
            Self::Address(address) => write!(f, "{address}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl fmt::Display for NetScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, usual_port) = match self.secure {
            Some(true) => ("https://", Some(443)),
            Some(false) => ("http://", Some(80)),
            None => ("", None),
        };
        write!(f, "{scheme}{}", self.hosts)?;
        if let Some(port) = self.port.filter(|_| self.port != usual_port) {
            write!(f, ":{port}")?;
        }
        f.write_str(self.path.as_deref().unwrap_or_default())
    }
}
