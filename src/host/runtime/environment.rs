//! What a cell is given of the machine: its spec, from the grants and the host's environment.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::links::{create_node_link, create_temp_alias, get_node_link};
use crate::error::Result;
use crate::grants::browser::{BROWSER_MEMORY_LIMIT, DOWNLOAD_DIRECTORIES, list_browser_paths};
use crate::grants::directories::{BaseDirectories, resolve_real_path};
use crate::grants::kernel::{FileAccess, Needs};
use crate::grants::programs::find_program;
use crate::grants::{Grants, Permission, Permissions, Preset, Service};
use crate::limits::Limits;
use crate::manifest::tsconfig::read_compiler_options;
use crate::net::{parse_proxy_urls, read_proxy_variables};
use crate::protocol::spec::{CHILD_PROGRAM_NAME, Confinement, LOCALE_VARIABLES, SYSTEM_CERTIFICATES, Spec};
use crate::store::files::{create_private_dir, is_read_only};
use crate::store::workspace::{find_workspace_root, list_siblings};
use crate::store::{Located, PluginDir};

const CERTIFICATE_VARIABLES: [&str; 3] = ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "DENO_CERT"];
/// Deno looks for a program before it checks the grant, so with no `PATH` a denial would not read as one.
const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// What a [`Spec`] says about the plugin, as opposed to the machine.
pub(crate) struct SpecInputs<'a> {
    pub name: String,
    pub located: &'a Located,
    pub dir: &'a PluginDir,
    pub grants: Grants,
    pub withheld: Permissions,
    pub limits: Limits,
}

/// The parts of the host's environment that confine a cell, and that make granted work succeed.
pub(crate) struct HostEnvironment {
    pub directories: BaseDirectories,
    pub audits_everything: bool,
    /// `None` when running unconfined.
    landlock_abi: Option<i32>,
    /// The real path of the program that cells run in.
    program: Option<PathBuf>,
    search_path: Vec<PathBuf>,
    /// Listed for the first cell that needs them, since a directory of them has hundreds of links.
    certificates: OnceLock<Vec<PathBuf>>,
    proxy: Vec<(String, String)>,
    proxy_ports: Vec<u16>,
}

impl HostEnvironment {
    pub fn read(directories: BaseDirectories, landlock_abi: Option<i32>, audits_everything: bool) -> Self {
        let (proxy, path) = (read_proxy_variables(), env::var_os("PATH").unwrap_or_default());
        Self {
            directories,
            audits_everything,
            landlock_abi,
            program: None,
            search_path: env::split_paths(&path).filter(|directory| directory.is_absolute()).collect(),
            certificates: OnceLock::new(),
            proxy_ports: parse_proxy_urls(&proxy).filter_map(|url| url.port_or_known_default()).collect(),
            proxy,
        }
    }

    /// Sets the program that cells run in, which then also serves as their `process.execPath`.
    pub fn with_program(self, program: &Path) -> Self {
        Self {
            program: find_program(&program.to_string_lossy(), &self.search_path)
                .and_then(|path| path.canonicalize().ok()),
            ..self
        }
    }

    /// The value of `process.execPath`: a link to the program, or the real Node where that cannot work, since it
    /// needs the syscall broker and a writable store. Without `may_run_node` the link only has to be denied by name.
    fn prepare_node(&self, may_run_node: bool) -> Option<PathBuf> {
        let link = self.program.as_ref().and_then(|program| {
            let link = get_node_link(&self.directories.store, program);
            (!may_run_node || self.landlock_abi.is_some() && create_node_link(&link, program)).then_some(link)
        });
        link.or_else(|| find_program(CHILD_PROGRAM_NAME, &self.search_path).filter(|_| may_run_node))
    }

    /// The real paths that contain the programs of the plugin's own packages, and its browser.
    fn list_program_paths(&self, located: &Located, grants: &Grants, lone: bool) -> Vec<PathBuf> {
        let mut paths = list_code_directories(located, lone);
        if grants.has_preset(Preset::BROWSER) {
            paths.extend(list_browser_paths(self.directories.home.as_deref()));
        }
        paths.retain(|path| grants.allows_read(path));
        paths.iter().map(|path| if grants.may_run() { resolve_real_path(path) } else { path.clone() }).collect()
    }

    /// Creates the plugin's directories. Gives its cell's spec, and the permissions in that which nobody had to grant.
    pub fn build_spec(&self, inputs: SpecInputs) -> Result<(Spec, Permissions)> {
        let SpecInputs { name, located, dir, mut grants, withheld, mut limits } = inputs;
        let Self { directories, search_path, proxy, proxy_ports, .. } = self;
        let needs_certificates = grants.has_network() || grants.may_run() || grants.has(Service::Native);
        let certificates: &[PathBuf] =
            if needs_certificates { self.certificates.get_or_init(list_certificates) } else { &[] };
        let (package, home) = (&located.package, directories.home.as_deref());
        for path in
            [dir.data(), dir.temp(), located.version.modules(), dir.cache()].iter().filter(|path| !path.is_dir())
        {
            // A read-only store still runs a plugin that needs none of them.
            create_private_dir(path).or_else(|error| if is_read_only(path) { Ok(()) } else { Err(error) })?;
        }
        // A directory that contains the user's home is no plugin's own, whatever files lie in it.
        let lone = package.lone || home.is_some_and(|home| home.starts_with(&package.root));
        let implicit_permissions = self.list_implicit_permissions(located, dir, &grants, lone);
        grants.allow.extend(implicit_permissions.iter().cloned());

        if grants.has_preset(Preset::BROWSER) && limits.memory == Limits::default().memory {
            limits.memory = BROWSER_MEMORY_LIMIT;
        }
        let may_run_node = grants.allows(&Permission::Run(Some(CHILD_PROGRAM_NAME.to_owned())));
        let (node, temp_alias) = (self.prepare_node(may_run_node), create_temp_alias(&dir.temp()));
        let program_paths = self.list_program_paths(located, &grants, lone);
        let mut environment = self.list_variables(dir, &grants, temp_alias.as_deref());
        let runnable_node = node.as_deref().filter(|_| may_run_node);
        if let Some(directory) = runnable_node.and_then(Path::parent) {
            // Where Node is not installed, `node` in a command or a script's first line is the link.
            for (_, value) in environment.iter_mut().filter(|(name, _)| name == "PATH") {
                value.push_str(&format!(":{}", directory.display()));
            }
        }

        let kernel = self.landlock_abi.map(|abi| {
            let workspace = directories.workspace.as_deref();
            let mut program_paths = program_paths.clone();
            program_paths.extend(runnable_node.into_iter().flat_map(|node| [node.to_owned(), "/usr/bin/env".into()]));
            let program_paths = &program_paths;
            let mut rules =
                grants.to_kernel(&Needs { search_path, certificates, proxy_ports, home, workspace, program_paths });
            rules.files.extend([(dir.cache(), FileAccess::Read), (dir.cache(), FileAccess::Write)]);
            Confinement { abi, rules }
        });
        let spec = Spec {
            name,
            root: package.root.clone(),
            entry: package.entry.clone(),
            lone,
            is_main: false,
            store: directories.store.clone(),
            data_directory: dir.data(),
            cache: dir.cache(),
            compiler_options: read_compiler_options(&package.root).ok(),
            working_dir: directories.workspace.clone().unwrap_or_else(|| dir.data()),
            locale: LOCALE_VARIABLES.iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty())),
            environment,
            temp_alias,
            node,
            program_paths,
            certificates: if grants.has_network() { certificates.to_vec() } else { Vec::new() },
            proxy: if grants.has_network() { proxy.clone() } else { Vec::new() },
            grants,
            withheld,
            kernel,
            limits,
            audit: self.audits_everything,
        };
        Ok((spec, implicit_permissions))
    }

    fn list_implicit_permissions(
        &self,
        located: &Located,
        dir: &PluginDir,
        grants: &Grants,
        lone: bool,
    ) -> Permissions {
        let mut readable = list_code_directories(located, lone);
        // A workspace links its packages through a `node_modules` above the plugin, or in it.
        let may_have_links = !lone && (readable.len() > 2 || located.package.root.join("node_modules").is_dir());
        if let Some(workspace_root) = may_have_links.then(|| find_workspace_root(&located.package.root)).flatten()
            && !self.directories.contains_home_or_store(workspace_root)
        {
            readable.extend(list_siblings(workspace_root, &located.package.root).into_iter().map(|(_, root)| root));
        }
        readable.extend([dir.data(), dir.temp()]);
        // A plugin that may run any program may search for it.
        if grants.programs().is_none() {
            let directories =
                self.search_path.iter().filter_map(|written| Some([written.canonicalize().ok()?, written.clone()]));
            let is_public = |[real, _]: &[PathBuf; 2]| {
                !self.directories.contains_home_or_store(real) && !real.starts_with(&self.directories.store)
            };
            readable.extend(directories.filter(is_public).flatten());
        }
        let writable = [dir.data(), dir.temp()].map(|path| Permission::Write(Some(path)));
        readable.into_iter().map(|path| Permission::Read(Some(path))).chain(writable).collect()
    }

    fn list_variables(&self, dir: &PluginDir, grants: &Grants, temp_alias: Option<&Path>) -> Vec<(String, String)> {
        let is_granted = |name: &str| grants.allows(&Permission::Env(Some(name.to_owned())));
        let mut variables: Vec<(String, String)> =
            env::var("TZ").map(|zone| ("TZ".to_owned(), zone)).into_iter().collect();
        if grants.allow.iter().any(|rule| matches!(rule, Permission::Env(_))) {
            let all =
                env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
            // The host's own settings, its LLM key among them, are never a plugin's.
            variables.extend(all.filter(|(name, _)| !name.starts_with("PLUGCELL_") && is_granted(name)));
        }
        let home = self.directories.home.as_ref();
        // Git fails on a config file that exists and cannot be read.
        let is_hidden = |file: &str| grants.may_run() && home.is_some_and(|home| !grants.allows_read(&home.join(file)));
        let paths = [
            ("HOME", home.cloned()),
            ("PATH", (!is_granted("PATH")).then(|| SYSTEM_PATH.into())),
            ("TMPDIR", Some(temp_alias.map_or_else(|| dir.temp(), Path::to_owned))),
            ("XDG_DATA_HOME", Some(dir.data())),
            ("XDG_CACHE_HOME", Some(dir.temp())),
            ("GIT_CONFIG_GLOBAL", is_hidden(".gitconfig").then(|| "/dev/null".into())),
            ("XDG_CONFIG_HOME", is_hidden(".config/git").then(|| dir.data())),
        ];
        let paths = paths.into_iter().chain(crate::dialect::list_data_variables().map(|name| (name, Some(dir.data()))));
        // The variables above hide the user's cache directory from the libraries that look for a browser there.
        let downloads = DOWNLOAD_DIRECTORIES
            .into_iter()
            .filter(|(name, _)| grants.has_preset(Preset::BROWSER) && !is_granted(name));
        let paths = paths.chain(downloads.map(|(name, directory)| (name, home.map(|home| home.join(directory)))));
        variables.extend(paths.filter_map(|(name, path)| Some((name.to_owned(), path?.display().to_string()))));
        variables
    }
}

/// The real paths of the files of certificates that the host's environment names.
fn list_certificates() -> Vec<PathBuf> {
    let named = CERTIFICATE_VARIABLES.iter().filter_map(env::var_os).map(PathBuf::from);
    let directory_list = env::var_os("SSL_CERT_DIR").unwrap_or_default();
    let entries = env::split_paths(&directory_list).flat_map(std::fs::read_dir).flatten().flatten();
    let named = named.chain(entries.map(|entry| entry.path()).filter(|path| path.is_file()));
    let mut certificates: Vec<PathBuf> =
        named.chain(SYSTEM_CERTIFICATES.map(PathBuf::from)).filter_map(|path| path.canonicalize().ok()).collect();
    certificates.sort();
    certificates.dedup();
    certificates
}

/// The directories with the plugin's code: its own, its downloaded modules, and each `node_modules` above it.
fn list_code_directories(located: &Located, lone: bool) -> Vec<PathBuf> {
    let root = &located.package.root;
    let packages = root.ancestors().skip(usize::from(!lone)).map(|directory| directory.join("node_modules"));
    let packages = packages.filter(|directory| directory.symlink_metadata().is_ok_and(|found| found.is_dir()));
    packages.chain([located.version.modules()]).chain((!lone).then(|| root.clone())).collect()
}
