//! The flags that every subcommand shares, and the host and loads that they describe.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use serde_json::Value;

use super::server_arguments::ARGUMENTS_SETTING;
use super::signals::{run_until_interrupted, shut_down};
use super::{print, prompt};
use crate::error::{Error, ErrorCode, Result};
use crate::grants::directories::resolve_base_directories;
use crate::host::{Consent, LoadOptions};
use crate::install::select::{Selection, select_plugins};
use crate::json::Object;
use crate::llm::OpenAi;
use crate::store::Store;
use crate::{Dialect, Host, HostBuilder, Limits, Load, Permission, Permissions, Plugin};

/// A flag that takes an optional list after `=`, and may be repeated.
macro_rules! permission_flags {
    ($($(#[$doc:meta])* $field:ident: $value:literal,)*) => {
        #[derive(Args, Clone, Debug)]
        #[command(next_help_heading = "Permissions")]
        struct PermissionFlags {
            $(
                $(#[$doc])*
                #[arg(long, global = true, value_name = $value, num_args = 0..=1, require_equals = true)]
                #[arg(value_delimiter = ',', default_missing_value = "*")]
                $field: Vec<String>,
            )*
            /// Grant services or presets: memory, memory:read, llm, tools, calls, agent, preset:git, …
            #[arg(long, global = true, value_name = "SERVICE", value_delimiter = ',')]
            allow: Vec<Permission>,
            /// Take services away
            #[arg(long, global = true, value_name = "SERVICE", value_delimiter = ',')]
            deny: Vec<Permission>,
        }
    };
}

permission_flags! {
    /// Grant hosts, host:ports or URL prefixes; alone, every public address
    allow_net: "HOSTS",
    /// Grant reading these paths; alone, the workspace
    allow_read: "PATHS",
    /// Grant writing these paths; alone, the workspace
    allow_write: "PATHS",
    /// Grant these environment variables; alone, all
    allow_env: "NAMES",
    /// Grant running these programs; alone, any
    allow_run: "PROGRAMS",
    /// Take network access away, whoever granted it
    deny_net: "HOSTS",
    /// Take reading away
    deny_read: "PATHS",
    /// Take writing away
    deny_write: "PATHS",
    /// Take environment variables away
    deny_env: "NAMES",
    /// Take programs away
    deny_run: "PROGRAMS",
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Limits")]
struct LimitFlags {
    /// The deadline of one call, such as 500ms or 10m [default: 30s]
    #[arg(long, global = true, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// The deadline of loading and of clean-up [default: --timeout]
    #[arg(long, global = true, value_name = "TIME", value_parser = parse_duration)]
    load_timeout: Option<Duration>,
    /// The deadline of a gate or a listener [default: 5s]
    #[arg(long, global = true, value_name = "TIME", value_parser = parse_duration)]
    hook_timeout: Option<Duration>,
    /// Stop an MCP server that has been unused for this long; it loses its state [default: never]
    #[arg(long, global = true, value_name = "TIME", value_parser = parse_duration)]
    idle_timeout: Option<Duration>,
    /// Heap, buffers, WebAssembly memory and subprocesses together [default: 512MB]
    #[arg(long, global = true, value_name = "SIZE", value_parser = parse_size)]
    max_memory: Option<usize>,
    /// One input or result [default: 64MB]
    #[arg(long, global = true, value_name = "SIZE", value_parser = parse_size)]
    max_message: Option<usize>,
    /// Stored state [default: 64MB]
    #[arg(long, global = true, value_name = "SIZE", value_parser = parse_size)]
    max_state: Option<usize>,
    /// Levels of nesting in an input or a result [default: 100]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u8).range(8..=120))]
    max_nesting: Option<u8>,
    /// Subprocesses alive at once [default: 64]
    #[arg(long, global = true, value_name = "N")]
    max_subprocesses: Option<usize>,
    /// Log records a second [default: 2000]
    #[arg(long, global = true, value_name = "N")]
    max_log_rate: Option<u32>,
    /// Calls running at once [default: 256]
    #[arg(long, global = true, value_name = "N")]
    max_calls: Option<usize>,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Common options")]
pub(super) struct Flags {
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Accept the sensitive permissions that plugins ask for: programs, variables, changing your files
    /// or the agent's memory, and reading those together with network access
    #[arg(long, short, global = true)]
    pub yes: bool,
    /// Give a setting a value for this run: KEY=VALUE, or KEY=env:NAME
    #[arg(long, global = true, value_name = "KEY=VALUE")]
    config: Vec<String>,
    /// What unscoped file permissions mean [default: the working directory]
    #[arg(long, global = true, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// The store [default: $PLUGCELL_HOME, or ~/.cortex]
    #[arg(long, global = true, value_name = "DIR")]
    pub home: Option<PathBuf>,
    /// Override the dialect: cortex, timps, dsh, clarkos, allternit or mcp
    #[arg(long, global = true, value_name = "NAME")]
    pub dialect: Option<Dialect>,
    /// Choose the export that is the plugin
    #[arg(long, global = true, value_name = "NAME")]
    pub export: Option<String>,
    /// Load this plugin too, such as a guard, a provider or a dependency
    #[arg(long, global = true, value_name = "PLUGIN")]
    pub with: Vec<String>,
    /// An OpenAI-compatible endpoint for plugins; its key is $PLUGCELL_LLM_KEY
    #[arg(long, global = true, value_name = "URL", env = "PLUGCELL_LLM_URL", hide_env_values = true)]
    llm_url: Option<String>,
    /// The model to ask there
    #[arg(long, global = true, value_name = "NAME", env = "PLUGCELL_LLM_MODEL", default_value = "default")]
    llm_model: String,
    /// Give cells V8's helper threads: a slower start, and faster computing
    #[arg(long, global = true)]
    threaded: bool,
    /// Record every access in the audit trail, not only denials
    #[arg(long, global = true)]
    audit: bool,
    /// Run without the kernel's confinement
    #[arg(long, global = true)]
    unconfined: bool,
    /// Show plugins' debug records too
    #[arg(long, global = true)]
    debug: bool,
    /// The words after `--`.
    #[arg(skip)]
    pub server_arguments: Option<Vec<String>>,
    #[command(flatten)]
    permissions: PermissionFlags,
    #[command(flatten)]
    limits: LimitFlags,
}

impl Flags {
    pub fn limits(&self) -> Limits {
        let (given, defaults) = (&self.limits, Limits::default());
        Limits {
            call_timeout: given.timeout.unwrap_or(defaults.call_timeout),
            load_timeout: given.load_timeout.or(given.timeout).unwrap_or(defaults.load_timeout),
            hook_timeout: given.hook_timeout.unwrap_or(defaults.hook_timeout),
            memory: given.max_memory.unwrap_or(defaults.memory),
            subprocesses: given.max_subprocesses.unwrap_or(defaults.subprocesses),
            message_size: given.max_message.unwrap_or(defaults.message_size),
            nesting: given.max_nesting.map_or(defaults.nesting, usize::from),
            state_size: given.max_state.unwrap_or(defaults.state_size),
            log_rate: given.max_log_rate.unwrap_or(defaults.log_rate),
            calls_in_flight: given.max_calls.unwrap_or(defaults.calls_in_flight),
        }
    }

    /// The store, for subcommands that start no cell.
    pub fn store(&self) -> Result<Store> {
        Ok(Store::new(resolve_base_directories(self.home.clone(), None)?.store))
    }

    /// A host as the flags describe it, which logs to stderr.
    pub fn builder(&self) -> HostBuilder {
        let mut builder = Host::builder().limits(self.limits()).log(print::Stderr { debug: self.debug });
        builder = self.home.iter().fold(builder, HostBuilder::home);
        builder = self.workspace.iter().fold(builder, HostBuilder::workspace);
        if let Some(url) = &self.llm_url {
            builder = builder
                .llm(OpenAi::new(url, &self.llm_model).key(std::env::var("PLUGCELL_LLM_KEY").unwrap_or_default()));
        }
        if self.audit {
            builder = builder.audit_everything();
        }
        if self.unconfined { builder.unconfined() } else { builder }
    }

    /// What `--allow…` grants, and what `--deny…` takes away.
    pub fn parse_permissions(&self) -> Result<(Permissions, Permissions)> {
        let flags = &self.permissions;
        let allowed = [&flags.allow_net, &flags.allow_read, &flags.allow_write, &flags.allow_env, &flags.allow_run];
        let denied = [&flags.deny_net, &flags.deny_read, &flags.deny_write, &flags.deny_env, &flags.deny_run];
        Ok((collect_permissions(allowed, &flags.allow)?, collect_permissions(denied, &flags.deny)?))
    }

    /// What `--config` and `-- ARGS` set.
    fn parse_settings(&self) -> Result<Object> {
        let mut settings = Object::new();
        for assignment in &self.config {
            let (key, value) = parse_setting(assignment)?;
            super::input::insert_at(&mut settings, &key, value);
        }
        if let Some(arguments) = &self.server_arguments {
            settings.insert(ARGUMENTS_SETTING.to_owned(), arguments.clone().into());
        }
        Ok(settings)
    }

    /// The options of each plugin that the operator named.
    pub fn build_load_options(&self) -> Result<LoadOptions> {
        let (allow, deny) = self.parse_permissions()?;
        let consent = match (self.yes, prompt::has_terminal()) {
            (true, _) => Consent::Accept,
            (false, true) => Consent::Ask(Arc::new(prompt::ask_for_consent)),
            (false, false) => Consent::Withhold,
        };
        Ok(LoadOptions {
            allow,
            deny,
            consent,
            settings: self.parse_settings()?,
            dialect: self.dialect,
            export: self.export.clone(),
            threaded: self.threaded,
            idle_timeout: self.limits.idle_timeout,
            ..LoadOptions::default()
        })
    }

    /// Applies the flags to a load.
    pub fn apply(&self, load: Load) -> Result<Load> {
        Ok(load.with_options(self.build_load_options()?))
    }

    /// Selects `sources` and each `--with`. Only the last of `sources` gets the arguments after `--`.
    pub async fn select_plugins(&self, host: &Host, options: &LoadOptions, sources: &[String]) -> Result<Selection> {
        let mut options = options.clone();
        let arguments = self.server_arguments.as_ref().and_then(|_| options.settings.shift_remove(ARGUMENTS_SETTING));
        let mut selection = select_plugins(host, &options, &self.with, sources).await?;
        if let Some(arguments) = arguments {
            let server = selection.loads.pop().map(|load| load.config(ARGUMENTS_SETTING, arguments));
            selection.loads.extend(server);
        }
        Ok(selection)
    }

    /// Loads `sources`, each `--with` and their dependencies, which must all load. Returns the
    /// plugins of `sources`: more than one for a source that is a list.
    pub async fn load_each(&self, host: &Host, sources: &[String], purpose: LoadPurpose) -> Result<Vec<Plugin>> {
        let mut selection = self.select_plugins(host, &self.build_load_options()?, sources).await?;
        if purpose == LoadPurpose::Describe {
            selection.loads = selection.loads.into_iter().map(Load::describe_only).collect();
        }
        let (mut plugins, mut companions) = (Vec::new(), Vec::new());
        for (source, plugin) in host.load_all(selection.loads).await {
            if selection.companions.contains(&source) { &mut companions } else { &mut plugins }.push(plugin?);
        }
        if purpose == LoadPurpose::Call {
            host.check_guard_consent()?;
        }
        Ok(if plugins.is_empty() { companions } else { plugins })
    }

    /// Loads `sources`, passes them to `work`, and then lets every plugin clean up, even after a signal.
    pub async fn with_plugins<T>(
        &self,
        sources: &[String],
        purpose: LoadPurpose,
        work: impl AsyncFnOnce(&Host, Vec<Plugin>) -> Result<T>,
    ) -> Result<T> {
        let host = self.builder().spares(0).build().await?;
        let result = run_until_interrupted(async { work(&host, self.load_each(&host, sources, purpose).await?).await });
        let result = result.await;
        // What `work` did has happened, so this failure must not replace its result.
        if let Err(error) = shut_down(&host).await {
            print::note(&format!("warning: clean-up failed, and unawaited writes may be lost: {error}"));
        }
        result
    }
}

/// Why a command loads plugins.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LoadPurpose {
    Call,
    /// Their code gets neither the network nor the user's data.
    Describe,
}

/// On the command line a relative path is relative to the working directory.
fn collect_permissions(lists: [&Vec<String>; 5], others: &[Permission]) -> Result<Permissions> {
    let make_absolute =
        |path: PathBuf| if path.starts_with("~") { path } else { std::path::absolute(&path).unwrap_or(path) };
    let kinds = ["net", "read", "write", "env", "run"].into_iter().zip(lists);
    let scoped = kinds.flat_map(|(kind, scopes)| scopes.iter().map(move |scope| format!("{kind}:{scope}").parse()));
    let absolute = scoped.chain(others.iter().cloned().map(Ok)).map(|permission| match permission? {
        Permission::Read(path) => Ok(Permission::Read(path.map(make_absolute))),
        Permission::Write(path) => Ok(Permission::Write(path.map(make_absolute))),
        other => Ok(other),
    });
    absolute.collect()
}

/// `KEY=VALUE`, where the value is JSON, text, or `env:NAME`.
pub(super) fn parse_setting(assignment: &str) -> Result<(String, Value)> {
    let invalid = |message: String| Error::new(ErrorCode::InvalidInput, message);
    let (key, text) =
        assignment.split_once('=').ok_or_else(|| invalid(format!("\"{assignment}\" is not KEY=VALUE")))?;
    let value = match text.strip_prefix("env:") {
        Some(name) => std::env::var(name).map_err(|cause| invalid(format!("{key}: {name}: {cause}")))?.into(),
        None => super::input::guess(text),
    };
    Ok((key.to_owned(), value))
}

pub(super) fn parse_duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(text).ok()).filter(|duration| !duration.is_zero());
    duration.ok_or_else(|| "expected a time such as 500ms, 30s or 10m".to_owned())
}

pub(super) fn parse_size(text: &str) -> Result<usize, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power =
        ["", "k", "m", "g"].iter().position(|prefix| unit.to_lowercase().trim_end_matches(['b', 'i']) == *prefix);
    match (number.trim().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number >= 1.0 || number > 0.0 && power > 0 => {
            Ok((number * 1024_f64.powi(power as i32)).min(1e15) as usize)
        }
        _ => Err("expected a size such as 64KB, 256MB or 2GB".to_owned()),
    }
}
