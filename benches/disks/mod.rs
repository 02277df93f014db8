//! The block device against its peers, with a polling client.

pub mod copies;
mod load;
mod peers;
pub mod qcow2;
mod reader;
mod restart;
pub mod sealed;

use std::ops::Range;
use std::path::Path;
use std::process::Command;

use gangway_rig::BlkClient;
use load::Outcome;
pub use load::{Load, READS};
pub use peers::serve_stock;
pub use reader::Reader;
pub use restart::restart;

use crate::Bench;
use crate::huge_pages::HugePages;
use crate::image::{Store, TestImage};
use crate::relay::Relay;
use crate::report::Table;
use crate::rounds::Contender;

pub fn against_peers(bench: &Bench, store: Store, load: Load) -> Vec<Table> {
    let image = &TestImage::new(store);
    let run = |client: BlkClient, relay: Relay<'_>| {
        let Outcome { rate, p50, p99, .. } = load.run(&mut [client], image, relay);
        [rate, p50, p99]
    };
    let connect = |socket: &Path| BlkClient::connect(socket, 1, load.depth, load.len);
    let serve = |peer: Command, relay: Relay<'_>| {
        let directory = image.branch();
        let _peer = peers::start(peer, directory.path());
        run(connect(&directory.path().join(peers::SOCKET)), relay)
    };

    let mut contenders = vec![Contender::relayed("gangway", |relay| {
        let daemon = &image.serve(bench, &store.flag("disk")).daemon;
        run(connect(&daemon.path("disk.sock")), relay)
    })];
    contenders.extend(peers::storage_daemon_settings(image).into_iter().map(|setting| {
        let name = format!("{} {setting}", peers::STORAGE_DAEMON);
        Contender::relayed(name, move |relay| {
            serve(peers::storage_daemon(bench, store, setting), relay)
        })
    }));
    let settings = 1..contenders.len();
    // These two make one blocking call after the other, so other loads would tell nothing new.
    if load.len == READS.len && !load.writes {
        contenders.push(Contender::relayed("vhost-user-backend", |relay| {
            serve(peers::stock(bench, store), relay)
        }));
        let directory = bench.options.cloud_hypervisor.iter().filter(|_| store != Store::Null);
        contenders.extend(directory.map(|directory| {
            Contender::relayed("cloud-hypervisor", |relay| {
                serve(peers::cloud_hypervisor(bench, directory, store), relay)
            })
        }));
    }
    if store.is_direct() {
        contenders.push(Contender::relayed("bare io_uring", |relay| {
            run(BlkClient::open_direct(&image.path(), load.depth, load.len), relay)
        }));
    }
    let units = ["k IOPS", "µs, p50", "µs, p99"];
    let mut tables = bench.compare(&units[..if load.depth == 1 { 3 } else { 1 }], &contenders);
    keep_best(&mut tables, settings);
    tables
}

/// Of the rows that are one peer's `settings`, only the one that does best against us keeps its ratios.
fn keep_best(tables: &mut [Table], settings: Range<usize>) {
    let ratio = |row: &usize| tables[0].ratios[row - 1].median;
    let best = settings.clone().min_by(|one, other| ratio(one).total_cmp(&ratio(other)));
    let others = best.into_iter().chain(settings.end..tables[0].rows.len());
    tables.iter_mut().for_each(|table| table.divide(others.clone().map(|row| (0, row))));
}

/// With our own driver as the client, since libblkio needs memory slots, which SPDK may lack.
pub fn against_spdk(bench: &Bench, program: &Path, store: Store) -> Vec<Table> {
    let (image, _pages) = (&TestImage::new(store), HugePages::reserve());
    let run = |socket: &Path, relay: Relay<'_>| {
        let mut reader = Reader::connect(socket);
        [relay.rate(|| reader.turn(READS.depth)) / 1e3]
    };
    let mut contenders = vec![Contender::relayed("gangway", |relay| {
        let daemon = &image.serve(bench, &store.flag("disk")).daemon;
        run(&daemon.path("disk.sock"), relay)
    })];
    let drivers: &[&str] = if store == Store::Null { &["null"] } else { &["aio", "uring"] };
    contenders.extend(drivers.iter().map(|driver| {
        Contender::relayed(format!("SPDK {driver}"), move |relay| {
            let directory = image.branch();
            let directory = directory.path();
            let _peer = peers::start(peers::spdk(bench, program, directory, driver), directory);
            run(&directory.join(peers::SOCKET), relay)
        })
    }));
    let mut tables = bench.compare(&["k IOPS"], &contenders);
    keep_best(&mut tables, 1..contenders.len());
    tables
}

/// Compares one disk alone with `busy` disks beside `idle` ones. All are connected, on one poller.
pub fn many(bench: &Bench, store: Store, busy: usize, idle: usize) -> Vec<Table> {
    let image = &TestImage::new(store);
    let contender = |name: &str, busy: usize, idle: usize, load: Load| {
        Contender::relayed(name, move |relay| {
            let disks: String =
                (0..busy + idle).map(|number| store.flag(&number.to_string())).collect();
            let daemon = &image.serve(bench, &disks).daemon;
            let connect = |number| {
                let socket = daemon.path(&format!("{number}.sock"));
                BlkClient::connect(&socket, 1, load.slots(), load.len)
            };
            let mut clients: Vec<_> = (0..busy + idle).map(connect).collect();
            // A store would go on with so long a backlog through the others' turns.
            let relay = if store.is_direct() { Relay::ALONE } else { relay };
            let Outcome { rate, unfairness, .. } = load.run(&mut clients[..busy], image, relay);
            [rate, unfairness]
        })
    };
    let mut contenders = vec![
        contender(&format!("{busy} busy and {idle} idle"), busy, idle, READS),
        contender("one alone", 1, 0, READS),
    ];
    if busy > 1 {
        // One disk's buffers stay in the CPU's cache, and those of many cannot.
        contenders.push(contender("one with as many buffers", 1, 0, Load { laps: busy, ..READS }));
    }
    bench.compare(&["k IOPS", "best served disk over the worst"], &contenders)
}
