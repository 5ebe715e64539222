//! `plugcell run`.

use std::ffi::OsString;

use clap::{Args, CommandFactory};

use super::call::find_owner;
use super::flags::{Flags, LoadPurpose};
use super::{Arguments, Verdict, print};
use crate::Output;
use crate::error::Result;

/// Run one of a plugin's own commands
#[derive(Args)]
pub(super) struct Run {
    /// A directory, a file, an installed name or an install source
    plugin: String,
    /// The command's name; without one, they are listed
    command: Option<String>,
    /// Its arguments, or --help. After --, none is taken as a flag of plugcell's
    #[arg(allow_hyphen_values = true)]
    words: Vec<String>,
}

impl Run {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let verdict = flags.with_plugins(std::slice::from_ref(&self.plugin), LoadPurpose::Call, async |_, plugins| {
            let is_selected = |command: &crate::Command| self.command.as_ref().is_none_or(|name| *name == command.name);
            let plugin = find_owner(&plugins, |catalog| catalog.commands.iter().any(is_selected))?;
            let catalog = plugin.catalog();
            let helps: Vec<String> =
                catalog.commands.iter().filter(|c| is_selected(c)).map(crate::Command::help).collect();
            let has_help_flag = self.words.iter().take_while(|word| *word != "--").any(|word| word == "--help");
            let result = match &self.command {
                Some(name) if !has_help_flag || helps.is_empty() => {
                    plugin.run(name, &self.words).on_progress(print::progress).await
                }
                _ if helps.is_empty() => Ok(Output::from(serde_json::json!("This plugin has no commands."))),
                _ => Ok(Output::from(serde_json::json!(helps.join("\n\n")))),
            };
            print::result(result, flags.json)
        });
        verdict.await
    }
}

/// `call` and `run` pass flags on to the plugin, yet ours may stand anywhere before a `--`.
/// This moves ours to the front, and puts a `--` before what is the plugin's.
pub(super) fn hoist_flags(arguments: Vec<OsString>) -> Vec<OsString> {
    let command = Arguments::command();
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    let mut rest = arguments.iter().cloned();
    let program = rest.next();
    while let Some(word) = rest.next() {
        let text = word.to_string_lossy().into_owned();
        let is_short = |short: char| theirs.len() < 3 || theirs[0] == "call" && text == format!("-{short}");
        let flag = command.get_arguments().find(|flag| match text.strip_prefix("--") {
            Some(long) => flag.get_long() == long.split('=').next(),
            None => flag.get_short().is_some_and(|short| text == format!("-{short}") && is_short(short)),
        });
        match flag {
            Some(flag) => {
                let takes_next =
                    flag.get_action().takes_values() && !flag.is_require_equals_set() && !text.contains('=');
                ours.push(word);
                ours.extend(takes_next.then(|| rest.next()).flatten());
            }
            None if text == "--" => theirs.extend(rest.by_ref()),
            None => theirs.push(word),
        }
        if theirs.first().is_some_and(|first| first != "call" && first != "run") {
            return arguments;
        }
    }
    if theirs.len() > 3 && !(theirs[0] == "call" && theirs.iter().any(|word| word == "--help")) {
        theirs.insert(3, "--".into());
    } else if theirs.len() == 3 && theirs[0] == "run" && theirs[2] == "--help" {
        theirs.pop();
    }
    let subcommand = (!theirs.is_empty()).then(|| theirs.remove(0));
    program.into_iter().chain(subcommand).chain(ours).chain(theirs).collect()
}
