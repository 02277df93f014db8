//! UDP echo through the guest library, beside DPDK's virtio-user. The daemon is the back end of both.
//!
//! One thread has two ports, and each answers whatever it gets. So a datagram goes back and forth for
//! ever, and with one under way the rate gives the latency.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::Path;
use std::thread::sleep;

use gangway_pmd::{
    Address, Association, Esp, Host, Link, MAX_FRAME_LEN, Port, ReceiveQueue, SendQueue, Stack,
};
use gangway_rig::{Pages, VirtioUser, testpmd};

use crate::Bench;
use crate::bench::scratch;
use crate::dpdk::{
    PACKED, PACKED_IN_ORDER, SETTLE, SPLIT_IN_ORDER, million_a_second, start_client,
};
use crate::huge_pages::HugePages;
use crate::relay::Relay;
use crate::report::Table;
use crate::rounds::Contender;

const HEADERS_LEN: usize = 42;
const BURST: usize = 32;
const HONEST: &str = "the daemon is honest";
const SOCKETS: [&str; 2] = ["a.sock", "b.sock"];

#[derive(Clone, Copy)]
pub enum Subject {
    Library,
    /// testpmd on our driver.
    Driver,
}

type Layer = fn([Port; 2], Traffic, Relay<'_>) -> f64;

#[derive(Clone, Copy)]
struct Traffic {
    frame_len: usize,
    under_way: usize,
}

impl Traffic {
    /// `client` returns the echoes a second.
    fn contender<'a>(
        self,
        bench: &'a Bench,
        name: impl Into<String>,
        client: impl Fn(&Path, Relay<'_>) -> f64 + 'a,
    ) -> Contender<'a> {
        const PORTS: &str =
            "--net socket=a.sock,mac=02:00:00:00:01:00 --net socket=b.sock,mac=02:00:00:00:01:01";
        Contender::relayed(name, move |relay| {
            let directory = scratch();
            let _daemon = bench.start_daemon(directory.path(), PORTS);
            let million_echoes = client(directory.path(), relay) / 1e6;
            [if self.under_way == 1 { 2.0 / million_echoes } else { million_echoes }]
        })
    }
}

/// `under_way` is 1, or a multiple of two bursts.
pub fn udp_echo(bench: &Bench, subject: Subject, frame_len: usize, under_way: usize) -> Vec<Table> {
    let _pages = HugePages::reserve();
    let traffic = Traffic { frame_len, under_way };
    let echo = |mut client: VirtioUser, relay: Relay<'_>| {
        sleep(SETTLE);
        client.echo(under_way);
        1e6 * million_a_second(relay, || client.received())
    };
    let mut contenders = vec![match subject {
        Subject::Driver => traffic.contender(bench, "DPDK, our driver", |directory, relay| {
            let testpmd = testpmd(&bench.network, directory, bench.client_cpu, Pages::Huge);
            let arguments = format!("--txpkts={frame_len} --port-topology=loop");
            echo(VirtioUser::start_on_our_driver(testpmd, directory, &SOCKETS, &arguments), relay)
        }),
        Subject::Library => traffic.contender(bench, "library, bursts", |directory, relay| {
            bursts(directory, traffic, relay)
        }),
    }];
    contenders.extend([SPLIT_IN_ORDER, PACKED, PACKED_IN_ORDER].map(|ring| {
        traffic.contender(bench, format!("DPDK, {ring}"), move |directory, relay| {
            echo(start_client(bench, directory, &SOCKETS, frame_len, ring, "loop"), relay)
        })
    }));
    let layers: [(&str, Layer); 4] = [
        ("library, frames", frames),
        ("library, frames in ESP", |ports, traffic, relay| frames(protect(ports), traffic, relay)),
        ("library, sockets", sockets),
        ("library, sockets in ESP", |ports, traffic, relay| {
            sockets(protect(ports), traffic, relay)
        }),
    ];
    if matches!(subject, Subject::Library) {
        contenders.extend(layers.map(|(name, layer)| {
            traffic.contender(bench, name, move |directory, relay| {
                layer(open(directory), traffic, relay)
            })
        }));
    }
    bench.compare(&[if under_way == 1 { "µs a round trip" } else { "Mpps" }], &contenders)
}

fn open(directory: &Path) -> [Port; 2] {
    SOCKETS.map(|socket| {
        Port::open(&Address::Socket(directory.join(socket)), 1).expect(HONEST).remove(0)
    })
}

fn host(side: usize) -> Host {
    let address = Ipv4Addr::new(192, 0, 2, 1 + side as u8);
    Host { mac: [2, 0, 0, 0, 1, side as u8], address, prefix_len: 24, gateway: None }
}

fn protect(ports: [Port; 2]) -> [Esp<Port>; 2] {
    let key =
        |side: usize| Association::new(256 + side as u32, &[side as u8; 20]).expect("it is a key");
    let mut ends = ports.map(Esp::new);
    for (side, end) in ends.iter_mut().enumerate() {
        end.set_peer(host(1 - side).address, key(side), key(1 - side)).expect("the SPIs differ");
    }
    ends
}

fn datagram(side: usize, frame_len: usize) -> Vec<u8> {
    let (from, to, mut frame) = (host(side), host(1 - side), Vec::new());
    let headers = etherparse::PacketBuilder::ethernet2(from.mac, to.mac).ipv4(
        from.address.octets(),
        to.address.octets(),
        64,
    );
    headers.udp(7, 7).write(&mut frame, &vec![0; frame_len - HEADERS_LEN]).expect("it fits");
    frame
}

/// What testpmd's `5tswap` does.
#[inline]
fn turn_round(frame: &mut [u8]) {
    for (start, width) in [(0, 6), (26, 4), (34, 2)] {
        let (first, second) = frame[start..].split_at_mut(width);
        first.swap_with_slice(&mut second[..width]);
    }
}

fn bursts(directory: &Path, Traffic { frame_len, under_way }: Traffic, relay: Relay<'_>) -> f64 {
    let mut pairs = SOCKETS.map(|socket| {
        let address = Address::Socket(directory.join(socket));
        Port::open_queues(&address, 1, MAX_FRAME_LEN).expect(HONEST).remove(0)
    });
    for side in (0..under_way).map(|number| number % 2) {
        assert_eq!(pairs[side].1.send([[&datagram(side, frame_len)[..]]]).expect(HONEST), 1);
    }
    let mut frames = [([0; MAX_FRAME_LEN], 0); BURST];
    relay.rate(|| {
        let echo = |(rx, tx): &mut (ReceiveQueue, SendQueue)| {
            let mut count = 0;
            for ((frame, len), mut arrival) in frames.iter_mut().zip(rx.receive().expect(HONEST)) {
                (*len, count) = (arrival.read(frame), count + 1);
                turn_round(frame);
            }
            tx.send(frames[..count].iter().map(|(frame, len)| [&frame[..*len]])).expect(HONEST)
        };
        pairs.iter_mut().map(echo).sum()
    })
}

fn frames(
    mut links: [impl Link; 2],
    Traffic { frame_len, under_way }: Traffic,
    relay: Relay<'_>,
) -> f64 {
    for side in (0..under_way).map(|number| number % 2) {
        assert!(links[side].send(&datagram(side, frame_len)).expect(HONEST));
    }
    let mut frame = [0; MAX_FRAME_LEN];
    relay.rate(|| {
        let mut count = 0;
        for link in &mut links {
            for _ in 0..BURST {
                let Some(len) = link.receive(&mut frame).expect(HONEST) else { break };
                turn_round(&mut frame);
                count += usize::from(link.send(&frame[..len]).expect(HONEST));
            }
            link.flush().expect(HONEST);
        }
        count
    })
}

fn sockets(
    links: [impl Link; 2],
    Traffic { frame_len, under_way }: Traffic,
    relay: Relay<'_>,
) -> f64 {
    let mut sides = 0..;
    let mut ends = links.map(|link| {
        let mut stack = Stack::new(link, host(sides.next().unwrap_or(0))).expect("that is a host");
        (stack.bind(7).expect("that is a port"), stack)
    });
    let mut datagram = vec![0; frame_len - HEADERS_LEN];
    for side in (0..under_way).map(|number| number % 2) {
        let (socket, stack) = &mut ends[side];
        stack
            .send_to(socket, &datagram, SocketAddrV4::new(host(1 - side).address, 7))
            .expect("there is room");
    }
    relay.rate(|| {
        let mut count = 0;
        for (socket, stack) in &mut ends {
            stack.poll().expect(HONEST);
            while let Ok((bytes, peer)) = stack.receive_from(socket) {
                datagram.copy_from_slice(bytes);
                count += usize::from(stack.send_to(socket, &datagram, peer).is_ok());
            }
        }
        count
    })
}
