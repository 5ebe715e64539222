//! The host's own use of the network: its HTTP client and its proxy settings.

mod marker;
mod settings;

use std::time::Duration;
use std::{env, fs};

use reqwest::{Certificate, Client, ClientBuilder};
use url::Url;

pub(crate) use self::marker::OwnerOnlyMarker;
pub(crate) use self::settings::ClientSettings;

const PROXY_VARIABLES: [&str; 4] = ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"];
/// Each names a file of certificates to trust besides the system's.
const EXTRA_CERTIFICATE_VARIABLES: [&str; 2] = ["NODE_EXTRA_CA_CERTS", "DENO_CERT"];
const USER_AGENT: &str = concat!("plugcell/", env!("CARGO_PKG_VERSION"));
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Builds an HTTP client that trusts the system's and the operator's certificates, and uses the system's proxy.
pub(crate) fn build_http_client(configure: impl Fn(ClientBuilder) -> ClientBuilder) -> reqwest::Result<Client> {
    // This fails only if the embedder has chosen a provider already.
    let _ = deno_runtime::deno_tls::rustls::crypto::aws_lc_rs::default_provider().install_default();
    let certificates = read_extra_certificates();
    let create_builder = || {
        let builder = Client::builder().user_agent(USER_AGENT).connect_timeout(CONNECT_TIMEOUT);
        configure(builder.tls_certs_merge(certificates.clone()))
    };
    // The platform verifier cannot be built without system certificates, and plain HTTP needs none.
    create_builder().build().or_else(|_| create_builder().tls_certs_only([]).build())
}

/// As in Node, a file that cannot be read or parsed is ignored.
fn read_extra_certificates() -> Vec<Certificate> {
    let system_file = env::var_os("SSL_CERT_FILE");
    let paths =
        EXTRA_CERTIFICATE_VARIABLES.iter().filter_map(env::var_os).filter(|path| Some(path) != system_file.as_ref());
    paths.filter_map(|path| Certificate::from_pem_bundle(&fs::read(path).ok()?).ok()).flatten().collect()
}

/// The host's proxy variables that are set, by their upper-case names.
pub(crate) fn read_proxy_variables() -> Vec<(String, String)> {
    PROXY_VARIABLES
        .iter()
        .filter_map(|name| Some(((*name).to_owned(), env::var(name).or_else(|_| env::var(name.to_lowercase())).ok()?)))
        .filter(|(_, value)| !value.is_empty())
        .collect()
}

/// The proxies that `variables` name.
pub(crate) fn parse_proxy_urls(variables: &[(String, String)]) -> impl Iterator<Item = Url> {
    variables.iter().filter(|(name, _)| name != "NO_PROXY").filter_map(|(_, value)| {
        if value.contains("://") { Url::parse(value).ok() } else { Url::parse(&format!("http://{value}")).ok() }
    })
}
