//! The cell's side of the ops that describe the system: memory, the kernel, the locale and the proxy.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::OnceLock;

use deno_core::futures::future::LocalBoxFuture;
use deno_core::{OpState, v8};
use deno_error::JsErrorBox;
use nix::sys::resource::{UsageWho, getrusage};
use plugcell_runtime_snapshot::{Destination, System};
use serde_json::Value;

use super::{CELL, denial, fs, proxy};
use crate::confine::{locale, pages, raw};
use crate::protocol::spec::{LOCALE_VARIABLES, Spec};

static STATM: OnceLock<File> = OnceLock::new();

/// Opens the file with this process's resident size. Confinement hides `/proc`, so this comes before it.
pub(super) fn open_memory_statistics() {
    if let Ok(statm) = File::open("/proc/self/statm") {
        let _ = STATM.set(statm);
    }
}

/// Returns ICU's identifier for a POSIX locale `name` such as `de_DE.UTF-8`, or `None` for the C locale.
fn parse_locale(name: &str) -> Option<&str> {
    let identifier = name.split(['.', '@']).next()?;
    let is_valid = identifier.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    (is_valid && !["", "C", "POSIX"].contains(&identifier)).then_some(identifier)
}

/// Sets the default locale of `Intl`: the one in the cell's own variables, or else the operator's.
pub(super) fn apply_locale(isolate: &mut v8::Isolate, spec: &Spec) {
    let find_variable = |name: &&str| spec.environment.iter().find(|(key, value)| key == name && !value.is_empty());
    let own_locale = LOCALE_VARIABLES.iter().find_map(find_variable).map(|(_, value)| value);
    let identifier = own_locale.or(spec.locale.as_ref()).and_then(|name| parse_locale(name));
    // The template has that one, and a change discards its optimized code.
    if let Some(identifier) = identifier.filter(|identifier| *identifier != "en_US") {
        locale::set_default_locale(isolate, identifier);
    }
}

pub(super) struct CellSystem;

impl System for CellSystem {
    fn get_denial_properties(&self, message: &str) -> Value {
        denial::get_node_properties(message)
    }

    fn stat_known_directory(&self, path: &Path) -> io::Result<Option<Value>> {
        fs::stat_known_directory(path)
    }

    fn get_resident_size(&self) -> usize {
        // A child of `process.execPath` is confined from its start, and knows only its peak.
        let get_peak_size = || getrusage(UsageWho::RUSAGE_SELF).map_or(0, |usage| usage.max_rss() as usize * 1024);
        STATM.get().and_then(|statm| pages::read_resident_size(statm).ok()).unwrap_or_else(get_peak_size)
    }

    fn get_os_release(&self) -> String {
        raw::get_kernel_release()
    }

    fn get_libc_version(&self) -> String {
        raw::get_libc_version()
    }

    fn has_proxy(&self) -> bool {
        CELL.get().is_some_and(|cell| cell.spec.proxy.iter().any(|(name, _)| name != "NO_PROXY"))
    }

    fn is_proxied(&self, destination: &Destination) -> bool {
        CELL.get().is_some_and(|cell| proxy::find_route(&cell.spec.proxy, destination).is_some())
    }

    fn connect_through_proxy(
        &self,
        state: &mut OpState,
        destination: Destination,
    ) -> LocalBoxFuture<'static, Result<i32, JsErrorBox>> {
        let connector = proxy::Connector::new(state, &destination);
        Box::pin(async move { connector?.open_socket().await })
    }
}

#[cfg(test)]
mod tests {
    use super::parse_locale;

    #[test]
    fn a_locale_loses_its_encoding_and_modifier() {
        for (name, expected) in
            [("de_DE.UTF-8", Some("de_DE")), ("fr_BE@euro", Some("fr_BE")), ("C.UTF-8", None), ("/a\0", None)]
        {
            assert_eq!(parse_locale(name), expected);
        }
    }
}
