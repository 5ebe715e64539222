//! A proxy and certificates that are configured for one kind of request, as npm's are for its registries.

use reqwest::{Certificate, NoProxy, Proxy};

use super::{parse_proxy_urls, read_proxy_variables};
use crate::error::{Error, ErrorCode, Result};

/// By default, the system's proxy and certificates apply.
#[derive(Clone, Default, Eq, Hash, PartialEq)]
pub(crate) struct ClientSettings {
    /// A URL, which may contain credentials. It replaces the proxy variables.
    pub proxy: Option<String>,
    /// The hosts that bypass `proxy`, separated by commas. If it is empty, `NO_PROXY` applies.
    pub no_proxy: String,
    /// Certificates in PEM format. They are trusted besides the system's.
    pub certificates: String,
}

impl ClientSettings {
    /// Returns the configured proxy, if there is one.
    pub fn create_proxy(&self) -> Result<Option<Proxy>> {
        let Some(url) = &self.proxy else { return Ok(None) };
        // The cause would quote the URL with its credentials.
        let proxy = Proxy::all(url.as_str())
            .map_err(|_| Error::new(ErrorCode::InvalidInput, "the configured proxy is not a valid URL"))?;
        let bypassed =
            if self.no_proxy.is_empty() { NoProxy::from_env() } else { NoProxy::from_string(&self.no_proxy) };
        Ok(Some(proxy.no_proxy(bypassed)))
    }

    pub fn parse_certificates(&self) -> Result<Vec<Certificate>> {
        Certificate::from_pem_bundle(self.certificates.as_bytes())
            .map_err(|_| Error::new(ErrorCode::InvalidInput, "the configured certificates are not in PEM format"))
    }

    /// Returns the host names of the proxies that a client with these settings may use.
    pub fn list_proxy_hosts(&self) -> Vec<String> {
        let variables = match &self.proxy {
            Some(url) => vec![("ALL_PROXY".to_owned(), url.clone())],
            None => read_proxy_variables(),
        };
        parse_proxy_urls(&variables).filter_map(|url| url.host_str().map(str::to_owned)).collect()
    }
}
