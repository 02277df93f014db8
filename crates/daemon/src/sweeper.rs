//! A small process that lets go of the daemon's files when the daemon ends.
//!
//! A thread that waits for a hung store cannot even be killed, and it keeps all of its process's
//! files open: the sockets, the TAPs, and every image with its lock. The sweeper shares the daemon's
//! table of files and its memory, so it can close them from outside. The kernel still keeps a file,
//! and so its lock, for as long as any I/O on it is under way. That is just the fence that the next
//! daemon needs.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};
use rustix::thread::futex;
use seccompiler::BpfProgram;

use crate::sandbox;

const STACK_LEN: usize = 256 << 10;
/// A line of /proc/self/maps holds one path.
const MAX_LINE_LEN: usize = 32 << 10;
/// After this long, systemd is told to wait no more for the daemon's last threads.
const PATIENCE: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// The kernel clears these two, and wakes whoever waits on them, when the daemon's main thread
/// ends, and when the sweeper does.
static DAEMON: AtomicU32 = AtomicU32::new(1);
static SWEEPER: AtomicU32 = AtomicU32::new(SETTING_UP);
const SETTING_UP: u32 = 1;
const CONFINED: u32 = 2;

struct Orders {
    daemon: Pid,
    filter: BpfProgram,
    /// systemd's socket.
    notify: Option<UnixDatagram>,
}

/// Call it on the main thread, before any other starts and before any file is opened for good.
pub fn start() -> anyhow::Result<()> {
    let notify = std::env::var_os("NOTIFY_SOCKET").and_then(|path| {
        let socket = UnixDatagram::unbound().ok()?;
        socket.connect(path).ok().filter(|()| !getpid().is_init()).map(|()| socket)
    });
    // systemd learns only of the end of its own children.
    let parentage = if notify.is_some() { libc::CLONE_PARENT } else { 0 };
    let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_CHILD_CLEARTID | parentage;
    let orders = Box::new(Orders { daemon: getpid(), filter: sandbox::sweepers_filter()?, notify });
    let stack = vec![0u128; STACK_LEN / size_of::<u128>()].leak().as_mut_ptr_range().end;

    // SAFETY: the word is static. The C library needs its own only to join this thread.
    unsafe { libc::syscall(libc::SYS_set_tid_address, DAEMON.as_ptr()) };
    // SAFETY: the stack and the orders are the sweeper's alone, and never freed. It also shares this
    // thread's local storage and allocator, which it uses only while this thread waits below.
    let id = unsafe {
        libc::clone(
            run,
            stack.cast(),
            flags | libc::SIGCHLD,
            Box::into_raw(orders).cast(),
            ptr::null_mut::<libc::pid_t>(),
            ptr::null_mut::<c_void>(),
            SWEEPER.as_ptr(),
        )
    };
    anyhow::ensure!(id > 0, io::Error::last_os_error());
    await_change(&SWEEPER, SETTING_UP);
    anyhow::ensure!(SWEEPER.load(SeqCst) == CONFINED, "it cannot confine itself");
    Ok(())
}

/// It makes a bare system call, and so touches no thread-local storage.
fn await_change(word: &AtomicU32, value: u32) {
    while word.load(SeqCst) == value {
        // Any failure means that the word has changed, or that a signal came.
        let _ = futex::wait(word, futex::Flags::empty(), value, None);
    }
}

extern "C" fn run(orders: *mut c_void) -> c_int {
    // SAFETY: `start` has leaked the box.
    let orders: &Orders = unsafe { &*orders.cast() };
    let Ok(sweeper) = Sweeper::set_up(orders) else { return 1 };
    // The daemon may die with the allocator's lock held, so nothing is allocated or freed from here on.
    let mut sweeper = std::mem::ManuallyDrop::new(sweeper);
    SWEEPER.store(CONFINED, SeqCst);
    let _ = futex::wake(&SWEEPER, futex::Flags::empty(), 1);

    await_change(&DAEMON, 1);
    sweeper.close_files();
    sweeper.unmap_files();
    orders.notify.as_ref().map_or(0, |systemd| sweeper.stand_in(systemd))
}

struct Sweeper {
    /// Becomes readable when the daemon's last thread has ended.
    daemon: OwnedFd,
    /// The last file to be opened, so all that the daemon opens have higher numbers.
    maps: BufReader<File>,
    line: Vec<u8>,
    takeover: String,
}

impl Sweeper {
    fn set_up(orders: &Orders) -> anyhow::Result<Self> {
        // What is meant to end the daemon, or its process group, must not end this.
        rustix::process::setsid()?;
        nix::sys::signal::SigSet::all().thread_block()?;
        rustix::thread::set_name(c"sweeper")?;
        let sweeper = Self {
            daemon: pidfd_open(orders.daemon, PidfdFlags::empty())?,
            maps: BufReader::new(File::open("/proc/self/maps")?),
            line: Vec::with_capacity(MAX_LINE_LEN),
            takeover: format!("MAINPID={}", getpid().as_raw_pid()),
        };
        sandbox::drop_capabilities()?;
        seccompiler::apply_filter(&orders.filter)?;
        Ok(sweeper)
    }

    fn close_files(&self) {
        let first = self.maps.get_ref().as_raw_fd() + 1;
        // SAFETY: these files' owners were the daemon's threads, none of which runs again.
        unsafe { libc::syscall(libc::SYS_close_range, first, u32::MAX, 0) };
    }

    /// A mapping keeps an io_uring alive, and with it the files of requests that have long ended.
    fn unmap_files(&mut self) {
        while self.maps.read_until(b'\n', &mut self.line).is_ok_and(|len| len > 0) {
            if let Some(range) = shared_range(&self.line) {
                // SAFETY: the sweeper uses only private memory, and nothing else runs any more.
                unsafe { libc::munmap(ptr::without_provenance_mut(range.start), range.len()) };
            }
            self.line.clear();
        }
    }

    /// systemd would wait for a daemon that cannot end. So this becomes the service's main process,
    /// and ends in its place. Returns the exit code.
    fn stand_in(&self, systemd: &UnixDatagram) -> c_int {
        let has_ended = poll(&mut [PollFd::new(&self.daemon, PollFlags::IN)], Some(&PATIENCE));
        (has_ended == Ok(0) && systemd.send(self.takeover.as_bytes()).is_ok()).into()
    }
}

/// The addresses in a line of /proc/self/maps, if that mapping is shared.
fn shared_range(line: &[u8]) -> Option<Range<usize>> {
    let mut fields = line.split(|byte| b"- ".contains(byte));
    let mut address = || usize::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok();
    let (range, permissions) = (address()?..address()?, line.split(|&byte| byte == b' ').nth(1)?);
    permissions.ends_with(b"s").then_some(range)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_shared_mappings_are_swept() {
        let ring = b"7f10000-7f13000 rw-s 08000000 00:0f 71   anon_inode:[io_uring]\n";
        assert_eq!(shared_range(ring), Some(0x7f1_0000..0x7f1_3000));
        assert_eq!(shared_range(b"5000-6000 r-xp 00000000 fe:00 9   /usr/bin/a rw-s\n"), None);
    }
}
