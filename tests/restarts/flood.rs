//! A flood of numbered frames, and a receiver that checks each of them.

use std::sync::LazyLock;

use gangway_pmd::raw::{Buffer, Completion};
use gangway_rig::PATIENCE;

use crate::support::*;

const RING_SIZE: usize = 256;
/// Each frame takes two buffers on both sides.
pub const FRAMES_IN_RING: usize = RING_SIZE / 2;
const FRAME_LEN: usize = 3000;
const BUFFER_LEN: u32 = 2048;
const HEADER_LEN: usize = 12;
/// A frame's number follows its Ethernet header.
const NUMBER_START: usize = 14;
const NUMBER_END: usize = NUMBER_START + size_of::<usize>();
/// More than a ring holds, and a prime, so that a buffer's stale bytes are the wrong ones.
const PATTERN_COUNT: usize = 251;

/// Frames take these in turn. Making each anew would be too slow for a flood.
static PATTERNS: LazyLock<Vec<Vec<u8>>> =
    LazyLock::new(|| (0..PATTERN_COUNT).map(|_| frame(1, 2, FRAME_LEN)).collect());

pub struct Sender {
    pub nic: Nic,
    /// The number of the next frame.
    pub next: usize,
    /// One for each pattern.
    buffers: Vec<Buffer>,
    /// The frames that the daemon has not given back.
    lent: usize,
}

impl Sender {
    pub fn new(nic: Nic) -> Self {
        let buffers = PATTERNS.iter().map(|pattern| nic.stage(pattern)).collect();
        Self { nic, next: 0, buffers, lent: 0 }
    }

    /// Offers as many of the frames before number `end` as the ring takes. Never waits.
    pub fn send_up_to(&mut self, end: usize) {
        while self.nic.tx.ring.pop().unwrap().is_some() {
            self.lent -= 1;
        }
        while self.next < end && self.lent < FRAMES_IN_RING {
            let buffer = self.buffers[self.next % PATTERN_COUNT];
            let address = buffer.address + (HEADER_LEN + NUMBER_START) as u64;
            self.nic.memory.write(address, &self.next.to_be_bytes()).unwrap();
            let (front, back) = buffer.split_at(100);
            self.nic.tx.ring.add(&[front, back], &[]).unwrap();
            self.next += 1;
            self.lent += 1;
        }
        self.nic.tx.notify().unwrap();
    }

    pub fn wait_until_taken(&mut self) {
        while self.lent > 0 {
            self.nic.tx.wait(PATIENCE).unwrap().expect("a frame was not taken");
            self.lent -= 1;
        }
    }
}

/// What one kill has done to the flood.
#[derive(Debug, Default)]
pub struct Damage {
    pub repeated: usize,
    pub lost: usize,
    pub empty_buffers: usize,
}

/// Works its ring itself, since `Nic::receive` takes no empty buffers.
pub struct Receiver {
    pub nic: Nic,
    /// The number of the frame that is due.
    pub next: usize,
    /// By head.
    posted: Vec<Buffer>,
}

impl Receiver {
    /// `nic` must have no buffers yet.
    pub fn new(nic: Nic) -> Self {
        let posted = vec![Buffer { address: 0, len: 0 }; RING_SIZE];
        let mut receiver = Self { nic, next: 0, posted };
        for _ in 0..RING_SIZE {
            receiver.post(receiver.nic.memory.allocate(BUFFER_LEN).unwrap());
        }
        receiver.nic.rx.notify().unwrap();
        receiver
    }

    /// Takes the frames that have come, which must be the next ones. Never waits.
    pub fn collect(&mut self) {
        while let Some(first) = self.nic.rx.ring.pop().unwrap() {
            assert_eq!(self.take_frame(first), self.next, "a frame is out of turn");
            self.next += 1;
        }
        self.nic.rx.notify().unwrap();
    }

    /// Waits for the frames before number `end`. Their numbers may jump once.
    pub fn collect_after_kill(&mut self, end: usize) -> Damage {
        let mut damage = Damage::default();
        while self.next < end {
            let first = self.nic.rx.wait(PATIENCE).unwrap().expect("no frame came");
            if first.written == 0 {
                self.post(self.posted[usize::from(first.head)]);
                damage.empty_buffers += 1;
            } else {
                let number = self.take_frame(first);
                if number != self.next {
                    assert!(damage.repeated + damage.lost == 0, "a second jump after {damage:?}");
                    damage.repeated = self.next.saturating_sub(number);
                    damage.lost = number.saturating_sub(self.next);
                }
                self.next = number + 1;
            }
            self.nic.rx.notify().unwrap();
        }
        assert_eq!(self.next, end, "a frame came that was never sent");
        damage
    }

    /// Checks the bytes of the frame that begins in `first`, and returns its number.
    fn take_frame(&mut self, first: Completion) -> usize {
        let second = self.nic.rx.ring.pop().unwrap().expect("a frame's buffers come together");
        let buffers = [first, second].map(|part| self.posted[usize::from(part.head)]);
        let mut bytes = read(&self.nic.memory, buffers[0].address, first.written);
        bytes.extend(read(&self.nic.memory, buffers[1].address, second.written));
        for buffer in buffers {
            self.post(buffer);
        }

        let (header, frame) = bytes.split_at(HEADER_LEN);
        assert_eq!(header, [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2, 0], "no offloads, and two buffers");
        let number = usize::from_be_bytes(frame[NUMBER_START..NUMBER_END].try_into().unwrap());
        let pattern = &PATTERNS[number % PATTERN_COUNT];
        assert_eq!(frame[..NUMBER_START], pattern[..NUMBER_START], "frame {number}");
        assert!(frame[NUMBER_END..] == pattern[NUMBER_END..], "frame {number} is corrupt");
        number
    }

    fn post(&mut self, buffer: Buffer) {
        let head = self.nic.rx.ring.add(&[], &[buffer]).unwrap();
        self.posted[usize::from(head)] = buffer;
    }
}
