//! Workloads for a stock guest, with no encryption.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use gangway_rig::{Guest, HOST_V4, serve_once};
use serde_json::Value;

use super::site::{Device, Vm, Work, Workload};

/// Short, since an emulator's speed drifts by a third within seconds.
pub const PERIOD: Duration = Duration::from_millis(500);
const MEGABYTE: usize = 1_000_000;

pub const DOWNLOAD: Workload = Workload {
    name: "download",
    operations: "MB",
    device: Device::Net,
    prepare: |_| (),
    run: |vm| send(vm, |host| netcat(host, "dd of=/dev/null bs=1M"), Ok),
};
pub const UPLOAD: Workload = Workload {
    name: "upload",
    run: |vm| receive(vm, |host| netcat(host, "dd if=/dev/zero bs=1M"), Ok),
    ..DOWNLOAD
};
pub const ROUND_TRIPS: Workload =
    Workload { name: "round trips", operations: "round trips", run: round_trips, ..DOWNLOAD };
pub const LONG_ROUND_TRIPS: Workload = Workload { run: long_round_trips, ..ROUND_TRIPS };
pub const CONNECTIONS: Workload = Workload {
    name: "short connections",
    operations: "connections",
    prepare: |guest| {
        guest.run("probe answer 0.0.0.0:80 >/dev/null 2>&1 & until netstat -ltn | grep :80; do sleep 0.1; done");
    },
    run: connect_often,
    ..DOWNLOAD
};
pub const DEEP_READS: Workload = Workload {
    name: "reads, depth 32",
    operations: "requests",
    device: Device::Disk,
    prepare: |_| (),
    run: |vm| read(vm, "libaio", 32),
};

pub const INTERRUPTED: [Workload; 6] = [
    DEEP_READS,
    Workload { name: "reads, depth 4", run: |vm| read(vm, "libaio", 4), ..DEEP_READS },
    Workload { name: "reads, depth 1", run: |vm| read(vm, "libaio", 1), ..DEEP_READS },
    DOWNLOAD,
    UPLOAD,
    ROUND_TRIPS,
];

const POLLED_READS: Workload = Workload {
    prepare: Guest::use_poll_queues,
    run: |vm| read(vm, "io_uring --hipri", 32),
    ..DEEP_READS
};
pub const POLLED: [Workload; 3] = [
    POLLED_READS,
    Workload { name: "reads, depth 1", run: |vm| read(vm, "io_uring --hipri", 1), ..POLLED_READS },
    Workload { prepare: Guest::use_busy_polling, ..ROUND_TRIPS },
];

fn read(vm: &mut Vm, engine: &str, depth: u32) -> Work {
    fio(vm, &format!("--filename=/dev/vda --rw=randread --iodepth={depth} --ioengine={engine}"))
}

/// Counts requests.
pub fn fio(vm: &mut Vm, flags: &str) -> Work {
    let report = vm.guest.run(&format!(
        "fio --name=load --direct=1 {flags} --time_based --runtime={}ms --gtod_reduce=1 --output-format=json",
        PERIOD.as_millis()
    ));
    let report: Value = serde_json::from_str(&report).expect("fio prints JSON");
    let job = &report["jobs"][0];
    let total = |name: &str| {
        ["read", "write"].map(|kind| job[kind][name].as_f64().expect("fio reports it")).iter().sum()
    };
    let operations = total("total_ios");
    Work { operations, bytes: total("io_bytes"), seconds: operations / total("iops") }
}

/// A sender ends with a broken pipe.
fn netcat(host: SocketAddr, program: &str) -> String {
    format!("nc {} {} -e {program} || true", host.ip(), host.port())
}

type Step<S> = fn(&mut S, &mut [u8]) -> io::Result<()>;

/// Has the guest run the `line` that connects to the host, where each `step` moves `len` bytes.
fn converse<S: 'static>(
    vm: &mut Vm,
    line: fn(SocketAddr) -> String,
    wrap: fn(TcpStream) -> anyhow::Result<S>,
    (len, step): (usize, Step<S>),
    finish: fn(&TcpStream) -> io::Result<()>,
) -> Work {
    let (address, host) = serve_once(HOST_V4, move |socket| {
        let (mut stream, mut block) = (wrap(socket.try_clone()?)?, vec![7; len]);
        let (start, mut operations) = (Instant::now(), 0.0);
        while start.elapsed() < PERIOD {
            step(&mut stream, &mut block)?;
            operations += 1.0;
        }
        finish(&socket)?;
        let seconds = start.elapsed().as_secs_f64();
        anyhow::Ok(Work { operations, bytes: operations * len as f64, seconds })
    });
    vm.guest.run(&line(address));
    host.join().expect("the host's side does not panic").expect("the guest goes on")
}

/// Counts megabytes. The time ends when the guest has read the last, and hangs up.
pub fn send<S: Write + 'static>(
    vm: &mut Vm,
    line: fn(SocketAddr) -> String,
    wrap: fn(TcpStream) -> anyhow::Result<S>,
) -> Work {
    let step =
        |stream: &mut S, block: &mut [u8]| stream.write_all(block).and_then(|()| stream.flush());
    converse(vm, line, wrap, (MEGABYTE, step), |mut socket| {
        socket.shutdown(Shutdown::Write)?;
        socket.read_to_end(&mut Vec::new()).map(drop)
    })
}

/// Counts megabytes.
pub fn receive<S: Read + 'static>(
    vm: &mut Vm,
    line: fn(SocketAddr) -> String,
    wrap: fn(TcpStream) -> anyhow::Result<S>,
) -> Work {
    converse(vm, line, wrap, (MEGABYTE, S::read_exact), |_| Ok(()))
}

fn exchange(stream: &mut TcpStream, block: &mut [u8]) -> io::Result<()> {
    stream.write_all(block).and_then(|()| stream.read_exact(block))
}

fn round_trips(vm: &mut Vm) -> Work {
    converse(vm, |host| netcat(host, "dd bs=64"), Ok, (64, exchange), |_| Ok(()))
}

/// Each of 16 clients connects, has 64 bytes echoed, and waits for the guest to close.
fn connect_often(vm: &mut Vm) -> Work {
    const LEN: usize = 64;
    let (address, start) = (vm.address.as_str(), Instant::now());
    let client = || {
        let mut count = 0.0;
        while start.elapsed() < PERIOD {
            let mut stream = TcpStream::connect((address, 80))?;
            stream.write_all(&[7; LEN])?;
            assert_eq!(stream.read_to_end(&mut Vec::new())?, LEN);
            count += 1.0;
        }
        io::Result::Ok(count)
    };
    let operations: f64 = std::thread::scope(|scope| {
        let counts = [(); 16].map(|()| scope.spawn(client)).map(|client| client.join());
        counts.into_iter().map(|it| it.expect("no client panics").expect("the guest goes on")).sum()
    });
    Work { operations, bytes: operations * LEN as f64, seconds: start.elapsed().as_secs_f64() }
}

/// The guest answers once it has the whole request, which is twelve segments.
fn long_round_trips(vm: &mut Vm) -> Work {
    const LEN: usize = 16 << 10;
    let line = |host| netcat(host, &format!("dd bs={LEN} iflag=fullblock"));
    converse(vm, line, Ok, (LEN, exchange), |_| Ok(()))
}
