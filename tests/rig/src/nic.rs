//! A virtio-net driver on our own front end.

use std::path::Path;
use std::time::Duration;

use gangway_pmd::raw::{Buffer, Connection, Queue, SharedMemory};
use virtio_bindings::virtio_net::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;

use crate::frames::Flow;
use crate::memory::{guest_memory, read};
use crate::{Daemon, PATIENCE};

pub const PLAIN: &[u32] = &[VIRTIO_NET_F_MRG_RXBUF, VIRTIO_RING_F_EVENT_IDX];
pub const OFFLOADS: &[u32] = &[
    VIRTIO_NET_F_MRG_RXBUF,
    VIRTIO_NET_F_CSUM,
    VIRTIO_NET_F_HOST_TSO4,
    VIRTIO_NET_F_HOST_TSO6,
    VIRTIO_NET_F_GUEST_CSUM,
    VIRTIO_NET_F_GUEST_TSO4,
    VIRTIO_NET_F_GUEST_TSO6,
];
const RING_SIZE: u16 = 256;
pub const HEADER_LEN: usize = 12;

/// The virtio-net header, without its count of buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Header {
    pub flags: u8,
    pub gso_type: u8,
    pub header_len: u16,
    pub gso_size: u16,
    pub checksum_start: u16,
    pub checksum_offset: u16,
}

impl Header {
    /// For a segment of `flow` whose checksum is left to the device.
    pub fn partial(flow: Flow) -> Self {
        Self {
            flags: VIRTIO_NET_HDR_F_NEEDS_CSUM as u8,
            checksum_start: flow.transport_offset(),
            checksum_offset: 16,
            ..Self::default()
        }
    }

    /// For a frame that stands for several segments of `flow`.
    pub fn large(flow: Flow) -> Self {
        let (gso_type, header_len) = (if flow.ipv6 { 4 } else { 1 }, flow.transport_offset() + 20);
        Self { gso_type, header_len, gso_size: Flow::SEGMENT_LEN as u16, ..Self::partial(flow) }
    }

    /// The frame behind this header, as a ring carries it.
    pub fn before(self, frame: &[u8]) -> Vec<u8> {
        let words = [self.header_len, self.gso_size, self.checksum_start, self.checksum_offset, 0];
        [&[self.flags, self.gso_type], words.map(u16::to_le_bytes).as_flattened(), frame].concat()
    }
}

pub struct Pair {
    pub rx: Queue,
    pub tx: Queue,
    memory: SharedMemory,
    /// By head.
    posted: Vec<Buffer>,
    outbox: Buffer,
}

pub struct Nic {
    pub connection: Connection,
    pub memory: SharedMemory,
    pub pairs: Vec<Pair>,
}

impl Nic {
    /// One queue pair, with its receive ring full of 2 KiB buffers.
    pub fn connect(daemon: &Daemon, socket: &str, features: &[u32]) -> Self {
        let mut nic = Self::without_buffers(daemon, socket, features, 1);
        nic.post(RING_SIZE, 2048);
        nic
    }

    pub fn without_buffers(daemon: &Daemon, socket: &str, features: &[u32], pairs: usize) -> Self {
        Self::with_rings(daemon, socket, features, pairs, RING_SIZE)
    }

    pub fn with_rings(
        daemon: &Daemon,
        socket: &str,
        features: &[u32],
        pairs: usize,
        size: u16,
    ) -> Self {
        Self::open(&daemon.path(socket), features, pairs, size)
    }

    pub fn open(socket: &Path, features: &[u32], pairs: usize, size: u16) -> Self {
        let memory = guest_memory();
        let mut connection = Connection::open(socket, features, &memory).unwrap();
        let pair = |number| {
            let [rx, tx] = [2 * number, 2 * number + 1]
                .map(|index| connection.add_queue(index, size, 0).unwrap());
            Pair {
                rx,
                tx,
                memory: memory.clone(),
                posted: vec![Buffer { address: 0, len: 0 }; size.into()],
                outbox: memory.allocate(1 << 20).unwrap(),
            }
        };
        Self { pairs: (0..pairs).map(pair).collect(), connection, memory }
    }
}

impl std::ops::Deref for Nic {
    type Target = Pair;

    fn deref(&self) -> &Pair {
        &self.pairs[0]
    }
}

impl std::ops::DerefMut for Nic {
    fn deref_mut(&mut self) -> &mut Pair {
        &mut self.pairs[0]
    }
}

impl Pair {
    pub fn post(&mut self, count: u16, len: u32) {
        for _ in 0..count {
            self.post_buffer(self.memory.allocate(len).unwrap());
        }
        self.rx.notify().unwrap();
    }

    fn post_buffer(&mut self, buffer: Buffer) {
        self.posted[usize::from(self.rx.ring.add(&[], &[buffer]).unwrap())] = buffer;
    }

    /// Puts a frame in a buffer of its own, for a caller that works the ring itself.
    pub fn stage(&self, frame: &[u8]) -> Buffer {
        self.stage_with(Header::default(), frame)
    }

    pub fn stage_with(&self, header: Header, frame: &[u8]) -> Buffer {
        let bytes = header.before(frame);
        let buffer = self.memory.allocate(bytes.len() as u32).unwrap();
        self.memory.write(buffer.address, &bytes).unwrap();
        buffer
    }

    /// Offers the buffers at one stroke, and does not wait.
    pub fn offer(&mut self, buffers: impl IntoIterator<Item = Buffer>) {
        buffers.into_iter().for_each(|buffer| _ = self.tx.ring.add(&[buffer], &[]).unwrap());
        self.tx.notify().unwrap();
    }

    /// Posts the buffers that have been filled again, unread. Returns how many there were.
    pub fn discard(&mut self) -> usize {
        self.discard_with(|_| ())
    }

    /// Like `discard`, and tells `note` how many bytes each buffer got.
    pub fn discard_with(&mut self, mut note: impl FnMut(u32)) -> usize {
        let mut count = 0;
        while let Some(completion) = self.rx.ring.pop().unwrap() {
            note(completion.written);
            self.post_buffer(self.posted[usize::from(completion.head)]);
            count += 1;
        }
        if count > 0 {
            self.rx.notify().unwrap();
        }
        count
    }

    pub fn send(&mut self, frame: &[u8]) {
        self.send_all(Header::default(), &[frame]);
    }

    /// Offers the frames at one stroke, each cut into three buffers, and waits until they are taken.
    pub fn send_all(&mut self, header: Header, frames: &[impl AsRef<[u8]>]) {
        let mut room = self.outbox;
        for frame in frames {
            let bytes = header.before(frame.as_ref());
            let whole;
            (whole, room) = room.split_at(bytes.len() as u32);
            self.memory.write(whole.address, &bytes).unwrap();
            let (first, rest) = whole.split_at(fastrand::u32(..40));
            let (second, third) = rest.split_at(fastrand::u32(..=rest.len));
            self.tx.ring.add(&[first, second, third], &[]).unwrap();
        }
        self.tx.notify().unwrap();
        for _ in frames {
            self.tx.wait(PATIENCE).unwrap().expect("the frame was not taken");
        }
    }

    #[track_caller]
    pub fn receive(&mut self) -> Vec<u8> {
        let (header, frame) = self.receive_with_header();
        assert_eq!(header, Header::default());
        frame
    }

    #[track_caller]
    pub fn receive_with_header(&mut self) -> (Header, Vec<u8>) {
        self.receive_within(PATIENCE).expect("no frame came")
    }

    /// On one poller, receivers see a frame that is not held before its sender gets the buffer back.
    /// So after `send` this is final.
    pub fn try_receive(&mut self) -> Option<Vec<u8>> {
        self.try_receive_with_header().map(|(_, frame)| frame)
    }

    pub fn try_receive_with_header(&mut self) -> Option<(Header, Vec<u8>)> {
        self.receive_within(Duration::ZERO)
    }

    /// Takes a frame out of its buffers, and posts them again.
    fn receive_within(&mut self, patience: Duration) -> Option<(Header, Vec<u8>)> {
        let first = self.rx.wait(patience).unwrap()?;
        let mut bytes =
            read(&self.memory, self.posted[usize::from(first.head)].address, first.written);
        let [_, header_len, gso_size, checksum_start, checksum_offset, count] =
            std::array::from_fn(|word| u16::from_le_bytes([bytes[2 * word], bytes[2 * word + 1]]));
        let header = Header {
            flags: bytes[0],
            gso_type: bytes[1],
            header_len,
            gso_size,
            checksum_start,
            checksum_offset,
        };
        let mut used = vec![self.posted[usize::from(first.head)]];
        assert!(count > 0);
        for _ in 1..count {
            let next =
                self.rx.ring.pop().unwrap().expect("a frame's buffers are published together");
            assert_eq!(
                bytes.len() as u32,
                used.iter().map(|buffer| buffer.len).sum::<u32>(),
                "only the last may be short"
            );
            assert!(next.written > 0);
            used.push(self.posted[usize::from(next.head)]);
            bytes.extend(read(
                &self.memory,
                self.posted[usize::from(next.head)].address,
                next.written,
            ));
        }
        used.into_iter().for_each(|buffer| self.post_buffer(buffer));
        self.rx.notify().unwrap();
        Some((header, bytes.split_off(HEADER_LEN)))
    }
}
