//! A guest with split memory, its host, and the measurements that all the tests share.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use gangway_probe::MARKER;
use gangway_rig::{Guest, GuestConfig, Image, Network, Sharing, wait_until};

use crate::support::{Host, scratch};
use crate::support::{SharedMemory, meanwhile};

pub const MIB: usize = 1 << 20;
pub const POOL_LEN: usize = 32 * MIB;
pub const POOL: &str = "/sys/kernel/mm/shpool";
pub const WITH_POOL: GuestConfig = GuestConfig {
    disks: &["disk.sock"],
    net: Some("net.sock"),
    image: Image::Patched,
    parameters: "shpool=32M shpool.rx=1",
    sharing: Sharing::Split,
    ..GuestConfig::BARE
};
pub const WITHOUT_POOL: GuestConfig = GuestConfig { parameters: "", ..WITH_POOL };
/// Properties of a network device.
pub const FIT_FOR_XDP: &str = ",guest_csum=off,guest_tso4=off,guest_tso6=off,guest_ecn=off";

// The CPU decides which cipher drivers the guest has.
pub const AVX_CPU: &str = "SandyBridge";
pub const AESNI_CPU: &str = "Westmere";
pub const PLAIN_CPU: &str = "Nehalem";

pub struct Lab {
    pub guest: Guest,
    pub memory: Arc<SharedMemory>,
    /// Where the pool lies in `memory`.
    pub pool: Range<usize>,
    pub host: Host,
    pub network: Network,
    /// Without a pool, the kernel leaks what its receive buffers held before.
    keeps_secrets: bool,
}

/// What the guest did with some traffic, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Cost {
    pub bounced: usize,
    pub copied: usize,
    /// Taken from the pool by each of its users.
    pub crypt: usize,
    pub tls: usize,
    pub rx: usize,
}

impl Cost {
    /// Prints and returns the bytes bounced or copied for each 100 of payload.
    pub fn percent_of(self, payload: usize, case: &str) -> f64 {
        let percent = 100.0 * (self.bounced + self.copied) as f64 / payload as f64;
        println!("{percent:7.2}%  {case}");
        percent
    }
}

impl Lab {
    pub fn start(config: GuestConfig) -> Self {
        Self::with_flags(config, "")
    }

    /// `flags` are for the daemon.
    pub fn with_flags(config: GuestConfig, flags: &str) -> Self {
        let (network, directory) = (Network::enter(), scratch());
        File::create(directory.path().join("disk.img")).unwrap().set_len(64 * MIB as u64).unwrap();
        let host = Host::start_in(
            directory,
            &format!(
                "--blk socket=disk.sock,path=disk.img --net socket=net.sock --net socket=peer.sock \
             --uplink tap=tap0 {flags}"
            ),
        );
        network.configure("tap0");
        // Pages that are cleared as they are allocated would hide some leaks.
        let parameters = &format!("init_on_alloc=0 {}", config.parameters);
        let mut guest = Guest::boot(host.directory.path(), GuestConfig { parameters, ..config });
        let keeps_secrets = config.parameters.contains("shpool=");
        let (memory, pool) = (SharedMemory::of(&guest).into(), locate_pool(&mut guest));
        Self { guest, memory, pool, host, network, keeps_secrets }
    }

    #[track_caller]
    pub fn run(&mut self, line: &str) -> String {
        self.guest.run(line)
    }

    pub fn counter(&mut self, name: &str) -> usize {
        self.run(&format!("cat {POOL}/{name}")).parse().unwrap()
    }

    /// The driver that the kernel prefers for `algorithm`, which must have been used.
    pub fn driver(&mut self, algorithm: &str) -> String {
        self.run(&format!(
            "awk '$1 == \"name\" {{ name = $3 }} $1 == \"driver\" {{ driver = $3 }} \
             $1 == \"priority\" && name == \"{algorithm}\" && $3 > best {{ best = $3; winner = driver }} \
             END {{ print winner }}' /proc/crypto"
        ))
    }

    fn totals(&mut self) -> [usize; 5] {
        let text = self.run(&format!(
            "cd {POOL}; cat copied_bytes crypt/allocated_bytes tls/allocated_bytes rx/allocated_bytes"
        ));
        let mut totals = vec![self.guest.bounced_bytes() as usize];
        totals.extend(text.lines().map(|line| line.parse::<usize>().unwrap()));
        totals.try_into().unwrap()
    }

    pub fn measure(&mut self, traffic: impl FnOnce(&mut Self)) -> Cost {
        let before = self.totals();
        traffic(self);
        let after = self.totals();
        let [bounced, copied, crypt, tls, rx] = std::array::from_fn(|at| after[at] - before[at]);
        Cost { bounced, copied, crypt, tls, rx }
    }

    /// Scans shared memory during and after `traffic`, and tells where it saw plaintext.
    pub fn find_leak(&mut self, traffic: impl FnOnce(&mut Self)) -> Option<usize> {
        let (memory, mut leak) = (self.memory.clone(), None);
        meanwhile(|| leak = leak.or_else(|| memory.find(MARKER)), || traffic(self));
        leak.or_else(|| memory.find(MARKER))
    }

    /// Measures `traffic`, of which the host must see no plaintext if there is a pool.
    #[track_caller]
    pub fn measure_secret(&mut self, traffic: impl FnOnce(&mut Self)) -> Cost {
        if !self.keeps_secrets {
            return self.measure(traffic);
        }
        let mut leak = None;
        let cost = self.measure(|lab| leak = lab.find_leak(traffic));
        assert_eq!(leak, None, "the host can read plaintext at this offset");
        cost
    }
}

fn locate_pool(guest: &mut Guest) -> Range<usize> {
    let line = guest.run("dmesg | sed -n 's/.*shpool: \\(.*\\) MiB at 0x/\\1 /p'");
    let Some((mib, address)) = line.split_once(' ') else { return 0..0 };
    // The simulation's shared range begins at 4 GiB, and all other memory ends below that.
    let start = usize::from_str_radix(address, 16).unwrap() % (4 << 30);
    start..start + mib.parse::<usize>().unwrap() * MIB
}

/// Every test also checks that all pages come back, and that the kernel had no complaint.
impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        self.run(
            "if cd /sys/class/net/eth0/device; then \
             basename \"$(pwd -P)\" >/sys/bus/virtio/drivers/virtio_net/unbind; fi",
        );
        for user in ["crypt", "tls", "rx", "vfio"] {
            wait_until(&format!("{user} has given back its pages"), || {
                self.counter(&format!("{user}/used_bytes")) == 0
            });
        }
        let complaints =
            "dmesg | grep -A 40 -E 'BUG|WARNING|Call Trace|self-tests .* failed' || true";
        assert_eq!(self.run(complaints), "");
    }
}
