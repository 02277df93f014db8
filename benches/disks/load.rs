//! Random requests through libblkio.

use std::time::{Duration, Instant};

use gangway_rig::{BlkClient, BlkRequest, random_bytes};

use crate::bench::percentiles;
use crate::image::{IMAGE_LEN, TestImage};
use crate::relay::Relay;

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
    /// Thousands of requests a second.
    pub rate: f64,
    /// The requests of the best served client over those of the worst.
    pub unfairness: f64,
    /// The time from one poll that found completions to the next, in µs. At depth 1, the latency.
    pub p50: f64,
    pub p99: f64,
}

impl Load {
    pub fn slots(self) -> usize {
        self.depth * self.laps
    }

    /// Each request must succeed, and the last ones are compared with the image.
    pub fn run(self, clients: &mut [BlkClient], image: &TestImage, relay: Relay<'_>) -> Outcome {
        let (mut random, mut done) = (fastrand::Rng::new(), Vec::new());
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
        // By client and slot, that of the last request.
        let mut offsets = vec![vec![0; self.slots()]; clients.len()];
        for (client, offsets) in clients.iter_mut().zip(&mut offsets) {
            (0..self.slots()).for_each(|slot| client.buffer(slot).copy_from_slice(&pattern));
            (0..self.depth).for_each(|slot| offsets[slot] = submit(client, slot));
        }

        let mut counts = vec![0.0; clients.len()];
        let turns = relay.take_turns(|period| {
            let (start, before) = (Instant::now(), counts.iter().sum::<f64>());
            let mut times = vec![Duration::ZERO];
            while times[times.len() - 1] < period {
                let mut any = false;
                for (number, client) in clients.iter_mut().enumerate() {
                    client.poll(&mut done);
                    for (slot, errno) in done.drain(..) {
                        assert_eq!(errno, 0, "a request failed");
                        let next = (slot + self.depth) % self.slots();
                        offsets[number][next] = submit(client, next);
                        counts[number] += 1e-3;
                        any = true;
                    }
                }
                times.extend(any.then(|| start.elapsed()));
            }
            ((counts.iter().sum::<f64>() - before) / start.elapsed().as_secs_f64(), times)
        });

        let mut last = Vec::new();
        for (client, offsets) in clients.iter_mut().zip(&mut offsets) {
            done.extend(client.wait());
            // The other contenders may have written over what was measured.
            if self.writes {
                (0..self.depth).for_each(|slot| offsets[slot] = submit(client, slot));
                done.extend(client.wait());
            }
            last.extend((0..self.depth).map(|slot| (offsets[slot], client.buffer(slot).to_vec())));
        }
        assert!(done.iter().all(|(_, errno)| *errno == 0), "a request failed");
        image.assert_holds(last.iter().map(|(offset, block)| (*offset, &block[..])));

        let rate = turns.iter().map(|(rate, _)| rate).sum::<f64>() / turns.len() as f64;
        let gaps = turns.iter().flat_map(|(_, times)| times.windows(2).map(|it| it[1] - it[0]));
        let [p50, p99] = percentiles(gaps.collect());
        counts.sort_by(f64::total_cmp);
        Outcome { rate, unfairness: counts[counts.len() - 1] / counts[0], p50, p99 }
    }
}
