//! The stock guest on a device that QEMU has built in, with no daemon.

use std::cell::RefCell;
use std::fs;

use gangway_rig::{Guest, GuestConfig};
use rustix::process::Pid;
use tempfile::TempDir;

use super::site::{Device, Vm, Work, Workload, make_disk, tmpfs};
use crate::Bench;
use crate::bench::pin_thread;

/// What `gangway args --confidential` gives a device.
const CONFIDENTIAL: &str = "iommu_platform=on,disable-legacy=on";

#[derive(Clone, Copy)]
pub struct Setting {
    pub name: &'static str,
    /// Properties of the `-netdev` or the `-blockdev`.
    pub backend: &'static str,
    /// Properties of the `-device`.
    pub device: &'static str,
    /// How long a disk's I/O thread polls before it sleeps. QEMU has none for a network device.
    pub poll_nanos: u32,
}

pub struct BuiltIn<'a> {
    bench: &'a Bench,
    workload: Workload,
    vm: RefCell<Vm>,
    _directory: TempDir,
}

impl<'a> BuiltIn<'a> {
    /// Boots a guest with the device that `workload` takes, and warms it up. It must have a vCPU
    /// for each of its queue `pairs`. The host sends it wire-sized segments, with CUBIC.
    pub fn new(
        bench: &'a Bench,
        workload: Workload,
        guest: GuestConfig<'_>,
        pairs: usize,
        setting: Setting,
    ) -> Self {
        let (number, queues) = (guest.number, format!("mq=on,vectors={}", 2 * pairs + 2));
        let queues = if pairs > 1 { &queues } else { "mq=off" };
        let Setting { backend, device, poll_nanos, .. } = setting;
        let (directory, tap) = (tmpfs(), format!("tap{number}"));
        let devices = match workload.device {
            Device::Net => format!(
                "-netdev tap,id=net,ifname={tap},script=no,downscript=no,queues={pairs},{backend} \
                 -device virtio-net-pci,netdev=net,romfile=,{queues},{CONFIDENTIAL},{device}"
            ),
            Device::Disk => {
                make_disk(&directory.path().join("disk.img"));
                format!(
                    "-object iothread,id=io,poll-max-ns={poll_nanos} \
                     -blockdev driver=file,node-name=disk,filename=disk.img,{backend} \
                     -device virtio-blk-pci,drive=disk,{CONFIDENTIAL},{device}"
                )
            }
        };
        let machine = &format!("{} -name debug-threads=on {devices}", guest.machine);
        let mut vm = Vm::boot(bench, directory.path(), GuestConfig { machine, ..guest });
        if workload.device == Device::Net {
            let network = &bench.network;
            // QEMU stops reading while the guest's ring is full, so frames wait on the TAP.
            network.ip(&format!("link set {tap} txqueuelen 10000 up"));
            network.configure(&tap);
            network.forbid_large_frames(&tap);
            network.ip(&format!("route add {} dev {tap} congctl cubic", vm.address));
            vm.guest.run(&Guest::network_setup(number));
        }
        (workload.prepare)(&mut vm.guest);
        vm.guest.stop_counting_bounces();
        let vcpus = move_io_threads(vm.guest.qemu.id(), bench.backend_cpu);
        assert_eq!(vcpus, pairs, "the vCPUs cannot be told from QEMU's other threads");

        let peer = Self { bench, workload, vm: vm.into(), _directory: directory };
        peer.run();
        peer
    }

    pub fn run(&self) -> Work {
        self.bench.as_remote(|| (self.workload.run)(&mut self.vm.borrow_mut()))
    }
}

/// All of QEMU's threads but the vCPUs do the daemon's work, so they get its core. Those that they
/// start later inherit it, and vhost-net's worker is a thread of QEMU from Linux 6.4 on. Returns the
/// number of vCPUs.
fn move_io_threads(qemu: u32, cpu: usize) -> usize {
    let mut vcpus = 0;
    for thread in fs::read_dir(format!("/proc/{qemu}/task")).expect("QEMU is alive").flatten() {
        // A helper thread may have ended meanwhile.
        let Ok(name) = fs::read_to_string(thread.path().join("comm")) else { continue };
        if name.contains("CPU") {
            vcpus += 1;
        } else {
            let id = thread.file_name().to_str().and_then(|id| Pid::from_raw(id.parse().ok()?));
            pin_thread(Some(id.expect("a thread has a number")), cpu);
        }
    }
    vcpus
}
