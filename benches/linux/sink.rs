//! A receiver that only keeps its ring full, and counts the payload that arrives.

use std::path::Path;
use std::time::{Duration, Instant};

use gangway_rig::nic::{Nic, OFFLOADS};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;

use super::stream::OVERHEAD;

pub const RING_SIZE: u16 = 1024;
pub const BUFFER_LEN: u32 = 4096;
/// What has not come after such a silence is lost.
const SILENCE: Duration = Duration::from_millis(300);
/// Each look at a ring takes a cache line from the backend.
const BETWEEN_LOOKS: Duration = Duration::from_micros(4);

/// A port with Linux's offloads that takes no interrupts.
pub fn connect(socket: &Path) -> Nic {
    let features = [OFFLOADS, &[VIRTIO_RING_F_INDIRECT_DESC]].concat();
    let mut nic = Nic::open(socket, &features, 1, RING_SIZE);
    nic.rx.ring.suppress_interrupts();
    nic.tx.ring.suppress_interrupts();
    nic.post(RING_SIZE, BUFFER_LEN);
    nic
}

pub struct Sink {
    nic: Nic,
    /// In bytes, so far.
    pub payload: usize,
    last_look: Instant,
    pub last_arrival: Instant,
}

impl Sink {
    pub fn connect(socket: &Path) -> Self {
        let now = Instant::now();
        Self { nic: connect(socket), payload: 0, last_look: now, last_arrival: now }
    }

    /// Waits for the next look at the ring, and takes what is there.
    pub fn poll(&mut self) {
        while self.last_look.elapsed() < BETWEEN_LOOKS {}
        self.last_look = Instant::now();
        let (mut bytes, mut frames) = (0, 0);
        // No frame of the stream fills its last buffer, so the frames can be counted unread.
        self.nic.discard_with(|written| {
            bytes += written as usize;
            frames += usize::from(written < BUFFER_LEN);
        });
        if bytes > 0 {
            self.payload += bytes - frames * OVERHEAD;
            self.last_arrival = Instant::now();
        }
    }

    /// Polls until the payload has reached `total`, or nothing more comes.
    pub fn wait_for(&mut self, total: usize) {
        let start = Instant::now();
        while self.payload < total && self.last_look < start.max(self.last_arrival) + SILENCE {
            self.poll();
        }
    }
}
