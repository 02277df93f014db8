//! How tenants' disks share one poller.

use std::time::Instant;

use gangway_rig::{BlkClient, BlkRequest};

use crate::Bench;
use crate::image::{IMAGE_LEN, Store, TestImage};
use crate::relay::{Relay, means};
use crate::report::Table;
use crate::rounds::Contender;

/// A guest that keeps so many random reads under way.
#[derive(Clone, Copy)]
struct Tenant {
    keys: &'static str,
    queues: i32,
    depth: usize,
    len: usize,
}

const READER: Tenant = Tenant { keys: "", queues: 1, depth: 32, len: 4096 };
const HOG: Tenant = Tenant { keys: "", queues: 16, depth: 32, len: 1 << 20 };

pub fn beside_a_hog(bench: &Bench) -> Vec<Table> {
    let image = &TestImage::new(Store::Tmpfs);
    let contenders = [("beside 16 queues of 1 MiB", &[READER, HOG][..]), ("alone", &[READER])].map(
        |(name, tenants)| {
            Contender::relayed(name, move |relay| [measure(bench, image, tenants, relay)[0]])
        },
    );
    bench.compare(&["k IOPS of 4 KiB"], &contenders)
}

/// The heaviest has the fewest queues.
pub fn weights(bench: &Bench) -> Vec<Table> {
    let image = &TestImage::new(Store::Tmpfs);
    let tenants = [(",weight=1", 16), (",weight=2", 4), (",weight=4", 1)]
        .map(|(keys, queues)| Tenant { keys, queues, depth: 64, len: 16 << 10 });
    let shares = |relay: Relay<'_>| {
        let rates = measure(bench, image, &tenants, relay);
        let total: f64 = rates.iter().sum();
        [0, 1, 2].map(|at| 100.0 * rates[at] / total / (f64::from(1 << at) / 7.0))
    };
    let units = ["% of its due, weight 1", "% of its due, weight 2", "% of its due, weight 4"];
    bench.compare(&units, &[Contender::relayed("gangway", shares)])
}

/// Returns each tenant's thousands of reads a second.
fn measure(bench: &Bench, image: &TestImage, tenants: &[Tenant], relay: Relay<'_>) -> Vec<f64> {
    let flag = |(number, it): (usize, &Tenant)| {
        format!("{}{} ", Store::Tmpfs.flag(&number.to_string()).trim(), it.keys)
    };
    let disks: String = tenants.iter().enumerate().map(flag).collect();
    let daemon = &image.serve(bench, &disks).daemon;
    let read = |client: &mut BlkClient, slot, len: usize| {
        let offset = (fastrand::usize(..IMAGE_LEN / len) * len) as u64;
        client.submit(slot, &BlkRequest::Read { offset, parts: std::slice::from_ref(&(0..len)) });
    };
    let connect = |(number, it): (usize, &Tenant)| {
        let mut client = BlkClient::connect(
            &daemon.path(&format!("{number}.sock")),
            it.queues,
            it.depth,
            it.len,
        );
        (0..it.depth).for_each(|slot| read(&mut client, slot, it.len));
        client
    };
    let (mut clients, mut done): (Vec<_>, _) =
        (tenants.iter().enumerate().map(connect).collect(), Vec::new());
    let turns = relay.take_turns(|period| {
        let (start, mut counts) = (Instant::now(), vec![0.0; tenants.len()]);
        while start.elapsed() < period {
            for ((client, tenant), count) in clients.iter_mut().zip(tenants).zip(&mut counts) {
                client.poll(&mut done);
                for (slot, errno) in done.drain(..) {
                    assert_eq!(errno, 0, "a request failed");
                    read(client, slot, tenant.len);
                    *count += 1e-3;
                }
            }
        }
        counts.iter().map(|count| count / start.elapsed().as_secs_f64()).collect()
    });
    clients.iter_mut().for_each(|client| _ = client.wait());
    means(turns.iter())
}
