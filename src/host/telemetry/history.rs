//! One plugin's recent denials, and which of them caused a failure.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::denial::is_mentioned;
use crate::error::Error;
use crate::grants::{Permission, Permissions};

/// How many distinct denials are kept, of probes and of other accesses each.
const MAX_RECENT: usize = 32;
/// How many distinct denials are remembered as logged. Further ones are logged each time, within the log's rate.
const MAX_LOGGED: usize = 1024;
/// How many denials one failure is attributed to.
const MAX_BLAMED: usize = 4;

pub(super) struct Denial {
    pub time: Instant,
    pub access: Permission,
    pub is_probe: bool,
    /// What would allow it. Empty if nothing would, or if the plugin is not an MCP server.
    pub grants: Permissions,
    pub error: Error,
}

/// The denials that probably caused an MCP server's failure, and what allows them.
pub(crate) struct Remedy {
    /// The latest of them.
    pub access: Permission,
    /// Never empty.
    pub grants: Permissions,
    /// Names the denials that the failure does not, and the command that stores `grants`.
    pub help: String,
}

#[derive(Default)]
pub(crate) struct DenialHistory {
    /// The oldest first.
    recent: VecDeque<Denial>,
    logged: Permissions,
    /// The grants that a user was asked for, and refused.
    declined: Permissions,
}

impl DenialHistory {
    /// Adds `denial`, and returns whether it is the first that `key` stands for.
    pub(super) fn add(&mut self, denial: Denial, key: Permission) -> bool {
        self.recent.retain(|earlier| earlier.access != denial.access);
        let is_same_kind = |earlier: &Denial| earlier.is_probe == denial.is_probe;
        if self.recent.iter().filter(|earlier| is_same_kind(earlier)).count() >= MAX_RECENT
            && let Some(index) = self.recent.iter().position(is_same_kind)
        {
            self.recent.remove(index);
        }
        self.recent.push_back(denial);
        if self.logged.len() < MAX_LOGGED { self.logged.insert(key) } else { !self.logged.contains(&key) }
    }

    pub fn has_grantable_denial(&self) -> bool {
        self.recent.iter().any(|denial| !denial.grants.is_empty())
    }

    pub fn was_declined(&self, grants: &Permissions) -> bool {
        grants.is_subset(&self.declined)
    }

    pub fn record_declined(&mut self, grants: &Permissions) {
        if self.declined.len() < MAX_LOGGED {
            self.declined.extend(grants.iter().cloned());
        }
    }

    /// The denials since `start` that `message` names, or else those that are not probes. The latest is first.
    pub(super) fn find_causes(&self, message: &str, start: Instant) -> Vec<&Denial> {
        let candidates = self.recent.iter().rev().take_while(|denial| denial.time >= start);
        let (mut causes, others): (Vec<&Denial>, Vec<&Denial>) =
            candidates.partition(|denial| is_mentioned(&denial.access, message));
        // A message about a missing file often has the same cause as a later denial: the file could not be created.
        if causes.iter().all(|denial| denial.is_probe) {
            causes.extend(others.into_iter().filter(|denial| !denial.is_probe));
        }
        causes.truncate(MAX_BLAMED);
        causes
    }
}
