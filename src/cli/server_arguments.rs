//! `-- ARGS`: the arguments of an MCP server.

use std::ffi::OsString;

use clap::Parser;

use super::flags::Flags;
use super::run::hoist_flags;
use super::{Arguments, Command};
use crate::confine::raw::overwrite_arguments;
use crate::error::{Error, ErrorCode, Result};
use crate::install::fetch::Source;
use crate::install::select::locate_plugin;
use crate::protocol::Dialect;

/// The setting that has a server's arguments.
pub(super) const ARGUMENTS_SETTING: &str = "args";

/// Parses `words`. Those after a `--` that follows a complete command are set aside as the server's arguments.
pub(super) fn parse_arguments(words: &[OsString]) -> Arguments {
    let split = || {
        let index = words.iter().position(|word| word == "--").filter(|index| index + 1 < words.len())?;
        let mut arguments = Arguments::try_parse_from(hoist_flags(words[..index].to_vec())).ok()?;
        let takes_arguments = match &arguments.command {
            Command::Call(_) | Command::Inspect(_) | Command::Install(_) => true,
            Command::Mcp(command) => !command.served.plugins.is_empty(),
            Command::Serve(command) => !command.served.plugins.is_empty(),
            _ => false,
        };
        let trailing = words[index + 1..].iter().map(|word| word.to_str().map(str::to_owned));
        arguments.flags.server_arguments = Some(trailing.collect::<Option<_>>().filter(|_| takes_arguments)?);
        // They often contain passwords, and every user can read the process list.
        overwrite_arguments(|word_index, bytes| {
            if word_index > index {
                bytes.fill(b'*');
            }
        });
        Some(arguments)
    };
    split().unwrap_or_else(|| Arguments::parse_from(hoist_flags(words.to_vec())))
}

/// Whether `plugin` is an MCP server. A path that cannot be read is not one, and its load reports why.
pub(super) async fn is_server(flags: &Flags, plugin: &str) -> Result<bool> {
    if let Some(dialect) = flags.dialect {
        return Ok(dialect == Dialect::Mcp);
    }
    match locate_plugin(&flags.store()?, plugin).await {
        Ok(located) => Ok(located.package.is_mcp_server()),
        Err(_) if Source::parse(plugin)?.is_path() => Ok(false),
        Err(error) => Err(error),
    }
}

/// Gives the words after `--` back to `command` as positional arguments if it names no MCP server.
pub(super) async fn assign_trailing_words(command: &mut Command, flags: &mut Flags) -> Result<()> {
    let Some(words) = flags.server_arguments.take() else { return Ok(()) };
    let (plugins, positionals) = match command {
        Command::Call(command) => (vec![command.plugin.clone()], Some(&mut command.input)),
        Command::Mcp(command) => (command.served.plugins.clone(), Some(&mut command.served.plugins)),
        Command::Serve(command) => (command.served.plugins.clone(), Some(&mut command.served.plugins)),
        Command::Inspect(command) => (vec![command.plugin.clone()], None),
        // The installer downloads the package, so its dialect is not known yet.
        _ => {
            flags.server_arguments = Some(words);
            return Ok(());
        }
    };
    let mut has_server = false;
    for plugin in &plugins {
        has_server |= is_server(flags, plugin).await?;
    }
    let invalid = |message: String, help: &str| Err(Error::new(ErrorCode::InvalidInput, message).with_help(help));
    match (has_server, positionals) {
        (true, _) if plugins.len() > 1 => {
            let message =
                format!("the arguments after -- are for one MCP server, but {} plugins are named", plugins.len());
            return invalid(message, "store each server's arguments with `plugcell install SOURCE -- ARGS`");
        }
        (true, _) => flags.server_arguments = Some(words),
        (false, Some(positionals)) => positionals.extend(words),
        (false, None) => {
            let message = format!("the arguments after -- are for an MCP server, and {} is not one", plugins[0]);
            return invalid(message, "if it is one, add --dialect mcp");
        }
    }
    Ok(())
}
