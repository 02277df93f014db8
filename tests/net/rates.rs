//! Rate limits. A slow machine can only make traffic slower, so each check bounds it from above.

use std::time::Instant;

use super::offloads::{FLOWS, link};
use super::switch::three_ports;
use crate::support::*;

/// What a port that has been quiet may use at once, in seconds of its rate.
const BURST: f64 = 0.1;

#[test]
fn a_limited_sender_is_slowed_down_and_loses_nothing() {
    for limit in [",tx-pps=1K", ",tx-rate=8Mbit"] {
        let (host, mut nics) = three_ports([limit, "", ",switch=other"]);
        let start = Instant::now();
        for _ in 0..10 {
            let frames: Vec<_> = (0..60).map(|_| frame(1, 2, 1000)).collect();
            nics[0].send_all(Header::default(), &frames);
            assert!(frames.iter().all(|sent| nics[1].receive() == *sent));
        }
        assert!(start.elapsed().as_secs_f64() >= 0.599 - BURST, "{limit}: {:?}", start.elapsed());
        assert_eq!(host.drops("a"), 0);
    }
}

#[test]
fn a_sender_that_waits_for_its_limit_costs_no_cpu_and_holds_up_nobody() {
    let (host, mut nics) = three_ports([",tx-rate=8bit", "", ""]);
    let (first, neighbourly) = (frame(1, 2, 1000), frame(3, 2, 60));
    let buffer = nics[0].stage(&first);
    nics[0].offer([buffer; 100]);
    assert_eq!(nics[1].receive(), first);
    assert_idle(&host);
    nics[2].send(&neighbourly);
    assert_eq!(nics[1].receive(), neighbourly);

    // Nor does restarting the queue clear its debt.
    let Nic { connection, pairs, .. } = &mut nics[0];
    assert_eq!(connection.stop(&pairs[0].tx).unwrap(), 1);
    connection.start(&pairs[0].tx, 1).unwrap();
    assert_idle(&host);
    assert_eq!(host.counter("a", "tx_frames"), 1);
}

#[test]
fn a_limited_receiver_drops_the_excess_and_a_large_frame_counts_as_its_segments() {
    for limit in [",rx-pps=100", ",rx-rate=800kbit"] {
        let (host, mut sender, mut receiver) = link(limit, OFFLOADS);
        let (start, flow) = (Instant::now(), FLOWS[0]);
        sender.send_all(Header::large(flow), &vec![flow.partial_frame(0, 5); 80]);
        let allowed = 1.0 + (start.elapsed().as_secs_f64() + BURST) * 20.0;
        let passed = std::iter::from_fn(|| receiver.try_receive()).count() as u64;
        assert!((2..=allowed as u64).contains(&passed), "{limit}: {passed} frames");
        host.wait_for_counter("b", "rx_dropped_rate", 80 - passed);
        gangway_rig::wait_until("frames pass again", || {
            sender.send(&frame(1, 2, 60));
            receiver.try_receive().is_some()
        });
    }
}
