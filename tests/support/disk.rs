//! A virtio-blk driver on our own front end.

use gangway_pmd::raw::{Buffer, Connection, Queue, SharedMemory};
use gangway_rig::memory::{guest_memory, read};
use gangway_rig::{Daemon, PATIENCE};
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::VhostUserConfigFlags;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

const WRITE_CACHE: u32 = 32;

pub const OK: u8 = 0;
pub const IO_ERROR: u8 = 1;
pub const UNSUPPORTED: u8 = 2;
pub const DISK_FEATURES: &[u32] =
    &[VIRTIO_BLK_F_FLUSH, VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC];

pub struct Disk {
    pub memory: SharedMemory,
    pub connection: Connection,
    pub queue: Queue,
    pub data: Buffer,
    header: Buffer,
    status: Buffer,
}

impl Disk {
    pub fn connect(daemon: &Daemon, socket: &str) -> Self {
        Self::connect_with(daemon, socket, DISK_FEATURES, 128, 0)
    }

    pub fn connect_with(
        daemon: &Daemon,
        socket: &str,
        features: &[u32],
        ring_size: u16,
        base: u16,
    ) -> Self {
        Self::start(daemon, socket, features, (ring_size, base), |connection| {
            connection.config(8).unwrap();
        })
    }

    /// Like a VMM that has lost its back end, this does not read the configuration.
    pub fn reconnect(daemon: &Daemon, socket: &str, features: &[u32]) -> Self {
        Self::start(daemon, socket, features, (8, 0), |_| ())
    }

    fn start(
        daemon: &Daemon,
        socket: &str,
        features: &[u32],
        (ring_size, base): (u16, u16),
        prepare: impl FnOnce(&mut Connection),
    ) -> Self {
        let memory = guest_memory();
        let mut connection = Connection::open(&daemon.path(socket), features, &memory).unwrap();
        prepare(&mut connection);
        let [data, header, status] = [8 << 20, 16, 1].map(|len| memory.allocate(len).unwrap());
        let queue = connection.add_queue(0, ring_size, base).unwrap();
        Self { memory, connection, queue, data, header, status }
    }

    /// The shared header buffer, filled in.
    pub fn header(&self, kind: u32, sector: u64) -> Buffer {
        self.memory
            .write(self.header.address, [kind.into(), sector].map(u64::to_le_bytes).as_flattened())
            .unwrap();
        self.header
    }

    /// Sends a request without waiting. All requests share one header and one status byte.
    pub fn submit(&mut self, kind: u32, sector: u64, output: &[Buffer], input: &[Buffer]) {
        self.memory.write(self.status.address, &[0xff]).unwrap();
        let readable = [&[self.header(kind, sector)], output].concat();
        self.queue.ring.add(&readable, &[input, &[self.status]].concat()).unwrap();
        self.queue.notify().unwrap();
    }

    /// Waits for a request, and returns its status and used length.
    pub fn finish(&mut self) -> (u8, u32) {
        let completion = self.queue.wait(PATIENCE).unwrap().expect("the request was lost");
        (read(&self.memory, self.status.address, 1)[0], completion.written)
    }

    pub fn request(
        &mut self,
        kind: u32,
        sector: u64,
        output: &[Buffer],
        input: &[Buffer],
    ) -> (u8, u32) {
        self.submit(kind, sector, output, input);
        self.finish()
    }

    pub fn read(&mut self, sector: u64, len: u32) -> Result<Vec<u8>, u8> {
        match self.request(VIRTIO_BLK_T_IN, sector, &[], &[self.data.split_at(len).0]) {
            (OK, written) => {
                assert_eq!(written, len + 1);
                Ok(read(&self.memory, self.data.address, len))
            }
            (status, _) => Err(status),
        }
    }

    pub fn write(&mut self, sector: u64, bytes: &[u8]) -> u8 {
        self.memory.write(self.data.address, bytes).unwrap();
        self.request(VIRTIO_BLK_T_OUT, sector, &[self.data.split_at(bytes.len() as u32).0], &[]).0
    }

    pub fn flush(&mut self) -> u8 {
        self.request(VIRTIO_BLK_T_FLUSH, 0, &[], &[]).0
    }

    /// A discard or a write-zeroes.
    pub fn erase(&mut self, kind: u32, sector: u64, count: u32, flags: u32) -> u8 {
        let range = [sector, u64::from(flags) << 32 | u64::from(count)].map(u64::to_le_bytes);
        self.memory.write(self.data.address, range.as_flattened()).unwrap();
        self.request(kind, 0, &[self.data.split_at(16).0], &[]).0
    }

    pub fn has_write_cache(&mut self) -> bool {
        self.connection.config(WRITE_CACHE + 1).unwrap()[WRITE_CACHE as usize] == 1
    }

    pub fn set_write_cache(&mut self, on: bool) {
        let flags = VhostUserConfigFlags::empty();
        self.connection.frontend.set_config(WRITE_CACHE, flags, &[on.into()]).unwrap();
    }

    /// Moves the data buffer up to this far behind the start of a page.
    pub fn align_data(&mut self, offset: u32) {
        self.data = self.data.split_at(offset.wrapping_sub(self.data.address as u32) % 4096).1;
    }

    /// Writes a sector with fresh bytes, and reads it back.
    #[track_caller]
    pub fn assert_works(&mut self) {
        let bytes = gangway_rig::random_bytes(fastrand::u64(..), 512);
        assert_eq!(self.write(9, &bytes), OK);
        self.memory.write(self.data.address, &[0; 512]).unwrap();
        assert_eq!(self.read(9, 512), Ok(bytes));
    }
}
