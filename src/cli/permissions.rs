//! `plugcell permissions`.

use clap::Args;
use serde_json::{Value, json};

use super::flags::Flags;
use super::{Verdict, print};
use crate::error::Result;
use crate::grants::Permission;
use crate::grants::directories::resolve_base_directories;
use crate::install::permissions::{PermissionChanges, PermissionReport, read_audit_trail, update_permissions};
use crate::install::select::locate_plugin;
use crate::install::suggest::{Suggestion, suggest_grants};

/// Show or change what a plugin may do
///
/// The store keeps every change, and here that includes --allow… and --deny…. A permission is
/// written as net:example.com, read:/data, write:out, env:NAME, run:git, llm or preset:git.
/// Commas separate permissions, and \\, is a comma in a path.
#[derive(Args)]
pub(super) struct Permissions {
    /// A directory, a file, an installed name or an install source
    plugin: String,
    /// Grant a permission, whether or not the plugin asks for it
    #[arg(long, value_name = "PERMISSION", value_parser = parse_permission_list)]
    grant: Vec<PermissionList>,
    /// Undo a grant, or deny what the plugin asks for
    #[arg(long, value_name = "PERMISSION", value_parser = parse_permission_list)]
    revoke: Vec<PermissionList>,
    /// Forget every grant and denial, leaving what was agreed at its install
    #[arg(long)]
    reset: bool,
    /// Show the audit trail instead: what it was denied, and with --audit all that it did
    #[arg(long)]
    log: bool,
    /// Show the grants that would allow what it was denied, and the command that stores them
    #[arg(long, conflicts_with = "log")]
    suggest: bool,
}

/// The permissions in one value of a flag.
#[derive(Clone)]
struct PermissionList(Vec<Permission>);

fn parse_permission_list(text: &str) -> Result<PermissionList> {
    // An argument cannot contain a NUL, so that can stand for an escaped comma.
    let items = text.replace("\\,", "\0");
    items.split(',').map(|item| item.replace('\0', ",").parse()).collect::<Result<_>>().map(PermissionList)
}

impl Permissions {
    pub async fn run(self, flags: &Flags) -> Result<Verdict> {
        let (mut grant, deny) = flags.parse_permissions()?;
        grant.extend(self.grant.into_iter().flat_map(|list| list.0));
        let revoke = self.revoke.into_iter().flat_map(|list| list.0).collect();
        let changes = PermissionChanges { reset: self.reset, grant, revoke, deny };
        let directories = resolve_base_directories(flags.home.clone(), flags.workspace.clone())?;
        let store = flags.store()?;
        let located = locate_plugin(&store, &self.plugin).await?;
        let report = update_permissions(&store, &located, &directories, &changes)?;
        if self.suggest {
            let audit_trail = read_audit_trail(&store.plugin(&located.key))?;
            let suggestion = suggest_grants(&self.plugin, &audit_trail, &report, &directories);
            if flags.json {
                print::json(&json!(suggestion))
            } else {
                print_suggestion(&report.name, &suggestion)
            }
            return Ok(Verdict::Success);
        }
        match (self.log, flags.json) {
            (true, true) => print::json(&read_audit_trail(&store.plugin(&located.key))?.into()),
            (true, false) => read_audit_trail(&store.plugin(&located.key))?.iter().for_each(print_audit_entry),
            (false, true) => print::json(&json!(report)),
            (false, false) => print_report(&report),
        }
        Ok(Verdict::Success)
    }
}

fn print_report(report: &PermissionReport) {
    let states = report.list_states();
    if states.is_empty() {
        print::line(&format!("{} has only its own directories", report.name));
    }
    for (state, permission) in states {
        print::line(&format!("{state:9} {permission}  ({})", permission.deed()));
    }
}

fn print_suggestion(name: &str, Suggestion { grants, command, probes }: &Suggestion) {
    if !probes.is_empty() {
        print::note(&format!("Reads left out as harmless probes: {}. --log lists them.", probes.len()));
    }
    let Some(command) = command else {
        return print::line(&format!("The audit trail of {name} has no denial that needs a grant"));
    };
    for grant in grants {
        print::line(&format!("suggested {grant}  ({})", grant.deed()));
    }
    print::line(&format!("Grant those that you expect it to need:\n{command}"));
}

fn print_audit_entry(entry: &Value) {
    let get_text = |key: &str| entry[key].as_str().unwrap_or_default();
    let state = if entry["allowed"] == true { "allowed" } else { "denied" };
    print::line(&format!("{}  {state:7}  {}", get_text("time"), get_text("access").escape_debug()));
}
