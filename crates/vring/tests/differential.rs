//! Runs our ring and `virtio-queue`'s on two copies of the same guest memory, and compares them.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use gangway_vring::{GuestMemory, Head, RegionLayout, RingError, RingFeatures, RingLayout};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rustix::fs::{MemfdFlags, memfd_create};
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

const NEXT: u16 = 1;
const WRITE: u16 = 2;
const INDIRECT: u16 = 4;

/// Guest memory: the rings, the indirect tables, and then data in two neighbouring regions, a hole
/// and a third region.
const DESCRIPTORS: u64 = 0;
const AVAILABLE: u64 = 0x1000;
const USED: u64 = 0x2000;
const TABLES: u64 = 0x3000;
const DATA: u64 = 0x8000;
const HOLE: u64 = 0xa000;
const END: u64 = 0xc000;
const REGIONS: [(u64, u64); 4] = [(0, 0x7000), (DATA, 0x1000), (0x9000, 0x1000), (0xb000, 0x1000)];
const VMM_OFFSET: u64 = 0x7f00_0000_0000;

/// Address, length, flags and next.
type Raw = (u64, u32, u16, u16);

struct Twins {
    file: File,
    ours: gangway_vring::Queue,
    their_memory: GuestMemoryMmap,
    theirs: Queue,
    size: u16,
    available: u16,
}

impl Twins {
    fn new(size: u16, event_index: bool, base: u16) -> Self {
        let file = File::from(memfd_create("guest", MemfdFlags::empty()).unwrap());
        file.set_len(END).unwrap();
        let ranges = REGIONS.map(|(start, len)| (GuestAddress(start), len as usize));
        let their_memory = GuestMemoryMmap::from_ranges(&ranges).unwrap();
        let mut memory = GuestMemory::default();
        for (start, size) in REGIONS.into_iter().rev() {
            let layout = RegionLayout {
                guest_address: start,
                vmm_address: VMM_OFFSET + start,
                file_offset: start,
                size,
            };
            memory.add(layout, file.try_clone().unwrap()).unwrap();
        }
        file.write_all_at(&base.to_le_bytes(), USED + 2).unwrap();
        let [descriptors, available, used] =
            [DESCRIPTORS, AVAILABLE, USED].map(|part| VMM_OFFSET + part);
        let layout = RingLayout { size: size.into(), descriptors, available, used };
        let ours = gangway_vring::Queue::new(
            Arc::new(memory),
            layout,
            RingFeatures { indirect: true, event_index, ..RingFeatures::default() },
            base.into(),
        )
        .unwrap();

        let mut theirs = Queue::new(size).unwrap();
        theirs.try_set_desc_table_address(GuestAddress(DESCRIPTORS)).unwrap();
        theirs.try_set_avail_ring_address(GuestAddress(AVAILABLE)).unwrap();
        theirs.try_set_used_ring_address(GuestAddress(USED)).unwrap();
        theirs.set_event_idx(event_index);
        theirs.set_next_avail(base);
        theirs.set_next_used(base);
        theirs.set_ready(true);

        let twins = Self { file, ours, their_memory, theirs, size, available: base };
        twins.poke(AVAILABLE + 2, &base.to_le_bytes());
        twins.poke(USED + 2, &base.to_le_bytes());
        for (start, len) in &REGIONS[1..] {
            let noise: Vec<u8> = (*start..start + len)
                .map(|at| (at.wrapping_mul(0x9e37_79b9) >> 13) as u8)
                .collect();
            twins.poke(*start, &noise);
        }
        twins
    }

    fn poke(&self, address: u64, bytes: &[u8]) {
        self.file.write_all_at(bytes, address).unwrap();
        self.their_memory.write_slice(bytes, GuestAddress(address)).unwrap();
    }

    fn set_descriptor(&self, table: u64, index: u16, (address, len, flags, next): Raw) {
        let raw = [
            &address.to_le_bytes()[..],
            &len.to_le_bytes(),
            &flags.to_le_bytes(),
            &next.to_le_bytes(),
        ];
        self.poke(table + 16 * u64::from(index), &raw.concat());
    }

    fn offer(&mut self, head: u16) {
        self.poke(AVAILABLE + 4 + 2 * u64::from(self.available % self.size), &head.to_le_bytes());
        self.available = self.available.wrapping_add(1);
        self.poke(AVAILABLE + 2, &self.available.to_le_bytes());
    }

    /// The oracle's next chain, if it is whole. The oracle itself just ends a broken one early.
    fn their_chain(&mut self) -> Option<(u16, Vec<Descriptor>)> {
        let chain: DescriptorChain<_> = self.theirs.iter(&self.their_memory).ok()?.next()?;
        let head = chain.head_index();
        let buffers: Vec<Descriptor> = chain.collect();
        let is_mapped = |buffer: &Descriptor| {
            buffer.len() <= END as u32
                && self
                    .their_memory
                    .read_slice(&mut vec![0; buffer.len() as usize], buffer.addr())
                    .is_ok()
        };
        let whole = buffers.last().is_some_and(|last| !last.has_next())
            && buffers.is_sorted_by_key(Descriptor::is_write_only)
            && buffers.iter().all(|buffer| buffer.len() == 0 || is_mapped(buffer));
        whole.then_some((head, buffers))
    }

    /// Both sides read the next chain, fill it, and complete it.
    fn serve(&mut self, head: u16, buffers: &[Descriptor]) {
        let mut ours = self.ours.window().chain(0).expect("we have the chain too");
        assert_eq!(ours.head.id, head);
        for (number, buffer) in buffers.iter().enumerate().filter(|(_, buffer)| buffer.len() > 0) {
            let mut expected = vec![number as u8 + 1; buffer.len() as usize];
            if buffer.is_write_only() {
                self.their_memory.write_slice(&expected, buffer.addr()).unwrap();
                assert_eq!(ours.writable.write(&expected), expected.len());
            } else {
                let mut read = expected.clone();
                self.their_memory.read_slice(&mut expected, buffer.addr()).unwrap();
                assert_eq!(ours.readable.read(&mut read), read.len());
                assert_eq!(read, expected);
            }
        }
        assert!(ours.readable.is_empty() && ours.writable.is_empty());
        self.ours.complete_written(1, u32::MAX);
        let their_written =
            buffers.iter().filter(|buffer| buffer.is_write_only()).map(Descriptor::len).sum();
        self.theirs.add_used(&self.their_memory, head, their_written).unwrap();
    }

    fn assert_same_memory(&self) {
        for (start, len) in REGIONS {
            let (mut ours, mut theirs) = (vec![0; len as usize], vec![0; len as usize]);
            self.file.read_exact_at(&mut ours, start).unwrap();
            self.their_memory.read_slice(&mut theirs, GuestAddress(start)).unwrap();
            assert!(ours == theirs, "the region at {start:#x} differs");
        }
    }
}

/// `PROPTEST_CASES` asks for more cases.
fn runner() -> TestRunner {
    let defaults = Config::default();
    let cases = defaults.cases.max(2000);
    TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..defaults
    })
}

#[derive(Clone, Debug)]
struct Shape {
    buffers: Vec<(u64, u32)>,
    readable: usize,
    /// The buffers from here on go in an indirect table.
    direct: usize,
}

fn shape() -> impl Strategy<Value = Shape> {
    let buffer = (DATA..HOLE, 0..0x900u64)
        .prop_map(|(address, len)| (address, len.min(HOLE - address) as u32));
    (vec(buffer, 1..5), 0..5usize, 0..6usize).prop_map(|(buffers, readable, direct)| Shape {
        buffers,
        readable,
        direct,
    })
}

/// Lays a chain out in the ring's descriptors from `head` on, and in the table at `table`.
fn lay_out(twins: &Twins, shape: &Shape, head: u16, table: u64) {
    let count = shape.buffers.len();
    for (at, &(address, len)) in shape.buffers.iter().enumerate() {
        let flags =
            if at < shape.readable { 0 } else { WRITE } | if at + 1 < count { NEXT } else { 0 };
        match at.checked_sub(shape.direct) {
            None => twins.set_descriptor(
                DESCRIPTORS,
                head + at as u16,
                (address, len, flags, head + at as u16 + 1),
            ),
            Some(index) => {
                twins.set_descriptor(table, index as u16, (address, len, flags, index as u16 + 1))
            }
        }
    }
    if shape.direct < count {
        let table_len = 16 * (count - shape.direct) as u32;
        twins.set_descriptor(
            DESCRIPTORS,
            head + shape.direct as u16,
            (table, table_len, INDIRECT, 0),
        );
    }
}

#[test]
fn valid_traffic_gives_the_same_bytes_completions_and_notifications() {
    // Each round: its chains, how many to check in at a time, and where the driver wants its interrupt.
    let round = (vec(shape(), 1..8), 1..9usize, -3..10i16);
    let base = prop_oneof![Just(0), 65500..=u16::MAX, any::<u16>()];
    let strategy = (vec(round, 1..12), prop_oneof![Just(32u16), Just(256)], any::<bool>(), base);
    let check = |(rounds, size, event_index, base): (Vec<(Vec<Shape>, usize, i16)>, _, _, _)| {
        let mut twins = Twins::new(size, event_index, base);
        for (shapes, batch, event) in rounds {
            let event = twins.available.wrapping_add_signed(event);
            twins.poke(AVAILABLE + 4 + 2 * u64::from(size), &event.to_le_bytes());
            for (number, shape) in shapes.iter().enumerate() {
                // The odd stride leaves tables unaligned.
                lay_out(&twins, shape, 4 * number as u16, TABLES + 0x101 * number as u64);
                twins.offer(4 * number as u16);
            }
            assert!(!twins.ours.request_kick(), "there is work, so it is not safe to sleep");
            for _ in &shapes {
                // Filling before the window is empty exercises its compaction.
                twins.ours.fill(batch).unwrap();
                let (head, buffers) = twins.their_chain().expect("the chain is valid");
                twins.serve(head, &buffers);
                assert_eq!(twins.ours.base(), u32::from(twins.theirs.next_avail()));
            }
            assert_eq!(twins.ours.fill(batch), Ok(0));
            let published = twins.ours.publish();
            assert_eq!(
                twins.ours.wants_interrupt(published),
                twins.theirs.needs_notification(&twins.their_memory).unwrap()
            );
            assert_eq!(
                twins.ours.request_kick(),
                !twins.theirs.enable_notification(&twins.their_memory).unwrap()
            );
            twins.assert_same_memory();
        }
        Ok(())
    };
    runner().run(&strategy, check).unwrap();
}

fn wild_descriptor() -> impl Strategy<Value = Raw> {
    let address = prop_oneof![8 => DATA..HOLE, 1 => HOLE - 64..END + 64, 1 => u64::MAX - 64..];
    let len = prop_oneof![12 => 0..200u32, 1 => 0..0x3000u32, 1 => u32::MAX - 64..];
    let next = prop_oneof![12 => 0..8u16, 1 => any::<u16>()];
    let buffer = (address, len, 0..4u16, next.clone());
    let whole_entries = (0..9u32).prop_map(|entries| 16 * entries);
    let table_len = prop_oneof![6 => whole_entries, 1 => 0..128u32, 1 => Just(16 << 16)];
    let table = (
        prop_oneof![9 => Just(TABLES), 1 => Just(HOLE)],
        table_len,
        prop_oneof![9 => Just(INDIRECT), 1 => 4..8u16],
        next,
    );
    prop_oneof![5 => buffer, 1 => table]
}

#[test]
fn we_refuse_exactly_the_chains_that_the_oracle_cannot_finish() {
    let head = prop_oneof![20 => 0..8u16, 1 => any::<u16>()];
    let strategy = (vec(wild_descriptor(), 8), vec(wild_descriptor(), 8), vec(head, 1..8));
    let outcomes = std::cell::RefCell::new(std::collections::HashSet::new());
    let check = |(ring, table, heads): (Vec<Raw>, Vec<Raw>, Vec<u16>)| {
        let mut twins = Twins::new(8, false, 0);
        for index in 0..8 {
            twins.set_descriptor(DESCRIPTORS, index, ring[usize::from(index)]);
            twins.set_descriptor(TABLES, index, table[usize::from(index)]);
        }
        heads.iter().for_each(|&head| twins.offer(head));
        for _ in &heads {
            let ours =
                if twins.ours.window().is_empty() { twins.ours.fill(8).map(drop) } else { Ok(()) };
            outcomes.borrow_mut().insert(ours.as_ref().err().map(std::mem::discriminant));
            match (ours, twins.their_chain()) {
                (Ok(()), Some((head, buffers))) => twins.serve(head, &buffers),
                (Err(_), None) => break,
                // The specification forbids INDIRECT with NEXT. The oracle lets it pass.
                (Err(RingError::MisplacedIndirect), Some(_))
                    if ring.iter().any(|raw| raw.2 & (INDIRECT | NEXT) == INDIRECT | NEXT) =>
                {
                    break;
                }
                (ours, theirs) => panic!("we say {ours:?}, and the oracle says {theirs:?}"),
            }
        }
        twins.ours.publish();
        twins.assert_same_memory();
        Ok(())
    };
    runner().run(&strategy, check).unwrap();
    assert_eq!(
        outcomes.into_inner().len(),
        8,
        "the cases must reach success and all seven faults of a chain"
    );
}

#[test]
fn an_available_index_that_runs_ahead_of_the_ring_is_refused() {
    for (base, jump) in [(0, 8), (0, 9), (65533, 8), (65533, 9), (5, u16::MAX)] {
        let mut twins = Twins::new(8, false, base);
        twins.poke(AVAILABLE + 2, &base.wrapping_add(jump).to_le_bytes());
        assert_eq!(twins.ours.fill(32).is_err(), jump > 8);
        assert_eq!(twins.theirs.iter(&twins.their_memory).is_err(), jump > 8);
    }
}

/// The oracle ignores this flag.
#[test]
fn no_interrupt_is_honoured_without_event_index() {
    let mut twins = Twins::new(8, false, 0);
    for (flags, wanted) in [(1u16, false), (0, true)] {
        twins.poke(AVAILABLE, &flags.to_le_bytes());
        twins.ours.complete(Head::default(), 0);
        assert_eq!(twins.ours.publish(), 1);
        assert_eq!(twins.ours.wants_interrupt(1), wanted);
    }
}

#[test]
fn suppressed_kicks_stay_suppressed_over_many_laps() {
    let mut twins = Twins::new(256, true, 0);
    twins.ours.suppress_kicks();
    for _ in 0..1000 {
        let old = twins.available;
        twins.available = old.wrapping_add(256);
        twins.poke(AVAILABLE + 2, &twins.available.to_le_bytes());
        let mut event = [0; 2];
        twins.file.read_exact_at(&mut event, USED + 4 + 8 * 256).unwrap();
        assert!(
            u16::from_le_bytes(event).wrapping_sub(old) >= 256,
            "the driver would kick at {old}"
        );
        assert_eq!(twins.ours.fill(256), Ok(256));
        twins.ours.complete_read(256);
    }
}
