//! The net device under DPDK's virtio-user driver.

use gangway_rig::{Network, Pages, VirtioUser, testpmd, usable_cpus, wait_until};

use crate::support::*;

const RINGS: [&str; 4] = [
    "packed_vq=0,in_order=0",
    "packed_vq=0,in_order=1",
    "packed_vq=1,in_order=0",
    "packed_vq=1,in_order=1",
];

fn virtio_user(network: &Network, host: &Host, options: &str, arguments: &str) -> VirtioUser {
    let testpmd = testpmd(network, host.directory.path(), usable_cpus()[0], Pages::Ordinary);
    VirtioUser::start(
        testpmd,
        host.directory.path(),
        &["dpdk0.sock", "dpdk1.sock"],
        options,
        arguments,
    )
}

#[test]
fn frames_cross_dpdk_byte_for_byte() {
    let network = Network::enter();
    let host = Host::start(
        "--net socket=a.sock,switch=left --net socket=dpdk0.sock,switch=left \
         --net socket=dpdk1.sock,switch=right --net socket=b.sock,switch=right",
    );
    let mut ends = ["a.sock", "b.sock"].map(|socket| Nic::connect(&host, socket, PLAIN));
    for (options, arguments) in RINGS
        .map(|ring| (ring, ""))
        .into_iter()
        .chain([("mrg_rxbuf=0", ""), ("queues=2", "--rxq=2 --txq=2")])
    {
        let mut dpdk = virtio_user(&network, &host, options, arguments);
        dpdk.bridge();
        for (from, to) in [(0, 1), (1, 0)] {
            for lens in (60..=1514).collect::<Vec<_>>().chunks(80) {
                let frames: Vec<_> =
                    lens.iter().map(|&len| frame(from as u8 + 11, to as u8 + 11, len)).collect();
                ends[from].send_all(Header::default(), &frames);
                assert!(frames.iter().all(|sent| ends[to].receive() == *sent), "{options}");
            }
        }
        // Many flows, so that every queue gets some.
        let mut sent: Vec<_> = (0..50).map(|port| Flow { ipv6: false, port }.frame(0, 1)).collect();
        ends[0].send_all(Header::default(), &sent);
        let mut received: Vec<_> = sent.iter().map(|_| ends[1].receive()).collect();
        sent.sort();
        received.sort();
        assert!(sent == received, "{options}");
    }
}

#[test]
fn a_million_frames_circulate_without_loss() {
    let network = Network::enter();
    for ring in RINGS {
        let host = Host::start("--net socket=dpdk0.sock --net socket=dpdk1.sock");
        let mut dpdk = virtio_user(&network, &host, &format!("queue_size=256,{ring}"), "");
        dpdk.circulate();
        wait_until("a million frames have gone round", || dpdk.received().0 > 1_000_000);
        for port in ["dpdk0", "dpdk1"] {
            assert_eq!((host.drops(port), host.counter(port, "ring_errors")), (0, 0), "{ring}");
            assert!(host.counter(port, "rx_frames") > 400_000, "{ring}");
        }
    }
}
