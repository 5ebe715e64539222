//! A cached reader of `package.json` files, for Node's resolution algorithm.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use deno_package_json::{PackageJsonCache, PackageJsonCacheResult, PackageJsonRc};
use node_resolver::PackageJsonResolver;
use parking_lot::Mutex;
use sys_traits::impls::RealSys;

use super::lookup::{self, FileKind};

/// A file's stamp from before it was read, and its contents once it has been.
type CacheEntry = (Option<u64>, Option<PackageJsonRc>);

#[derive(Debug)]
struct Cache {
    entries: Mutex<HashMap<OsString, CacheEntry>>,
    may_read: fn(&Path) -> bool,
}

impl PackageJsonCache for Cache {
    fn get(&self, path: &Path) -> PackageJsonCacheResult {
        let status = lookup::observe(path, true, (self.may_read)(path));
        let Some(status) = status.filter(|status| status.kind == FileKind::File) else {
            return PackageJsonCacheResult::Hit(None);
        };
        let mut entries = self.entries.lock();
        if let Some((stamp, Some(package))) = entries.get(path.as_os_str())
            && stamp.is_some_and(|stamp| Some(stamp) == status.stamp)
        {
            return PackageJsonCacheResult::Hit(Some(package.clone()));
        }
        entries.insert(path.into(), (status.stamp, None));
        PackageJsonCacheResult::NotCached
    }

    fn set(&self, path: PathBuf, package: Option<PackageJsonRc>) {
        if let Some((_, contents)) = self.entries.lock().get_mut(path.as_os_str()) {
            *contents = package;
        }
    }
}

/// Creates a reader that treats a file as missing if `may_read` returns false for its path.
pub(crate) fn create_reader(may_read: fn(&Path) -> bool) -> Arc<PackageJsonResolver<RealSys>> {
    Arc::new(PackageJsonResolver::new(RealSys, Some(Arc::new(Cache { entries: Mutex::default(), may_read }))))
}
