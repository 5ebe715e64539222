//! Reports what a plugin asks for before it is installed, and gets the operator's consent.

use super::Installer;
use super::outcome::InstallEvent;
use crate::error::{Error, ErrorCode, Result};
use crate::grants::{Permission, Permissions};
use crate::host::Consent;
use crate::store::files;

/// Puts permission requests to the operator.
#[derive(Clone)]
pub(super) struct ConsentPrompt {
    pub installer: Installer,
    pub consent: Consent,
}

impl ConsentPrompt {
    /// Reports the request, and returns whether the operator accepts it. It may block.
    pub fn ask(&self, plugin: &str, permissions: &Permissions) -> bool {
        let request = InstallEvent::PermissionRequest { plugin: plugin.to_owned(), permissions: permissions.clone() };
        self.installer.send_event(request);
        match &self.consent {
            Consent::Withhold => false,
            Consent::Accept => true,
            Consent::Ask(ask) => ask(plugin, permissions),
        }
    }

    pub fn create_refusal(&self, name: &str) -> Error {
        let message = format!("\"{name}\" needs your consent, so nothing was changed");
        let error = Error::new(ErrorCode::PermissionDenied, message);
        match self.consent {
            Consent::Withhold => error.with_help("there is no terminal or callback to ask: accept with --yes"),
            _ => error,
        }
    }
}

/// What the operator has accepted so far, in one install or update.
pub(super) struct Agreement {
    pub prompt: ConsentPrompt,
    /// The plugin that `accepted` applies to.
    pub name: Option<String>,
    pub accepted: Permissions,
}

impl Agreement {
    /// A path within an accepted one may leave it through `..` or a link, so only the same path counts.
    fn covers(&self, requested: &Permission) -> bool {
        match requested.path() {
            Some(_) => self.accepted.contains(requested),
            None => self.accepted.iter().any(|accepted| accepted.covers(requested)),
        }
    }

    /// Asks about whatever is new in `requested`, after sending `summary` as a note.
    pub async fn require(&mut self, name: &str, summary: String, requested: &Permissions) -> Result<()> {
        let is_first = self.name.as_deref() != Some(name);
        let new: Permissions =
            requested.iter().filter(|permission| is_first || !self.covers(permission)).cloned().collect();
        if is_first || !new.is_empty() {
            self.prompt.installer.send_note(summary);
            let (prompt, plugin, asked) = (self.prompt.clone(), name.to_owned(), new.clone());
            if !files::run_blocking(move || Ok(prompt.ask(&plugin, &asked))).await? {
                return Err(self.prompt.create_refusal(name));
            }
        }
        self.name = Some(name.to_owned());
        self.accepted.extend(new);
        Ok(())
    }
}
