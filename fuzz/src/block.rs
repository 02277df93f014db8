//! A guest sends any block request, cut into buffers in any way. A model says what the image holds.

use std::os::unix::fs::FileExt;

use arbitrary::{Result, Unstructured};
use gangway_blk_backend::{Format, Image, ImageOptions, Store};
use gangway_pmd::raw::{Buffer, Connection, Queue, SharedMemory};
use gangway_rig::memory::{guest_memory, read};
use gangway_rig::{PATIENCE, random_bytes};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
    VIRTIO_BLK_T_WRITE_ZEROES,
};

use crate::{Target, devices, mostly};

const SECTORS: u64 = 32;
const IMAGE_LEN: usize = 512 * SECTORS as usize;
const MAX_LEN: u64 = 2 * IMAGE_LEN as u64;

struct Driver {
    _connection: Connection,
    memory: SharedMemory,
    queue: Queue,
    areas: [Buffer; 2],
    image: std::fs::File,
    model: Vec<u8>,
}

pub(crate) fn target() -> Target {
    // Calls on the poller, and direct I/O through io_uring.
    let mut drivers = ["/dev/shm", "/var/tmp"].map(Driver::new);
    Box::new(move |input| drivers[usize::from(input.ratio(1, 8)?)].request(input))
}

impl Driver {
    fn new(directory: &str) -> Self {
        let (file, model) =
            (tempfile::NamedTempFile::new_in(directory).unwrap(), random_bytes(1, IMAGE_LEN));
        file.as_file().write_all_at(&model, 0).unwrap();
        let options = ImageOptions {
            direct: None,
            read_only: false,
            lock: true,
            is_incoming: false,
            format: Some(Format::Raw),
            backing: Vec::new(),
            block_len: 512,
        };
        let disk =
            devices::disk(Store::Image(Box::new(Image::open(file.path(), &options).unwrap())));
        let memory = guest_memory();
        let mut connection = devices::drive(disk, |socket| {
            Connection::open(socket, &[VIRTIO_BLK_F_FLUSH], &memory).unwrap()
        });
        let queue = connection.add_queue(0, 16, 0).unwrap();
        let areas = [(); 2].map(|()| memory.allocate(2 * MAX_LEN as u32).unwrap());
        Self { _connection: connection, memory, queue, areas, image: file.into_file(), model }
    }

    fn request(&mut self, input: &mut Unstructured<'_>) -> Result<bool> {
        let kind = mostly(input, &[0, 1, 4, 8, 11, 13])?;
        let sectors = [0, 1, 7, 8, SECTORS - 1, SECTORS, 1 << 55, u64::MAX];
        let (sector, count) = (mostly(input, &sectors)?, mostly(input, &sectors)? as u32);
        let flags = mostly(input, &[0, 1])?;
        let len =
            (mostly(input, &[0, 20, 512, 512, 4096, 4608, 512 * SECTORS])? % MAX_LEN) as usize;
        let payload = match kind as u32 {
            VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES if input.ratio(7, 8)? => {
                [sector, u64::from(count) | flags << 32].map(u64::to_le_bytes).concat()
            }
            _ if (kind as u32 == VIRTIO_BLK_T_OUT) ^ input.ratio(1, 8)? => {
                random_bytes(input.arbitrary()?, len)
            }
            _ => Vec::new(),
        };
        let room = if payload.is_empty() || input.ratio(1, 8)? { len } else { 0 };

        let message = [[kind, sector].map(u64::to_le_bytes).as_flattened(), &payload].concat();
        let (output, output_start) = cut(self.areas[0], message.len(), input)?;
        let (reply, reply_start) = cut(self.areas[1], room + 1, input)?;
        self.memory.write(output_start, &message).unwrap();
        self.memory.write(reply_start, &vec![0xff; room + 2]).unwrap();
        self.queue.ring.add(&output, &reply).unwrap();
        self.queue.notify().unwrap();
        self.queue.wait(PATIENCE).unwrap().expect("the request was lost");

        let answer = read(&self.memory, reply_start, room as u32 + 2);
        let (data, &[status, beyond]) = answer.split_last_chunk().unwrap();
        assert!(status <= 2 && beyond == 0xff);
        let mut stored = vec![0; IMAGE_LEN + 1];
        let stored_len = self.image.read_at(&mut stored, 0).unwrap();
        if status == 0 {
            self.apply(kind as u32, sector, &payload, data, &stored);
        }
        assert!(stored[..stored_len] == self.model, "the image differs from the model");
        Ok(status == 0)
    }

    /// A range outside the disk is a panic.
    fn apply(&mut self, kind: u32, sector: u64, payload: &[u8], data: &[u8], stored: &[u8]) {
        let bytes = |sector: u64, len: usize| 512 * sector as usize..512 * sector as usize + len;
        match kind {
            VIRTIO_BLK_T_IN => assert!(self.model[bytes(sector, data.len())] == *data),
            VIRTIO_BLK_T_OUT => self.model[bytes(sector, payload.len())].copy_from_slice(payload),
            VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES => {
                let range = u128::from_le_bytes(payload.try_into().unwrap());
                let range = bytes(range as u64, 512 * (range >> 64) as u32 as usize);
                match kind {
                    VIRTIO_BLK_T_DISCARD => {
                        self.model[range.clone()].copy_from_slice(&stored[range])
                    }
                    _ => self.model[range].fill(0),
                }
            }
            _ => {}
        }
    }
}

/// Up to four buffers that make up `len` bytes somewhere in `area`, and their start.
fn cut(area: Buffer, len: usize, input: &mut Unstructured<'_>) -> Result<(Vec<Buffer>, u64)> {
    let mut rest = area.split_at(input.int_in_range(0..=4095)?).1.split_at(len as u32).0;
    let (start, mut buffers) = (rest.address, Vec::new());
    for _ in 0..input.int_in_range(0..=3)? {
        let front;
        (front, rest) = rest.split_at(mostly(input, &[0, 1, 16, 512, 4096])? as u32);
        buffers.push(front);
    }
    buffers.push(rest);
    Ok((buffers, start))
}
