//! Random requests through libblkio.

use std::time::{Duration, Instant};

use gangway_rig::{BlkClient, BlkRequest, random_bytes};

use super::image::{IMAGE_LEN, TestImage};
use crate::bench::{MEASURE, WARM_UP, percentiles};

pub const READS: Load = Load { len: 4096, depth: 32, laps: 1, writes: false };

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Load {
    pub len: usize,
    pub depth: usize,
    /// The client takes turns among this many times `depth` buffers.
    pub laps: usize,
    pub writes: bool,
}

pub struct Outcome {
    /// Thousands of requests a second, for each client.
    pub rates: Vec<f64>,
    /// The time from one poll that found completions to the next, in µs. At depth 1, the latency.
    pub p50: f64,
    pub p99: f64,
}

impl Load {
    pub fn slots(self) -> usize {
        self.depth * self.laps
    }

    /// Each request must succeed, and the last of each slot is compared with the image.
    pub fn run(self, clients: &mut [BlkClient], image: &TestImage) -> Outcome {
        let (mut random, mut done) = (fastrand::Rng::with_seed(1), Vec::new());
        let mut offsets = vec![vec![0; self.slots()]; clients.len()];
        let whole = 0..self.len;
        let mut submit = |client: &mut BlkClient, slot: usize| {
            let offset = (random.usize(..IMAGE_LEN / self.len) * self.len) as u64;
            let parts = std::slice::from_ref(&whole);
            match self.writes {
                true => client.submit(slot, &BlkRequest::Write { offset, parts }),
                false => client.submit(slot, &BlkRequest::Read { offset, parts }),
            }
            offset
        };
        let pattern = random_bytes(fastrand::u64(..), self.len);
        for (client, offsets) in clients.iter_mut().zip(&mut offsets) {
            (0..self.slots()).for_each(|slot| client.buffer(slot).copy_from_slice(&pattern));
            for (slot, offset) in offsets.iter_mut().enumerate().take(self.depth) {
                *offset = submit(client, slot);
            }
        }

        let [_, outcome] = [WARM_UP, MEASURE].map(|period| {
            let (start, mut counts) = (Instant::now(), vec![0.0; clients.len()]);
            let mut times = vec![Duration::ZERO];
            while times[times.len() - 1] < period {
                let mut any = false;
                for (number, client) in clients.iter_mut().enumerate() {
                    client.poll(&mut done);
                    for (slot, errno) in done.drain(..) {
                        assert_eq!(errno, 0, "a request failed");
                        let slot = (slot + self.depth) % self.slots();
                        offsets[number][slot] = submit(client, slot);
                        counts[number] += 1e-3;
                        any = true;
                    }
                }
                times.extend(any.then(|| start.elapsed()));
            }
            let seconds = start.elapsed().as_secs_f64();
            let [p50, p99] = percentiles(times.windows(2).map(|pair| pair[1] - pair[0]).collect());
            Outcome { rates: counts.iter().map(|count| count / seconds).collect(), p50, p99 }
        });

        let mut last = Vec::new();
        for (client, offsets) in clients.iter_mut().zip(offsets) {
            client.wait();
            last.extend(
                (0..self.slots()).map(|slot| (offsets[slot], client.buffer(slot).to_vec())),
            );
        }
        image.assert_holds(last.iter().map(|(offset, block)| (*offset, &block[..])));
        outcome
    }
}
