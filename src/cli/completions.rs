//! `plugcell completions`.

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::flags::Flags;
use super::{Arguments, Verdict, print};
use crate::error::Result;

/// Print a shell's completion script
#[derive(Args)]
pub(super) struct Completions {
    /// The shell
    shell: Shell,
}

impl Completions {
    pub async fn run(self, _flags: &Flags) -> Result<Verdict> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Arguments::command(), "plugcell", &mut script);
        print::line(&String::from_utf8_lossy(&script));
        Ok(Verdict::Success)
    }
}
