//! Changes which version of a plugin is installed, so that a failure or a kill leaves the old one or the new.
//!
//! A new version gets a directory of its own, and one update of the record commits it. Nothing that
//! a running plugin reads is moved or deleted until the last lease on its version is released.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::installed::{check_name, open_version};
use super::record::Record;
use super::version::{CODE, LOCK_FILE, MODULES, NODE_MODULES, VERSIONS, is_leased};
use super::{Located, PluginDir, Store, VersionDir, files};
use crate::error::{AtPath, Result};

/// No plugin's key has this prefix.
const STAGE_PREFIX: &str = "+stage-";

/// Renames `from` over whatever is at `to`.
pub(super) fn move_if_exists(from: &Path, to: &Path) -> Result<()> {
    if from.symlink_metadata().is_err() {
        return Ok(());
    }
    files::remove(to)?;
    fs::rename(from, to).at(from)
}

fn generate_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

impl Store {
    /// Takes the install lock, unless another process or task has it.
    pub fn try_lock_installs(&self) -> Result<Option<InstallLock>> {
        Ok(files::try_lock(&self.plugins())?.map(|file| InstallLock { store: self.clone(), _file: file }))
    }

    /// Waits for the install lock, and deletes what earlier installs left. Calls `on_wait` if the lock is taken.
    pub async fn lock_installs(&self, on_wait: impl FnOnce()) -> Result<InstallLock> {
        let lock = match self.try_lock_installs()? {
            Some(lock) => lock,
            None => {
                on_wait();
                let file = files::lock_when_free(&self.plugins()).await?;
                InstallLock { store: self.clone(), _file: file }
            }
        };
        for (key, dir) in self.list_directories()? {
            // One plugin's undeletable files or damaged record must not block every install.
            if key.starts_with(STAGE_PREFIX) {
                let _ = files::remove(dir.root());
            } else if check_name(&key).is_ok() {
                let _ = dir.undo_unfinished_install().and_then(|()| lock.collect_garbage(&dir));
            }
        }
        Ok(lock)
    }
}

/// The exclusive right to install, remove and delete versions.
pub(crate) struct InstallLock {
    store: Store,
    _file: File,
}

/// A plugin directory under a temporary key, where new files are evaluated. Dropping it deletes it.
pub(crate) struct Stage {
    pub key: String,
    pub dir: PluginDir,
}

impl Drop for Stage {
    fn drop(&mut self) {
        // The next install deletes what remains.
        let _ = files::remove(self.dir.root());
    }
}

impl InstallLock {
    pub fn create_stage(&self) -> Result<Stage> {
        let key = format!("{STAGE_PREFIX}{}", generate_id());
        let dir = self.store.plugin(&key);
        files::create_private_dir(dir.root())?;
        Ok(Stage { key, dir })
    }

    /// Moves the files of `stage` into a new version of the plugin `name`.
    pub fn add_version(&self, stage: &Stage, name: &str) -> Result<PendingVersion<'_>> {
        let pending =
            PendingVersion { lock: self, name: name.to_owned(), dir: self.store.plugin(name), id: generate_id() };
        if !pending.dir.root().exists() {
            files::open_private(&pending.dir.first_install_marker())?;
        }
        let root = pending.root();
        // A read-only store cannot create `modules` later.
        files::create_private_dir(&root.join(MODULES))?;
        for part in [CODE, MODULES, NODE_MODULES, LOCK_FILE] {
            move_if_exists(&stage.dir.root().join(part), &root.join(part))?;
        }
        Ok(pending)
    }

    /// Uninstalls the plugin in `dir` and applies `change` to its record, in one update.
    pub fn uninstall(&self, dir: &PluginDir, change: impl FnOnce(&mut Record)) -> Result<()> {
        set_current_version(dir, None, change)
    }

    /// Deletes the versions in `dir` that are neither current nor leased, and points `esm` at the
    /// current one. Returns whether no replaced version remains.
    pub fn collect_garbage(&self, dir: &PluginDir) -> Result<bool> {
        let record = Record::read(&dir.record())?;
        let current = record.current_version.as_ref().map(|id| dir.versions().join(id));
        let is_in_place_leased = record.in_place_retired && dir.has_code_in_place() && is_leased(dir.root());
        if record.in_place_retired && !is_in_place_leased {
            [LOCK_FILE, NODE_MODULES, MODULES, CODE]
                .iter()
                .try_for_each(|part| self.discard(&dir.root().join(part)))?;
            Record::update(&dir.record(), |record| record.in_place_retired = false)?;
        }
        if !dir.has_code_in_place() {
            update_code_link(dir, record.current_version.as_deref())?;
        }

        let versions = fs::read_dir(dir.versions()).into_iter().flatten().flatten().map(|entry| entry.path());
        let (leased, unused): (Vec<_>, Vec<_>) =
            versions.filter(|root| Some(root) != current.as_ref()).partition(|root| is_leased(root));
        unused.iter().try_for_each(|root| files::remove(root))?;

        let is_complete = leased.is_empty() && !is_in_place_leased;
        if is_complete && current.is_none() && !dir.has_code_in_place() {
            [dir.versions(), dir.cache(), super::get_sealed_cache_path(&dir.cache()), dir.temp(), dir.description()]
                .iter()
                .try_for_each(|path| files::remove(path))?;
        }
        Ok(is_complete)
    }

    /// Removes a file or a tree from its path atomically, and then deletes it.
    pub fn discard(&self, path: &Path) -> Result<()> {
        let trash = self.create_stage()?;
        move_if_exists(path, &trash.dir.root().join("discarded"))?;
        files::remove(trash.dir.root())
    }
}

fn set_current_version(dir: &PluginDir, id: Option<String>, change: impl FnOnce(&mut Record)) -> Result<()> {
    Record::update(&dir.record(), |record| {
        change(record);
        record.current_version = id;
        record.in_place_retired |= dir.has_code_in_place();
    })
}

/// Points the symlink `esm` at the version `id`, or removes it. Only other programs read through it.
fn update_code_link(dir: &PluginDir, id: Option<&str>) -> Result<()> {
    let link = dir.code();
    match id.map(|id| Path::new(VERSIONS).join(id).join(CODE)) {
        target if target == fs::read_link(&link).ok() => Ok(()),
        None => files::remove(&link),
        Some(target) => {
            let replacement = link.with_added_extension("new");
            files::remove(&replacement)?;
            symlink(target, &replacement).and_then(|()| fs::rename(&replacement, &link)).at(&link)
        }
    }
}

/// A version that is on disk, and that no other process can find.
#[must_use = "it is deleted unless it is committed"]
pub(crate) struct PendingVersion<'a> {
    lock: &'a InstallLock,
    name: String,
    dir: PluginDir,
    id: String,
}

impl PendingVersion<'_> {
    fn root(&self) -> PathBuf {
        self.dir.versions().join(&self.id)
    }

    /// Locates it for its first start, which runs under the record `candidate`.
    pub fn locate(&self, candidate: Record) -> Result<Located> {
        let located = open_version(&self.name, VersionDir::uncommitted(self.root()), &candidate)?;
        Ok(Located { candidate: Some(candidate), ..located })
    }

    /// Makes it the current version and applies `change` to the record as it is now, in one update.
    pub fn commit(self, change: impl FnOnce(&mut Record)) -> Result<()> {
        set_current_version(&self.dir, Some(self.id.clone()), change)
    }
}

impl Drop for PendingVersion<'_> {
    /// Deletes whichever version the record does not name. If that fails, the next install does it.
    fn drop(&mut self) {
        let _ = self.dir.undo_unfinished_install().and_then(|()| self.lock.collect_garbage(&self.dir));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::installed::Installation;

    fn create_store() -> (tempfile::TempDir, Store, InstallLock) {
        let root = tempfile::tempdir().unwrap();
        let store = Store::new(root.path().canonicalize().unwrap());
        let lock = store.try_lock_installs().unwrap().unwrap();
        (root, store, lock)
    }

    fn write_code(dir: &PluginDir, code: &str) {
        fs::create_dir_all(dir.code()).unwrap();
        fs::write(dir.code().join("mod.ts"), code).unwrap();
    }

    fn add_version<'a>(lock: &'a InstallLock, code: &str) -> PendingVersion<'a> {
        let stage = lock.create_stage().unwrap();
        write_code(&stage.dir, code);
        lock.add_version(&stage, "p").unwrap()
    }

    fn install(lock: &InstallLock, code: &str) {
        let installation = Installation { entry: "mod.ts".into(), ..Installation::default() };
        add_version(lock, code).commit(|record| record.installation = Some(installation)).unwrap();
    }

    fn read_entry(located: &Located) -> String {
        fs::read_to_string(&located.package.entry).unwrap()
    }

    #[test]
    fn a_replaced_version_is_kept_until_its_lease_is_released() {
        for is_in_place in [false, true] {
            let (_root, store, lock) = create_store();
            let dir = store.plugin("p");
            if is_in_place {
                write_code(&dir, "old");
            } else {
                install(&lock, "old");
            }
            let running = store.open_installed("p").unwrap();
            install(&lock, "new");
            assert_eq!([read_entry(&running), read_entry(&store.open_installed("p").unwrap())], ["old", "new"]);
            assert!(!lock.collect_garbage(&dir).unwrap());

            drop(running);
            assert!(lock.collect_garbage(&dir).unwrap());
            assert_eq!(fs::read_dir(dir.versions()).unwrap().count(), 1);
            assert_eq!(fs::read_to_string(dir.code().join("mod.ts")).unwrap(), "new");
        }
    }

    #[test]
    fn code_in_place_is_uninstalled_while_leased_and_can_be_added_again() {
        let (_root, store, lock) = create_store();
        let dir = store.plugin("p");
        write_code(&dir, "first");
        let running = store.open_installed("p").unwrap();
        lock.uninstall(&dir, |_| {}).unwrap();
        assert!(!lock.collect_garbage(&dir).unwrap() && !store.is_installed("p").unwrap());
        assert_eq!(read_entry(&running), "first");

        drop(running);
        assert!(lock.collect_garbage(&dir).unwrap() && !dir.code().exists());
        write_code(&dir, "second");
        assert_eq!(read_entry(&store.open_installed("p").unwrap()), "second");
    }

    #[test]
    fn an_uncommitted_version_is_invisible_and_leaves_nothing() {
        let (_root, store, lock) = create_store();
        let pending = add_version(&lock, "first");
        assert!(!store.is_installed("p").unwrap());
        drop(pending);
        assert!(!store.plugin("p").root().exists());

        install(&lock, "old");
        let pending = add_version(&lock, "new");
        assert_eq!(read_entry(&store.open_installed("p").unwrap()), "old");
        drop(pending);
        assert_eq!(fs::read_dir(store.plugin("p").versions()).unwrap().count(), 1);
    }
}
