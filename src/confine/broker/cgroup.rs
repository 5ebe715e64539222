//! A cgroup v2 for a cell and its subprocesses, where the host's own cgroup is delegated to it.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;
use std::{fs, thread};

use nix::unistd::Pid;

use super::sys;
use crate::confine::process_tree;

const MOUNT_POINT: &str = "/sys/fs/cgroup";
const REMOVAL_ATTEMPTS: usize = 50;
const REMOVAL_INTERVAL: Duration = Duration::from_millis(20);

/// The cgroup in which cells get theirs.
static PARENT_CGROUP: LazyLock<Option<PathBuf>> = LazyLock::new(prepare_parent_cgroup);

/// Dropping it kills its processes and removes it.
pub(super) struct MemoryCgroup(PathBuf);

impl MemoryCgroup {
    /// Moves `cell` into a new cgroup whose `memory.max` is `max_bytes`. `None` if that is not possible.
    pub fn create(cell: Pid, max_bytes: usize) -> Option<Self> {
        let directory = PARENT_CGROUP.as_ref()?.join(format!("cell-{cell}"));
        fs::create_dir(&directory).ok()?;
        let cgroup = Self(directory);
        fs::write(cgroup.0.join("memory.max"), max_bytes.to_string()).ok()?;
        // The file is missing on a kernel without swap accounting.
        let _ = fs::write(cgroup.0.join("memory.swap.max"), "0");
        fs::write(cgroup.0.join("cgroup.procs"), cell.to_string()).ok()?;
        Some(cgroup)
    }

    /// Whether the kernel has killed a process to enforce `memory.max`.
    pub fn has_oom_kill(&self) -> bool {
        let events = fs::read_to_string(self.0.join("memory.events")).unwrap_or_default();
        events.lines().filter_map(|line| line.strip_prefix("oom_kill ")).any(|count| count != "0")
    }
}

impl Drop for MemoryCgroup {
    fn drop(&mut self) {
        let _ = fs::write(self.0.join("cgroup.kill"), "1");
        for _ in 0..REMOVAL_ATTEMPTS {
            if fs::remove_dir(&self.0).is_ok() {
                return;
            }
            thread::sleep(REMOVAL_INTERVAL);
        }
    }
}

/// Enables the memory controller for the children of the host's cgroup, if systemd marks that as
/// delegated and it has no process but the host and its descendants.
fn prepare_parent_cgroup() -> Option<PathBuf> {
    let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
    let directory = Path::new(MOUNT_POINT).join(membership.lines().find_map(|line| line.strip_prefix("0::/"))?);
    let is_delegated = [c"user.delegate", c"trusted.delegate"].iter().any(|name| sys::has_xattr(&directory, name));
    let controllers = fs::read_to_string(directory.join("cgroup.controllers")).ok()?;
    if !is_delegated || !controllers.split_whitespace().any(|controller| controller == "memory") {
        return None;
    }
    let members: Vec<Pid> =
        process_tree::parse_pids(&fs::read_to_string(directory.join("cgroup.procs")).ok()?).collect();
    if !members.iter().all(|pid| *pid == Pid::this() || process_tree::is_descendant(*pid, Pid::this())) {
        return None;
    }
    // A cgroup that gives a controller to its children may have no process of its own.
    let host_directory = directory.join("host");
    fs::create_dir_all(&host_directory).ok()?;
    for pid in members {
        let _ = fs::write(host_directory.join("cgroup.procs"), pid.to_string());
    }
    fs::write(directory.join("cgroup.subtree_control"), "+memory").ok()?;
    Some(directory)
}
