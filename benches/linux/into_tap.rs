//! TCP from a wired port into its TAP, against the least that any backend must do: one `write` a frame.
//!
//! The frames are not for the host's address, so it drops them as soon as it has them.

use std::io::Write;
use std::time::Instant;

use gangway_rig::tap::{NAME, Tap};

use super::sink;
use super::stream::{self, SEGMENT_LEN, gigabits_a_second};
use crate::Bench;
use crate::bench::scratch;
use crate::relay::Relay;
use crate::report::Table;
use crate::rounds::Contender;

/// `segments` is how many each frame holds.
pub fn into_tap(bench: &Bench, segments: usize) -> Vec<Table> {
    let frames = stream::frames(if segments == 1 { 256 } else { 32 }, segments);
    let rate = |turn: &mut dyn FnMut()| {
        bench.network.ip(&format!("link set {NAME} up"));
        [Relay::ALONE.mean(|period| {
            let (before, start) = (bench.network.received(NAME), Instant::now());
            while start.elapsed() < period {
                turn();
            }
            let (count, time) = (bench.network.received(NAME) - before, start.elapsed());
            gigabits_a_second(count as usize * segments * SEGMENT_LEN, time)
        })]
    };
    let gangway = Contender::new("gangway", || {
        let (directory, _tap) = (scratch(), Tap::new(&bench.network));
        let port = format!("--net socket=a.sock,mac=02:00:00:00:00:01,tap={NAME}");
        let daemon = bench.start_daemon(directory.path(), &port);
        let mut source = sink::connect(&daemon.path("a.sock"));
        let buffers: Vec<_> =
            frames.iter().map(|(header, frame)| source.stage_with(*header, frame)).collect();
        let (mut room, mut buffers) = (buffers.len(), buffers.into_iter().cycle());
        rate(&mut || {
            room += std::iter::from_fn(|| source.tx.ring.pop().expect("it is honest")).count();
            source.offer(buffers.by_ref().take(std::mem::take(&mut room)));
        })
    });
    let bare = Contender::new("a bare write() loop", || {
        let tap = Tap::new(&bench.network);
        let mut file = tap.open().expect("the TAP is free");
        let messages: Vec<_> = frames.iter().map(|(header, frame)| header.before(frame)).collect();
        let mut write_all = || messages.iter().try_for_each(|message| file.write_all(message));
        bench.as_backend(|| rate(&mut || write_all().expect("the TAP is up")))
    });
    bench.compare(&["Gbit/s"], &[gangway, bare])
}
