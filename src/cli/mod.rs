//! The `plugcell` command: one file a subcommand.

mod argv;
mod bundle;
mod call;
mod check;
mod completions;
mod config;
mod dev;
mod disable;
mod enable;
mod flags;
mod import;
mod input;
mod inspect;
mod install;
mod installer;
mod list;
mod mcp;
mod memory;
mod new;
mod owner;
mod pack;
mod permissions;
mod print;
mod prompt;
mod remove;
mod rpc;
mod run;
mod serve;
mod served;
mod server_arguments;
mod signals;
mod stderr;
mod test;
mod tick;
mod update;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tokio::runtime::{Builder, Runtime};

use self::flags::Flags;
use crate::error::{Error, ErrorCode, Result};

/// Runs JavaScript and TypeScript agent plugins unchanged, each confined to what it was granted.
#[derive(Parser)]
#[command(name = "plugcell", version, max_term_width = 110)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    Call(call::Call),
    Run(run::Run),
    Inspect(inspect::Inspect),
    New(new::New),
    Check(check::Check),
    Test(test::Test),
    Dev(dev::Dev),
    Bundle(bundle::Bundle),
    Pack(pack::Pack),
    Install(install::Install),
    Import(import::Import),
    List(list::List),
    Enable(enable::Enable),
    Disable(disable::Disable),
    Update(update::Update),
    Remove(remove::Remove),
    Config(config::Config),
    Permissions(permissions::Permissions),
    Mcp(mcp::Mcp),
    Serve(serve::Serve),
    Rpc(rpc::Rpc),
    Completions(completions::Completions),
    Tick(tick::Tick),
    Memory(memory::Memory),
}

/// How a subcommand that could be run as asked turned out. One that could not gives an error.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Verdict {
    Success = 0,
    /// The plugin threw or reported failure, or a test or a check did not pass.
    Failure = 1,
}

impl Command {
    /// `words` are the process's original arguments.
    async fn run(self, flags: &Flags, words: &[OsString]) -> Result<Verdict> {
        match self {
            Self::Call(command) => command.run(flags).await,
            Self::Run(command) => command.run(flags).await,
            Self::Inspect(command) => command.run(flags).await,
            Self::New(command) => command.run(flags).await,
            Self::Check(command) => command.run(flags).await,
            Self::Test(command) => command.run(flags).await,
            Self::Dev(command) => command.run(flags).await,
            Self::Bundle(command) => command.run(flags).await,
            Self::Pack(command) => command.run(flags).await,
            Self::Install(command) => command.run(flags).await,
            Self::Import(command) => command.run(flags).await,
            Self::List(command) => command.run(flags).await,
            Self::Enable(command) => command.run(flags).await,
            Self::Disable(command) => command.run(flags).await,
            Self::Update(command) => command.run(flags).await,
            Self::Remove(command) => command.run(flags).await,
            Self::Config(command) => command.run(flags).await,
            Self::Permissions(command) => command.run(flags).await,
            Self::Mcp(command) => command.run(flags, words).await,
            Self::Serve(command) => command.run(flags).await,
            Self::Rpc(command) => command.run(flags).await,
            Self::Completions(command) => command.run(flags).await,
            Self::Tick(command) => command.run(flags).await,
            Self::Memory(command) => command.run(flags).await,
        }
    }

    /// Whether it is worth starting a thread for each core.
    fn is_multi_threaded(&self) -> bool {
        matches!(self, Self::Serve(_))
    }

    fn uses_store(&self) -> bool {
        !matches!(self, Self::New(_) | Self::Completions(_))
    }
}

/// The commands that are sure to need a cell at once.
const EARLY_TEMPLATE_COMMANDS: [&str; 4] = ["call", "run", "inspect", "mcp"];

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().collect();
    // The template takes longest, so it starts while the arguments are parsed.
    let is_early = words.get(1).is_some_and(|word| EARLY_TEMPLATE_COMMANDS.iter().any(|name| word == name));
    let early_runtime = is_early.then(|| build_runtime(false));
    if let Some(Ok(runtime)) = &early_runtime {
        let _entered = runtime.enter();
        crate::host::start_template_early();
    }
    let Arguments { mut command, mut flags } = server_arguments::parse_arguments(&words);
    argv::mask_secrets(&words, matches!(command, Command::Config(_)));

    if matches!(command, Command::Call(_) | Command::Run(_)) {
        print::defer_denials();
    }

    let runtime = early_runtime.unwrap_or_else(|| build_runtime(command.is_multi_threaded()));
    let result = runtime.and_then(|runtime| {
        let result = runtime.block_on(async {
            if command.uses_store() {
                owner::switch_to_store_owner(&flags)?;
            }
            server_arguments::assign_trailing_words(&mut command, &mut flags).await?;
            command.run(&flags, &words).await
        });
        // A read of stdin would keep a thread, and so the process, waiting.
        runtime.shutdown_background();
        result
    });
    let exit_code = match result {
        Ok(verdict) => verdict as u8,
        Err(error) => {
            print::error(error, flags.json);
            2
        }
    };
    print::flush_denials(None);
    stderr::flush();
    ExitCode::from(exit_code)
}

fn build_runtime(is_multi_threaded: bool) -> Result<Runtime> {
    let mut builder = if is_multi_threaded { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    builder.enable_all().build().map_err(|cause| Error::new(ErrorCode::Unavailable, cause))
}
