//! A driver that keeps a disk busy, checks every answer, and outlives its back end.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use gangway_pmd::raw::{Buffer, Completion, Connection, Queue, SharedMemory};
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::VhostUserInflight;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};
use virtio_bindings::virtio_config::VIRTIO_F_RING_PACKED;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use crate::PATIENCE;
use crate::memory::{guest_memory, read};

const RING_SIZE: u16 = 128;
const DEPTH: usize = 32;
const BLOCK_LEN: usize = 16 << 10;
const BLOCKS_FOR_SLOT: usize = 4;
const UNANSWERED: u8 = 0xff;

/// An inflight log, as a VMM keeps it.
pub struct InflightFile {
    pub place: VhostUserInflight,
    pub file: File,
}

impl InflightFile {
    /// Asks for a log for one queue, and shares it.
    pub fn obtain(connection: &mut Connection, ring_size: u16) -> Self {
        let wish = VhostUserInflight::new(0, 0, 1, ring_size);
        let (place, file) = connection.frontend.get_inflight_fd(&wish).unwrap();
        let log = Self { place, file };
        log.share(connection).unwrap();
        log
    }

    pub fn share(&self, connection: &mut Connection) -> vhost::Result<()> {
        connection.frontend.set_inflight_fd(&self.place, self.file.as_raw_fd())
    }
}

/// What a VMM sends as the base after it has lost its back end.
#[derive(Clone, Copy, Debug)]
pub enum Base {
    Used,
    /// As cloud-hypervisor does. In a packed ring, the base of the first start, as QEMU does.
    Other,
}

/// Has blocks of its own, so that no two requests in flight overlap.
struct Slot {
    buffers: [Buffer; 4],
    block: usize,
    is_write: bool,
}

pub struct DiskLoad {
    pub connection: Connection,
    pub queue: Queue,
    pub memory: SharedMemory,
    pub log: InflightFile,
    pub socket: PathBuf,
    first_base: u16,
    /// By head.
    busy: Vec<Option<Slot>>,
    idle: Vec<Slot>,
    /// By block, what fills it. `None` until we have written it.
    contents: Vec<Option<u64>>,
}

impl DiskLoad {
    /// The least size of the disk.
    pub const LEN: usize = DEPTH * BLOCKS_FOR_SLOT * BLOCK_LEN;

    /// Starts on a ring that `passed` entries have gone through.
    pub fn connect(socket: &Path, packed: bool, passed: u16) -> Self {
        let features = [
            VIRTIO_BLK_F_FLUSH,
            VIRTIO_RING_F_EVENT_IDX,
            VIRTIO_RING_F_INDIRECT_DESC,
            VIRTIO_F_RING_PACKED,
        ];
        let memory = guest_memory();
        let mut connection =
            Connection::open(socket, &features[..3 + usize::from(packed)], &memory).unwrap();
        let log = InflightFile::obtain(&mut connection, RING_SIZE);
        let queue = connection.add_queue(0, RING_SIZE, passed).unwrap();
        let slot = |block| Slot {
            buffers: [16, BLOCK_LEN as u32, 1, 48].map(|len| memory.allocate(len).unwrap()),
            block,
            is_write: false,
        };
        Self {
            idle: (0..DEPTH).map(slot).collect(),
            busy: (0..RING_SIZE).map(|_| None).collect(),
            contents: vec![None; DEPTH * BLOCKS_FOR_SLOT],
            first_base: queue.ring.base(),
            socket: socket.to_owned(),
            connection,
            queue,
            memory,
            log,
        }
    }

    pub fn reconnect(&mut self, base: Base) {
        self.try_to_reconnect(base).unwrap();
    }

    pub fn try_to_reconnect(&mut self, base: Base) -> Result<(), Box<dyn std::error::Error>> {
        let base = match base {
            Base::Used => self.queue.ring.base(),
            Base::Other if self.connection.features() & 1 << VIRTIO_F_RING_PACKED != 0 => {
                self.first_base
            }
            Base::Other => self.memory.load(self.queue.ring.parts().available + 2).unwrap(),
        };
        self.connection.reopen(&self.socket)?;
        self.log.share(&mut self.connection)?;
        Ok(self.connection.start(&self.queue, base)?)
    }

    /// Checks what has come back, and fills the queue up. Never waits.
    pub fn top_up(&mut self) {
        while let Some(completion) = self.queue.ring.pop().unwrap() {
            self.check(completion);
        }
        while let Some(slot) = self.idle.pop() {
            self.submit(slot);
        }
        self.queue.notify().unwrap();
    }

    /// Keeps the queue full until it has waited for `count` requests.
    pub fn run(&mut self, count: usize) {
        for _ in 0..count {
            self.top_up();
            self.await_one();
        }
    }

    pub fn drain(&mut self) {
        while self.idle.len() < DEPTH {
            self.await_one();
        }
    }

    /// Moves the part of the disk that it works on by 512 KiB, to where it has not been yet.
    pub fn move_on(&mut self) {
        self.contents.extend([None; DEPTH]);
    }

    /// Drains the queue, and checks that `image` has every write that was acknowledged.
    pub fn assert_stored_in(&mut self, image: &Path) {
        self.drain();
        let image = std::fs::read(image).unwrap();
        assert!(self.contents.iter().any(Option::is_some), "nothing was written");
        for (number, (stored, stamp)) in image.chunks(BLOCK_LEN).zip(&self.contents).enumerate() {
            assert!(
                stamp.is_none_or(|stamp| stored == filled_with(stamp)),
                "block {number} differs"
            );
        }
    }

    fn await_one(&mut self) {
        let completion =
            self.queue.wait(PATIENCE).unwrap().expect("a request or its interrupt was lost");
        self.check(completion);
    }

    fn submit(&mut self, mut slot: Slot) {
        let [header, data, status, table] = slot.buffers;
        slot.block =
            self.contents.len() - DEPTH * fastrand::usize(1..=BLOCKS_FOR_SLOT) + slot.block % DEPTH;
        slot.is_write = self.contents[slot.block].is_none() || fastrand::bool();
        let (kind, stamp) =
            (if slot.is_write { VIRTIO_BLK_T_OUT } else { VIRTIO_BLK_T_IN }, fastrand::u64(..));
        if slot.is_write {
            self.contents[slot.block] = Some(stamp);
        }
        let fields = [kind.into(), (slot.block * BLOCK_LEN / 512) as u64].map(u64::to_le_bytes);
        self.memory.write(header.address, fields.as_flattened()).unwrap();
        self.memory.write(data.address, &filled_with(stamp)).unwrap();
        self.memory.write(status.address, &[UNANSWERED]).unwrap();

        let buffers = [header, data, status];
        let (output, input) = buffers.split_at(1 + usize::from(slot.is_write));
        let head = match fastrand::bool() {
            true => self.queue.ring.add(output, input),
            false => self.queue.ring.add_indirect(table, output, input),
        };
        self.busy[usize::from(head.unwrap())] = Some(slot);
    }

    /// A second completion fails in the ring if its head is free, and here if that has been reused.
    fn check(&mut self, Completion { head, written }: Completion) {
        let slot = self.busy[usize::from(head)].take().expect("the ring has checked the head");
        let [_, data, status, _] = slot.buffers;
        assert_eq!(read(&self.memory, status.address, 1), [0], "the status");
        assert_eq!(written, if slot.is_write { 1 } else { data.len + 1 });
        let expected = self.contents[slot.block].map(filled_with);
        assert!(
            Some(read(&self.memory, data.address, data.len)) == expected,
            "block {} differs",
            slot.block
        );
        self.idle.push(slot);
    }
}

fn filled_with(stamp: u64) -> Vec<u8> {
    stamp.to_le_bytes().repeat(BLOCK_LEN / 8)
}
