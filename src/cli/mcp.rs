//! `plugcell mcp`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use serde_json::json;

use super::flags::Flags;
use super::served::Served;
use super::signals::{shut_down, wait_for_stop_signal};
use super::{Verdict, print};
use crate::error::{Error, ErrorCode, Result};
use crate::grants::directories::resolve_base_directories;
use crate::host::Consent;
use crate::serve::mcp::Stdio;
use crate::store::Store;

/// Flags that a printed configuration leaves out, or spells anew.
const REPLACED: [&str; 3] = ["--print-config", "--workspace", "--home"];
const TAKE_PATHS: [&str; 4] = ["--allow-read", "--allow-write", "--deny-read", "--deny-write"];

/// Serve plugins or MCP servers to an MCP client on standard input and output
///
/// The words after -- are an MCP server's arguments: plugcell mcp npm:PACKAGE -- ARGS.
#[derive(Args)]
pub(super) struct Mcp {
    #[command(flatten)]
    pub served: Served,
    /// Print the configuration that makes this client run this command, and exit
    #[arg(long, value_name = "CLIENT", ignore_case = true)]
    print_config: Option<Client>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Client {
    #[value(aliases = ["code", "vs-code"])]
    Vscode,
    #[value(aliases = ["claude-code", "claude-desktop"])]
    Claude,
    Cursor,
}

impl Mcp {
    /// `words` are the process's arguments as they were before their secrets were masked.
    pub async fn run(self, flags: &Flags, words: &[OsString]) -> Result<Verdict> {
        match self.print_config {
            Some(client) => self.print_config(client, flags, words)?,
            None => self.serve(flags).await?,
        }
        Ok(Verdict::Success)
    }

    async fn serve(&self, flags: &Flags) -> Result<()> {
        let count = self.served.count_servers(flags).await?;
        let accept = if count.servers > 0 { Stdio::accept_deferred } else { Stdio::accept };
        let mut client = accept(flags.limits().message_size);
        let mut builder = flags.builder().spares(0);
        // Servers ask for roots themselves, and the handshake has to wait for their capabilities.
        if flags.workspace.is_none()
            && (count.servers == 0 || count.servers < count.plugins)
            && let Some(root) = client.root().await
        {
            // The working directory has the same restriction.
            let directories = resolve_base_directories(flags.home.clone(), Some(root))?;
            let is_fit = |root: &&PathBuf| !directories.contains_home_or_store(root);
            builder = directories.workspace.iter().filter(is_fit).fold(builder, crate::HostBuilder::workspace);
        }
        let host = builder.build().await?;
        if count.servers > 0 {
            client.connect(&host).await;
        }
        let mut options = flags.build_load_options()?;
        if !flags.yes {
            // Standard input is the client's, so nobody can be asked there.
            options.consent = Consent::Withhold;
        }
        let server = client.serve(self.served.create_directory(&host));
        let served = tokio::select! {
            biased;
            () = wait_for_stop_signal() => Ok(()),
            result = self.served.run_server(&host, flags, options, count, server) => result,
        };
        served.and(shut_down(&host).await)
    }

    /// A client starts its server in a directory of its own choosing, with little of the environment.
    fn print_config(&self, client: Client, flags: &Flags, words: &[OsString]) -> Result<()> {
        let directories = resolve_base_directories(flags.home.clone(), flags.workspace.clone())?;
        let workspace = directories.workspace.ok_or_else(|| {
            Error::new(
                ErrorCode::InvalidInput,
                "this directory contains your home or the store, so it cannot be the workspace",
            )
            .with_help("name the project's directory with --workspace")
        })?;
        let program = std::env::current_exe().map_err(|cause| Error::new(ErrorCode::Unavailable, cause))?;
        let (own_words, trailing) = words.split_at(words.iter().position(|word| word == "--").unwrap_or(words.len()));
        let store = Store::new(directories.store.clone());
        let mut arguments = self.resolve_arguments(own_words, &store);
        for (flag, directory) in [("--workspace", workspace), ("--home", directories.store)] {
            arguments.extend([flag.to_owned(), directory.display().to_string()]);
        }
        if !trailing.is_empty() {
            arguments.push("--".to_owned());
            arguments
                .extend(flags.server_arguments.clone().unwrap_or_else(|| self.resolve_arguments(trailing, &store)));
        }
        let mut server = json!({ "command": program.display().to_string(), "args": arguments });
        let (key, file) = match client {
            Client::Vscode => ("servers", ".vscode/mcp.json"),
            Client::Claude => ("mcpServers", ".mcp.json for Claude Code, or claude_desktop_config.json"),
            Client::Cursor => ("mcpServers", ".cursor/mcp.json"),
        };
        if matches!(client, Client::Vscode) {
            server["type"] = "stdio".into();
        }
        print::note(&format!("Add this to {file}:"));
        print::line(&format!("{:#}", json!({ key: { "plugcell": server } })));
        Ok(())
    }

    /// The `words` after the first, with each path made absolute.
    fn resolve_arguments(&self, words: &[OsString], store: &Store) -> Vec<String> {
        let source = |source: &str| {
            let is_path = Path::new(source).exists() && !store.is_installed(source).unwrap_or(false);
            if is_path { absolute(source) } else { source.to_owned() }
        };
        let mut words = words.iter().skip(1).map(|word| word.to_string_lossy().into_owned());
        let mut arguments = Vec::new();
        while let Some(word) = words.next() {
            let (flag, attached) = word.split_once('=').map_or((&*word, None), |(flag, value)| (flag, Some(value)));
            let mut value = || attached.map(str::to_owned).or_else(|| words.next()).unwrap_or_default();
            match attached {
                _ if REPLACED.contains(&flag) => drop(value()),
                _ if flag == "--with" => arguments.extend([flag.to_owned(), source(&value())]),
                Some(paths) if TAKE_PATHS.contains(&flag) => {
                    arguments.push(format!("{flag}={}", paths.split(',').map(absolute).collect::<Vec<_>>().join(",")));
                }
                _ if self.served.plugins.contains(&word) => arguments.push(source(&word)),
                _ => arguments.push(word.clone()),
            }
        }
        arguments
    }
}

fn absolute(path: &str) -> String {
    let resolved = Path::new(path).canonicalize().or_else(|_| std::path::absolute(path)).ok();
    resolved
        .filter(|_| !path.starts_with(['~', '*']))
        .map_or_else(|| path.to_owned(), |path| path.display().to_string())
}
