//! The daemon's own limits, and its clients'.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use gangway_pmd::raw::Connection;
use gangway_rig::{Daemon, Network, command, run};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_OUT};

use crate::support::*;

/// Root is exempt from the limit on threads.
fn as_stranger(program: &str) -> Command {
    let user = 50_000 + std::process::id() % 10_000;
    let rights = "--inh-caps +dac_override --ambient-caps +dac_override";
    let mut setpriv =
        command("setpriv", &format!("--reuid {user} --regid {user} --clear-groups {rights}"));
    setpriv.arg(program);
    setpriv
}

#[test]
fn at_the_limit_on_threads_requests_wait_and_the_operator_is_still_heard() {
    let directory = scratch();
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o777)).unwrap();
    let flags = "--blk socket=disk.sock,path=disk.img --blk socket=other.sock,null=1M";
    for kind in [VIRTIO_BLK_T_OUT, VIRTIO_BLK_T_FLUSH] {
        let mut daemon =
            Daemon::start_with(as_stranger(BINARY), Path::new(BINARY), directory.path(), flags);
        let limit = |count: u32| {
            run(as_stranger("prlimit")
                .arg(format!("--pid={}", daemon.process.id()))
                .arg(format!("--nproc={count}:")));
        };
        let mut disk = Disk::connect(&daemon, "disk.sock");
        limit(1);
        let data = [disk.data.split_at(4096).0];
        disk.submit(kind, 0, if kind == VIRTIO_BLK_T_OUT { &data } else { &[] }, &[]);
        assert!(await_condition(&daemon, "disk", "out-of-threads").contains("TasksMax"));
        std::thread::scope(|scope| {
            let newcomer = scope.spawn(|| Disk::connect(&daemon, "other.sock").flush());
            await_condition(&daemon, "other", "out-of-threads");
            limit(1000);
            assert_eq!(newcomer.join().unwrap(), OK);
        });
        assert_eq!([disk.finish().0, disk.flush(), disk.flush()], [OK; 3]);
        ["disk", "other"].into_iter().for_each(|name| _ = await_condition(&daemon, name, "ok"));
        assert!(daemon.process.terminate().success());
    }
}

#[test]
fn running_out_of_files_is_not_blamed_on_the_vmm() {
    let (directory, mut prlimit) = (scratch(), command("prlimit", "--nofile=64:64"));
    prlimit.arg(BINARY);
    let daemon = Daemon::start_with(
        prlimit,
        Path::new(BINARY),
        directory.path(),
        "--blk socket=disk.sock,null=1M",
    );
    let memory = guest_memory();
    let mut connection = Connection::open(&daemon.path("disk.sock"), &[], &memory).unwrap();
    assert!((0..64).any(|index| connection.add_queue(index, 8, 0).is_err()));
    assert!(await_condition(&daemon, "disk", "out-of-files").contains("limit on open files"));
    assert!(!daemon.process.log().contains("vhost-user:"));
    Disk::connect(&daemon, "disk.sock").flush();
    await_condition(&daemon, "disk", "ok");
}

#[test]
fn a_scrape_is_answered_while_idle_clients_still_wait() {
    let network = Network::enter();
    network.ip("link set lo up");
    let _host = serve_file(&super::table("late", "late.img", ""), "--metrics 9477");
    let connect = || TcpStream::connect("127.0.0.1:9477").unwrap();
    let idle: Vec<TcpStream> = (0..300).map(|_| connect()).collect();
    let (mut scrape, mut reply) = (connect(), String::new());
    scrape.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
    scrape.read_to_string(&mut reply).unwrap();
    assert!(
        reply.contains(r#"gangway_condition{device="late",kind="blk",condition="retrying"} 1"#)
    );
    assert!(reply.contains(r#"gangway_failed{device="late",kind="blk"} 1"#));

    let is_open = |client: &TcpStream| {
        client.set_nonblocking(true).unwrap();
        client.peek(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    };
    assert!(!is_open(&idle[0]) && is_open(&idle[280]));
}

#[test]
fn a_file_that_is_too_large_is_refused_at_once() {
    let directory = scratch();
    fs::File::create(directory.path().join("huge.toml")).unwrap().set_len(1 << 40).unwrap();
    for file in ["huge.toml", "/dev/zero"] {
        assert_refused(directory.path(), &format!("check --config {file}"), "at most 8 MiB");
    }
    let padded = format!("#{}\n", " ".repeat((8 << 20) - 2));
    fs::write(directory.path().join("full.toml"), padded).unwrap();
    run(command(BINARY, "check --config full.toml").current_dir(&directory));
}
