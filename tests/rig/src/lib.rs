//! Starts the daemon, guests and peers for the tests, the benchmarks and the demo.
//!
//! Whatever goes wrong here is a panic that says what, with the log of the process at fault.

mod boot_disk;
mod daemon;
mod disk_load;
pub mod forgeries;
pub mod frames;
mod guest;
mod libblkio;
pub mod memory;
mod monitor;
mod network;
pub mod nic;
mod process;
mod qemu;
mod random;
mod stock;
mod stores;
pub mod tap;
mod testpmd;

pub use boot_disk::make_boot_disk;
pub use daemon::Daemon;
pub use disk_load::{Base, DiskLoad, InflightFile};
pub use guest::Guest;
pub use libblkio::{BlkClient, BlkRequest};
pub use monitor::Monitor;
pub use network::{HOST_V4, HOST_V6, Network, enter_own_mounts, serve_once};
pub use process::{PATIENCE, Process, command, run, wait_until};
pub use qemu::{Firmware, GuestConfig, Image, Sharing, accelerator, confidential};
pub use random::random_bytes;
pub use stock::serve_stock_disk;
pub use stores::{Frozen, LoopDevice, Mount};
pub use testpmd::{Pages, VirtioUser, testpmd, use_our_driver};

/// The CPUs that this process may run on.
pub fn usable_cpus() -> Vec<usize> {
    let allowed = rustix::thread::sched_getaffinity(None).expect("a process can ask about itself");
    (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect()
}
