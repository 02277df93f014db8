//! A driver and a VMM write anything into a ring and its inflight log, between the device's steps.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use arbitrary::{Result, Unstructured};
use gangway_vring::{
    DirtyLog, GuestMemory, InflightLog, LogShape, Queue, Receipt, RegionLayout, RingFeatures,
    RingLayout,
};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::{Target, mostly};

const PAGE: u64 = 4096;
const PAGES: u64 = 6;
/// The file has one more page between these two, and one after them. Nothing may touch those.
const REGIONS: [(u64, u64); 3] = [(0, 2 * PAGE), (2 * PAGE, PAGE), (4 * PAGE, PAGE)];
const AVAILABLE: u64 = 0x400;
const TABLE: u64 = 0x800;
const USED: u64 = PAGE;
const SHAPE: LogShape = LogShape { queues: 1, ring_size: 8 };

struct Files {
    memory: File,
    inflight: File,
    dirty: File,
}

pub(crate) fn target() -> Target {
    let new_file = |len| {
        let file = File::from(memfd_create("fuzz", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(len).map(|()| file).unwrap()
    };
    let files = Files {
        memory: new_file(PAGES * PAGE),
        inflight: new_file(SHAPE.file_len()),
        dirty: new_file(1),
    };
    let mut memory = GuestMemory::default();
    for (start, size) in REGIONS {
        let region =
            RegionLayout { guest_address: start, vmm_address: start, file_offset: start, size };
        memory.add(region, files.memory.try_clone().unwrap()).unwrap();
    }
    let inflight =
        InflightLog::open(files.inflight.try_clone().unwrap(), 0, SHAPE.file_len(), SHAPE).unwrap();
    let dirty = Arc::new(DirtyLog::map(files.dirty.try_clone().unwrap(), 0, 1).unwrap());
    let memory = Arc::new(memory);

    Box::new(move |input| {
        for file in [&files.memory, &files.inflight, &files.dirty] {
            file.write_all_at(&vec![0; file.metadata().unwrap().len() as usize], 0).unwrap();
        }
        let [indirect, event_index, packed, in_order, has_log] = input.arbitrary()?;
        let features = RingFeatures { indirect, event_index, packed, in_order };
        let size = mostly(input, &[1, 4, 7, 8])? as u32;
        let layout = RingLayout { size, descriptors: 0, available: AVAILABLE, used: USED };
        let mut run = Run {
            files: &files,
            packed,
            has_log,
            receipts: Vec::new(),
            served: false,
            written: vec![0; (PAGES * PAGE) as usize],
        };
        for _life in 0..3 {
            let base = mostly(input, &[0x8000])? as u32;
            let Ok(mut queue) = Queue::new(Arc::clone(&memory), layout, features, base) else {
                break;
            };
            queue.find_position(!has_log);
            queue.track_writes(Arc::clone(&dirty), Some(USED));
            if let Some(journal) = inflight.journal(0, size).filter(|_| has_log) {
                queue.keep_journal(journal);
            }
            run.receipts.clear();
            for _ in 0..input.int_in_range(0..=60)? {
                run.step(&mut queue, input)?;
            }
            let _ = (queue.request_kick(), queue.base());
        }
        run.assert_writes_are_marked_and_inside();
        Ok(run.served)
    })
}

struct Run<'a> {
    files: &'a Files,
    packed: bool,
    has_log: bool,
    receipts: Vec<Receipt>,
    served: bool,
    /// Guest memory, as the driver alone would have left it.
    written: Vec<u8>,
}

impl Run<'_> {
    fn poke(&mut self, address: u64, bytes: &[u8]) {
        self.files.memory.write_all_at(bytes, address).unwrap();
        self.written[address as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    fn step(&mut self, queue: &mut Queue, input: &mut Unstructured<'_>) -> Result<()> {
        match input.int_in_range(0..=11)? {
            0..=2 => {
                let place = input.choose(&[0, 0, TABLE])? + 16 * input.int_in_range(0..=7)?;
                self.poke(place, self.descriptor(input)?.map(u64::to_le_bytes).as_flattened());
            }
            3 => {
                let place =
                    AVAILABLE + 2 * input.choose(&[0, 1, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10])?;
                self.poke(place, &(mostly(input, &[0, 1, 2, 3, 4, 8])? as u16).to_le_bytes());
            }
            4 => {
                let word = input.int_in_range(8..=SHAPE.file_len() / 8 - 1)?;
                let value = mostly(input, &[0, 1, 2, 0x1_8000, u64::MAX])?;
                self.files.inflight.write_all_at(&value.to_le_bytes(), 8 * word).unwrap();
            }
            5 | 6 => _ = queue.fill(input.int_in_range(1..=8)?),
            7 | 8 => self.serve(queue, input)?,
            9 if !self.receipts.is_empty() => {
                let receipt = self.receipts.swap_remove(input.choose_index(self.receipts.len())?);
                queue.answer(receipt, input.arbitrary()?);
            }
            10 => queue.suppress_kicks(),
            _ => _ = queue.publish(),
        }
        Ok(())
    }

    fn descriptor(&self, input: &mut Unstructured<'_>) -> Result<[u64; 2]> {
        let address =
            mostly(input, &[TABLE, 2 * PAGE - 8, 2 * PAGE, 3 * PAGE - 16, 4 * PAGE, 5 * PAGE - 1])?;
        let len = mostly(input, &[0, 1, 2, 16, 48, PAGE])? & 0xffff_ffff;
        let flags = mostly(input, &[0, 0, 1, 2, 2, 3, 4, 0x4005])? & 0xffff;
        let link = mostly(input, &[0, 1, 2, 3, 7])? & 0xffff;
        let upper = match self.packed {
            true => link | (flags | input.choose(&[0x80, 0x80, 0x8000, 0x8080, 0])?) << 16,
            false => flags | link << 16,
        };
        Ok([address, len | upper << 32])
    }

    fn serve(&mut self, queue: &mut Queue, input: &mut Unstructured<'_>) -> Result<()> {
        let Some(mut chain) = queue.window().chain(0) else { return Ok(()) };
        self.served = true;
        let [readable, writable] = [chain.readable.len(), chain.writable.len()];
        assert_eq!(chain.readable.read(&mut vec![0; readable + 1]), readable);
        if !self.has_log && input.arbitrary()? {
            queue.complete_read(input.int_in_range(1..=4)?);
            return Ok(());
        }
        assert_eq!(chain.writable.write(&vec![0x5a; writable + 1]), writable);
        if self.has_log {
            let receipt = queue.accept().unwrap();
            // Its pages count as written only once it is answered.
            if writable == 0 {
                self.receipts.push(receipt)
            } else {
                queue.answer(receipt, writable as u32)
            }
        } else {
            queue.complete_written(1, writable as u32);
        }
        Ok(())
    }

    fn assert_writes_are_marked_and_inside(&self) {
        let (mut found, mut marks) = (vec![0; self.written.len()], [0]);
        self.files.memory.read_exact_at(&mut found, 0).unwrap();
        self.files.dirty.read_exact_at(&mut marks, 0).unwrap();
        let pages = found.chunks(PAGE as usize).zip(self.written.chunks(PAGE as usize));
        for (page, _) in (0..).zip(pages).filter(|(_, (found, written))| found != written) {
            let is_inside =
                REGIONS.iter().any(|&(start, len)| (start..start + len).contains(&(page * PAGE)));
            assert!(is_inside && marks[0] & 1 << page != 0, "page {page} was written");
        }
    }
}
