//! Gives a browser the `/proc` entries of the cell's own subprocesses. Landlock could allow only all of `/proc`.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open, openat};
use nix::sys::stat::Mode;
use nix::unistd::Pid;

use super::caller::Caller;
use super::{Broker, to_errno};

/// Whether `components`, relative to a process's directory, name an entry that may be read. None of these is a link.
fn is_readable_entry(components: &[&str]) -> bool {
    match components {
        [] | ["cmdline" | "comm" | "fd" | "maps" | "smaps" | "smaps_rollup" | "stat" | "statm" | "status" | "task"] => {
            true
        }
        ["task", thread, rest @ ..] => thread.parse::<u32>().is_ok() && is_readable_entry(rest),
        _ => false,
    }
}

impl Broker {
    /// A directory that only the host can change, which is opened in place of `/proc`. It lists only `self`.
    fn get_proc_substitute(&self) -> PathBuf {
        self.config.temp_directory.with_file_name("proc")
    }

    fn open_proc_substitute(&self) -> nix::Result<OwnedFd> {
        let directory = self.get_proc_substitute();
        if !directory.join("self").is_symlink() {
            fs::create_dir_all(&directory).map_err(to_errno)?;
            // Another cell of the plugin may have just created it.
            let _ = symlink("/proc/self", directory.join("self"));
        }
        open(&directory, OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())
    }

    /// Opens the absolute `path` for reading. Returns `None` unless it is an entry that the broker serves.
    pub(super) fn open_proc_entry(&self, caller: &Caller, path: &Path) -> Option<nix::Result<OwnedFd>> {
        let relative = path.strip_prefix("/proc").or_else(|_| path.strip_prefix(self.get_proc_substitute())).ok()?;
        let components: Vec<&str> = relative.iter().map(|component| component.to_str()).collect::<Option<_>>()?;
        let Some((process, entry)) = components.split_first() else { return Some(self.open_proc_substitute()) };
        let pid = if *process == "self" { caller.get_pid().ok()? } else { Pid::from_raw(process.parse().ok()?) };
        let open_entry = || {
            let directory = open(format!("/proc/{pid}").as_str(), OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?;
            // If the id is reused after this check, `directory` still belongs to the process that has exited.
            if !self.subprocesses.contains(pid) {
                return Err(Errno::EACCES);
            }
            let entry: PathBuf = ["."].iter().chain(entry).collect();
            openat(&directory, &entry, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())
        };
        is_readable_entry(entry).then(open_entry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_environment_and_links_are_not_readable() {
        let is_readable = |path: &str| is_readable_entry(&path.split('/').collect::<Vec<_>>());
        assert!(["maps", "fd", "task", "task/7/status"].into_iter().all(is_readable));
        assert!(!["mem", "environ", "root", "cwd", "fd/3", "..", "task/../status"].into_iter().any(is_readable));
    }
}
