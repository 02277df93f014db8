//! The kicks and interrupts of a stock guest that bounces every buffer, with and without the remedies.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use gangway_rig::{Daemon, Guest, GuestConfig, HOST_V4, accelerator, serve_once};
use serde_json::Value;

use crate::Bench;
use crate::blk_load::{Store, TestImage};
use crate::rounds::{Contender, ROUNDS, Spread, compare_all};

const SECONDS: u64 = 3;

/// One guest serves all rounds, since the setting can change under it.
struct Vm {
    guest: std::cell::RefCell<Guest>,
    daemon: Daemon,
    _image: TestImage,
}

#[derive(Clone, Copy)]
pub enum Load {
    /// Of 4 KiB, at this depth.
    Reads(u32),
    Download,
    Upload,
    RoundTrips,
}

impl Vm {
    fn boot(bench: &Bench) -> Self {
        let image = TestImage::new(Store::Tmpfs);
        let devices = "--blk socket=disk.sock,path=disk.img --net socket=net.sock,mac=52:54:00:00:00:02 --uplink tap=tap0";
        let daemon = bench.start_daemon(image.directory(), devices);
        bench.network.configure("tap0");
        bench.network.ip("route add 192.0.2.2 dev tap0 congctl cubic");
        let config =
            GuestConfig { disks: &["disk.sock"], net: Some("net.sock"), ..GuestConfig::BARE };
        Self { guest: Guest::boot(image.directory(), config).into(), daemon, _image: image }
    }

    /// Returns the requests, and their rate.
    fn fio(&self, engine: &str, depth: u32) -> (f64, f64) {
        let report = self.guest.borrow_mut().run(&format!(
            "fio --name=read --filename=/dev/vda --direct=1 --rw=randread --iodepth={depth} --ioengine={engine} \
             --time_based --runtime={SECONDS} --gtod_reduce=1 --output-format=json"
        ));
        let report: Value = serde_json::from_str(&report).expect("fio prints JSON");
        let figure = |name: &str| report["jobs"][0]["read"][name].as_f64().expect("fio reports it");
        (figure("total_ios"), figure("iops"))
    }

    /// Repeats `step` against a command of the guest. Returns the steps, and their rate.
    fn tcp(
        &self,
        command: &str,
        mut step: impl FnMut(&mut std::net::TcpStream) -> std::io::Result<()> + Send + 'static,
    ) -> (f64, f64) {
        let (address, host) = serve_once(HOST_V4, move |mut stream| {
            let (start, mut steps) = (Instant::now(), 0.0);
            while start.elapsed() < Duration::from_secs(SECONDS) {
                step(&mut stream).expect("the guest goes on");
                steps += 1.0;
            }
            (steps, steps / start.elapsed().as_secs_f64())
        });
        // A sender ends with a broken pipe.
        self.guest
            .borrow_mut()
            .run(&format!("nc {HOST_V4} {} -e {command} || true", address.port()));
        host.join().expect("the host's side does not panic")
    }

    fn run(&self, load: Load) -> (f64, f64) {
        let mut block = vec![7; 1 << 20];
        match load {
            Load::Reads(depth) => self.fio("libaio", depth),
            Load::Download => {
                self.tcp("dd of=/dev/null bs=1M", move |stream| stream.write_all(&block))
            }
            Load::Upload => {
                self.tcp("dd if=/dev/zero bs=1M", move |stream| stream.read_exact(&mut block))
            }
            Load::RoundTrips => self.tcp("dd bs=64", move |stream| {
                stream.write_all(&block[..64]).and_then(|()| stream.read_exact(&mut block[..64]))
            }),
        }
    }
}

pub fn moderation(bench: &Bench, load: Load) -> String {
    let vm = Vm::boot(bench);
    let (device, units) = match load {
        Load::Reads(_) => ("disk", ["IOPS", "interrupts a request"]),
        Load::Download | Load::Upload => ("net", ["MiB/s", "interrupts a MiB"]),
        Load::RoundTrips => ("net", ["round trips a second", "interrupts a round trip"]),
    };
    let contender = |name: &str, change: &'static str| {
        let vm = &vm;
        Contender::with_figures(format!("{name} ({})", accelerator()), move || {
            vm.daemon.control("set", &format!("{device} {change}"));
            let before = vm.daemon.counter(device, "interrupts");
            let (amount, rate) = vm.run(load);
            vec![rate, (vm.daemon.counter(device, "interrupts") - before) as f64 / amount]
        })
    };
    let off = contender("interrupt-delay=0us", "interrupt-delay=0us");
    compare_all(&units, &[contender("the default", "--unset interrupt-delay"), off])
}

/// For reads or round trips.
pub fn polling(bench: &Bench, load: Load) -> String {
    let vm = Vm::boot(bench);
    vm.guest.borrow_mut().use_poll_queues();
    vm.guest.borrow_mut().use_busy_polling();
    let exits = || {
        let counters = ["disk", "net"]
            .map(|name| ["kicks", "interrupts"].map(|it| vm.daemon.counter(name, it)));
        counters.as_flattened().iter().sum::<u64>() as f64
    };
    let shares = [(); ROUNDS].map(|()| {
        let before = exits();
        let (requests, _) = match load {
            Load::Reads(depth) => vm.fio("io_uring --hipri", depth),
            _ => vm.run(load),
        };
        100.0 * (exits() - before) / requests
    });
    Spread::of(&shares).row(&format!("kicks and interrupts ({})", accelerator()), "in 100 requests")
}
