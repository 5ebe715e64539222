//! What `preset:browser` adds to its grants, so that Chromium and Chrome can run.

use std::path::{Path, PathBuf};

use super::kernel::{FileAccess, Needs};
use super::programs::list_launcher_utilities;
use super::{Permission, Preset};

/// The memory limit of a plugin with the preset, unless the operator has set another than the default.
pub(crate) const BROWSER_MEMORY_LIMIT: usize = 2 << 30;

/// Where Playwright and Puppeteer download browsers, under the home, with the variable that tells each so.
pub(crate) const DOWNLOAD_DIRECTORIES: [(&str, &str); 2] =
    [("PLAYWRIGHT_BROWSERS_PATH", ".cache/ms-playwright"), ("PUPPETEER_CACHE_DIR", ".cache/puppeteer")];

/// The configuration, font caches and machine-wide statistics that the browser reads.
const SUPPORT: &str = "/etc/chromium /etc/chromium.d /etc/chromium-browser /etc/opt/chrome /etc/vulkan /etc/gnutls \
    /var/cache/fontconfig /proc/stat /proc/filesystems /proc/sys/fs/inotify";

/// The browser's launchers and installation directories, which are the paths that the preset may read.
pub(crate) fn list_browser_paths(home: Option<&Path>) -> Vec<PathBuf> {
    let to_absolute = |permission: Permission| match permission.path()?.strip_prefix("~") {
        Ok(rest) => Some(home?.join(rest)),
        Err(_) => permission.path().map(Path::to_owned),
    };
    Preset::BROWSER.permissions().filter_map(to_absolute).collect()
}

pub(super) fn list_browser_files(needs: &Needs) -> Vec<(PathBuf, FileAccess)> {
    let programs = list_browser_paths(needs.home).into_iter().chain(["/usr/bin/findmnt".into()]);
    let support = SUPPORT.split_whitespace().map(|path| (path.into(), FileAccess::Read));
    programs.map(|path| (path, FileAccess::Execute)).chain(support).chain(list_launcher_utilities(needs)).collect()
}
