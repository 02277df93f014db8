//! Random requests through libblkio, and the images that they go to.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gangway_rig::{BlkClient, BlkRequest, random_bytes};
use tempfile::TempDir;

const IMAGE_LEN: usize = 256 << 20;
/// Short, because there are many cases.
const WARM_UP: Duration = Duration::from_millis(200);
const MEASURE: Duration = Duration::from_secs(1);

pub const READS: Load = Load { len: 4096, depth: 32, laps: 1, writes: false };

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Store {
    Null,
    Tmpfs,
    Cached,
    Direct,
}

pub struct TestImage {
    store: Store,
    directory: TempDir,
}

impl TestImage {
    pub fn new(store: Store) -> Self {
        let parent = if store == Store::Tmpfs { "/dev/shm" } else { "/var/tmp" };
        let image = Self { store, directory: tempfile::tempdir_in(parent).expect("no room") };
        let bytes = random_bytes(1, IMAGE_LEN);
        File::create(image.path())
            .and_then(|mut file| file.write_all(&bytes).and_then(|()| file.sync_all()))
            .expect("no room for an image");
        if store == Store::Direct {
            image.leave_cache();
        }
        image
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn path(&self) -> PathBuf {
        self.directory().join("disk.img")
    }

    pub fn takes_direct_io(&self) -> bool {
        File::options().read(true).custom_flags(libc::O_DIRECT).open(self.path()).is_ok()
    }

    fn file(&self) -> File {
        File::open(self.path()).expect("the image is there")
    }

    /// Direct writes would have to evict what is cached.
    fn leave_cache(&self) {
        let advice = rustix::fs::Advice::DontNeed;
        rustix::fs::fadvise(self.file(), 0, None, advice).expect("it is a file");
    }

    fn assert_holds<'a>(&self, blocks: impl Iterator<Item = (u64, &'a [u8])>) {
        let file = self.file();
        for (offset, block) in blocks.filter(|_| self.store != Store::Null) {
            let mut stored = vec![0; block.len()];
            file.read_exact_at(&mut stored, offset).expect("it is in the image");
            assert!(stored == block, "a request moved the wrong data");
        }
        // The next contender is not to pay for this one's writes.
        file.sync_all().expect("the store works");
        if self.store == Store::Direct {
            self.leave_cache();
        }
    }
}

#[derive(Clone, Copy)]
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
            let mut gaps: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
            gaps.sort();
            let [p50, p99] = [50, 99].map(|rank| gaps[gaps.len() * rank / 100].as_secs_f64() * 1e6);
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
