//! The command line, its refusals, and the care of socket files.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};

use gangway_rig::{command, run};

use crate::support::*;

#[test]
fn each_mistake_gets_one_line_that_names_it() {
    let _network = gangway_rig::Network::enter();
    let directory = scratch();
    fs::write(directory.path().join("empty.img"), "").unwrap();
    run(command("mkfifo", "fifo").current_dir(&directory));
    let long = format!("serve --net socket={}", "x".repeat(108));
    for (arguments, cause) in [
        ("serve --blkk x", "a similar argument exists: '--blk'"),
        ("serve --blk", "a value is required for '--blk <SPEC>'"),
        ("sreve", "unrecognized subcommand 'sreve'"),
        ("stats --control nobody.sock", "no answer from a daemon at nobody.sock"),
        ("serve --blk disk.img", "expected key=value, not 'disk.img'"),
        ("serve --blk path=disk.img", "socket= is missing"),
        ("serve --blk soket=a,path=disk.img", "unknown key 'soket'; did you mean 'socket'?"),
        (
            "serve --net socket=a,zzz=1",
            "unknown key 'zzz'; the keys are vm, tenant, weight, socket,",
        ),
        ("serve --blk socket=a", "give either path= or null="),
        ("serve --blk socket=a,path=disk.img,null=1G", "give either path= or null="),
        ("serve --blk socket=a,socket=b", "socket= is given twice"),
        ("serve --blk socket=a,null=big", "null=big: expected a size like"),
        ("serve --blk socket=a,null=1G,queues=0", "queues=0: expected a number from 1 to 256"),
        ("serve --blk socket=a,null=1G,readonly=yes", "readonly=yes: expected on or off"),
        ("serve --blk socket=a,null=1G,size-max=1G", "must stay under 2G"),
        ("serve --blk socket=a,null=1G,serial=123456789012345678901", "at most 20 bytes"),
        ("serve --blk socket=a,null=1G,block-size=8K", "expected 512, 1K, 2K or 4K"),
        ("serve --blk socket=a,null=512,block-size=4K", "null= is smaller than block-size="),
        ("serve --blk socket=a,null=1G,lock=off", "go with path=, not null="),
        ("serve --blk socket=a,null=1G,iops=0", "iops=0: for no limit, leave the key out"),
        ("serve --blk socket=a,path=disk.img,format=vmdk", "expected raw or qcow2"),
        ("check --blk socket=a,path=missing.img", "missing.img: No such file"),
        ("serve --blk socket=a,path=missing.img", "missing.img: No such file"),
        ("serve --blk socket=a,path=.", "neither a file nor a block device"),
        ("serve --blk socket=a,path=fifo,readonly=on", "neither a file nor a block device"),
        ("serve --blk socket=a,path=empty.img", "smaller than one sector"),
        ("serve --net socket=a,mac=52:54", "mac=52:54: expected an address like"),
        (
            "serve --net socket=a,mac=02:00:00:00:00:01 --net socket=b,mac=02:00:00:00:00:01",
            "two ports",
        ),
        ("serve --net socket=a --blk socket=a,null=1G", "the socket a is used twice"),
        ("serve --net socket=a.net --blk socket=a.blk,null=1G", "two devices are named a"),
        ("serve --net socket=a --net socket=missing/b", "cannot listen on missing/b: No such file"),
        (&long, "at most 107 bytes"),
        ("serve --uplink tap=a-name-that-is-too-long", "1 to 15 bytes"),
        ("serve --uplink switch=a", "give either tap= or xdp="),
        ("serve --uplink tap=a --uplink xdp=a,name=b", "the interface a is used twice"),
        ("serve --net socket=a,vlan=4095", "vlan=4095: expected a number from 1 to 4094"),
        ("serve --net socket=a,tx-rate=100M", "tx-rate=100M: expected a rate like"),
        ("serve --net socket=a,rx-pps=0", "rx-pps=0: for no limit, leave the key out"),
        ("serve --net socket=a,coalesce-hold=50", "expected a time from 0s to 1s, with its unit"),
        ("serve --net socket=a,coalesce-max-hold=10us", "expected a time from 50us to 1s"),
        ("serve --net socket=a,coalesce-segments=65", "expected a number from 2 to 64"),
        ("serve --poll-cpus 1000", "cannot poll on CPU 1000"),
        ("serve --poll-cpus 5000", "cannot poll on CPU 5000"),
        ("serve --poll-cpus 2-1", "expected a list of CPUs"),
    ] {
        assert_refused(directory.path(), arguments, cause);
        assert!(!directory.path().join("a").exists(), "{arguments} left a socket behind");
    }
}

#[test]
fn a_stale_socket_is_replaced_and_removed_at_the_end() {
    let directory = scratch();
    drop(UnixListener::bind(directory.path().join("disk.sock")).unwrap());
    let mut host = Host::start_in(directory, "--blk socket=disk.sock,path=disk.img");
    let mut disk = Disk::connect(&host, "disk.sock");
    disk.assert_works();
    assert!(host.process.terminate().success(), "a connected VMM does not hold up the end");
    assert!(!host.path("disk.sock").exists() && !host.path("control.sock").exists());
}

#[test]
fn a_live_socket_or_another_kind_of_file_is_left_alone() {
    let directory = scratch();
    let path = |name| directory.path().join(name);
    let live = UnixListener::bind(path("live")).unwrap();
    drop(UnixListener::bind(path("stale")).unwrap());
    symlink("stale", path("link")).unwrap();
    for (name, cause) in
        [("live", "in use"), ("disk.img", "not a socket"), ("link", "not a socket")]
    {
        let inode = || path(name).symlink_metadata().unwrap().ino();
        let before = inode();
        assert_refused(directory.path(), &format!("serve --net socket={name}"), cause);
        assert_refused(directory.path(), &format!("serve --control {name}"), cause);
        assert_eq!(inode(), before);
    }
    live.set_nonblocking(true).unwrap();
    assert!(live.accept().is_err(), "the owner of a live socket must not even see a connection");
}

#[test]
fn stats_come_as_a_table_and_as_json() {
    let host = Host::start("--blk socket=d.sock,path=disk.img,name=système --net socket=port.sock");
    let mut disk = Disk::connect(&host, "d.sock");
    disk.assert_works();
    host.wait_for_counter("système", "read_bytes", 512);
    let device = host.device("système");
    assert!(
        device["kind"] == "blk" && device["connected"] == true && device["writes"] == 1,
        "{device}"
    );
    assert!(device["kicks"].is_u64() && device["interrupts"].is_u64());

    let table = host.stats("");
    let rows: Vec<Vec<&str>> =
        table.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!((rows[0][6], rows[1][0], rows[1][6]), ("READ_BYTES", "système", "512"), "{table}");
    assert_eq!(rows[4][..3], ["port", "net", "no"], "{table}");
}

#[test]
fn the_control_socket_is_private_and_survives_nonsense() {
    let host = Host::start("--net socket=port.sock");
    assert_eq!(host.path("control.sock").metadata().unwrap().mode() & 0o777, 0o600);
    let _silent = UnixStream::connect(host.path("control.sock")).unwrap();
    let mut confused = UnixStream::connect(host.path("control.sock")).unwrap();
    confused.write_all(b"\xff{\n").unwrap();
    let mut reply = String::new();
    confused.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with(r#"{"error":"bad request"#), "{reply}");
    assert_eq!(host.counter("port", "kicks"), 0);
}
