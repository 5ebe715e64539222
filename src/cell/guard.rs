//! Joins the grants to Deno's permission checks, and records what those refuse.

use std::borrow::Cow;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use deno_runtime::deno_permissions::prompter::{GetFormattedStackFn, PermissionPrompter, PromptResponse, set_prompter};
use deno_runtime::deno_permissions::{self as deno, PermissionDescriptorParser, PermissionsContainer};
use serde_json::json;
use sys_traits::impls::RealSys;
use url::Url;

use super::denial::parse_access;
use super::{CELL, Cell, fs};
use crate::confine::{raw, sqlite};
use crate::dialect::list_data_variables;
use crate::error::Error;
use crate::grants::deno::GRANTED_URL;
use crate::grants::{Grants, NetScope, Permission, Service, explain_denial, get_store_help};
use crate::protocol::spec::{Access, SYSTEM_CERTIFICATES};

/// The prefix of a denied URL in Deno's message, which is the only way to carry the URL there.
pub(super) const DENIED_URL_PREFIX: &str = "url:";
/// Likewise for a protected file. Deno denies every path under `/dev` that it does not know.
pub(super) const PROTECTED_PATH_PREFIX: &str = "/dev/protected";

thread_local! {
    /// Whether Deno's latest check was for a write. Deno does not tell its parser the kind of access, but
    /// tells its audit sink just before.
    static IS_WRITE_CHECK: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

impl Cell {
    /// Records a denied access, and returns its error.
    pub(super) fn record_denial(&self, permission: Permission) -> Error {
        let mut error = explain_denial(&self.spec.name, &permission, &self.withheld.load());
        if let Some(help) = get_store_help(&permission, &self.spec.store, &self.spec.data_directory) {
            error = error.with_help(help);
        }
        self.link.notify("access", &json!(Access { permission, allowed: false }));
        error
    }

    /// Records an allowed access, if `spec.audit` is set.
    pub(super) fn record_access(&self, permission: impl FnOnce() -> Permission) {
        if self.spec.audit {
            self.link.notify("access", &json!(Access { permission: permission(), allowed: true }));
        }
    }

    fn build_options(&self, grants: &Grants) -> deno::PermissionsOptions {
        let mut options = grants.to_deno();
        let bundles = SYSTEM_CERTIFICATES.into_iter().filter(|_| grants.has_network());
        let public_files = [fs::NULL_DEVICE, fs::RANDOM_DEVICE].into_iter().chain(bundles);
        options.allow_read.get_or_insert_default().extend(public_files.map(str::to_owned));
        options.allow_write.get_or_insert_default().push(fs::NULL_DEVICE.to_owned());
        // Deno checks a path as it is written. The grants, which have no alias, decide on the real path.
        for paths in [&mut options.allow_read, &mut options.allow_write].into_iter().flatten() {
            paths.extend(self.spec.temp_alias.iter().map(|alias| alias.display().to_string()));
        }
        if std::env::var_os("PATH").is_none_or(|path| path.is_empty()) {
            // Deno fails to look up a name without `PATH`. The prompter matches names too.
            options.allow_run.iter_mut().for_each(|programs| programs.retain(|program| program.contains('/')));
        }
        // Without the exports, the dynamic loader would end the process at an addon's first call.
        options.allow_ffi = (grants.has(Service::Native) && raw::exports_node_api()).then(Vec::new);
        if self.spec.audit {
            // Deno reports no subprocess to its audit sink, so each goes to the prompter instead.
            (options.allow_run, options.prompt) = (None, true);
        }
        options
    }

    /// Installs the process-wide permission hooks, and returns Deno's container for the initial grants.
    pub(super) fn install_permissions(&self) -> io::Result<PermissionsContainer> {
        set_prompter(Box::new(GrantsPrompter));
        sqlite::restrict_files(fs::open_for_sqlite)?;
        if self.needs_protection() || self.spec.audit {
            let _ = deno::AUDIT_SINK.set(deno::AuditSink::Otel(observe_check));
        }
        create_container(&self.build_options(&self.grants.load()))
    }

    /// Replaces the cell's grants and the main isolate's `container`.
    ///
    /// Running Workers share the previous container, which can only lose permissions. It loses every
    /// permission of each kind that has changed.
    pub(super) fn narrow_grants(&self, grants: Grants, container: &mut PermissionsContainer) -> io::Result<()> {
        let stale = std::mem::replace(container, create_container(&self.build_options(&grants))?);
        let previous = self.grants.swap(Arc::new(grants));
        let current = self.grants.load();
        let changed = &(&previous.allow ^ &current.allow) | &(&previous.deny ^ &current.deny);
        for rule in &changed {
            match rule {
                Permission::Read(_) => stale.revoke_read(None).map(drop).map_err(io::Error::other)?,
                Permission::Write(_) => stale.revoke_write(None).map(drop).map_err(io::Error::other)?,
                Permission::Net(_) => stale.revoke_net(None).map(drop).map_err(io::Error::other)?,
                Permission::Run(_) => stale.revoke_run(None).map(drop).map_err(io::Error::other)?,
                _ => {}
            }
        }
        Ok(())
    }
}

/// The container of an isolate that is starting. Node's start-up reads variables, and only granted ones exist.
pub(super) fn create_startup_container() -> io::Result<PermissionsContainer> {
    create_container(&deno::PermissionsOptions { allow_env: Some(Vec::new()), ..Default::default() })
}

pub(super) fn create_container(options: &deno::PermissionsOptions) -> io::Result<PermissionsContainer> {
    let parser = Parser::new();
    let permissions = deno::Permissions::from_options(&parser, options).map_err(io::Error::other)?;
    Ok(PermissionsContainer::new(Arc::new(parser), permissions))
}

/// Whether plugcell or the runtime sets or reads the environment variable `name` in every cell.
fn is_runtime_variable(name: &str) -> bool {
    ["HOME", "TMPDIR", "TZ", "NO_COLOR"].contains(&name)
        || list_data_variables().any(|variable| variable == name)
        || name.starts_with("XDG_")
        || name.starts_with("NODE_")
}

/// Deno's audit sink, called before each check. Files and URLs are recorded where they are used.
fn observe_check(kind: &str, value: &str, _stack: Option<&[String]>) {
    IS_WRITE_CHECK.set(kind == "write");
    let Some(cell) = CELL.get().filter(|cell| cell.spec.audit) else { return };
    let grants = cell.grants.load();
    match (kind, value.parse::<NetScope>()) {
        ("env", _) if value != "null" && !is_runtime_variable(value) => {
            let access = Permission::Env(Some(value.to_owned()));
            if grants.allows(&access) {
                cell.record_access(|| access);
            }
        }
        ("net", Ok(scope)) if scope.secure.is_none() && scope.port.is_some() && grants.allows_net(&scope) => {
            cell.record_access(|| Permission::Net(Some(scope)));
        }
        _ => {}
    }
}

/// Decides the checks that Deno's lists leave open. Deno caches each decision.
struct GrantsPrompter;

impl PermissionPrompter for GrantsPrompter {
    fn prompt(
        &mut self,
        message: &str,
        _: &str,
        _: Option<&str>,
        _: bool,
        _: Option<GetFormattedStackFn>,
    ) -> PromptResponse {
        let allowed = CELL.get().zip(parse_access(message)).is_some_and(|(cell, access)| match &access {
            Permission::Net(Some(scope)) => cell.grants.load().allows_net(scope),
            Permission::Run(Some(program)) if cell.spec.audit => {
                let is_shell = matches!(program.as_str(), "sh" | "/bin/sh") && cell.grants.load().may_run();
                let name = Path::new(program).file_name().map(|name| name.to_string_lossy().into_owned());
                let allowed =
                    is_shell || cell.may_run_program(program) || cell.grants.load().allows(&Permission::Run(name));
                allowed.then(|| cell.record_access(|| access.clone())).is_some()
            }
            Permission::Run(Some(program)) => cell.may_run_program(program),
            _ => false,
        });
        if allowed { PromptResponse::Allow } else { PromptResponse::Deny }
    }
}

/// Deno's own parser, except that it checks the whole URL of a fetch, a redirect or a WebSocket, and
/// denies a write that would follow links to a protected file.
#[derive(Debug)]
struct Parser(deno::RuntimePermissionDescriptorParser<RealSys>);

impl Parser {
    fn new() -> Self {
        Self(deno::RuntimePermissionDescriptorParser::new(RealSys))
    }
}

macro_rules! delegate_to_deno {
    ($($method:ident $(<$life:lifetime>)? ($input:ty) -> $output:ty, $error:ident;)*) => {$(
        fn $method $(<$life>)? (&self, input: $input) -> Result<$output, deno::$error> {
            self.0.$method(input)
        }
    )*};
}

impl PermissionDescriptorParser for Parser {
    fn parse_net_descriptor_from_url(
        &self,
        url: &Url,
    ) -> Result<deno::NetDescriptor, deno::NetDescriptorFromUrlParseError> {
        let scope =
            NetScope::of_url(url).ok_or_else(|| deno::NetDescriptorFromUrlParseError::MissingHost(url.clone()))?;
        Ok(match CELL.get().filter(|cell| cell.grants.load().allows_net(&scope)) {
            Some(cell) => {
                cell.record_access(|| Permission::Net(Some(scope)));
                deno::NetDescriptor::parse_for_list(GRANTED_URL).expect("a valid descriptor")
            }
            None => deno::NetDescriptor(deno::Host::UnixSocket(format!("{DENIED_URL_PREFIX}{scope}").into()), None),
        })
    }

    /// Deno's own reads no range of IPv6 addresses.
    fn parse_net_descriptor(&self, text: &str) -> Result<deno::NetDescriptor, deno::NetDescriptorParseError> {
        text.parse().map_or_else(
            |_| self.0.parse_net_descriptor(text),
            |range| Ok(deno::NetDescriptor(deno::Host::IpSubnet(range), None)),
        )
    }

    /// Programs take an empty path for one that is missing, as the kernel does.
    fn parse_path_query<'a>(
        &self,
        path: Cow<'a, Path>,
    ) -> Result<deno::PathQueryDescriptor<'a>, deno::PathResolveError> {
        if path.as_os_str().is_empty() {
            return Err(deno::PathResolveError::NotFound(nix::Error::ENOENT.into()));
        }
        self.0.parse_path_query(path)
    }

    /// Deno calls this after `path` has passed its lists, for each operation that follows links.
    fn parse_special_file_descriptor<'a>(
        &self,
        path: deno::PathQueryDescriptor<'a>,
    ) -> Result<deno::SpecialFilePathQueryDescriptor<'a>, deno::PathResolveError> {
        let writer = CELL.get().filter(|_| IS_WRITE_CHECK.take());
        let path = match writer.and_then(|cell| cell.find_protected_target(&path.as_descriptor().into_path_buf())) {
            Some(target) => {
                let denied_path = PathBuf::from(format!("{PROTECTED_PATH_PREFIX}{}", target.display()));
                deno::PathQueryDescriptor::new_known_absolute(denied_path.into())
            }
            None => path,
        };
        self.0.parse_special_file_descriptor(path)
    }

    delegate_to_deno! {
        parse_read_descriptor(&str) -> deno::ReadDescriptor, PathResolveError;
        parse_write_descriptor(&str) -> deno::WriteDescriptor, PathResolveError;
        parse_import_descriptor(&str) -> deno::ImportDescriptor, NetDescriptorParseError;
        parse_env_descriptor(&str) -> deno::EnvDescriptor, EnvDescriptorParseError;
        parse_sys_descriptor(&str) -> deno::SysDescriptor, SysDescriptorParseError;
        parse_allow_run_descriptor(&str) -> deno::AllowRunDescriptorParseResult, RunDescriptorParseError;
        parse_deny_run_descriptor(&str) -> deno::DenyRunDescriptor, PathResolveError;
        parse_ffi_descriptor(&str) -> deno::FfiDescriptor, PathResolveError;
        parse_net_query(&str) -> deno::NetDescriptor, NetDescriptorParseError;
        parse_run_query<'a>(&'a str) -> deno::RunQueryDescriptor<'a>, RunDescriptorParseError;
    }
}
