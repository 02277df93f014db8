//! Linux under QEMU, with fio and a TCP stream running.

use gangway_rig::{Guest, GuestConfig, Monitor, Network, wait_until};
use serde_json::{Value, json};

use crate::support::*;

/// Waits until the migration is complete, or its report `is_enough`.
fn await_report(monitor: &mut Monitor, is_enough: impl Fn(&Value) -> bool) {
    wait_until("the migration gets on", || {
        std::thread::sleep(std::time::Duration::from_millis(20));
        let report = monitor.execute("query-migrate", json!({}));
        assert_ne!(report["status"], "failed", "{report}");
        report["status"] == "completed" || is_enough(&report)
    });
}

/// Starts a migration, and holds it back until the daemon's marks have been collected a few times.
fn begin(monitor: &mut Monitor, to: &str) {
    monitor.execute(
        "migrate-set-parameters",
        json!({ "downtime-limit": 1, "max-bandwidth": 1 << 30 }),
    );
    monitor.execute("migrate", json!({ "uri": to }));
    await_report(monitor, |report| report["ram"]["dirty-sync-count"].as_u64() > Some(3));
}

fn moves_there_and_back(ring: &str) {
    let network = Network::enter();
    network.ip("link add bridge0 up type bridge");
    network.configure("bridge0");
    let first =
        Host::start(&format!("--blk socket=disk.sock,path=disk.img {PORT} --uplink tap=tap0"));
    let second = Host::start(&format!(
        "--blk socket=disk.sock,path={},incoming=on {PORT},incoming=on --uplink tap=tap1",
        first.path("disk.img").display()
    ));
    ["tap0", "tap1"]
        .into_iter()
        .for_each(|tap| _ = network.ip(&format!("link set {tap} master bridge0")));
    let launch = |host: &Host, more: &str| {
        let machine = format!("{} {ring} {more}", Monitor::ARGUMENTS);
        let config = GuestConfig { disks: &["disk.sock"], machine: &machine, ..NET };
        let guest = if more.is_empty() { Guest::boot } else { Guest::launch }(
            host.directory.path(),
            config,
        );
        (guest, Monitor::connect(host.directory.path()))
    };
    let (mut guest, mut monitor) = launch(&first, "");
    let load = GuestLoad::start(&mut guest);

    // One that is given up, which switches the log off again.
    begin(&mut monitor, "exec:cat >/dev/null");
    monitor.execute("migrate_cancel", json!({}));
    await_report(&mut monitor, |report| report["status"] == "cancelled");
    monitor.execute("cont", json!({}));
    load.assert_goes_on(&mut guest);

    for host in [&second, &first] {
        let address = format!("unix:{}", host.path("migration.sock").display());
        let next = launch(host, &format!("-incoming {address}"));
        begin(&mut monitor, &address);
        monitor.execute("migrate-set-parameters", json!({ "downtime-limit": 5000 }));
        await_report(&mut monitor, |_| false);
        (guest, monitor) = next;
        await_report(&mut monitor, |_| false);
        let writes = host.counter("disk", "writes") + host.counter("disk", "reads");
        load.assert_goes_on(&mut guest);
        assert!(host.counter("disk", "writes") + host.counter("disk", "reads") > writes);
    }
    load.finish(&mut guest);
    [&first, &second].into_iter().for_each(assert_no_faults);
}

#[test]
fn a_guest_with_split_rings_moves_between_two_daemons() {
    moves_there_and_back("");
}

#[test]
fn a_guest_with_packed_rings_moves_between_two_daemons() {
    moves_there_and_back("-global virtio-device.packed=on");
}

#[test]
fn a_paused_guest_takes_its_image_along_by_migration_and_by_a_saved_file() {
    let first = Host::start("--blk socket=disk.sock,path=disk.img");
    let image = first.path("disk.img");
    let second =
        Host::start(&format!("--blk socket=disk.sock,path={},incoming=on", image.display()));
    let launch = |host: &Host, more: &str| {
        let machine = format!("{} {more}", Monitor::ARGUMENTS);
        let config = GuestConfig { disks: &["disk.sock"], machine: &machine, ..GuestConfig::BARE };
        let start = if more.is_empty() { Guest::boot } else { Guest::launch };
        (start(host.directory.path(), config), Monitor::connect(host.directory.path()))
    };
    let send = |monitor: &mut Monitor, to: &str| {
        monitor.execute("stop", json!({}));
        monitor.execute("migrate-set-parameters", json!({ "max-bandwidth": 1 << 30 }));
        monitor.execute("migrate", json!({ "uri": to }));
        await_report(monitor, |_| false);
    };
    let go_on = |(guest, monitor): &mut (Guest, Monitor)| {
        await_report(monitor, |_| false);
        monitor.execute("cont", json!({}));
        guest.reverify_disk("vda", 2);
        guest.verify_disk("vda", 2);
    };
    let mut source = launch(&first, "");
    source.0.verify_disk("vda", 2);
    let address = format!("unix:{}", second.path("migration.sock").display());
    let mut target = launch(&second, &format!("-incoming {address}"));
    send(&mut source.1, &address);
    go_on(&mut target);

    let file = format!("file:{}", first.path("saved").display());
    send(&mut target.1, &file);
    drop((source, target));
    go_on(&mut launch(&first, &format!("-incoming {file}")));
}

#[test]
fn a_guest_that_qemu_announces_is_heard_in_its_vlans() {
    let host = Host::start(&format!("{PORT} --net socket=listener.sock,vlan=10"));
    let config = GuestConfig { machine: Monitor::ARGUMENTS, ..NET };
    let mut guest = Guest::boot(host.directory.path(), config);
    guest.run(
        "modprobe 8021q; ip link add link eth0 name vlan10 type vlan id 10; \
         ip address add 198.51.100.1/24 dev vlan10; ip link set vlan10 up",
    );
    let mut listener = Nic::connect(&host, "listener.sock", PLAIN);
    let once = json!({ "initial": 50, "max": 50, "rounds": 1, "step": 50 });
    Monitor::connect(host.directory.path()).execute("announce-self", once);
    // The guest also greets the link over IPv6.
    let is_arp = |frame: &Vec<u8>| frame[12..14] == [0x08, 0x06];
    let arp = std::iter::repeat_with(|| listener.receive()).find(is_arp).unwrap();
    assert_eq!(arp[28..32], [198, 51, 100, 1]);
}
