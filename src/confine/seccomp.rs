//! The system calls that a cell may not make, and those that the syscall broker decides: what
//! Landlock does not cover, or not on every kernel.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::{io, thread};

use libc::*;

use super::bpf::Action::{self, Allow, Fail, Notify};
use super::bpf::{Condition, Filter, equals, equals_masked, has_flag, is_null};
use super::broker::syscall::{FORK_CALLS, METADATA_CALLS, OPEN_CALLS, WRITE_CALLS};
use super::landlock::{SCOPES_ABI, TRUNCATE_ABI};
use crate::grants::kernel::KernelRules;
use crate::protocol::spec::Confinement;

/// Calls that reach other processes or machine-wide state, or that bypass the other rules.
const FORBIDDEN_CALLS: &[c_long] = &[
    SYS_ptrace,
    SYS_process_vm_readv,
    SYS_process_vm_writev,
    SYS_process_madvise,
    SYS_kcmp,
    SYS_pidfd_getfd,
    SYS_rt_sigqueueinfo,
    SYS_rt_tgsigqueueinfo,
    SYS_tkill,
    SYS_ioprio_set,
    SYS_sched_setattr,
    SYS_sched_setparam,
    SYS_sched_setscheduler,
    SYS_migrate_pages,
    SYS_move_pages,
    SYS_bpf,
    SYS_perf_event_open,
    SYS_userfaultfd,
    SYS_fanotify_init,
    SYS_syslog,
    SYS_keyctl,
    SYS_add_key,
    SYS_request_key,
    SYS_unshare,
    SYS_setns,
    SYS_shmget,
    SYS_shmat,
    SYS_shmctl,
    SYS_semget,
    SYS_semop,
    SYS_semtimedop,
    SYS_semctl,
    SYS_msgget,
    SYS_msgsnd,
    SYS_msgrcv,
    SYS_msgctl,
    SYS_mq_open,
    SYS_mq_unlink,
    SYS_open_by_handle_at,
];
/// Programs fall back when these seem not to exist. A filter cannot read the arguments of `clone3`.
const UNIMPLEMENTED_CALLS: &[c_long] = &[SYS_clone3, SYS_io_uring_setup, SYS_pidfd_send_signal];
const SYS_FILE_SETATTR: c_long = 469;
/// The `ioctl`s that set inode flags: `FS_IOC_SETFLAGS`, `FS_IOC32_SETFLAGS` and `FS_IOC_FSSETXATTR`.
const INODE_FLAG_IOCTLS: [i32; 3] = [0x4008_6602, 0x4004_6602, 0x401C_5820];
/// The `ioctl`s that choose the process that a descriptor signals: `FIOSETOWN` and `SIOCSPGRP`.
const SIGNAL_OWNER_IOCTLS: [i32; 2] = [0x8901, 0x8902];
/// The `fcntl`s that do the same: `F_SETOWN` and `F_SETOWN_EX`.
const SIGNAL_OWNER_FCNTLS: [i32; 2] = [F_SETOWN, 15];
const REFUSE: Action = Fail(EPERM);
const SENDER_STACK_SIZE: usize = 128 << 10;

/// Whether this process is under the common rules already.
static HAS_COMMON_FILTER: AtomicBool = AtomicBool::new(false);

/// Puts the template under the common rules. Its forks inherit them, which is quicker than installing them.
pub(crate) fn install_common() -> io::Result<()> {
    nix::sys::prctl::set_no_new_privs()?;
    build_common_filter().install().map(|()| HAS_COMMON_FILTER.store(true, Ordering::Relaxed))
}

/// Installs a cell's filter. If the cell needs the broker, `send_listener` receives the listener.
pub(super) fn install(
    confinement: &Confinement,
    audit: bool,
    send_listener: impl FnOnce(OwnedFd) -> io::Result<()> + Send,
) -> io::Result<()> {
    let filter = build_cell_filter(confinement, audit);
    if !confinement.rules.needs_broker() {
        return filter.install();
    }
    // The filter may suspend `sendmsg` until the host has the listener, so a thread that started
    // before the filter sends it. That thread has ended before any plugin code runs.
    thread::scope(|scope| {
        let (sender, receiver) = mpsc::channel();
        let send = move || receiver.recv().map_or(Ok(()), send_listener);
        let sending = thread::Builder::new().stack_size(SENDER_STACK_SIZE).spawn_scoped(scope, send)?;
        let listener = filter.install_with_listener().map_err(|cause| {
            io::Error::other(format!(
                "its grants need a seccomp listener, and an outer sandbox may have the only one: {cause}"
            ))
        })?;
        let _ = sender.send(listener);
        sending.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// The rules that are the same for every cell, and that the template can work under.
fn build_common_filter() -> Filter {
    let mut filter = Filter::new();
    filter.add_rule(FORBIDDEN_CALLS, REFUSE);
    filter.add_rule(UNIMPLEMENTED_CALLS, Fail(ENOSYS));
    for call in [SYS_prlimit64, SYS_sched_setaffinity] {
        filter.add_conditional_rule(call, &[(&[equals(0, 0)], Allow)], REFUSE);
    }
    filter.add_conditional_rule(SYS_setpriority, &[(&[equals(0, PRIO_PROCESS as i32), equals(1, 0)], Allow)], REFUSE);
    // Half of a datagram pair can still send to any path.
    filter.add_conditional_rule(
        SYS_socketpair,
        &[(&[has_socket_type(SOCK_STREAM)], Allow), (&[has_socket_type(SOCK_SEQPACKET)], Allow)],
        Fail(EACCES),
    );
    filter
}

fn build_cell_filter(confinement: &Confinement, audit: bool) -> Filter {
    let mut filter = if HAS_COMMON_FILTER.load(Ordering::Relaxed) { Filter::new() } else { build_common_filter() };
    add_file_rules(&mut filter, confinement, audit);
    add_socket_creation_rule(&mut filter, &confinement.rules);
    add_socket_use_rules(&mut filter, &confinement.rules);
    add_process_rules(&mut filter, confinement);
    add_descriptor_control_rules(&mut filter, confinement);
    filter
}

fn add_file_rules(filter: &mut Filter, Confinement { abi, rules }: &Confinement, audit: bool) {
    if *abi < TRUNCATE_ABI {
        filter.add_rule(&[SYS_truncate], REFUSE);
    }
    let has_brokered_grants = rules.brokered_reads || rules.brokered_writes;
    if has_brokered_grants || rules.runs_native_code() {
        // Reading is most of what programs do, so it stays in the kernel wherever it can.
        let sees_reads = rules.brokered_reads || rules.browser || audit && rules.runs_native_code();
        let read_action = if sees_reads { Notify } else { Allow };
        for &(call, index) in OPEN_CALLS {
            let is_read_only = equals_masked(index, O_ACCMODE | O_CREAT | O_TRUNC, O_RDONLY);
            let cases: [(&[Condition], Action); 2] =
                [(&[has_flag(index, O_PATH)], Allow), (&[is_read_only], read_action)];
            filter.add_conditional_rule(call, &cases, Notify);
        }
        filter.add_rule(WRITE_CALLS, Notify);
    }
    if has_brokered_grants || rules.native {
        // Programs then fall back to `openat`, which the broker handles.
        filter.add_rule(&[SYS_openat2], Fail(ENOSYS));
    }
    if rules.runs_native_code() {
        filter.add_rule(METADATA_CALLS, Notify);
        filter.add_rule(&[SYS_FILE_SETATTR], REFUSE);
    }
}

fn has_socket_type(kind: i32) -> Condition {
    equals_masked(1, 0xF, kind)
}

fn add_socket_creation_rule(filter: &mut Filter, rules: &KernelRules) {
    let mut cases: Vec<(Vec<Condition>, Action)> = Vec::new();
    for family in [AF_INET, AF_INET6] {
        if rules.internet {
            // Landlock's port rules do not apply to other stream protocols, such as MPTCP.
            let kinds = [(SOCK_STREAM, 0), (SOCK_STREAM, IPPROTO_TCP), (SOCK_DGRAM, 0), (SOCK_DGRAM, IPPROTO_UDP)];
            for (kind, protocol) in kinds {
                cases.push((vec![equals(0, family), has_socket_type(kind), equals(2, protocol)], Allow));
            }
        } else if rules.runs_native_code() {
            // The broker refuses it too, and records the denial.
            cases.push((vec![equals(0, family)], Notify));
        }
    }
    cases.extend(rules.unix_sockets.then(|| (vec![equals(0, AF_UNIX)], Allow)));
    if rules.browser {
        // A stream reaches only what it has connected to, which the broker checks.
        cases.push((vec![equals(0, AF_UNIX), has_socket_type(SOCK_STREAM)], Allow));
    }
    let cases: Vec<_> = cases.iter().map(|(conditions, action)| (&conditions[..], *action)).collect();
    filter.add_conditional_rule(SYS_socket, &cases, Fail(EACCES));
}

fn add_socket_use_rules(filter: &mut Filter, rules: &KernelRules) {
    if !rules.internet && !rules.unix_sockets && !rules.browser {
        return;
    }
    let notify_if = |condition: bool| if condition { Notify } else { Allow };
    let runs_native_code = rules.runs_native_code();
    let subprocess_action = notify_if(runs_native_code);
    filter.add_rule(&[SYS_connect], notify_if(runs_native_code || rules.private_addresses));
    filter.add_rule(&[SYS_bind], notify_if(runs_native_code || rules.unix_sockets && rules.brokered_writes));
    filter.add_rule(&[SYS_listen], subprocess_action);
    let send_action = notify_if(runs_native_code && (rules.internet || rules.unix_sockets));
    // Landlock's port rules do not apply to a connection that is opened by sending.
    let refuse_fast_open = Fail(EOPNOTSUPP);
    let cases: [(&[Condition], Action); 2] = [(&[has_flag(3, MSG_FASTOPEN)], refuse_fast_open), (&is_null(4), Allow)];
    filter.add_conditional_rule(SYS_sendto, &cases, send_action);
    for (call, index) in [(SYS_sendmsg, 2), (SYS_sendmmsg, 3)] {
        filter.add_conditional_rule(call, &[(&[has_flag(index, MSG_FASTOPEN)], refuse_fast_open)], send_action);
    }
    if runs_native_code && rules.host_names {
        // Resolvers ask for the source address of each answer, and little else does.
        filter.add_conditional_rule(SYS_recvfrom, &[(&is_null(4), Allow)], Notify);
    }
}

fn add_process_rules(filter: &mut Filter, Confinement { abi, rules }: &Confinement) {
    let fork_action = if rules.subprocesses { Notify } else { Fail(EACCES) };
    filter.add_rule(FORK_CALLS, fork_action);
    let cases: [(&[Condition], Action); 4] = [
        (&[has_flag(0, CLONE_NEWUSER)], REFUSE),
        (&[has_flag(0, CLONE_THREAD)], Allow),
        (&[has_flag(0, CLONE_PARENT)], REFUSE),
        // The broker relies on a single-threaded process having its descriptors to itself.
        (&[has_flag(0, CLONE_FILES)], if rules.browser { REFUSE } else { fork_action }),
    ];
    filter.add_conditional_rule(SYS_clone, &cases, fork_action);
    if rules.subprocesses {
        let cases: [(&[Condition], Action); 2] = [(&is_null(1), Allow), (&[equals(0, SIGCHLD)], Notify)];
        filter.add_conditional_rule(SYS_rt_sigaction, &cases, Allow);
    } else {
        filter.add_rule(&[SYS_execve, SYS_execveat], Fail(EACCES));
    }
    if *abi < SCOPES_ABI {
        let (own_pid, signal_action) = (std::process::id() as i32, if rules.subprocesses { Notify } else { REFUSE });
        for call in [SYS_kill, SYS_tgkill] {
            filter.add_conditional_rule(call, &[(&[equals(0, own_pid)], Allow)], signal_action);
        }
    }
}

fn add_descriptor_control_rules(filter: &mut Filter, Confinement { abi, rules }: &Confinement) {
    let mut ioctls = Vec::new();
    if rules.runs_native_code() {
        ioctls.extend(INODE_FLAG_IOCTLS);
    }
    if *abi < SCOPES_ABI {
        ioctls.extend(SIGNAL_OWNER_IOCTLS);
        refuse_commands(filter, SYS_fcntl, &SIGNAL_OWNER_FCNTLS);
    }
    refuse_commands(filter, SYS_ioctl, &ioctls);
}

/// Refuses `call` when its second argument is one of `commands`.
fn refuse_commands(filter: &mut Filter, call: c_long, commands: &[i32]) {
    let conditions: Vec<_> = commands.iter().map(|command| [equals(1, *command)]).collect();
    let cases: Vec<_> = conditions.iter().map(|condition| (&condition[..], REFUSE)).collect();
    filter.add_conditional_rule(call, &cases, Allow);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_filter(abi: i32, rules: KernelRules, audit: bool) -> Filter {
        build_cell_filter(&Confinement { abi, rules }, audit)
    }

    fn create_run_rules() -> KernelRules {
        KernelRules { subprocesses: true, ..KernelRules::default() }
    }

    #[test]
    fn a_cell_without_a_broker_is_never_suspended() {
        let rules = KernelRules { internet: true, unix_sockets: true, host_names: true, ..KernelRules::default() };
        assert!(!rules.needs_broker());
        let (filter, mut random) = (build_filter(1, rules, true), fastrand::Rng::with_seed(1));
        for call in (0..500).cycle().take(50_000) {
            let arguments = [(); 6].map(|()| random.u64(..) >> random.u32(..64));
            assert_ne!(filter.evaluate(call, &arguments), Notify, "call {call} with {arguments:?}");
        }
    }

    #[test]
    fn reads_stay_in_the_kernel_unless_they_are_brokered_or_audited() {
        let open = |filter: &Filter, flags: i32| filter.evaluate(SYS_openat, &[0, 1, flags as u64]);
        let filter = build_filter(9, create_run_rules(), false);
        assert_eq!(open(&filter, O_RDONLY | O_DIRECTORY | O_CLOEXEC), Allow);
        assert_eq!(filter.evaluate(SYS_statx, &[]), Allow);
        for flags in [O_WRONLY, O_RDWR, O_CREAT, O_TRUNC] {
            assert_eq!(open(&filter, flags), Notify, "{flags:#o}");
        }
        let brokered_rules = KernelRules { brokered_reads: true, ..KernelRules::default() };
        for filter in [build_filter(9, create_run_rules(), true), build_filter(9, brokered_rules, false)] {
            assert_eq!([open(&filter, O_RDONLY), open(&filter, O_PATH)], [Notify, Allow]);
        }
    }

    #[test]
    fn processes_are_counted_and_threads_and_sessions_are_free() {
        let filter = build_filter(9, create_run_rules(), false);
        let clone = |flags: i32| filter.evaluate(SYS_clone, &[flags as u64]);
        assert_eq!([SIGCHLD, CLONE_THREAD, CLONE_PARENT, CLONE_NEWUSER].map(clone), [Notify, Allow, REFUSE, REFUSE]);
        assert_eq!([SYS_setsid, SYS_setpgid, SYS_kill].map(|call| filter.evaluate(call, &[])), [Allow; 3]);
        assert_eq!(build_filter(5, create_run_rules(), false).evaluate(SYS_kill, &[]), Notify);
    }

    #[test]
    fn a_send_is_brokered_only_if_it_can_name_an_address() {
        let filter = build_filter(9, KernelRules { internet: true, ..create_run_rules() }, false);
        assert_eq!(filter.evaluate(SYS_sendto, &[3, 1, 1, 0, 0]), Allow);
        assert_eq!(filter.evaluate(SYS_sendto, &[3, 1, 1, 0, 1 << 32]), Notify);
        assert_eq!(filter.evaluate(SYS_sendmsg, &[3, 1, 0]), Notify);
        assert_eq!(filter.evaluate(SYS_sendmsg, &[3, 1, MSG_FASTOPEN as u64]), Fail(EOPNOTSUPP));
        assert_eq!(build_filter(9, create_run_rules(), false).evaluate(SYS_sendmsg, &[3, 1, 0]), Allow);
    }
}
