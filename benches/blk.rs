//! The block device against qemu-storage-daemon, with libblkio as a polling client.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;

use gangway_rig::{BlkClient, Process, command};

use crate::Bench;
use crate::blk_load::{Load, Outcome, READS, Store, TestImage};
use crate::rounds::{Contender, Spread, compare};

pub fn against_peers(bench: &Bench, store: Store, load: Load) -> String {
    let image = &TestImage::new(store);
    let directory = image.directory();
    let latencies = RefCell::new(BTreeMap::<String, Vec<f64>>::new());
    let run = |name: &str, client: BlkClient| {
        let Outcome { rates, p50, p99 } = load.run(&mut [client], image);
        for (label, micros) in [("p50", p50), ("p99", p99)].into_iter().filter(|_| load.depth == 1)
        {
            latencies.borrow_mut().entry(format!("{label}, {name}")).or_default().push(micros);
        }
        rates[0]
    };
    let connect = |socket| BlkClient::connect(&directory.join(socket), 1, load.depth, load.len);

    let mut contenders = vec![Contender::new("gangway", || {
        let _daemon = bench.start_daemon(directory, &disk(store, "disk"));
        run("gangway", connect("disk.sock"))
    })];
    contenders.extend(peer_settings(store, image).into_iter().map(|setting| {
        let name = format!("qemu-storage-daemon {setting}");
        Contender::new(name.clone(), move || {
            let mut peer = start_peer(bench, directory, store, setting);
            let rate = run(&name, connect("peer.sock"));
            peer.terminate();
            rate
        })
    }));
    if store == Store::Direct {
        contenders.push(Contender::new("bare io_uring", || {
            run("bare io_uring", BlkClient::open_direct(&image.path(), load.depth, load.len))
        }));
    }
    let table = compare("k IOPS", &contenders);
    let rows = latencies.take().into_iter().map(|(name, all)| Spread::of(&all).row(&name, "µs"));
    table + &rows.collect::<String>()
}

fn disk(store: Store, name: &str) -> String {
    let keys = match store {
        Store::Null => "null=1G",
        Store::Direct => "path=disk.img,lock=off,direct=on",
        Store::Tmpfs | Store::Cached => "path=disk.img,lock=off,direct=off",
    };
    format!("--blk socket={name}.sock,{keys} ")
}

fn peer_settings(store: Store, image: &TestImage) -> Vec<&'static str> {
    const CACHED: [&str; 2] = ["aio=io_uring", "aio=threads"];
    const DIRECT: [&str; 2] = ["aio=native,cache.direct=on", "aio=io_uring,cache.direct=on"];
    match store {
        Store::Null => vec!["read-zeroes=off"],
        // From Linux 6.6, tmpfs takes O_DIRECT, which lets the peer use it without helper threads.
        Store::Tmpfs if image.takes_direct_io() => [&DIRECT[..1], &CACHED].concat(),
        Store::Tmpfs | Store::Cached => CACHED.into(),
        Store::Direct => DIRECT.into(),
    }
}

fn start_peer(bench: &Bench, directory: &Path, store: Store, setting: &str) -> Process {
    let driver =
        if store == Store::Null { "null-co,size=1073741824" } else { "file,filename=disk.img" };
    let arguments = format!(
        "--cpu-list {} qemu-storage-daemon --pidfile peer.pid --object iothread,id=io,poll-max-ns=1000000 \
         --blockdev node-name=disk,driver={driver},{setting} \
         --export type=vhost-user-blk,id=export,node-name=disk,addr.type=unix,\
         addr.path=peer.sock,writable=on,iothread=io",
        bench.backend_cpu
    );
    // The last peer may have left it behind.
    let _ = std::fs::remove_file(directory.join("peer.pid"));
    let mut peer = Process::spawn(command("taskset", &arguments), directory, "qemu-storage-daemon");
    peer.wait_until_ready(|_| directory.join("peer.pid").exists());
    peer
}

/// Compares one disk alone with `busy` disks beside `idle` ones. All are connected, on one poller.
pub fn many_disks(bench: &Bench, store: Store, busy: usize, idle: usize) -> String {
    let image = TestImage::new(store);
    let rates = |busy: usize, idle: usize, load: Load| {
        let disks: String =
            (0..busy + idle).map(|number| disk(store, &number.to_string())).collect();
        let _daemon = bench.start_daemon(image.directory(), &disks);
        let connect = |number| {
            let socket = image.directory().join(format!("{number}.sock"));
            BlkClient::connect(&socket, 1, load.slots(), load.len)
        };
        let mut clients: Vec<_> = (0..busy + idle).map(connect).collect();
        load.run(&mut clients[..busy], &image).rates
    };
    let unfairness = RefCell::new(Vec::new());
    let many = Contender::new(format!("{busy} busy and {idle} idle"), || {
        let rates = rates(busy, idle, READS);
        unfairness.borrow_mut().push(Spread::of(&rates).width());
        rates.iter().sum()
    });
    let mut contenders = vec![many, Contender::new("one alone", || rates(1, 0, READS)[0])];
    if busy > 1 {
        // One disk's buffers stay in the CPU's cache, and those of many cannot.
        let load = Load { laps: busy, ..READS };
        let name = "one alone, with as many buffers";
        contenders.push(Contender::new(name, move || rates(1, 0, load)[0]));
    }
    let table = compare("k IOPS", &contenders);
    table + &Spread::of(&unfairness.take()).row("the best served busy disk over the worst", "")
}
