//! Requests in flight, with our own front end.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use gangway_rig::{Base, Daemon, DiskLoad, InflightFile, wait_until};
use rustix::process::{Pid, Signal, WaitOptions, waitpid};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;

use super::for_a_random_while;
use crate::support::*;

/// The daemon must not get on in this time. A slow machine can only make it pass.
const A_WHILE: Duration = Duration::from_millis(700);

/// Whether the inflight log has a request in flight. docs/restarts.md gives its layout.
fn shows_unfinished_request(log: &InflightFile) -> bool {
    const HEADERS_LEN: usize = 16 * 8;
    const RECORD_LEN: usize = 4 * 8;
    const IN_FLIGHT: [u8; 8] = [0xff; 8];
    let mut bytes = vec![0; log.place.mmap_size as usize];
    log.file.read_exact_at(&mut bytes, log.place.mmap_offset).unwrap();
    bytes[HEADERS_LEN..].chunks(RECORD_LEN).any(|record| record.starts_with(&IN_FLIGHT))
}

/// Leaves the daemon stopped, with a request that it has taken and not finished.
fn freeze_during_a_request(daemon: &Daemon, load: &mut DiskLoad) {
    let pid = Pid::from_raw(daemon.process.id() as i32).unwrap();
    wait_until("the daemon is caught during a request", || {
        for_a_random_while(|| load.top_up());
        // This lets a poller that shares our CPU begin.
        std::thread::sleep(Duration::from_micros(fastrand::u64(..50)));
        daemon.process.signal(Signal::STOP);
        let (_, status) = waitpid(Some(pid), WaitOptions::UNTRACED).unwrap().unwrap();
        assert!(status.stopped(), "the daemon has ended");
        let is_caught = shows_unfinished_request(&load.log);
        if !is_caught {
            daemon.process.signal(Signal::CONT);
        }
        is_caught
    });
}

#[test]
fn requests_in_an_inflight_log_of_the_first_release_are_finished() {
    for packed in [false, true] {
        let (directory, flags) = (scratch(), "--blk socket=disk.sock,path=disk.img");
        let mut old = Daemon::start(Path::new(FIRST_RELEASE), directory.path(), flags);
        let mut load = DiskLoad::connect(&old.path("disk.sock"), packed, 65000);
        freeze_during_a_request(&old, &mut load);
        old.process.kill();
        let host = Host::start_in(directory, flags);
        load.reconnect(Base::Used);
        host.wait_for_log(REPLAY);
        load.assert_stored_in(&host.path("disk.img"));
    }
}

fn survives_kills(packed: bool) {
    // Where the I/O outlives its process, and where the time goes into the ring.
    for (parent, kills) in [("/var/tmp", 350), ("/dev/shm", 150)] {
        let mut host = Host::start_in(scratch_in(parent), "--blk socket=disk.sock,path=disk.img");
        let mut load = DiskLoad::connect(&host.path("disk.sock"), packed, 65000);
        for kill in 0..kills {
            // What a kill at a random moment leaves behind depends on the machine's speed.
            let must_replay = kill % 5 == 0;
            if must_replay {
                freeze_during_a_request(&host, &mut load);
            } else {
                for_a_random_while(|| load.top_up());
            }
            host.process.kill();
            let log = host.process.log();
            assert!(!log.contains("WARN"), "{log}");
            if fastrand::bool() {
                load.top_up();
            }
            host.start_again();
            load.reconnect(if fastrand::bool() { Base::Used } else { Base::Other });
            if must_replay {
                host.wait_for_log(REPLAY);
            }
            if fastrand::u8(..4) == 0 {
                load.drain();
            }
        }
        load.assert_stored_in(&host.path("disk.img"));
    }
}

#[test]
fn five_hundred_kills_lose_and_repeat_nothing_on_a_split_ring() {
    survives_kills(false);
}

#[test]
fn five_hundred_kills_lose_and_repeat_nothing_on_a_packed_ring() {
    survives_kills(true);
}

#[test]
fn sigterm_finishes_the_requests_in_flight_and_flushes() {
    let store = FakeStore::new(image());
    let mut host = Host::start(&format!("--blk socket=disk.sock,path={}", store.path().display()));
    let mut load = DiskLoad::connect(&host.path("disk.sock"), true, 0);
    let stall = store.stall();
    load.top_up();
    stall.wait_for_a_call();
    host.process.signal(Signal::TERM);
    host.wait_for_log("stopping");
    drop(stall);
    assert!(host.process.terminate().success() && store.contents().is_durable());
    assert!(store.contents().bytes != image());

    host.start_again();
    load.reconnect(Base::Other);
    load.run(100);
    load.assert_stored_in(&store.path());
    assert!(!host.process.log().contains(REPLAY));
}

#[test]
fn a_successor_waits_for_the_writes_of_a_killed_daemon() {
    let store = FakeStore::new(image());
    let device = LoopDevice::new(&store.path(), 512);
    let mut host = Host::start(&format!("--blk socket=disk.sock,path={}", device.0.display()));
    let mut load = DiskLoad::connect(&host.path("disk.sock"), false, 0);
    let stall = store.stall();
    load.top_up();
    stall.wait_for_a_call();
    host.process.kill();

    std::thread::scope(|scope| {
        let successor = scope.spawn(|| host.start_again());
        std::thread::sleep(A_WHILE);
        assert!(!successor.is_finished());
        drop(stall);
    });
    load.reconnect(Base::Other);
    load.run(100);
    load.assert_stored_in(&device.0);
    host.wait_for_log(REPLAY);
}

#[test]
fn a_read_only_successor_waits_for_the_reads_into_its_own_guest_alone() {
    let store = FakeStore::new(image());
    let device = LoopDevice::new(&store.path(), 512);
    let arguments =
        format!("--blk socket=disk.sock,path={},readonly=on,format=raw", device.0.display());
    let [mut host, bystander] = [(); 2].map(|()| Host::start(&arguments));
    let connect = |host: &Host| {
        let mut disk = Disk::connect(host, "disk.sock");
        let log = InflightFile::obtain(&mut disk.connection, 128);
        (disk, log)
    };
    let (mut disk, log) = connect(&host);
    disk.align_data(0);
    let stall = store.stall();
    disk.submit(VIRTIO_BLK_T_IN, 0, &[], &[disk.data.split_at(4096).0]);
    stall.wait_for_a_call();
    host.process.kill();
    host.start_again();
    let _other_guest = connect(&bystander);

    disk.connection.reopen(&host.path("disk.sock")).unwrap();
    log.share(&mut disk.connection).unwrap();
    std::thread::scope(|scope| {
        let start = scope.spawn(|| {
            let Disk { connection, queue, .. } = &mut disk;
            connection.start(queue, 1).unwrap();
        });
        std::thread::sleep(A_WHILE);
        assert!(!start.is_finished());
        drop(stall);
    });
    assert_eq!(disk.finish(), (OK, 4097));
    assert_eq!(read(&disk.memory, disk.data.address, 4096), image()[..4096]);
}

#[test]
fn a_vmm_of_another_user_can_connect_under_any_umask_and_after_a_restart() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    use std::os::unix::net::UnixStream;

    use rustix::thread::{Gid, Uid, set_thread_gid, set_thread_groups, set_thread_uid};

    let directory = scratch();
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
    let devices = "--blk socket=owned.sock,null=1M,socket-owner=nobody \
                   --net socket=shared.sock,socket-group=4321,socket-mode=0660 --net socket=private.sock,switch=other";
    for _ in 0..2 {
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", "umask 077; exec \"$0\" \"$@\"", BINARY]);
        let mut daemon = Daemon::start_with(shell, Path::new(BINARY), directory.path(), devices);
        let paths = ["owned.sock", "shared.sock", "private.sock"].map(|name| daemon.path(name));
        assert_eq!(
            paths.each_ref().map(|path| path.metadata().unwrap().mode() & 0o777),
            [0o700, 0o660, 0o700]
        );
        let vmm = std::thread::spawn(move || {
            set_thread_groups(&[]).and_then(|()| set_thread_gid(Gid::from_raw(4321))).unwrap();
            set_thread_uid(Uid::from_raw(65534)).unwrap();
            paths.map(|path| UnixStream::connect(path).is_ok())
        });
        assert_eq!(vmm.join().unwrap(), [true, true, false]);
        wait_until("both are served", || daemon.process.log().matches("disconnected").count() == 2);
        daemon.process.kill();
    }
}
