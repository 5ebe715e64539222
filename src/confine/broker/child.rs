//! The broker's side of the two paths by which a script that `process.execPath` runs reaches the host.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::{Broker, Reply, to_errno};
use crate::protocol::spec::{CHILD_DENIAL_PREFIX, CHILD_SPEC_PATH};

impl Broker {
    /// Answers the opening of the absolute `path`, if it is one of those two.
    pub(super) fn open_child_path(&self, path: &Path) -> Option<nix::Result<Reply>> {
        let (spec, text) = (self.config.child_spec.as_ref()?, str::from_utf8(path.as_os_str().as_bytes()).ok()?);
        if let Some(permission) = text.strip_prefix(CHILD_DENIAL_PREFIX) {
            self.report_access(permission.parse().ok()?, false);
            return Some(Err(Errno::EACCES));
        }
        (text == CHILD_SPEC_PATH).then(|| {
            let file = File::from(memfd_create(c"spec", MFdFlags::MFD_CLOEXEC)?);
            file.write_all_at(spec.as_bytes(), 0).map_err(to_errno)?;
            Ok(Reply::Descriptor { file: file.into(), close_on_exec: true })
        })
    }
}
