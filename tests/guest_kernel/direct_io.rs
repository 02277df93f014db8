//! The poll-mode library and its examples, over PCI.

use std::net::UdpSocket;

use gangway_probe::payload;
use gangway_rig::{Guest, GuestConfig, Image, Sharing, wait_until};

use super::lab::*;
use crate::support::ALWAYS_POLL;
use crate::support::meanwhile;

const NOIOMMU: &str = "echo 1 >/sys/module/vfio/parameters/enable_unsafe_noiommu_mode";
const DISK: &str = "0000:00:01.0";
pub const PORT: &str = "0000:00:02.0";
const VOLUME_LEN: usize = 8 * MIB;

pub fn bind(lab: &mut Lab, device: &str, driver: &str) {
    lab.run(&format!(
        "{NOIOMMU}; cd /sys/bus/pci; echo {driver} >devices/{device}/driver_override; \
         echo {device} >devices/{device}/driver/unbind; echo {device} >drivers_probe"
    ));
}

fn exits(lab: &Lab, device: &str) -> [u64; 2] {
    ["kicks", "interrupts"].map(|counter| lab.host.counter(device, counter))
}

/// Returns the process's ID.
fn start_echo(lab: &mut Lab, flags: &str) -> String {
    lab.run(&format!(
        "cd /tmp; printf %020d 1 >out; printf %036d 2 >in; rm -f said; \
         /sbin/echo {PORT} 192.0.2.2 192.0.2.3 out in {flags} >said 2>&1 & \
         until test -s said; do sleep 0.1; done; grep -q listening said || cat said; echo $!"
    ))
}

#[test]
#[ignore = "make test-guest"]
fn the_echo_server_speaks_esp_with_linux_and_needs_no_exit() {
    let mut lab = Lab::with_flags(WITH_POOL, ALWAYS_POLL);
    let config = GuestConfig { number: 3, disks: &[], net: Some("peer.sock"), ..WITHOUT_POOL };
    let mut peer =
        Guest::boot(lab.host.directory.path(), GuestConfig { sharing: Sharing::Bounced, ..config });
    bind(&mut lab, PORT, "vfio-shpool");
    for flags in ["", "--crypto-thread"] {
        let process = start_echo(&mut lab, flags);
        peer.run("/sbin/ip xfrm state flush; /sbin/ip xfrm policy flush");
        for (from, to, spi, key, direction) in [
            (2, 3, 0x100, "30".repeat(19) + "31", "in"),
            (3, 2, 0x200, "30".repeat(35) + "32", "out"),
        ] {
            let ends = format!("src 192.0.2.{from} dst 192.0.2.{to}");
            peer.run(&format!(
                "/sbin/ip xfrm state add {ends} proto esp spi {spi} replay-window 32 aead 'rfc4106(gcm(aes))' 0x{key} 128; \
                 /sbin/ip xfrm policy add {ends} dir {direction} tmpl proto esp"
            ));
        }
        // The server drops its first answer if it has to ask for the address.
        peer.run("until ping -c 1 -W 2 192.0.2.2; do :; done");
        let (before, sent) = (exits(&lab, "net"), lab.host.counter("net", "tx_bytes"));
        let leak = lab.find_leak(|_| {
            peer.run(&format!("probe echo 192.0.2.2:7 {} --udp; probe echo 192.0.2.2:7 {MIB}; probe echo 192.0.2.2:7 9", MIB / 2));
        });
        assert_eq!((leak, exits(&lab, "net")), (None, before), "{flags}");
        assert!(lab.host.counter("net", "tx_bytes") - sent > 3 * MIB as u64 / 2);
        lab.run(&format!(
            "kill -9 {process}; while [ $(cat {POOL}/vfio/used_bytes) != 0 ]; do sleep 0.1; done"
        ));
    }
}

#[test]
#[ignore = "make test-guest"]
fn the_library_and_dm_crypt_read_what_the_other_wrote() {
    let mut lab = Lab::with_flags(WITH_POOL, ALWAYS_POLL);
    let start = 64 * MIB - VOLUME_LEN;
    lab.run(&format!("probe payload {VOLUME_LEN} >/tmp/plain"));
    for (key_len, sector_len) in [(64, 4096), (32, 512)] {
        let open = "echo word | cryptsetup open /dev/vda secret";
        lab.run(&format!(
            "head -c {key_len} /dev/urandom >/tmp/key; echo word | cryptsetup luksFormat --type luks2 --pbkdf pbkdf2 \
             --pbkdf-force-iterations 1000 --luks2-keyslots-size 1M --offset {} --volume-key-file /tmp/key --key-size {} --sector-size {sector_len} /dev/vda",
            start / 512,
            8 * key_len
        ));
        bind(&mut lab, DISK, "vfio-shpool");
        let fill = format!("probe fill-disk {DISK} /tmp/key {sector_len} {start}");
        assert_eq!(lab.find_leak(|lab| drop(lab.run(&fill))), None);

        bind(&mut lab, DISK, "virtio-pci");
        lab.run(&format!(
            "{open}; cmp /dev/mapper/secret /tmp/plain; \
             dd if=/tmp/plain of=/dev/mapper/secret bs=1M skip=1 count=2 conv=fsync; cryptsetup close secret; \
             dd if=/tmp/plain of=/tmp/changed bs=1M; dd if=/tmp/plain of=/tmp/changed bs=1M skip=1 count=2 conv=notrunc"
        ));

        bind(&mut lab, DISK, "vfio-shpool");
        let (before, reads) = (exits(&lab, "disk"), lab.host.counter("disk", "reads"));
        let read = format!(
            "read_disk {DISK} /tmp/key --sector-size {sector_len} --offset {start} | cmp - /tmp/changed"
        );
        assert_eq!(lab.find_leak(|lab| drop(lab.run(&read))), None);
        assert_eq!(lab.host.counter("disk", "reads") - reads, VOLUME_LEN as u64 >> 15);
        let after = exits(&lab, "disk");
        // QEMU kicks each queue as it starts it.
        assert!(after[0] - before[0] <= 1 && after[1] == before[1], "{before:?} became {after:?}");
        bind(&mut lab, DISK, "virtio-pci");
    }
}

#[test]
#[ignore = "make test-guest"]
fn a_killed_process_leaves_a_device_that_is_reset_and_memory_that_is_zero() {
    // So that nothing else has been in the pool.
    let mut lab = Lab::start(GuestConfig { parameters: "shpool=32M", ..WITH_POOL });
    bind(&mut lab, PORT, "vfio-shpool");
    lab.network.ip("neighbour add 192.0.2.2 lladdr 52:54:00:00:00:02 dev tap0");
    let (socket, datagram) = (UdpSocket::bind("192.0.2.1:0").unwrap(), payload(1000));
    let flood = || {
        socket.send_to(&datagram, "192.0.2.2:7").unwrap();
        std::thread::sleep(std::time::Duration::from_micros(200));
    };
    meanwhile(flood, || {
        let process = start_echo(&mut lab, "");
        wait_until("frames reach the pool", || {
            lab.memory.find(gangway_probe::MARKER).is_some_and(|offset| lab.pool.contains(&offset))
        });
        assert!(lab.run(&format!("! probe watch-pairs {PORT} 2>&1")).contains("must be unused"));
        lab.run(&format!("kill -9 {process}"));
        wait_until("the memory is back", || lab.counter("vfio/used_bytes") == 0);
        let drops = lab.host.counter("net", "rx_dropped_offline");
        wait_until("more frames have come", || {
            lab.host.counter("net", "rx_dropped_offline") > drops + 300
        });
        assert!(lab.memory.is_zero(lab.pool.clone()));
    });

    lab.run(&format!("echo 256K >{POOL}/vfio/max_bytes"));
    assert!(start_echo(&mut lab, "").contains("the shared pool must have room"));
    assert!(
        lab.run(&format!("! probe watch-pairs {DISK} 2>&1"))
            .contains("must be bound to vfio-shpool")
    );
    bind(&mut lab, PORT, "virtio-pci");
    lab.run(&Guest::network_setup(2));
    lab.network.download(&mut lab.guest, gangway_rig::HOST_V4, MIB);
}

#[test]
#[ignore = "make test-guest"]
fn both_pairs_of_a_packed_port_get_frames_with_the_driver_as_a_module() {
    let config = GuestConfig { image: Image::Modular, net_properties: ",packed=on", ..WITH_POOL };
    let mut lab = Lab::start(config);
    lab.run("modprobe vfio-shpool");
    bind(&mut lab, PORT, "vfio-shpool");
    lab.network.ip("neighbour add 192.0.2.2 lladdr 52:54:00:00:00:02 dev tap0");
    let socket = UdpSocket::bind("192.0.2.1:0").unwrap();
    let spray = || {
        socket.send_to(&[0], ("192.0.2.2", fastrand::u16(1..))).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(5));
    };
    let said = meanwhile(spray, || lab.run(&format!("probe watch-pairs {PORT}")));
    assert_eq!(said, "Some([52, 54, 00, 00, 00, 02])");
}
