//! Random reads of 4 KiB through our own poll-mode driver.

use std::path::Path;

use gangway_pmd::{Address, Disk, Request};

use crate::image::IMAGE_LEN;

const LEN: usize = 4096;
const WORKS: &str = "the disk works";

pub struct Reader(Disk);

impl Reader {
    pub fn connect(socket: &Path) -> Self {
        Self(Disk::open(&Address::Socket(socket.into()), 1).expect(WORKS).remove(0))
    }

    /// Has `depth` reads under way, and returns how many have finished.
    pub fn turn(&mut self, depth: usize) -> usize {
        while self.0.in_flight() < depth {
            let offset = (fastrand::usize(..IMAGE_LEN / LEN) * LEN) as u64;
            assert!(self.0.start(Request::Read { offset, len: LEN }, 0).expect(WORKS));
        }
        // Half at most, so that the backend has the rest to work on meanwhile.
        let finish = || self.0.finish().expect(WORKS).map(|read| read.outcome.expect(WORKS).len());
        std::iter::from_fn(finish).take(depth / 2 + 1).count()
    }
}
