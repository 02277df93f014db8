//! A guest rewrites its rings and buffers while the daemon is reading them.

use gangway_pmd::raw::{Buffer, Connection, SharedMemory};
use gangway_rig::Network;
use virtio_bindings::virtio_config::{VIRTIO_F_IN_ORDER, VIRTIO_F_RING_PACKED};

use crate::support::*;

const ROUNDS: usize = 1500;
const RING_SIZE: u16 = 32;

/// Offers chains on a fresh ring, garbles it for a while, and stops it. Each chain is a copy of
/// `message`, with `reply_len` writable bytes after it.
fn scribble(
    connection: &mut Connection,
    memory: &SharedMemory,
    area: Buffer,
    index: usize,
    (message, reply_len): (&[u8], u32),
) {
    let mut queue = connection.add_queue(index, RING_SIZE, 0).unwrap();
    let parts = queue.ring.parts();
    let mut targets = vec![(parts.descriptors, 16 * u64::from(RING_SIZE)), (parts.available, 32)];
    let mut room = area;
    for _ in 0..RING_SIZE / 2 {
        let (output, input);
        (output, room) = room.split_at(message.len() as u32);
        (input, room) = room.split_at(reply_len);
        memory.write(output.address, message).unwrap();
        queue.ring.add(&[output][..usize::from(output.len > 0)], &[input]).unwrap();
        targets.push((output.address, u64::from(output.len).clamp(1, 90)));
    }
    let garble = |times| {
        for _ in 0..times {
            let (start, len) = fastrand::choice(&targets).unwrap();
            memory
                .write(start + fastrand::u64(..len), &[fastrand::u8(..) >> fastrand::u8(..8)])
                .unwrap();
        }
    };
    garble(10);
    queue.notify().unwrap();
    garble(50);
    connection.stop(&queue).unwrap();
}

#[test]
fn a_disk_survives() {
    scribble_on_a_disk(&[]);
    scribble_on_a_disk(&[VIRTIO_F_RING_PACKED]);
}

#[test]
fn a_switch_survives() {
    scribble_on_a_port(&[]);
    scribble_on_a_port(&[VIRTIO_F_RING_PACKED, VIRTIO_F_IN_ORDER]);
}

fn scribble_on_a_disk(ring: &[u32]) {
    let host = Host::start(
        "--blk socket=bad.sock,path=disk.img,readonly=on,lock=off --blk socket=good.sock,path=disk.img",
    );
    let mut bad = Disk::connect_with(&host, "bad.sock", &[DISK_FEATURES, ring].concat(), 128, 0);
    let mut good = Disk::connect(&host, "good.sock");
    for _ in 0..ROUNDS {
        scribble(&mut bad.connection, &bad.memory, bad.data, 1, (&[0; 16], 4097));
    }
    good.assert_works();
    for counter in ["reads", "errors", "ring_errors"] {
        assert!(host.counter("bad", counter) > 0, "the scribbles never led to {counter}");
    }
}

fn scribble_on_a_port(ring: &[u32]) {
    let _network = Network::enter();
    let host = Host::start(
        "--net socket=bad.sock --net socket=plain.sock --net socket=merging.sock --net socket=access.sock,vlan=5 \
         --uplink tap=tap0",
    );
    let _merging = Nic::connect(&host, "merging.sock", OFFLOADS);
    let _access = Nic::connect(&host, "access.sock", PLAIN);
    let mut plain = Nic::connect(&host, "plain.sock", PLAIN);
    let Nic { mut connection, memory, .. } =
        Nic::without_buffers(&host, "bad.sock", &[OFFLOADS, ring].concat(), 0);
    let area = memory.allocate(1 << 20).unwrap();
    let flow = Flow { ipv6: false, port: 1 };
    let large =
        [&[1, 1, 54, 0, 0xe8, 3, 34, 0, 16, 0, 0, 0], &flow.partial_frame(0, 3)[..]].concat();
    let in_vlan =
        [&[1, 1, 58, 0, 0xe8, 3, 38, 0, 16, 0, 0, 0], &tagged(5, &large[12..])[..]].concat();
    let small = [&[0; 12], &Flow { ipv6: true, ..flow }.frame(0, 1)[..]].concat();
    for _ in 0..ROUNDS {
        scribble(
            &mut connection,
            &memory,
            area,
            1,
            (fastrand::choice([&large, &in_vlan, &small]).unwrap(), 0),
        );
        scribble(&mut connection, &memory, area, 0, (&[], 64));
    }
    let sent = host.counter("plain", "tx_frames");
    plain.send(&frame(77, 78, 60));
    host.wait_for_counter("plain", "tx_frames", sent + 1);
    for counter in ["tx_frames", "tx_dropped_malformed", "ring_errors"] {
        assert!(host.counter("bad", counter) > 0, "the scribbles never led to {counter}");
    }
}
