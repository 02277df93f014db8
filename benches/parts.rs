//! The inner loops alone, on one core and in its cache, timed by criterion.

use std::hint::black_box;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use criterion::{Bencher, Criterion};
use etherparse::checksum::Sum16BitWords;
use gangway_packet::checksum::finish_checksum;
use gangway_packet::{Capabilities, Offload};
use gangway_pmd::raw::{Ring, SharedMemory};
use gangway_reassembly::{Coalescer, Merged, Pieces, Rules, Sink};
use gangway_rig::frames::Flow;
use gangway_rig::random_bytes;
use gangway_vring::{GuestMemory, Queue, RegionLayout, RingFeatures, RingLayout};
use virtio_bindings::virtio_config::VIRTIO_F_RING_PACKED;
use virtio_queue::{QueueOwnedT, QueueT};
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryMmap};

use crate::Bench;
use crate::bench::scratch;
use crate::report::Table;
use crate::rounds::Contender;

const MEMORY_LEN: usize = 1 << 20;
const RING_SIZE: u16 = 256;
const BATCH: usize = 32;
const SOUND: &str = "the driver is ours";

/// Returns the `work` that `routine` does in an iteration, divided by its nanoseconds.
fn per_nanosecond(work: usize, routine: impl FnMut(&mut Bencher<'_>)) -> f64 {
    let directory = scratch();
    Criterion::default()
        .output_directory(directory.path())
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(300))
        .sample_size(20)
        .nresamples(10_000)
        .bench_function("iteration", routine);
    let estimates = std::fs::read(directory.path().join("iteration/new/estimates.json"));
    let estimates: serde_json::Value =
        serde_json::from_slice(&estimates.expect("criterion saves them")).expect("they are JSON");
    work as f64 / estimates["median"]["point_estimate"].as_f64().expect("there is a median")
}

/// The device takes batches of chains of one buffer, reads a word of each, and returns them.
pub fn ring_walk(bench: &Bench) -> Vec<Table> {
    bench.compare(
        &["million chains a second"],
        &[
            Contender::new("gangway, split", || [walk(false, our_device)]),
            Contender::new("virtio-queue, split", || [walk(false, stock_device)]),
            Contender::new("gangway, packed", || [walk(true, our_device)]),
        ],
    )
}

type Device = Box<dyn FnMut()>;

fn walk(packed: bool, device: fn(&SharedMemory, &Ring, bool) -> Device) -> f64 {
    let memory = SharedMemory::new(0, MEMORY_LEN).expect("there is memory");
    let features = u64::from(packed) << VIRTIO_F_RING_PACKED;
    let mut ring = Ring::new(&memory, RING_SIZE, features, 0).expect("there is room");
    let buffers = [(); RING_SIZE as usize].map(|()| memory.allocate(64).expect("there is room"));
    let mut serve_batch = device(&memory, &ring, packed);
    let mut lap = || {
        buffers.iter().for_each(|&buffer| _ = ring.add(&[buffer], &[]).expect("there is room"));
        ring.publish();
        let start = Instant::now();
        (0..buffers.len() / BATCH).for_each(|_| serve_batch());
        let time = start.elapsed();
        let returned = std::iter::from_fn(|| ring.pop().expect("the device is honest"));
        assert_eq!(returned.count(), buffers.len());
        time
    };
    1e3 * per_nanosecond(RING_SIZE.into(), |timer| {
        timer.iter_custom(|laps| (0..laps).map(|_| lap()).sum())
    })
}

fn our_device(shared: &SharedMemory, ring: &Ring, packed: bool) -> Device {
    let (mut memory, parts) = (GuestMemory::default(), ring.parts());
    let region =
        RegionLayout { guest_address: 0, vmm_address: 0, file_offset: 0, size: MEMORY_LEN as u64 };
    memory.add(region, shared.file().try_clone().expect("there are files")).expect(SOUND);
    let (descriptors, available, used) = (parts.descriptors, parts.available, parts.used);
    let layout = RingLayout { size: RING_SIZE.into(), descriptors, available, used };
    let features = RingFeatures { packed, ..RingFeatures::default() };
    let mut queue =
        Queue::new(Arc::new(memory), layout, features, ring.base().into()).expect(SOUND);
    Box::new(move || {
        let count = queue.fill(BATCH).expect(SOUND);
        for mut chain in queue.window().chains(0) {
            let mut word = [0; 8];
            chain.readable.read(&mut word);
            black_box(word);
        }
        queue.complete_read(count);
        queue.publish();
    })
}

fn stock_device(shared: &SharedMemory, ring: &Ring, _: bool) -> Device {
    let file = FileOffset::new(shared.file().try_clone().expect("there are files"), 0);
    let region = (GuestAddress(0), MEMORY_LEN, Some(file));
    let memory = GuestMemoryMmap::<()>::from_ranges_with_files([region]).expect(SOUND);
    let (mut queue, parts) = (virtio_queue::Queue::new(RING_SIZE).expect(SOUND), ring.parts());
    queue.try_set_desc_table_address(GuestAddress(parts.descriptors)).expect(SOUND);
    queue.try_set_avail_ring_address(GuestAddress(parts.available)).expect(SOUND);
    queue.try_set_used_ring_address(GuestAddress(parts.used)).expect(SOUND);
    queue.set_ready(true);
    Box::new(move || {
        let mut heads = [0; BATCH];
        for (head, chain) in heads.iter_mut().zip(queue.iter(&memory).expect(SOUND)) {
            *head = chain.head_index();
            chain.for_each(|buffer| {
                _ = black_box(memory.read_obj::<u64>(buffer.addr()).expect(SOUND))
            });
        }
        heads.iter().for_each(|&head| queue.add_used(&memory, head, 0).expect(SOUND));
    })
}

pub fn checksum(bench: &Bench, len: usize) -> Vec<Table> {
    let contender = |name, sum: fn(&mut [u8])| {
        Contender::new(name, move || {
            let mut frame = random_bytes(1, len);
            [per_nanosecond(len, |timer| timer.iter(|| sum(black_box(&mut frame))))]
        })
    };
    let ours = contender("gangway", |frame| finish_checksum(frame, 0, 16));
    let theirs = contender("etherparse", |frame| {
        black_box(Sum16BitWords::new().add_slice(frame).ones_complement());
    });
    bench.compare(&["GB/s"], &[ours, theirs])
}

/// A receiver for flows that take turns, which never open a frame in its buffers.
#[derive(Default)]
struct Buffers {
    bytes: Vec<u8>,
}

impl Sink for Buffers {
    type Frame<'a> = [u8];

    fn deliver(&mut self, _: Merged, head: &[u8], tail: Pieces<'_>) {
        [head].into_iter().chain(tail.iter()).for_each(|part| self.bytes.extend_from_slice(part));
    }

    fn open(&mut self) {}

    fn append(&mut self, _: usize, _: &[u8], _: Range<usize>, _: bool) -> Option<u16> {
        None
    }

    fn close(&mut self, _: Merged, _: &[u8], _: usize) {
        unreachable!("nothing was appended")
    }

    fn is_behind(&self) -> bool {
        false
    }
}

/// Wire-sized segments, whose checksums are checked, go through a coalescer and are copied out.
pub fn reassembly(bench: &Bench) -> Vec<Table> {
    const SEGMENTS: usize = 320;
    const LEN: usize = 1448;
    let contender = |name, flows: usize| {
        let segment = move |number: usize| {
            let (flow, turn) =
                (Flow { ipv6: false, port: (number % flows) as u16 }, number / flows);
            flow.segment(turn, turn * LEN..(turn + 1) * LEN, |_| ())
        };
        Contender::new(name, move || {
            let segments: Vec<_> = (0..SEGMENTS).map(segment).collect();
            let mut coalescer = Coalescer::new(Capabilities::ALL, Rules::default());
            let (now, mut buffers) = (Instant::now(), Buffers::default());
            let mut pass = || {
                buffers.bytes.clear();
                for segment in &segments {
                    _ = coalescer.push(now, Offload::default(), &segment[..], &mut buffers);
                }
                coalescer.flush_all(&mut buffers);
                assert!(buffers.bytes.len() > SEGMENTS * LEN);
            };
            [1e3 * per_nanosecond(SEGMENTS, |timer| timer.iter(&mut pass))]
        })
    };
    let contenders =
        [contender("8 flows, merged", 8), contender("320 flows, none merged", SEGMENTS)];
    bench.compare(&["million segments a second"], &contenders)
}
