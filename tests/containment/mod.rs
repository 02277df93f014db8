//! A broken guest or VMM harms only itself.

mod files;

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use gangway_pmd::raw::Buffer;
use gangway_rig::PATIENCE;
use vhost::VhostBackend;
use vhost::vhost_user::{VhostUserFrontend, VhostUserProtocolFeatures};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;
use virtio_bindings::virtio_config::VIRTIO_F_ACCESS_PLATFORM;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use crate::support::*;

const BAD_DISK: &str = "--blk socket=bad.sock,path=disk.img,queues=2";
const NEXT: u64 = 1 << 32;
const WRITE: u64 = 2 << 32;
const INDIRECT: u64 = 4 << 32;

#[test]
fn a_malformed_ring_stops_its_own_queue_and_nothing_else() {
    let probe = guest_memory().allocate(0).unwrap().address;
    // The cause, the descriptors as address and the rest, the head, and the available index.
    let cases: [(&str, &[[u64; 2]], u16, u16); 9] = [
        ("a chain loops", &[[probe, 16 | NEXT]], 0, 1),
        ("descriptor 999 is past the end", &[], 999, 1),
        ("descriptor 8 is past the end", &[[probe, 16 | NEXT | 8 << 48]], 0, 1),
        ("the available index jumped", &[], 0, 9),
        ("buffer at 0x1000 is outside shared memory", &[[0x1000, 16]], 0, 1),
        ("buffer at 0xffffffffffffffff is outside", &[[u64::MAX, 16]], 0, 1),
        ("readable descriptor follows", &[[probe, 1 | WRITE | NEXT | 1 << 48], [probe, 16]], 0, 1),
        ("an indirect table has a length of 17", &[[probe, 17 | INDIRECT]], 0, 1),
        ("lacks its header or its status byte", &[[probe, 16]], 0, 1),
    ];
    for (cause, descriptors, head, index) in cases {
        let host = Host::with_neighbour(BAD_DISK);
        let mut disk = Disk::connect(&host, "bad.sock");
        let broken = disk.connection.add_queue(1, 8, 0).unwrap();
        let parts = broken.ring.parts();
        let table: Vec<u8> =
            descriptors.as_flattened().iter().flat_map(|word| word.to_le_bytes()).collect();
        disk.memory.write(parts.descriptors, &table).unwrap();
        disk.memory.store(parts.available + 4, head).unwrap();
        disk.memory.store(parts.available + 2, index).unwrap();
        broken.kick().unwrap();

        assert!(broken.wait_for_error(PATIENCE).unwrap(), "{cause}");
        host.wait_for_log(cause);
        assert_eq!(host.counter("bad", "ring_errors"), 1);
        host.assert_neighbour_is_served();
        assert_eq!(disk.read(0, 512).unwrap(), image()[..512], "the device's other queue goes on");

        assert_eq!(disk.connection.stop(&broken).unwrap(), 0, "nothing was taken from the ring");
        disk.queue = disk.connection.add_queue(1, 8, 0).unwrap();
        assert_eq!(disk.read(0, 512).unwrap(), image()[..512], "a reset brings the queue back");
    }
}

#[test]
fn requests_ahead_of_a_malformed_one_are_served() {
    let host = Host::with_neighbour(BAD_DISK);
    let mut disk = Disk::connect(&host, "bad.sock");
    let (header, reply) = (disk.header(VIRTIO_BLK_T_IN, 0), disk.data.split_at(513).0);
    disk.queue.ring.add(&[header], &[reply]).unwrap();
    disk.queue.ring.add(&[header], &[Buffer { address: 0, len: 513 }]).unwrap();
    disk.queue.notify().unwrap();
    assert_eq!(disk.finish().1, 513);
    assert!(disk.queue.wait_for_error(PATIENCE).unwrap());
}

#[test]
fn a_malformed_receive_ring_stops_only_itself() {
    let host =
        Host::with_neighbour("--net socket=a.sock --net socket=bad.sock --net socket=c.sock");
    let [mut sender, mut neighbour] =
        ["a.sock", "c.sock"].map(|socket| Nic::connect(&host, socket, PLAIN));
    let mut bad = Nic::without_buffers(&host, "bad.sock", PLAIN, 1);
    let read_only = bad.memory.allocate(2048).unwrap();
    bad.rx.ring.add(&[read_only], &[]).unwrap();
    bad.rx.notify().unwrap();

    let (broadcast, reply) = (frame(1, EVERYONE, 100), frame(2, 1, 100));
    sender.send(&broadcast);
    assert!(bad.rx.wait_for_error(PATIENCE).unwrap());
    assert_eq!(read(&bad.memory, read_only.address, 2048), [0; 2048]);
    assert_eq!(neighbour.receive(), broadcast);
    bad.send(&reply);
    assert_eq!(sender.receive(), reply);
}

#[test]
fn a_viommu_and_too_many_queues_are_refused_with_the_fix() {
    let host = Host::with_neighbour(BAD_DISK);
    // With no channel for IOTLB misses, as under cloud-hypervisor, the bit implies no vIOMMU.
    let mut disk = Disk::connect_with(&host, "bad.sock", &[VIRTIO_F_ACCESS_PLATFORM], 8, 0);
    assert_eq!(disk.read(0, 512).unwrap(), image()[..512]);
    let mut frontend = disk.connection.frontend;
    let protocol = VhostUserProtocolFeatures::REPLY_ACK | VhostUserProtocolFeatures::BACKEND_REQ;
    frontend.set_protocol_features(protocol).unwrap();
    assert!(frontend.set_features(1 << VIRTIO_F_ACCESS_PLATFORM).is_err());
    host.wait_for_log("remove the vIOMMU");
    assert!(Disk::connect(&host, "bad.sock").connection.add_queue(2, 8, 0).is_err());
    host.wait_for_log("raise queues=");
    assert!(Disk::connect(&host, "bad.sock").connection.frontend.set_features(1 << 37).is_err());
    host.wait_for_log("features 0x2000000000, which were not offered");
}

#[test]
fn a_garbled_message_ends_only_its_own_connection() {
    let host = Host::with_neighbour(BAD_DISK);
    let bytes =
        |words: &[u32]| words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>();
    let connect = || UnixStream::connect(host.path("bad.sock")).unwrap();
    let assert_dropped = |mut stream: UnixStream| {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let ending = stream.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(ending, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{ending:?}");
    };

    let (set_vring_num, set_vring_kick, set_vring_enable) = (8, 12, 18);
    for message in [
        &[9999, 1, 0][..],
        &[1, 1, u32::MAX],
        &[set_vring_num, 1, 8, 0, 100],
        &[set_vring_kick, 1, 8, 0x100, 0],
        &[set_vring_enable, 1, 4096],
        &[set_vring_enable, 1, 8, 0, 2],
        &[set_vring_enable, 1, 8, u32::MAX, 1],
    ] {
        let mut stream = connect();
        stream.write_all(&bytes(message)).unwrap();
        assert_dropped(stream);
    }
    let stream = connect();
    let not_an_eventfd = File::open(host.path("disk.img")).unwrap();
    stream
        .send_with_fd(
            &bytes(&[set_vring_kick, 1, 8, 0, 0])[..],
            std::os::fd::AsRawFd::as_raw_fd(&not_an_eventfd),
        )
        .unwrap();
    assert_dropped(stream);
    host.wait_for_log("not an eventfd");

    let mut half_sent = connect();
    half_sent.write_all(&bytes(&[set_vring_enable, 1])).unwrap();
    host.assert_neighbour_is_served();
}

#[test]
fn a_vmm_that_floods_us_with_messages_or_reads_no_replies_holds_nobody_up() {
    let host = Host::with_neighbour(BAD_DISK);
    let mut stream = UnixStream::connect(host.path("bad.sock")).unwrap();
    stream.set_nonblocking(true).unwrap();
    let get_features = [1u32, 1, 0].map(u32::to_ne_bytes);
    for _ in 0..3 {
        while stream.write(get_features.as_flattened()).is_ok() {}
        host.assert_neighbour_is_served();
    }
    // Nor does it keep the daemon from stopping.
    drop(host);
}

#[test]
fn a_vmm_cannot_fill_the_log() {
    /// Twenty messages, and the line that says that the rest are dropped.
    const LINES_PER_PERIOD: u64 = 21;
    const PERIOD_SECONDS: u64 = 10;
    // The first period begins while the daemon starts.
    let start = std::time::Instant::now();
    let host = Host::with_neighbour(BAD_DISK);
    for _ in 0..500 {
        assert!(Disk::connect(&host, "bad.sock").connection.frontend.set_vring_num(0, 3).is_err());
    }
    host.wait_for_log("bad: too many messages");
    let log = host.process.log();
    assert!(log.contains("bad: dropping the VMM: ring size 3 is not"), "{log}");
    let periods = 1 + start.elapsed().as_secs() / PERIOD_SECONDS;
    let lines = log.matches("bad: ").count() as u64;
    assert!(lines <= periods * LINES_PER_PERIOD, "{lines} lines in {periods} periods");
}
