//! Which paths the loader may look up and read.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use deno_ast::MediaType;

use crate::cell::Cell;
use crate::compile::lookup;
use crate::grants::Grants;

/// Bounds the decisions that a Worker keeps, since it never calls [`clear_decisions`].
const MAX_DECISION_COUNT: usize = 1 << 15;

/// The results of [`Grants::allows_read`] for `grants`. Loading a module asks about the same paths many times.
struct Decisions {
    grants: Arc<Grants>,
    by_path: HashMap<OsString, bool>,
}

thread_local! {
    static DECISIONS: RefCell<Option<Decisions>> = const { RefCell::new(None) };
}

/// Frees the memory of this thread's decisions.
pub(super) fn clear_decisions() {
    DECISIONS.set(None);
}

impl Cell {
    fn allows_read(&self, path: &Path) -> bool {
        let grants = self.grants.load();
        DECISIONS.with_borrow_mut(|decisions| {
            decisions.take_if(|known| !Arc::ptr_eq(&known.grants, &grants) || known.by_path.len() > MAX_DECISION_COUNT);
            let create = || Decisions { grants: Arc::clone(&grants), by_path: HashMap::new() };
            let by_path = &mut decisions.get_or_insert_with(create).by_path;
            match by_path.get(path.as_os_str()) {
                Some(is_allowed) => *is_allowed,
                None => *by_path.entry(path.into()).or_insert(grants.allows_read(path)),
            }
        })
    }

    /// Whether a lone file's import may be here: under its directory, and neither hidden nor in the store.
    fn is_beside_lone_file(&self, path: &Path) -> bool {
        let is_plain = |rest: &Path| rest.iter().all(|part| !part.as_encoded_bytes().starts_with(b"."));
        self.spec.lone
            && !path.starts_with(&self.spec.store)
            && (path == self.spec.entry || path.strip_prefix(&self.spec.root).is_ok_and(is_plain))
    }

    pub(super) fn may_probe(&self, path: &Path) -> bool {
        let may_see = |path: &Path| self.allows_read(path) || self.is_beside_lone_file(path);
        let has_dots = memchr::memmem::find(path.as_os_str().as_encoded_bytes(), b"..").is_some();
        let climbs = has_dots && path.iter().any(|part| part == "..");
        !climbs && may_see(path) || may_see(&lookup::get_status(path).real_path)
    }

    /// Whether resolution may read the `package.json` at `path`.
    pub(super) fn may_read_package(&self, path: &Path) -> bool {
        self.allows_read(&lookup::get_status(path).real_path)
    }

    /// `path` must be real.
    pub(super) fn may_read(&self, path: &Path) -> bool {
        let is_imported = || match self.modules.is_sealed() {
            true => self.modules.is_imported_file(path),
            false => self.is_beside_lone_file(path) && MediaType::from_path(path) != MediaType::Unknown,
        };
        self.allows_read(path) || is_imported()
    }
}
