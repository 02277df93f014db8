//! Changes over the control socket.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use gangway_rig::{Network, command, run, wait_until};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;

use crate::support::*;

#[test]
fn devices_come_and_go_live_and_outlast_a_crash() {
    let network = Network::enter();
    let mut host = Host::start("");
    assert_eq!(
        host.control("add", "blk socket=disk.sock,path=disk.img,socket-owner=nobody"),
        "disk is added"
    );
    assert_eq!(answer(&host, "add", "net socket=net.sock")["state"], "waiting");
    host.control("add", "uplink tap=tap0");
    host.control("add", "blk socket=brief.sock,null=1M");
    host.control("remove", "brief");
    host.process.kill();
    host.start_again();
    assert_eq!(states(&host), "disk waiting, net waiting, tap0 connected");
    assert_eq!(host.path("disk.sock").metadata().unwrap().uid(), 65534);
    assert_echoes(&network, &host, "tap0");

    let mut disk = Disk::connect(&host, "disk.sock");
    disk.assert_works();
    assert_daemon_refuses(&host, "remove", "disk", "a VMM is using disk");
    ["--force disk", "--force net", "tap0"]
        .into_iter()
        .for_each(|name| _ = host.control("remove", name));
    assert!(!host.path("disk.sock").exists() && states(&host).is_empty());
    run(command("qemu-io", "-f raw -c flush").arg(host.path("disk.img")));
    wait_until("the TAP is gone", || !network.ip("link").contains("tap0"));
}

#[test]
fn an_addition_that_cannot_work_is_refused_and_leaves_nothing() {
    let host = Host::with_neighbour("--state state/file.json");
    run(command("qemu-img", "create -f qcow2 cow.img 1G").current_dir(&host.directory));
    let before = states(&host);
    for (arguments, cause) in [
        ("blk socket=a.sock,path=cow.img", "looks like qcow2"),
        ("blk socket=a.sock,path=missing.img", "No such file"),
        ("blk socket=a.sock,path=neighbour.img", "is used twice"),
        ("blk socket=a.sock,nul=1G", "did you mean 'null'?"),
        ("net socket=a.sock,name=east", "a device named east already"),
        ("net socket=control.sock", "is used twice"),
        ("net socket=a.sock,switch=neighbours,mac=02:00:00:00:00:01", "two ports"),
        ("net socket=a.sock", "cannot save the change in state/file.json"),
    ] {
        assert_daemon_refuses(&host, "add", arguments, cause);
        assert!(states(&host) == before && !host.path("a.sock").exists(), "{arguments}");
    }
    assert_daemon_refuses(&host, "remove", "nobody", "there is no device nobody");
    assert_daemon_refuses(&host, "set", "east queues=5", "queues cannot change live");
    assert_daemon_refuses(&host, "set", "east iops=5", "unknown key 'iops'");
}

#[test]
fn a_port_that_takes_a_removed_ones_place_gets_none_of_its_frames() {
    let host =
        Host::with_neighbour(&format!("--net socket=flood.sock,switch=public{}", two_pollers()));
    let mut flooder = Nic::connect(&host, "flood.sock", PLAIN);
    let (at_start, broadcast) = (host.holdings()[0], flooder.stage(&frame(1, EVERYONE, 60)));
    std::thread::scope(|scope| {
        let operator = scope.spawn(|| {
            for switch in ["public", "public", "private"].repeat(12) {
                host.control(
                    "add",
                    &format!("net socket=port.sock,switch={switch},mac=02:00:00:00:00:09"),
                );
                let mut nic = Nic::connect(&host, "port.sock", PLAIN);
                match switch {
                    "public" => _ = nic.receive(),
                    _ => assert!(host.drops("port") == 0 && nic.try_receive().is_none()),
                }
                host.control("remove", "--force port");
            }
        });
        while !operator.is_finished() {
            flooder.offer([broadcast; 64]);
            (0..64).for_each(|_| _ = flooder.tx.wait(gangway_rig::PATIENCE).unwrap());
        }
    });
    wait_until("their files are closed", || host.holdings()[0] == at_start);
}

#[test]
fn limits_change_under_a_waiting_guest() {
    let host =
        Host::start("--blk socket=disk.sock,path=disk.img --net socket=a.sock --net socket=b.sock");
    let mut disk = Disk::connect(&host, "disk.sock");
    host.control("set", "disk bandwidth=512");
    // This takes half an hour to pay for.
    assert!(disk.read(0, 1 << 20).is_ok());
    disk.submit(VIRTIO_BLK_T_IN, 0, &[], &[]);
    assert_eq!(disk.queue.wait(Duration::from_millis(600)).unwrap(), None);
    assert!(answer(&host, "set", "disk --unset bandwidth")["keys"]["bandwidth"].is_null());
    assert_eq!(disk.finish().0, OK);

    let [mut sender, mut receiver] =
        ["a.sock", "b.sock"].map(|socket| Nic::connect(&host, socket, PLAIN));
    for (change, passing) in [("rx-rate=8bit", 1), ("rx-rate=1Gbit rx-pps=1M", 5)] {
        host.control("set", &format!("b {change}"));
        sender.send_all(Header::default(), &vec![frame(1, 2, 1000); 5]);
        assert_eq!(std::iter::from_fn(|| receiver.try_receive()).count(), passing);
    }
}

#[test]
fn coalescing_changes_under_a_running_guest() {
    let host = Host::start("--net socket=a.sock --net socket=b.sock,coalesce=off");
    let (mut sender, mut receiver) =
        (Nic::connect(&host, "a.sock", PLAIN), Nic::connect(&host, "b.sock", OFFLOADS));
    for (change, frames) in [
        ("coalesce-hold=1s", 8),
        ("coalesce=on,coalesce-segments=8", 1),
        ("coalesce-segments=4", 2),
        ("coalesce=off", 8),
    ] {
        host.control("set", &format!("b {change}"));
        sender.send_all(Header::default(), &Flow { ipv6: false, port: 1 }.segments(8));
        assert_eq!(std::iter::from_fn(|| receiver.try_receive()).count(), frames, "{change}");
    }
}

#[test]
fn a_hung_disk_that_is_being_removed_holds_up_no_report() {
    let store = FakeStore::new(image());
    let host =
        Host::with_neighbour(&format!("--blk socket=disk.sock,path={}", store.path().display()));
    let (mut disk, stall) = (Disk::connect(&host, "disk.sock"), store.stall());
    disk.submit(VIRTIO_BLK_T_IN, 0, &[], &[disk.data.split_at(512).0]);
    stall.wait_for_a_call();
    std::thread::scope(|scope| {
        let removal = scope.spawn(|| {
            assert_daemon_refuses(&host, "remove", "--force disk", "still waits for its store")
        });
        wait_until("it is off the list", || !states(&host).contains("disk"));
        assert!(host.control("list", "").contains("stopping"));
        removal.join().unwrap();
    });
    host.control("add", "blk socket=next.sock,null=1M");
    drop(stall);
    wait_until("it has ended", || !host.path("disk.sock").exists());
}

/// Every later release must read this.
#[test]
fn a_state_file_of_version_one_is_read_and_a_later_one_is_left_alone() {
    let directory = scratch();
    let write = |version| {
        let keys = r#"{"socket": "disk.sock", "path": "disk.img"}"#;
        let device =
            format!(r#"{{"kind": "blk", "origin": "live", "declared": {keys}, "keys": {keys}}}"#);
        fs::write(
            directory.path().join("control.sock.state"),
            format!(r#"{{"version": {version}, "devices": [{device}]}}"#),
        )
        .unwrap();
    };
    write(3);
    assert_refused(directory.path(), "serve --control control.sock", "it has version 3");
    write(1);
    Disk::connect(&Host::start_in(directory, ""), "disk.sock").assert_works();
}

#[test]
fn only_the_owner_and_the_named_group_reach_the_control_socket() {
    use rustix::thread::{Gid, Uid, set_thread_gid, set_thread_groups, set_thread_uid};

    let host = Host::start("--control-group 4321");
    fs::set_permissions(&host.directory, fs::Permissions::from_mode(0o755)).unwrap();
    let may_connect = |group| {
        let path = host.path("control.sock");
        let client = std::thread::spawn(move || {
            set_thread_groups(&[]).and_then(|()| set_thread_gid(Gid::from_raw(group))).unwrap();
            set_thread_uid(Uid::from_raw(65534)).unwrap();
            UnixStream::connect(path).is_ok()
        });
        client.join().unwrap()
    };
    assert_eq!([4321, 4322].map(may_connect), [true, false]);
}

#[test]
fn a_kept_tap_outlasts_the_daemon_with_its_addresses() {
    let network = Network::enter();
    let mut host = Host::start("--keep-taps --net socket=net.sock --uplink tap=tap0");
    network.ip("address add 198.51.100.1/24 dev tap0");
    host.process.kill();
    host.start_again();
    assert!(
        network.ip("address").contains("198.51.100.1")
            && network.ip("-details link").contains("user root")
    );
    assert_echoes(&network, &host, "tap0");
}
