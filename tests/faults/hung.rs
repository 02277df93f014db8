//! Stores that hang beyond the reach of SIGKILL.

use std::fs;
use std::path::Path;

use gangway_rig::{Base, BlkClient, BlkRequest, Daemon, DiskLoad, Network, wait_until};
use rustix::process::Signal;

use super::table;
use crate::support::*;

fn next_daemon_serves_all_but_the_hung_disk(signal: Signal) {
    let (_network, device, directory) =
        (Network::enter(), LoopDevice::blank(64 << 20, 512), scratch());
    let mount = Mount::ext4(&device);
    let (hung_image, idle_image) =
        (mount.add("hung.img", &image()), mount.add("idle.img", &image()));
    let text = table("hung", &hung_image, "")
        + &table("idle", &idle_image, "")
        + &table("disk", "disk.img", "")
        + "[[uplink]]\ntap = 'tap0'\n";
    fs::write(directory.path().join("gangway.toml"), text).unwrap();
    let mut old = Daemon::start(Path::new(BINARY), directory.path(), "--config gangway.toml");
    let [mut hung, mut healthy] =
        ["hung.sock", "disk.sock"].map(|socket| DiskLoad::connect(&old.path(socket), false, 0));
    hung.run(100);
    hung.drain();

    let frozen = mount.freeze();
    hung.top_up();
    assert!(await_condition(&old, "hung", "store-stalled").contains("unanswered"));
    healthy.run(100);
    healthy.top_up();
    old.process.signal(signal);
    if signal == Signal::TERM {
        old.wait_for_log("stopping");
        healthy.run(100);
    }
    wait_until("its main thread has ended", || old.process.is_dead());
    assert!(signal == Signal::KILL || old.process.log().contains("hung still waits for its store"));

    let new = old.successor();
    ["disk", "idle", "tap0"].into_iter().for_each(|name| _ = await_condition(&new, name, "ok"));
    healthy.reconnect(Base::Used);
    healthy.run(100);
    assert!(await_condition(&new, "hung", "retrying").contains("in use, and locked"));
    assert!(!old.process.has_exited(), "the store did not hold the old daemon");

    drop(frozen);
    await_condition(&new, "hung", "ok");
    hung.reconnect(Base::Used);
    hung.run(100);
    hung.assert_stored_in(&hung_image);
    healthy.assert_stored_in(&new.path("disk.img"));
}

#[test]
fn sigterm_waits_for_a_hung_disk_only_for_a_while_and_serves_the_others_meanwhile() {
    next_daemon_serves_all_but_the_hung_disk(Signal::TERM);
}

#[test]
fn after_sigkill_only_the_image_that_old_io_may_reach_stays_locked() {
    next_daemon_serves_all_but_the_hung_disk(Signal::KILL);
}

#[test]
fn a_hung_disk_ties_up_a_bounded_number_of_threads() {
    const SLOTS: usize = 400;
    let (device, store) = (LoopDevice::blank(64 << 20, 512), FakeStore::new(image()));
    let mount = Mount::ext4(&device);
    for path in [mount.add("disk.img", &image()), store.path()] {
        let host = Host::start(&format!("--blk socket=disk.sock,path={}", path.display()));
        let mut client = BlkClient::connect(&host.path("disk.sock"), 4, SLOTS, 4096);
        let hang = (mount.freeze(), store.stall());
        for slot in 0..SLOTS {
            let (offset, parts) = (slot as u64 * 8192, std::slice::from_ref(&(0..4096)));
            client.submit(slot, &BlkRequest::Write { offset, parts });
            client.poll(&mut Vec::new());
        }
        await_condition(&host, "disk", "store-stalled");
        let threads = host.threads().count();
        assert!((32..80).contains(&threads), "{threads} threads");
        drop(hang);
        let done = client.wait();
        assert!(done.len() == SLOTS && done.iter().all(|(_, errno)| *errno == 0));
        await_condition(&host, "disk", "ok");
    }
}
