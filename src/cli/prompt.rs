//! Asks the operator for consent at the terminal.

use std::io::IsTerminal;

use super::{print, stderr};
use crate::grants::{Permission, Permissions};

pub(super) fn has_terminal() -> bool {
    std::io::stdin().is_terminal() && std::io::stderr().is_terminal()
}

/// Shows `permissions`, and returns whether the operator accepts them.
pub(super) fn ask_for_consent(plugin: &str, permissions: &Permissions) -> bool {
    // One question at a time, though plugins load concurrently.
    static TERMINAL: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _guard = TERMINAL.lock();
    print_request(plugin, permissions);
    confirm("Allow this, now and from now on?")
}

pub(super) fn print_request(plugin: &str, permissions: &Permissions) {
    if permissions.is_empty() {
        return print::note(&format!("Plugin \"{plugin}\" asks for no permissions."));
    }
    let mut lines = vec![format!("Plugin \"{plugin}\" asks to:")];
    lines.extend(permissions.iter().map(|permission| format!("  - {}", permission.deed())));
    if permissions.iter().any(|permission| matches!(permission, Permission::Run(_))) {
        lines.push("Running programs includes reading and writing the workspace.".to_owned());
    }
    print::note(&lines.join("\n"));
}

pub(super) fn confirm(question: &str) -> bool {
    stderr::write_message(&format!("{question} [y/N] "));
    stderr::flush();
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer).is_ok() && matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
}
