//! Packed rings on both devices, and IN_ORDER on ports.

use gangway_pmd::raw::Buffer;
use gangway_rig::{Guest, GuestConfig, HOST_V4, HOST_V6, PATIENCE};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;
use virtio_bindings::virtio_config::{VIRTIO_F_IN_ORDER, VIRTIO_F_RING_PACKED};

use crate::support::*;

const DISK: &str = "--blk socket=disk.sock,path=disk.img";

fn packed_disk(host: &Host, size: u16, passed: u16) -> Disk {
    Disk::connect_with(
        host,
        "disk.sock",
        &[DISK_FEATURES, &[VIRTIO_F_RING_PACKED]].concat(),
        size,
        passed,
    )
}

#[test]
fn a_disk_works_on_rings_of_any_size_from_any_position() {
    let host = Host::start(DISK);
    for (size, passed) in [(3, 0), (4, 7), (7, 8), (100, 199), (32768, 32760), (32768, 65530)] {
        let mut disk = packed_disk(&host, size, passed);
        (0..20).for_each(|_| disk.assert_works());
        assert_eq!(disk.connection.stop(&disk.queue).unwrap(), disk.queue.ring.base(), "{size}");
    }
}

#[test]
fn indirect_chains_complete_in_any_order() {
    let host = Host::start(DISK);
    let (mut disk, image) = (packed_disk(&host, 21, 0), image());
    let header = disk.header(VIRTIO_BLK_T_IN, 0);
    for _ in 0..20 {
        let mut replies = std::collections::HashMap::new();
        while disk.queue.ring.free_descriptors() >= 3 {
            let [table, reply] =
                [48, (512 << fastrand::u32(..9)) + 1].map(|len| disk.memory.allocate(len).unwrap());
            let parts: [Buffer; 2] = reply.split_at(fastrand::u32(..reply.len)).into();
            let head = match fastrand::bool() {
                true => disk.queue.ring.add_indirect(table, &[header], &parts),
                false => disk.queue.ring.add(&[header], &parts),
            };
            replies.insert(head.unwrap(), reply);
        }
        disk.queue.notify().unwrap();
        while !replies.is_empty() {
            let completion = disk.queue.wait(PATIENCE).unwrap().unwrap();
            let Buffer { address, len } = replies.remove(&completion.head).unwrap();
            assert_eq!(completion.written, len);
            assert!(
                read(&disk.memory, address, len) == [&image[..len as usize - 1], &[OK]].concat()
            );
        }
    }
}

#[test]
fn a_stop_finishes_what_was_taken_and_a_restart_does_the_rest() {
    let host = Host::start(DISK);
    let mut disk = packed_disk(&host, 130, 0);
    for _ in 0..20 {
        (0..40).for_each(|_| disk.submit(VIRTIO_BLK_T_IN, 0, &[], &[disk.data.split_at(65536).0]));
        let base = vhost::VhostBackend::get_vring_base(&disk.connection.frontend, 0).unwrap();
        let finished = std::iter::from_fn(|| disk.queue.ring.pop().unwrap()).count();
        assert_eq!([base as u16, (base >> 16) as u16], [disk.queue.ring.base(); 2]);
        disk.connection.start(&disk.queue, base as u16).unwrap();
        (finished..40).for_each(|_| assert_eq!(disk.finish().1, 65537));
    }
}

#[test]
fn a_chain_with_no_end_or_a_base_outside_the_ring_stops_only_its_queue() {
    let host = Host::start(DISK);
    let mut disk = packed_disk(&host, 8, 0);
    let broken = disk.connection.add_queue(1, 8, 0).unwrap();
    let available_with_next = [disk.data.address, 16 | 0x81 << 48].map(u64::to_le_bytes);
    let base = disk.connection.stop(&broken).unwrap();
    disk.memory
        .write(broken.ring.parts().descriptors, &available_with_next.as_flattened().repeat(8))
        .unwrap();
    disk.connection.start(&broken, base).unwrap();
    assert!(broken.wait_for_error(PATIENCE).unwrap());
    host.wait_for_log("a chain loops or has more than 8 descriptors");

    disk.connection.stop(&broken).unwrap();
    disk.connection.start(&broken, 0x8008).unwrap();
    host.wait_for_log("ring base 0x8008 lies outside the ring");
    disk.assert_works();
}

#[test]
fn frames_of_every_length_cross_each_kind_of_ring_and_a_restart() {
    let host = Host::start("--net socket=a.sock --net socket=b.sock");
    let (packed, in_order) = (VIRTIO_F_RING_PACKED, VIRTIO_F_IN_ORDER);
    for (ring, size) in [(&[in_order][..], 128), (&[packed], 101), (&[packed, in_order], 101)] {
        let [mut sender, mut receiver] = ["a.sock", "b.sock"]
            .map(|socket| Nic::with_rings(&host, socket, &[PLAIN, ring].concat(), 1, size));
        receiver.post(size, 300);
        for lens in (14..1300).chain([9000]).collect::<Vec<_>>().chunks(33) {
            let frames: Vec<_> = lens.iter().map(|&len| frame(1, 2, len)).collect();
            sender.send_all(Header::default(), &frames);
            assert!(frames.iter().all(|sent| receiver.receive() == *sent), "{ring:?}: {lens:?}");
            // Buffers that the daemon has looked at, and not used, are still there afterwards.
            let Nic { connection, pairs, .. } = &mut receiver;
            let base = connection.stop(&pairs[0].rx).unwrap();
            assert_eq!(base, pairs[0].rx.ring.base());
            connection.start(&pairs[0].rx, base).unwrap();
        }
    }
}

#[test]
fn linux_uses_packed_rings_on_both_devices_before_and_after_a_reboot() {
    let pollers = crate::support::two_pollers();
    let (network, host) =
        with_uplink(&format!("{pollers} --blk socket=large.sock,path=large.img {PORT}"));
    let config =
        GuestConfig { disks: &["large.sock"], machine: "-global virtio-device.packed=on", ..NET };
    let mut guest = Guest::boot(host.directory.path(), config);
    for device in ["block/vda", "class/net/eth0"] {
        assert_eq!(guest.run(&format!("cut -c 35 /sys/{device}/device/features")), "1");
    }
    guest.verify_disk("vda", 32);
    network.download(&mut guest, HOST_V4, 4 * MIB);
    guest.reboot();
    guest.reverify_disk("vda", 32);
    network.forbid_large_frames("tap0");
    network.download(&mut guest, HOST_V6, 4 * MIB);
    network.upload(&mut guest, HOST_V4, 4 * MIB);
    assert_no_faults(&host);
}
