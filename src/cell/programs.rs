//! Matches run grants to the programs that are not on `PATH`: a package's own, a browser, and `process.execPath`.

use std::path::Path;

use super::Cell;
use crate::grants::directories::resolve_real_path;
use crate::grants::{Permission, Preset};

impl Cell {
    /// The name by which a run grant names `program`, a path as the plugin wrote it. A program in
    /// `spec.program_paths` has a path that changes with each version, so its file name stands for it.
    fn get_program_name(&self, program: &str) -> String {
        let is_own = |path: &Path| self.spec.program_paths.iter().any(|directory| path.starts_with(directory));
        let path = std::path::absolute(program).ok().filter(|path| {
            program.contains('/') && (self.spec.node.as_ref() == Some(path) || is_own(&resolve_real_path(path)))
        });
        path.and_then(|path| Some(path.file_name()?.to_str()?.to_owned())).unwrap_or_else(|| program.to_owned())
    }

    /// The grant that makes the denied `access` work. A browser does not start with a run grant alone.
    pub(super) fn find_needed_grant(&self, access: Permission) -> Permission {
        let by_file_name = match &access {
            Permission::Run(Some(program)) => Permission::Run(program.rsplit('/').next().map(str::to_owned)),
            other => other.clone(),
        };
        let is_for_browser = Preset::BROWSER.permissions().any(|rule| rule.covers(&by_file_name));
        match access {
            _ if is_for_browser && !self.grants.load().has_preset(Preset::BROWSER) => {
                Permission::Preset(Preset::BROWSER)
            }
            Permission::Run(Some(program)) => Permission::Run(Some(self.get_program_name(&program))),
            other => other,
        }
    }

    /// Whether a run grant covers `program`. `run:tool` also covers a package's own `tool-linux-x64`.
    pub(super) fn may_run_program(&self, program: &str) -> bool {
        let (grants, name) = (self.grants.load(), self.get_program_name(program));
        let permission = Permission::Run(Some(name.clone()));
        let is_platform_build = || {
            let has_stem = |stem: &str| name.strip_prefix(stem).is_some_and(|rest| rest.starts_with(['-', '_', '.']));
            name != program && grants.programs().is_some_and(|stems| stems.into_iter().any(has_stem))
        };
        grants.allows(&permission) || !grants.denies(&permission) && is_platform_build()
    }
}
