//! Linux under QEMU, set up like a confidential VM: every buffer is bounced.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use crate::{Firmware, Process, command, run};

const DONE: &str = "@done ";
const KVM_BOOT_LIMIT: Duration = Duration::from_secs(20);

pub(crate) const PARAMETERS: &str = "console=ttyS0 quiet no_timer_check";
pub(crate) const BOUNCING: &str = "swiotlb=force";
/// Arguments for QEMU, and parameters for the kernel. The shared range is a DIMM that the firmware
/// knows nothing of, so the kernel is never placed in it. A strict boot order keeps the firmware from
/// reading a disk into memory that the daemon cannot see.
const SPLIT_MEMORY: (&str, &str) = (
    "-m slots=1,maxmem=2G -boot strict=on -object memory-backend-memfd,id=shared,size=128M,share=on \
     -device pc-dimm,memdev=shared,addr=0x100000000",
    "memmap=128M@4G cvmsim=128M@4G",
);

#[derive(Clone, Copy)]
pub enum Image {
    /// Debian's kernel, with busybox, fio, and tools for a database on an encrypted disk.
    Stock,
    /// This and the rest also have the tools that the tests of the kernel patches use.
    StockWithTools,
    Patched,
    /// Patched, with virtio_net, tls and dm-crypt as modules.
    Modular,
}

impl Image {
    pub fn kernel_and_initramfs(self) -> [PathBuf; 2] {
        let (directory, kernel) = match self {
            Self::Stock => ("guest", "vmlinuz"),
            Self::StockWithTools => ("guest/series", "vmlinuz"),
            Self::Patched => ("guest/series", "patched"),
            Self::Modular => ("guest/series", "modular"),
        };
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target").join(directory);
        [kernel, "initramfs"].map(|name| {
            let path = directory.join(name);
            assert!(path.exists(), "{} is missing; the make targets build it", path.display());
            path
        })
    }
}

#[derive(Clone, Copy)]
pub struct GuestConfig<'a> {
    /// Sets the guest apart: its MAC and its IP addresses end in this number. At least 2.
    pub number: u8,
    /// Sockets of the daemon in the guest's directory. Each device gets two queues or pairs.
    pub disks: &'a [&'a str],
    pub net: Option<&'a str>,
    /// Further properties of the network device, each behind a comma.
    pub net_properties: &'a str,
    /// Further arguments for QEMU, ahead of the devices.
    pub machine: &'a str,
    pub cpu: &'a str,
    pub memory: &'a str,
    pub image: Image,
    /// In place of the image's own.
    pub initramfs: Option<&'a Path>,
    /// Further parameters for the kernel.
    pub parameters: &'a str,
    /// Lets the daemon see only the memory that a confidential guest shares. Takes a patched kernel.
    pub split_memory: bool,
    /// Boots from the first disk, and not from `image`.
    pub firmware: Option<Firmware>,
}

impl GuestConfig<'_> {
    /// A stock guest with no devices.
    pub const BARE: Self = Self {
        number: 2,
        disks: &[],
        net: None,
        net_properties: "",
        machine: "",
        cpu: "max",
        memory: "768M",
        image: Image::Stock,
        initramfs: None,
        parameters: "",
        split_memory: false,
        firmware: None,
    };
}

pub struct Guest {
    pub qemu: Process,
    number: u8,
    has_net: bool,
}

impl Guest {
    pub fn boot(directory: &Path, config: GuestConfig<'_>) -> Self {
        let mut guest = Self::launch(directory, config);
        guest.finish_boot();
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

    pub fn reboot(&mut self) {
        self.qemu.say("reboot -f");
        self.finish_boot();
    }

    fn finish_boot(&mut self) {
        self.qemu.hear_until(DONE);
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

    /// The bytes that have gone through swiotlb since boot.
    pub fn bounced_bytes(&mut self) -> u64 {
        let histogram = self.run("cat /sys/kernel/tracing/events/swiotlb/swiotlb_bounced/hist");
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

/// `kvm` if that really boots the guest, or else `tcg`. Nested hosts often have a /dev/kvm that cannot.
pub fn accelerator() -> &'static str {
    static CHOICE: OnceLock<&str> = OnceLock::new();
    CHOICE.get_or_init(|| {
        let directory = tempfile::tempdir().expect("no temporary directory");
        let mut qemu = launch(directory.path(), GuestConfig::BARE, "kvm");
        let start = Instant::now();
        while start.elapsed() < KVM_BOOT_LIMIT
            && !qemu.has_exited()
            && !qemu.log().contains("KVM internal error")
        {
            if qemu.hear(Duration::from_millis(50)).is_some_and(|line| line.contains(DONE)) {
                return "kvm";
            }
        }
        "tcg"
    })
}

fn launch(directory: &Path, config: GuestConfig<'_>, accelerator: &str) -> Process {
    let (memory, memory_parameters) =
        if config.split_memory { SPLIT_MEMORY } else { ("", BOUNCING) };
    let arguments = format!(
        "-machine q35 -accel {accelerator} -cpu {} -smp 2 -m {} {memory} -nodefaults -display none \
         -chardev file,id=console,path=/dev/stderr,append=on -serial chardev:console -serial stdio {} {}",
        config.cpu,
        config.memory,
        config.machine,
        config.firmware.map_or("", |firmware| firmware.arguments())
    );
    let mut qemu = command("qemu-system-x86_64", &arguments);
    qemu.args(devices(directory, config));
    if config.firmware.is_none() {
        let [kernel, initramfs] = config.image.kernel_and_initramfs();
        qemu.arg("-kernel")
            .arg(kernel)
            .arg("-initrd")
            .arg(config.initramfs.unwrap_or(&initramfs))
            .arg("-append");
        qemu.arg(format!("{PARAMETERS} {memory_parameters} {}", config.parameters));
    }
    Process::spawn(qemu, directory, &format!("guest-{}", config.number))
}

/// What `gangway args` prints, with the test's own properties added.
fn devices(directory: &Path, config: GuestConfig<'_>) -> Vec<String> {
    let names: Vec<_> = config
        .disks
        .iter()
        .chain(&config.net)
        .map(|socket| socket.trim_end_matches(".sock"))
        .collect();
    if names.is_empty() {
        return Vec::new();
    }
    let memory = if config.split_memory {
        "--devices-only".into()
    } else {
        format!("--memory {}", config.memory)
    };
    let line = format!("args --control control.sock --vmm qemu --confidential --queues 2 {memory}");
    let printed = run(command(directory.join("gangway"), &line).args(names).current_dir(directory));
    let with_properties = |word: String| match word.split_once(',') {
        Some(("virtio-net-pci", _)) => format!(
            "{word},romfile=,mac=52:54:00:00:00:{:02x}{}",
            config.number, config.net_properties
        ),
        Some(("vhost-user-blk-pci", rest))
            if config.firmware.is_some() && rest.contains("disk0,") =>
        {
            word + ",bootindex=0"
        }
        _ => word,
    };
    shlex::split(&printed)
        .expect("it is quoted for a shell")
        .into_iter()
        .map(with_properties)
        .collect()
}
