//! The system calls that the daemon may make.

use std::collections::BTreeMap;

use gangway_blk_backend::BLKGETDISKSEQ;
use gangway_net_backend::{SIOCBRADDIF, SIOCDEVPRIVATE};
use libc::*;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

use super::Needs;

#[rustfmt::skip]
const FREE: &[c_long] = &[
    // The data path
    SYS_io_uring_enter, SYS_io_submit, SYS_io_getevents, SYS_read, SYS_readv, SYS_write, SYS_writev,
    SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_preadv2, SYS_fallocate, SYS_fdatasync,
    // Sockets
    SYS_accept4, SYS_bind, SYS_listen, SYS_connect, SYS_shutdown, SYS_getsockopt, SYS_recvmsg,
    SYS_recvfrom, SYS_sendmsg, SYS_sendto, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_ppoll,
    // Images, socket files and logs
    SYS_openat, SYS_close, SYS_fcntl, SYS_lseek, SYS_ftruncate, SYS_fadvise64, SYS_statx, SYS_fstat,
    SYS_newfstatat, SYS_fstatfs, SYS_readlinkat, SYS_unlinkat, SYS_renameat2, SYS_fchmod, SYS_fchmodat,
    SYS_fchownat, SYS_memfd_create, SYS_fsync, SYS_getcwd, SYS_getdents64, SYS_fgetxattr,
    SYS_fsetxattr, SYS_fremovexattr, SYS_renameat,
    // The C library's sources of user names
    SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_epoll_create1, SYS_timerfd_create,
    SYS_timerfd_settime, SYS_faccessat, SYS_faccessat2,
    // Memory
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise,
    // Threads, time and signals
    SYS_futex, SYS_rseq, SYS_set_robust_list, SYS_sched_yield, SYS_sched_getaffinity,
    SYS_sched_setaffinity, SYS_getpid, SYS_gettid, SYS_capget, SYS_capset, SYS_getrandom,
    SYS_clock_gettime, SYS_clock_nanosleep, SYS_nanosleep, SYS_restart_syscall, SYS_sigaltstack,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_exit, SYS_exit_group,
];

/// Older spellings, which other architectures lack.
#[cfg(target_arch = "x86_64")]
const FREE_HERE: &[c_long] = &[
    SYS_epoll_wait,
    SYS_poll,
    SYS_open,
    SYS_stat,
    SYS_lstat,
    SYS_readlink,
    SYS_unlink,
    SYS_chown,
    SYS_rename,
    SYS_access,
];
#[cfg(not(target_arch = "x86_64"))]
const FREE_HERE: &[c_long] = &[];

/// Any other call fails with ENOSYS. A C library then tries an older one, where ending the process
/// would stop every tenant.
pub(super) fn compile(needs: Needs) -> Result<BpfProgram, BackendError> {
    let not_executable = || rule(2, MaskedEq(PROT_EXEC as u64), 0);
    let (mut requests, mut families) =
        (vec![FIONBIO, FICLONE, BLKSSZGET, BLKPBSZGET, BLKGETDISKSEQ as Ioctl], vec![AF_UNIX]);
    let mut free = [FREE, FREE_HERE].concat();
    if needs.taps || needs.xdp {
        requests.extend(
            [SIOCGIFINDEX, SIOCGIFMTU, SIOCGIFHWADDR, SIOCGIFFLAGS, SIOCSIFFLAGS]
                .map(|it| it as Ioctl),
        );
        requests.extend([
            SIOCBRADDIF,
            SIOCDEVPRIVATE,
            TUNGETIFF,
            TUNSETIFF,
            TUNSETQUEUE,
            TUNSETOFFLOAD,
            TUNSETVNETHDRSZ,
            TUNSETTXFILTER,
            TUNSETOWNER,
            TUNSETPERSIST,
        ]);
    }
    if needs.xdp {
        requests.extend([SIOCGIFNAME, SIOCETHTOOL].map(|it| it as Ioctl));
        families.extend([AF_XDP, AF_PACKET]);
        free.extend([SYS_bpf, SYS_setsockopt]);
    }
    let bounded = [
        (SYS_mmap, vec![not_executable()]),
        (SYS_mprotect, vec![not_executable()]),
        (SYS_clone, vec![rule(0, MaskedEq(CLONE_THREAD as u64), CLONE_THREAD as u64)]),
        (SYS_socket, families.into_iter().map(|family| rule(0, Eq, family as u64)).collect()),
        (SYS_prctl, vec![rule(0, Eq, PR_SET_NAME as u64)]),
        (SYS_tgkill, vec![rule(0, Eq, std::process::id().into())]),
        (SYS_ioctl, requests.into_iter().map(|request| rule(1, Eq, request as _)).collect()),
    ];
    let mut calls: BTreeMap<_, _> = free.into_iter().map(|call| (call, Vec::new())).collect();
    let entering = needs.namespaces.then(|| (SYS_setns, vec![rule(1, Eq, CLONE_NEWNET as u64)]));
    for (call, alternatives) in bounded.into_iter().chain(entering) {
        calls.insert(call, alternatives.into_iter().collect::<Result<_, _>>()?);
    }
    allow_only(calls)
}

/// It shares the daemon's memory, so whoever breaks into one can steer the other.
pub fn sweepers_filter() -> Result<BpfProgram, BackendError> {
    let calls = [SYS_futex, SYS_close_range, SYS_read, SYS_munmap, SYS_ppoll, SYS_sendto, SYS_exit];
    allow_only(calls.into_iter().map(|call| (call, Vec::new())).collect())
}

fn allow_only(calls: BTreeMap<c_long, Vec<SeccompRule>>) -> Result<BpfProgram, BackendError> {
    let (refusal, architecture) =
        (SeccompAction::Errno(ENOSYS as u32), std::env::consts::ARCH.try_into()?);
    SeccompFilter::new(calls, refusal, SeccompAction::Allow, architecture)?.try_into()
}

fn rule(argument: u8, test: SeccompCmpOp, value: u64) -> Result<SeccompRule, BackendError> {
    SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?])
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::os::unix::net::UnixDatagram;
    use std::process::Command;

    use rustix::net::{AddressFamily, SocketType, socket};
    use rustix::process::{getpid, test_kill_process};

    #[test]
    fn a_confined_thread_starts_threads_and_no_program_and_has_only_unix_sockets() {
        let attempts = || -> [io::Result<()>; 5] {
            [
                std::thread::Builder::new().spawn(|| ()).map(|thread| thread.join().unwrap()),
                UnixDatagram::unbound().map(drop),
                Command::new("/bin/true").status().map(drop),
                socket(AddressFamily::INET, SocketType::DGRAM, None).map(drop).map_err(Into::into),
                test_kill_process(getpid()).map_err(Into::into),
            ]
        };
        assert!(attempts().iter().all(Result::is_ok));
        let confined = std::thread::spawn(move || {
            seccompiler::apply_filter(&super::compile(super::Needs::of([].iter(), true)).unwrap())
                .unwrap();
            attempts().map(|outcome| outcome.is_ok())
        });
        assert_eq!(confined.join().unwrap(), [true, true, false, false, false]);
    }
}
