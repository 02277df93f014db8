//! A vhost-user-blk client on libblkio, whose driver shares no code with ours.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::ops::Range;
use std::path::Path;

use blkio::{Blkio, Blkioq, Completion, MemoryRegion, ReqFlags, iovec};

use crate::PATIENCE;

const MAX_COMPLETIONS: usize = 64;

pub enum BlkRequest<'a> {
    /// The ranges are parts of the slot's buffer.
    Read {
        offset: u64,
        parts: &'a [Range<usize>],
    },
    Write {
        offset: u64,
        parts: &'a [Range<usize>],
    },
    WriteZeroes {
        offset: u64,
        len: u64,
        unmap: bool,
    },
    Flush,
}

struct Slot {
    iovecs: Vec<iovec>,
    busy: bool,
}

/// Has a fixed set of slots, each with a buffer and room for one request. They are dealt out to the
/// queues in turn.
pub struct BlkClient {
    queues: Vec<Blkioq>,
    slots: Vec<Slot>,
    slot_len: usize,
    buffers: MemoryRegion,
    // Owns the connection and the buffers, so it is dropped last.
    device: Blkio,
}

impl BlkClient {
    pub fn connect(socket: &Path, queues: i32, slots: usize, slot_len: usize) -> Self {
        Self::start("virtio-blk-vhost-user", socket, queues, slots, slot_len)
    }

    /// Uses a file through io_uring and O_DIRECT, with no back end between.
    pub fn open_direct(file: &Path, slots: usize, slot_len: usize) -> Self {
        Self::start("io_uring", file, 1, slots, slot_len)
    }

    fn start(driver: &str, path: &Path, queues: i32, slots: usize, slot_len: usize) -> Self {
        let connect = || {
            let mut device = Blkio::new(driver)?;
            device.set_str("path", &path.to_string_lossy())?;
            if driver == "io_uring" {
                device.set_bool("direct", true)?;
            }
            device.connect()?;
            device.set_i32("num-queues", queues)?;
            let queues = device.start()?.queues;
            let buffers = device.alloc_mem_region((slots * slot_len).next_multiple_of(2 << 20))?;
            device.map_mem_region(&buffers)?;
            let slots = (0..slots).map(|_| Slot { iovecs: Vec::new(), busy: false }).collect();
            blkio::Result::Ok(Self { queues, slots, slot_len, buffers, device })
        };
        connect().unwrap_or_else(|error| panic!("libblkio cannot use {}: {error}", path.display()))
    }

    pub fn capacity(&self) -> u64 {
        self.device.get_u64("capacity").expect("it is connected")
    }

    pub fn buffer(&mut self, slot: usize) -> &mut [u8] {
        assert!(!self.slots[slot].busy);
        let start = self.buffers.addr + slot * self.slot_len;
        // SAFETY: the range is inside the region, and no request is using it.
        unsafe { std::slice::from_raw_parts_mut(start as *mut u8, self.slot_len) }
    }

    /// Queues a request, for the next `poll` or `wait` to send.
    pub fn submit(&mut self, slot: usize, request: &BlkRequest<'_>) {
        let mut iovecs = std::mem::take(&mut self.slots[slot].iovecs);
        iovecs.clear();
        if let BlkRequest::Read { parts, .. } | BlkRequest::Write { parts, .. } = request {
            let buffer = self.buffer(slot);
            let to_iovec = |part: &Range<usize>| iovec {
                iov_base: buffer[part.clone()].as_mut_ptr().cast(),
                iov_len: part.len(),
            };
            iovecs.extend(parts.iter().map(to_iovec));
        }
        let (count, flags) = (iovecs.len() as u32, ReqFlags::empty());
        let index = slot % self.queues.len();
        match *request {
            BlkRequest::Read { offset, .. } => {
                self.queues[index].readv(offset, iovecs.as_ptr(), count, slot, flags)
            }
            BlkRequest::Write { offset, .. } => {
                self.queues[index].writev(offset, iovecs.as_ptr(), count, slot, flags)
            }
            BlkRequest::WriteZeroes { offset, len, unmap } => {
                let flags = if unmap { flags } else { ReqFlags::NO_UNMAP };
                self.queues[index].write_zeroes(offset, len, slot, flags)
            }
            BlkRequest::Flush => self.queues[index].flush(slot, flags),
        }
        self.slots[slot] = Slot { iovecs, busy: true };
    }

    /// Appends each slot whose request has finished to `done`, with its errno or 0. Never sleeps.
    pub fn poll(&mut self, done: &mut Vec<(usize, i32)>) {
        (0..self.queues.len()).for_each(|queue| self.collect(queue, 0, done));
    }

    /// Sleeps on interrupts until every request has finished, and returns what `poll` would.
    pub fn wait(&mut self) -> Vec<(usize, i32)> {
        let mut done = Vec::new();
        self.poll(&mut done);
        while let Some(slot) = self.slots.iter().position(|slot| slot.busy) {
            self.collect(slot % self.queues.len(), 1, &mut done);
        }
        done
    }

    fn collect(&mut self, queue: usize, at_least: usize, done: &mut Vec<(usize, i32)>) {
        let mut completions = [const { MaybeUninit::<Completion>::uninit() }; MAX_COMPLETIONS];
        let mut patience = PATIENCE;
        let timeout = (at_least > 0).then_some(&mut patience);
        let count = self.queues[queue]
            .do_io(&mut completions, at_least, timeout, None)
            .expect("the device is stuck");
        for completion in &completions[..count] {
            // SAFETY: `do_io` has filled in the first `count` entries.
            let &Completion { user_data: slot, ret, .. } = unsafe { completion.assume_init_ref() };
            assert!(std::mem::take(&mut self.slots[slot].busy), "slot {slot} completed twice");
            done.push((slot, -ret));
        }
    }
}
