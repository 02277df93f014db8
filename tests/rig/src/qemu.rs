//! The machine that a guest runs in, set up like a confidential VM: every buffer is bounced.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use crate::{Process, command, run};

const KVM_BOOT_LIMIT: Duration = Duration::from_secs(20);
/// The guest's shell says this, and an exit status, once it is up and after each command.
pub(crate) const DONE: &str = "@done ";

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

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Firmware {
    SeaBios,
    Ovmf,
}

impl Firmware {
    fn arguments(self) -> &'static str {
        match self {
            Self::SeaBios => "",
            Self::Ovmf => "-bios /usr/share/ovmf/OVMF.fd",
        }
    }
}

#[derive(Clone, Copy)]
pub enum Image {
    /// Debian's kernel, with busybox, fio, and tools for a database on an encrypted disk.
    Stock,
    /// With the probe and `gangway-guest` too.
    StockWithProbe,
    /// This and the next two also have the tools that the tests of the kernel patches use.
    StockWithTools,
    Patched,
    /// Patched, with virtio_net, tls and dm-crypt as modules.
    Modular,
    /// Patched, with DPDK and our driver for it.
    Dpdk,
    /// Patched, with nginx and Redis.
    Servers,
    /// The same, but with the stock AES-GCM code, which reads shared memory twice.
    ServersWithTwoReads,
}

impl Image {
    pub fn kernel_and_initramfs(self) -> [PathBuf; 2] {
        let (directory, kernel) = match self {
            Self::Stock => ("guest", "vmlinuz"),
            Self::StockWithProbe => ("guest/probe", "vmlinuz"),
            Self::StockWithTools => ("guest/series", "vmlinuz"),
            Self::Patched => ("guest/series", "patched"),
            Self::Modular => ("guest/series", "modular"),
            Self::Dpdk => ("guest/dpdk", "../series/patched"),
            Self::Servers => ("guest/servers", "patched"),
            Self::ServersWithTwoReads => ("guest/servers", "two-reads"),
        };
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target").join(directory);
        [kernel, "initramfs"].map(|name| {
            let path = directory.join(name);
            assert!(path.exists(), "{} is missing; the make targets build it", path.display());
            path
        })
    }
}

/// What the daemon can reach of a guest's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    /// All of it, as in an ordinary VM.
    All,
    /// All of it, but the guest bounces every buffer.
    Bounced,
    /// Only what a confidential guest shares. Takes a patched kernel, or [`confidential`] hardware.
    Split,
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
    /// Further properties of the memory that the daemon maps, each behind a comma.
    pub memory_properties: &'a str,
    pub image: Image,
    /// In place of the image's kernel and initramfs.
    pub kernel: Option<&'a Path>,
    /// In place of the image's own.
    pub initramfs: Option<&'a Path>,
    /// Further parameters for the kernel.
    pub parameters: &'a str,
    pub sharing: Sharing,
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
        memory_properties: "",
        image: Image::Stock,
        kernel: None,
        initramfs: None,
        parameters: "",
        sharing: Sharing::Bounced,
        firmware: None,
    };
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

/// QEMU's arguments for an SEV-SNP or TDX guest, which then takes the place of simulated split memory.
pub fn confidential() -> Option<String> {
    std::env::var("CONFIDENTIAL").ok().filter(|arguments| !arguments.is_empty())
}

pub(crate) fn launch(directory: &Path, config: GuestConfig<'_>, accelerator: &str) -> Process {
    let hardware = confidential();
    let (memory, memory_parameters) = match config.sharing {
        Sharing::All => ("", ""),
        Sharing::Bounced => ("", BOUNCING),
        Sharing::Split => hardware.as_deref().map_or(SPLIT_MEMORY, |arguments| (arguments, "")),
    };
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
        qemu.arg("-kernel").arg(config.kernel.unwrap_or(&kernel));
        if config.kernel.is_none() {
            qemu.arg("-initrd").arg(config.initramfs.unwrap_or(&initramfs));
        }
        qemu.arg("-append");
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
    let memory = match config.sharing {
        Sharing::All => format!("--memory {}", config.memory),
        Sharing::Split if confidential().is_none() => "--confidential --devices-only".into(),
        Sharing::Bounced | Sharing::Split => format!("--confidential --memory {}", config.memory),
    };
    let line = format!("args --control control.sock --vmm qemu --queues 2 {memory}");
    let printed = run(command(directory.join("gangway"), &line).args(names).current_dir(directory));
    let with_properties = |word: String| match word.split_once(',') {
        Some(("virtio-net-pci", _)) => format!(
            "{word},romfile=,mac=52:54:00:00:00:{:02x}{}",
            config.number, config.net_properties
        ),
        Some(("memory-backend-memfd", _)) => word + config.memory_properties,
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
