//! TCP from a TAP into a port, against the least that any backend must do: one `read` a frame.
//!
//! A sender is slower than either reader. So a burst is queued while the reader stands still, and
//! only the reading is timed.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::time::Instant;

use gangway_rig::tap::{NAME, QUEUE_LEN, Tap};
use gangway_rig::{Daemon, wait_until};
use rustix::process::Signal;

use super::sink::{BUFFER_LEN, RING_SIZE, Sink};
use super::stream::{self, OVERHEAD, SEGMENT_LEN, gigabits_a_second};
use crate::Bench;
use crate::bench::scratch;
use crate::report::Table;
use crate::rounds::Contender;

/// Those that are timed, after one that warms up.
const BURSTS: usize = 7;
const MOST_BURSTS: usize = 5 * BURSTS;
/// The bare loop writes to as much memory as the daemon does.
const RING_LEN: usize = RING_SIZE as usize * BUFFER_LEN as usize;
const MAX_READ_LEN: usize = OVERHEAD + (64 << 10);
const CACHE_LINE: usize = 64;

/// What a reader got of a burst.
struct Reading {
    payload: usize,
    gigabits_a_second: f64,
}

/// `segments` is how many each frame holds. `join` goes between the port's keys and `tap=`.
pub fn from_tap(bench: &Bench, segments: usize, join: &str) -> Vec<Table> {
    // Either burst takes about 10 ms to read, and is far larger than the caches.
    let (distinct, times) = if segments == 1 { (1024, QUEUE_LEN / 1024) } else { (32, 125) };
    let frames = stream::frames(distinct, segments);
    let payload = distinct * times * segments * SEGMENT_LEN;

    let gangway = Contender::new("gangway", || {
        let (directory, tap) = (scratch(), Tap::new(&bench.network));
        let devices = format!("--net socket=b.sock,mac=02:00:00:00:00:02{join}tap={NAME}");
        let daemon = bench.start_daemon(directory.path(), &devices);
        let mut sink = Sink::connect(&daemon.path("b.sock"));
        let mut sender = tap.sender(&frames).expect("the TAP takes a packet socket");
        [median_rate(payload, || {
            stop(&daemon);
            sender.send(times);
            daemon.process.signal(Signal::CONT);
            receive(&mut sink, payload)
        })]
    });
    let bare = Contender::new("a bare read() loop", || {
        let tap = Tap::new(&bench.network);
        let file = tap.open().expect("the TAP is free");
        let mut ring = vec![1; CACHE_LINE + RING_LEN + MAX_READ_LEN];
        let aligned = ring.as_ptr().align_offset(CACHE_LINE);
        let mut sender = tap.sender(&frames).expect("the TAP takes a packet socket");
        [median_rate(payload, || {
            sender.send(times);
            bench.as_backend(|| read_all(&file, &mut ring[aligned..]))
        })]
    });
    bench.compare(&["Gbit/s"], &[gangway, bare])
}

/// Nothing holds a TAP back, so a burst overflows the port's ring if the client loses its CPU for a
/// millisecond. Such a burst measures nothing, and is repeated.
fn median_rate(payload: usize, mut burst: impl FnMut() -> Reading) -> f64 {
    burst();
    let readings = (0..MOST_BURSTS).map(|_| burst());
    let whole = readings.filter(|reading| reading.payload == payload).take(BURSTS);
    let mut rates: Vec<_> = whole.map(|reading| reading.gigabits_a_second).collect();
    assert_eq!(rates.len(), BURSTS, "too few of {MOST_BURSTS} bursts arrived whole");
    rates.sort_by(f64::total_cmp);
    rates[BURSTS / 2]
}

fn stop(daemon: &Daemon) {
    daemon.process.signal(Signal::STOP);
    wait_until("the daemon stands still", || {
        daemon.threads().all(|thread| {
            fs::read_to_string(thread.join("stat")).is_ok_and(|stat| stat.contains(") T "))
        })
    });
}

/// The time starts with the first arrival, since waking up is no part of the work.
fn receive(sink: &mut Sink, payload: usize) -> Reading {
    let before = sink.payload;
    sink.wait_for(before + 1);
    let (start, untimed) = (sink.last_arrival, sink.payload);
    sink.wait_for(before + payload);
    Reading {
        payload: sink.payload - before,
        gigabits_a_second: gigabits_a_second(sink.payload - untimed, sink.last_arrival - start),
    }
}

fn read_all(mut tap: &File, ring: &mut [u8]) -> Reading {
    let (start, mut at, mut payload) = (Instant::now(), 0, 0);
    loop {
        match tap.read(&mut ring[at..at + MAX_READ_LEN]) {
            Ok(len) => {
                payload += len - OVERHEAD;
                at = (at + len).next_multiple_of(CACHE_LINE) % RING_LEN;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            Err(error) => panic!("cannot read the TAP: {error}"),
        }
    }
    Reading { payload, gigabits_a_second: gigabits_a_second(payload, start.elapsed()) }
}
