//! What `fetch` needs to work in a cell: the host's certificates and proxy, and a check after DNS.

use std::io::{self, BufReader};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock};

use deno_core::OpState;
use deno_error::JsErrorBox;
use deno_runtime::deno_fetch::{self, dns};
use deno_runtime::deno_permissions::PermissionsOptions;
use deno_runtime::deno_tls::rustls::RootCertStore;
use deno_runtime::deno_tls::{self, RootCertStoreProvider};

use super::{CELL, Cell, guard};
use crate::confine::raw;
use crate::grants::net::is_private;
use crate::grants::{NetScope, Permission};
use crate::net::parse_proxy_urls;
use crate::protocol::spec::Spec;

/// The built-in roots and the host's, read at the first use of TLS.
#[derive(Default)]
pub(super) struct Roots(OnceLock<RootCertStore>);

impl RootCertStoreProvider for Roots {
    fn get_or_try_init(&self) -> Result<&RootCertStore, JsErrorBox> {
        Ok(self.0.get_or_init(|| {
            let _ = deno_tls::rustls::crypto::aws_lc_rs::default_provider().install_default();
            let mut roots = deno_tls::create_default_root_cert_store();
            for file in CELL.get().iter().flat_map(|cell| &cell.spec.certificates).flat_map(std::fs::File::open) {
                roots.add_parsable_certificates(deno_tls::rustls_pemfile::certs(&mut BufReader::new(file)).flatten());
            }
            roots
        }))
    }
}

/// Marks a state whose client is ours.
struct Installed;

/// Gives `fetch`, `WebSocket` and `EventSource` their client. Deno's own client, which anything else
/// builds, refuses all private addresses that the grants do not name by address.
pub(super) fn install_client(state: &mut OpState, spec: &Spec) -> Result<(), JsErrorBox> {
    if !state.has::<Installed>() {
        let client = create_client(state, &spec.proxy)?;
        state.put(client);
        state.put(Installed);
    }
    Ok(())
}

/// Creates a client that uses the `proxy` variables, and knows which names may lead to private addresses.
pub(super) fn create_client(state: &OpState, proxy: &[(String, String)]) -> Result<deno_fetch::Client, JsErrorBox> {
    let resolver = dns::Resolver::custom(Arc::new(CheckedResolver));
    let options = deno_fetch::Options { resolver, ..state.borrow::<deno_fetch::Options>().clone() };
    let refusing = PermissionsOptions {
        allow_net: Some(Vec::new()),
        deny_net: Some(vec![REFUSED.to_string()]),
        ..Default::default()
    };
    let permissions = guard::create_container(&refusing).map_err(JsErrorBox::from_err)?;

    // The client reads its proxies from the environment, where ours must not stay and a plugin's must not count.
    let foreign: Vec<_> = std::env::vars().filter(|(name, _)| name.to_uppercase().ends_with("_PROXY")).collect();
    foreign.iter().for_each(|(name, _)| raw::set_variable(name, None));
    proxy.iter().for_each(|(name, value)| raw::set_variable(name, Some(value)));
    let client = deno_fetch::create_client_from_options(&options, Some(permissions));
    proxy.iter().for_each(|(name, _)| raw::set_variable(name, None));
    foreign.iter().for_each(|(name, value)| raw::set_variable(name, Some(value)));
    client.map_err(JsErrorBox::from_err)
}

/// What a refused name resolves to behind a proxy, where Deno ignores a lookup that fails.
const REFUSED: Ipv4Addr = Ipv4Addr::new(0, 0, 0, 1);

#[derive(Debug)]
struct CheckedResolver;

impl Cell {
    /// The URL's own check has passed, port and all, so only the name's right to the address is left.
    fn may_resolve(&self, name: &str, address: std::net::IpAddr) -> bool {
        let (grants, proxy) = (self.grants.load(), &self.spec.proxy);
        let is_local = name == "localhost" || name.ends_with(".localhost");
        let is_trusted = grants.trusted_names.iter().any(|trusted| trusted == name)
            || parse_proxy_urls(proxy).any(|proxy| proxy.host_str() == Some(name))
            || is_local && address.is_loopback();
        let access = Permission::Net(Some(NetScope::socket(address, None)));
        let is_denied = grants.deny.iter().any(|denial| denial.covers(&access));
        !is_denied && (is_trusted || !is_private(address) || grants.allows(&access))
    }
}

impl dns::Resolve for CheckedResolver {
    fn resolve(&self, name: hyper_util::client::legacy::connect::dns::Name) -> dns::Resolving {
        Box::pin(async move {
            let cell = CELL.get().ok_or(io::ErrorKind::PermissionDenied)?;
            let name = name.as_str().trim_end_matches('.');
            let addresses: Vec<SocketAddr> = tokio::net::lookup_host((name, 0)).await?.collect();
            let Some(refused) = addresses.iter().find(|address| !cell.may_resolve(name, address.ip())) else {
                return Ok(addresses.into_iter());
            };
            let error = cell.record_denial(Permission::Net(Some(NetScope::socket(refused.ip(), None))));
            if parse_proxy_urls(&cell.spec.proxy).next().is_some() {
                return Ok(vec![SocketAddr::from((REFUSED, 0))].into_iter());
            }
            Err(io::Error::new(io::ErrorKind::PermissionDenied, format!("{error}, which {name} resolves to")))
        })
    }
}
