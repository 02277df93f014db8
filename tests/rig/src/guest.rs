//! Linux under QEMU, and the commands that are run in it.

use std::path::Path;

use crate::qemu::{DONE, launch};
use crate::{GuestConfig, Process, accelerator};

/// On a busy host, QEMU 10's emulator now and then aborts here while a guest with two CPUs boots.
const EMULATOR_RACE: &str = "iotlb_to_section";
const HISTOGRAM: &str = "/sys/kernel/tracing/events/swiotlb/swiotlb_bounced";

pub struct Guest {
    pub qemu: Process,
    number: u8,
    has_net: bool,
}

impl Guest {
    pub fn boot(directory: &Path, config: GuestConfig<'_>) -> Self {
        let mut guest = Self::launch(directory, config);
        if let Err(heard) = guest.qemu.try_to_hear(DONE) {
            assert!(guest.qemu.log().contains(EMULATOR_RACE), "the guest did not boot: {heard:?}");
            eprintln!(
                "QEMU has failed its own assertion in {EMULATOR_RACE}, so the guest boots again"
            );
            guest = Self::launch(directory, config);
            guest.qemu.hear_until(DONE);
        }
        guest.set_up_network();
        guest
    }

    /// Starts QEMU, and does not wait for the guest.
    pub fn launch(directory: &Path, config: GuestConfig<'_>) -> Self {
        Self {
            qemu: launch(directory, config, accelerator()),
            number: config.number,
            has_net: config.net.is_some(),
        }
    }

    /// The guest with the number 2 and a network device, whose VMM is another's. `channel` must
    /// lead to its second serial port.
    pub fn behind(channel: Process) -> Self {
        Self { qemu: channel, number: 2, has_net: true }
    }

    pub fn reboot(&mut self) {
        self.qemu.say("reboot -f");
        self.finish_boot();
    }

    pub fn finish_boot(&mut self) {
        self.qemu.hear_until(DONE);
        self.set_up_network();
    }

    fn set_up_network(&mut self) {
        if self.has_net {
            self.run(&Self::network_setup(self.number));
        }
    }

    /// The line that gives the guest with this number its addresses.
    pub fn network_setup(number: u8) -> String {
        format!(
            "echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad; ip link set eth0 up; \
             ip address add 192.0.2.{number}/24 dev eth0; ip address add 2001:db8::{number}/64 dev eth0"
        )
    }

    /// Runs one line of shell, which must succeed, and returns its output.
    #[track_caller]
    pub fn run(&mut self, line: &str) -> String {
        self.qemu.say(line);
        self.finish()
    }

    /// Waits for the line that was last said to the guest.
    #[track_caller]
    pub fn finish(&mut self) -> String {
        let mut lines = self.qemu.hear_until(DONE);
        let ending = lines.pop();
        let output = lines.join("\n").trim().to_owned();
        assert_eq!(ending, Some(format!("{DONE}0")), "a command failed in the guest:\n{output}");
        output
    }

    /// Gives each disk one queue that has no interrupt, for polled io_uring.
    pub fn use_poll_queues(&mut self) {
        self.run("rmmod virtio_blk; modprobe virtio_blk poll_queues=1");
        assert_eq!(self.run("cat /sys/block/vda/queue/io_poll"), "1");
    }

    /// Has a task that waits for the network poll for it, with the device's interrupts off.
    pub fn use_busy_polling(&mut self) {
        self.run(&format!(
            "rmmod virtio_net; modprobe virtio_net napi_tx=0; {}; cd /sys/class/net/eth0; \
             echo 1000 >napi_defer_hard_irqs; echo 20000000 >gro_flush_timeout; \
             sysctl -w net.core.busy_read=20000 net.core.busy_poll=20000",
            Self::network_setup(self.number)
        ));
    }

    /// Fills /tmp/data with `len` random bytes, and returns their SHA-256.
    pub fn make_data(&mut self, len: usize) -> String {
        self.run(&format!("head -c {len} /dev/urandom >/tmp/data; sha256sum </tmp/data"))
    }

    /// Has fio write the first `mib` MiB of a disk from both CPUs, and read them back and check them.
    pub fn verify_disk(&mut self, disk: &str, mib: usize) {
        self.run(&format!("{} --rw=randwrite", fio(disk, mib)));
    }

    /// Checks that a disk still holds what `verify_disk` wrote.
    pub fn reverify_disk(&mut self, disk: &str, mib: usize) {
        self.run(&format!("{} --rw=randwrite --verify_only", fio(disk, mib)));
    }

    /// The TCP segments that have come with a bad checksum.
    pub fn checksum_errors(&mut self) -> u64 {
        self.run("awk '/^Tcp: [0-9]/ { print $NF }' /proc/net/snmp").parse().expect("it is a count")
    }

    /// Makes a LUKS2 volume with a passphrase that takes no time to check.
    pub fn format_luks(&mut self, device: &str, flags: &str) {
        self.run(&format!(
            "echo passphrase | cryptsetup luksFormat --type luks2 --pbkdf pbkdf2 \
             --pbkdf-force-iterations 1000 --luks2-keyslots-size 1M {flags} {device}"
        ));
    }

    /// Opens such a volume as /dev/mapper/secret.
    pub fn open_luks(&mut self, device: &str, flags: &str) {
        self.run(&format!("echo passphrase | cryptsetup open {flags} {device} secret"));
    }

    /// The counting slows every bounce down.
    pub fn stop_counting_bounces(&mut self) {
        self.run(&format!("cd {HISTOGRAM}; echo \"!$(cut -d ' ' -f 1 trigger)\" >>trigger"));
    }

    /// The bytes that have gone through swiotlb since boot.
    pub fn bounced_bytes(&mut self) -> u64 {
        let histogram = self.run(&format!("cat {HISTOGRAM}/hist"));
        histogram
            .lines()
            .filter_map(|line| line.rsplit_once("size:")?.1.trim().parse::<u64>().ok())
            .sum()
    }
}

fn fio(disk: &str, mib: usize) -> String {
    let half = mib / 2;
    format!(
        "fio --name=check --filename=/dev/{disk} --ioengine=libaio --direct=1 --iodepth=32 \
         --bsrange=4k-128k --numjobs=2 --cpus_allowed=0-1 --cpus_allowed_policy=split \
         --size={half}M --offset_increment={half}M \
         --fsync=100 --verify=crc32c --verify_fatal=1 --verify_state_save=0 --output-format=terse"
    )
}
