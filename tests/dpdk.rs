//! The net device under DPDK's virtio-user driver.

use gangway_rig::{Network, Pages, VirtioUser, testpmd, usable_cpus, wait_until};

use crate::support::*;

fn virtio_user(network: &Network, host: &Host, options: &str, arguments: &str) -> VirtioUser {
    let testpmd = testpmd(network, host.directory.path(), usable_cpus()[0], Pages::Ordinary);
    VirtioUser::start(
        testpmd,
        host.directory.path(),
        ["dpdk0.sock", "dpdk1.sock"],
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
    for (options, arguments) in
        [("mrg_rxbuf=1", ""), ("mrg_rxbuf=0", ""), ("queues=2", "--rxq=2 --txq=2")]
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
    let host = Host::start("--net socket=dpdk0.sock --net socket=dpdk1.sock");
    let mut dpdk = virtio_user(&network, &host, "queue_size=256", "");
    dpdk.circulate();
    wait_until("a million frames have gone round", || dpdk.received().0 > 1_000_000);
    for port in ["dpdk0", "dpdk1"].map(|name| host.device(name)) {
        let faults = port
            .as_object()
            .unwrap()
            .iter()
            .filter(|(key, _)| key.contains("dropped") || key.contains("errors"));
        assert_eq!(
            faults.map(|(_, count)| count.as_u64().unwrap()).collect::<Vec<_>>(),
            [0; 6],
            "{port}"
        );
        assert!(port["rx_frames"].as_u64() > Some(400_000), "{port}");
    }
}
