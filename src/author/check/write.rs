//! Brings a manifest in line with the code, with the permissions that the tests are seen to need.

use std::path::Path;

use serde_json::{Value, json};

use super::permissions::{grants_of, is_motivated};
use super::uses::Use;
use super::{Survey, tools};
use crate::author::test::{Report, Runner, Status, Suite, discover, text, usual_jobs};
use crate::author::{Operator, manifest};
use crate::dialect::{Package, get_descriptor};
use crate::error::{Error, ErrorCode, Result};
use crate::grants::directories::BaseDirectories;
use crate::grants::{Permission, Permissions};
use crate::host::Description;
use crate::json::{Object, items};
use crate::manifest::Manifest;
use crate::protocol::Dialect;

/// A refusal hides the accesses that would have followed it, so each run finds only the next ones.
const MAX_RUNS: usize = 12;

struct Trial<'a, O> {
    operator: &'a O,
    suite: Suite,
    directories: &'a BaseDirectories,
}

impl<O: Operator> Trial<'_, O> {
    /// Runs the tests as if the manifest asked for these. The sensitive ones need consent as ever.
    async fn run(&self, permissions: &Permissions) -> Result<Report> {
        let mut suite = self.suite.clone();
        suite.package.manifest.permissions = permissions.clone();
        Runner { operator: self.operator, filter: None, jobs: usual_jobs(), audit: true, on_file: &|_| {} }
            .run(&[suite])
            .await
    }

    /// The rule for one access, in words that hold on another machine.
    fn rule_for(&self, access: &Permission) -> Permission {
        let portable = |path: &Path| {
            let under = |directory: &Option<std::path::PathBuf>| path.strip_prefix(directory.as_ref()?).ok();
            match (under(&self.directories.workspace), under(&self.directories.home)) {
                (Some(inner), _) => Some(inner.to_owned()).filter(|inner| inner != Path::new("")),
                (_, Some(inner)) => Some(Path::new("~").join(inner)),
                _ => Some(path.to_owned()),
            }
        };
        match access {
            Permission::Net(Some(scope)) => Permission::Net(Some(scope.origin())),
            Permission::Read(Some(path)) => Permission::Read(portable(path)),
            Permission::Write(Some(path)) => Permission::Write(portable(path)),
            other => other.clone(),
        }
    }

    /// Asks for whatever a failing test was refused, until the tests pass. Gives all that they then did.
    async fn observe(&self, mut asked: Permissions) -> Result<Permissions> {
        let mut runs = 1..MAX_RUNS;
        loop {
            let report = self.run(&asked).await?;
            // A passing test may have been refused on purpose.
            let failing = report.files.iter().filter(|file| file.count(Status::Failed) > 0);
            let refused = failing.flat_map(|file| &file.accesses).filter(|audit| !audit.allowed);
            let required: Permissions = refused.map(|audit| self.rule_for(&audit.access)).collect();
            if required.is_subset(&asked) || runs.next().is_none() {
                let allowed =
                    passed(report)?.files.into_iter().flat_map(|file| file.accesses).filter(|audit| audit.allowed);
                return Ok(allowed.map(|audit| audit.access).collect());
            }
            asked.extend(required);
        }
    }

    /// A declared rule stays if it has a scope and the tests use it, or if only the source shows its use.
    fn narrow(&self, declared: &Permissions, seen: &Permissions, uses: &[Use]) -> Result<Permissions> {
        let is_free = |access: &Permission| match access {
            Permission::Read(Some(path)) => {
                path.starts_with(&self.suite.package.root) || path.iter().any(|part| part == "node_modules")
            }
            _ => false,
        };
        let mut kept = Permissions::new();
        for rule in declared {
            let grants = grants_of(&[rule.clone()].into(), self.directories)?;
            let is_kin = |access: &&Permission| std::mem::discriminant(*access) == std::mem::discriminant(rule);
            let is_tested = seen.iter().filter(is_kin).any(|access| grants.allows(access) && !is_free(access));
            let is_unscoped = !rule.to_string().contains(':') && !matches!(rule, Permission::Service(_));
            if if is_tested { !is_unscoped } else { is_motivated(rule, uses, self.directories) } {
                kept.insert(rule.clone());
            }
        }
        // What the source plainly does, and was allowed to, must not be lost for want of a test.
        let before = grants_of(declared, self.directories)?;
        let shown = uses.iter().filter(|used| used.is_known() && before.allows(&used.access)).map(|used| &used.access);
        // A directory sorts before its files, and so makes rules for those needless.
        for access in seen.iter().chain(shown).filter(|access| !is_free(access)) {
            if !grants_of(&kept, self.directories)?.allows(access) {
                kept.insert(self.rule_for(access));
            }
        }
        Ok(kept)
    }
}

fn passed(report: Report) -> Result<Report> {
    if report.is_success() {
        return Ok(report);
    }
    let why = report.objection().map_or_else(|| text::failures(&report), |objection| format!(" {objection}"));
    let message = format!("the manifest was left as it is, since the tests do not pass:{}", why.trim_end());
    Err(Error::new(ErrorCode::PluginError, message).with_help("if they need sensitive permissions, pass --yes"))
}

async fn needed(
    operator: &impl Operator,
    package: &Package,
    survey: &Survey,
    directories: &BaseDirectories,
) -> Result<Permissions> {
    // A variable that is not granted is just missing, so no test is ever refused one.
    let variables =
        survey.uses.iter().filter(|used| matches!(used.access, Permission::Env(Some(_)))).map(|used| &used.access);
    let mut declared = &package.manifest.permissions | &survey.in_code;
    let undeclared: Vec<Permission> =
        variables.filter(|name| !declared.iter().any(|rule| rule.covers(name))).cloned().collect();
    declared.extend(undeclared);

    let suites = discover(std::slice::from_ref(&package.root))?;
    let Some(suite) = suites.into_iter().find(|suite| suite.package.entry == package.entry) else {
        return Ok(declared);
    };
    let trial = Trial { operator, suite, directories };
    let seen = trial.observe(declared.clone()).await?;
    let narrowed = trial.narrow(&declared, &seen, &survey.uses)?;
    passed(trial.run(&narrowed).await?)?;
    Ok(narrowed)
}

/// CortexPrism's `capabilities`, without those that would grant more than `permissions`.
fn fitting_capabilities(capabilities: &Value, permissions: &Permissions) -> Value {
    let fits = |name: &&Value| {
        let alone = Manifest::parse(Object::from_iter([("capabilities".to_owned(), json!([name]))]));
        let mut implied = alone.map(|manifest| manifest.permissions).unwrap_or_default().into_iter();
        implied.all(|rule| permissions.iter().any(|kept| std::mem::discriminant(kept) == std::mem::discriminant(&rule)))
    };
    items(Some(capabilities)).iter().filter(fits).cloned().collect()
}

/// Gives the members of the manifest that it changed.
pub(super) async fn write(
    operator: &impl Operator,
    package: &Package,
    (survey, plugin): (&Survey, &Description),
    directories: &BaseDirectories,
) -> Result<Vec<String>> {
    let permissions =
        &needed(operator, package, survey, directories).await? - &get_descriptor(plugin.dialect).implied_permissions();
    let before = package.manifest.raw.clone().unwrap_or_default();
    let mut after = package.manifest.raw.clone().unwrap_or_else(|| manifest::generate(package, plugin));
    if package.manifest.raw.is_none() || permissions != package.manifest.permissions {
        after.insert("permissions".to_owned(), manifest::spell_permissions(&permissions));
        after.entry("capabilities").and_modify(|names| *names = fitting_capabilities(names, &permissions));
    }
    if plugin.dialect == Dialect::Cortex && !tools::differences(&after, &plugin.catalog).is_empty() {
        after.insert("tools".to_owned(), plugin.catalog.tools.iter().map(manifest::spell_tool).collect());
    }
    after.retain(|key, value| before.get(key) != Some(value));
    if !after.is_empty() {
        manifest::update(&manifest::path(package), &after)?;
    }
    Ok(after.into_iter().map(|(key, _)| key).collect())
}
