//! The successful cases of Node's resolution algorithms, with every lookup traced.
//!
//! `None` means a failure, a denied lookup or a rare case. The caller then runs Deno's resolver,
//! which has the error messages.

use std::path::{Path, PathBuf};

use deno_package_json::PackageJson;
use node_resolver::{NodeResolutionKind, ResolutionMode};

use super::{Resolver, is_path_specifier};
use crate::compile::lookup::FileKind;
use crate::compile::project::split_package;

/// Whether a candidate matched. The outer `None` ends the search.
type Search = Option<Option<PathBuf>>;

fn append_extension(path: &Path, extension: &str) -> PathBuf {
    let mut extended = path.as_os_str().to_owned();
    extended.push(extension);
    extended.into()
}

impl Resolver {
    /// The real path of the file that `require(request)` loads. `directories` are the parent's
    /// directory or its `node_modules` directories, and each of `extensions` starts with a dot.
    pub fn find_required(&self, request: &str, directories: &[&str], extensions: &[&str]) -> Option<PathBuf> {
        let is_directory_only = matches!(request.rsplit('/').next(), Some("" | "." | ".."));
        let directories: &[&str] = if request.starts_with('/') { &["/"] } else { directories };
        for &directory in directories {
            let directory = Some(Path::new(directory)).filter(|directory| directory.is_absolute())?;
            if !is_path_specifier(request) {
                if self.look_up(directory)?.kind != FileKind::Directory {
                    continue;
                }
                let (name, subpath) = split_package(request);
                let status = self.look_up(&directory.join(name))?;
                if status.kind == FileKind::Directory
                    && let Some(package) =
                        self.packages.load_package_json(&status.real_path.join("package.json")).ok()?
                    && package.exports.is_some()
                {
                    return self.find_file(&self.find_export(&package, subpath, ResolutionMode::Require)?, &[""])?;
                }
            }
            let base = deno_core::normalize_path(directory.join(request).into());
            let status = self.look_up(&base)?;
            let mut found = match status.kind {
                _ if is_directory_only => None,
                FileKind::File => Some(status.real_path.clone()),
                _ => self.find_file(&base, extensions)?,
            };
            if found.is_none() && status.kind == FileKind::Directory {
                found = self.find_main(&status.real_path, extensions)?;
            }
            if found.is_some() {
                return found;
            }
        }
        None
    }

    /// The path that a bare `specifier` means when the file `referrer` imports it. It may not exist.
    pub(super) fn find_imported(&self, specifier: &str, referrer: &Path) -> Option<PathBuf> {
        if specifier.contains(['#', '?', '%', '\\']) || specifier.split('/').any(|part| matches!(part, "" | "." | ".."))
        {
            return None;
        }
        let (name, subpath) = split_package(specifier);
        if let Some(target) = self.find_own_export(specifier, referrer, ResolutionMode::Import)? {
            return Some(target);
        }
        for ancestor in referrer.ancestors().skip(1) {
            let modules =
                if ancestor.ends_with("node_modules") { ancestor.into() } else { ancestor.join("node_modules") };
            if self.look_up(&modules)?.kind != FileKind::Directory {
                continue;
            }
            let status = self.look_up(&modules.join(name))?;
            if status.kind == FileKind::Directory {
                return match self.packages.load_package_json(&status.real_path.join("package.json")).ok()? {
                    Some(package) if package.exports.is_some() => {
                        self.find_export(&package, subpath, ResolutionMode::Import)
                    }
                    _ if subpath.is_empty() => self.find_main(&status.real_path, &[".js"])?,
                    _ => Some(status.real_path.join(&subpath[1..])),
                };
            }
        }
        None
    }

    /// The target of a bare `specifier` that names the package which contains the file `referrer`.
    pub fn find_own_export(&self, specifier: &str, referrer: &Path, mode: ResolutionMode) -> Search {
        let (name, subpath) = split_package(specifier);
        match self.packages.get_closest_package_json(referrer).ok()? {
            Some(own) if own.name.as_deref() == Some(name) && own.exports.is_some() => {
                self.find_export(&own, subpath, mode).map(Some)
            }
            _ => Some(None),
        }
    }

    /// Whether the nearest `package.json` above `file`, and below any `node_modules`, has `"type": "module"`.
    pub fn is_in_module_package(&self, file: &Path) -> bool {
        let mut directories = file.ancestors().skip(1).take_while(|directory| !directory.ends_with("node_modules"));
        let read = |directory: &Path| self.packages.load_package_json(&directory.join("package.json")).transpose();
        directories.find_map(read).is_some_and(|package| package.is_ok_and(|package| package.typ == "module"))
    }

    /// The target in the `exports` of `package` for `subpath`, which is empty or starts with a slash.
    fn find_export(&self, package: &PackageJson, subpath: &str, mode: ResolutionMode) -> Option<PathBuf> {
        let (subpath, exports) = (format!(".{subpath}"), package.exports.as_ref()?);
        let (conditions, kind) = (mode.default_conditions(), NodeResolutionKind::Execution);
        let target = self.node.package_exports_resolve(&package.path, &subpath, exports, None, mode, conditions, kind);
        target.ok()?.into_path().ok()
    }

    /// The first file that is `stem` with one of `extensions`.
    fn find_file(&self, stem: &Path, extensions: &[&str]) -> Search {
        for extension in extensions {
            let status = self.look_up(&append_extension(stem, extension))?;
            if status.kind == FileKind::File {
                return Some(Some(status.real_path.clone()));
            }
        }
        Some(None)
    }

    /// The `main` of the package in `directory`, or its index if it names none.
    fn find_main(&self, directory: &Path, extensions: &[&str]) -> Search {
        let package = self.packages.load_package_json(&directory.join("package.json")).ok()?;
        let Some(main) = package.as_ref().and_then(|package| package.main.as_deref()) else {
            return self.find_file(&directory.join("index"), extensions);
        };
        let main = deno_core::normalize_path(directory.join(main).into());
        for (stem, extensions) in [(&*main, &[""][..]), (&*main, extensions), (&*main.join("index"), extensions)] {
            if let Some(found) = self.find_file(stem, extensions)? {
                return Some(Some(found));
            }
        }
        None
    }
}
