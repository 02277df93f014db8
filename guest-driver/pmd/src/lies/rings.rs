//! A device that completes what it likes, as it likes, and writes all over shared memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use virtio_bindings::virtio_config::{VIRTIO_F_IN_ORDER, VIRTIO_F_RING_PACKED};

use crate::memory::{PIECE_LEN, RingParts, SharedMemory};
use crate::ring::{Completion, Ring};
use crate::transport::{Device, Transport};
use crate::{Disk, Error, Link, MAX_FRAME_LEN, Port, Request, Result, SectorCipher};

const SIZE: u16 = 16;

#[derive(Clone)]
struct Liar {
    memory: SharedMemory,
    features: u64,
    rings: Arc<Mutex<Vec<RingParts>>>,
}

impl Transport for Liar {
    fn config(&mut self, offset: u32, field: &mut [u8]) -> Result<bool> {
        field[0] = if offset == 0 { 128 } else { 0 };
        Ok(true)
    }

    fn add_queue(&mut self, _: u16, _: u16) -> Result<Ring> {
        let ring = Ring::new(&self.memory, SIZE, self.features, 0)?;
        self.rings.lock().unwrap().push(ring.parts());
        Ok(ring)
    }

    fn start(&mut self) -> Result<()> {
        Ok(())
    }

    fn kick(&self, _: u16) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Debug)]
struct Claim {
    id: u32,
    written: u32,
}

impl Liar {
    fn new([packed, in_order]: [bool; 2]) -> Self {
        let features =
            u64::from(packed) << VIRTIO_F_RING_PACKED | u64::from(in_order) << VIRTIO_F_IN_ORDER;
        Self {
            memory: SharedMemory::new(0, 8 * PIECE_LEN).unwrap(),
            features,
            rings: Arc::default(),
        }
    }

    fn device(&self) -> Device {
        Device {
            transport: Box::new(self.clone()),
            memory: self.memory.clone(),
            features: self.features,
        }
    }

    /// Makes `claim` in every entry of a ring, so that the driver finds it wherever it stands.
    fn claim(&self, queue: usize, &Claim { id, written }: &Claim) {
        let parts = self.rings.lock().unwrap()[queue];
        let put =
            |at, words: [u32; 2]| self.memory.write(at, words.map(u32::to_le_bytes).as_flattened());
        if self.features & 1 << VIRTIO_F_RING_PACKED != 0 {
            let lap = if fastrand::bool() { 0x8082 } else { 2 };
            (0..SIZE.into()).try_for_each(|slot: u64| {
                put(parts.descriptors + 16 * slot + 8, [written, lap << 16 | id & 0xffff])
            })
        } else {
            self.memory.store(parts.used + 2, fastrand::u16(..)).unwrap();
            (0..SIZE.into()).try_for_each(|slot: u64| put(parts.used + 4 + 8 * slot, [id, written]))
        }
        .unwrap();
    }

    /// Over the rings, and the headers and status bytes behind them.
    fn scribble(&self) {
        let byte = if fastrand::bool() { 0 } else { fastrand::u8(..) };
        self.memory.write(fastrand::u64(..1024), &vec![byte; fastrand::usize(1..512)]).unwrap();
    }
}

/// Most are nearly true.
fn claims() -> impl Strategy<Value = Vec<Claim>> {
    let id = prop_oneof![8 => 0..u32::from(SIZE) + 2, 1 => any::<u32>()];
    let written = prop_oneof![0..2u32, 0..16u32, 510..515u32, 1540..1552u32, any::<u32>()];
    prop::collection::vec((id, written).prop_map(|(id, written)| Claim { id, written }), 0..300)
}

fn unless_a_lie<T>(outcome: Result<T>) -> Option<T> {
    assert!(matches!(outcome, Ok(_) | Err(Error::Lie(_))));
    outcome.ok()
}

#[test]
fn each_kind_of_lie_gets_an_error() {
    let pop = |packed, id, written| {
        let mut liar = Liar::new([packed, false]);
        let (mut ring, buffer) =
            (liar.add_queue(0, SIZE).unwrap(), liar.memory.allocate(10).unwrap());
        ring.add(&[buffer], &[buffer]).unwrap();
        std::iter::repeat_with(|| liar.claim(0, &Claim { id, written }))
            .find_map(|()| ring.pop().transpose())
    };
    for packed in [false, true] {
        assert_eq!(pop(packed, 0, 10).unwrap().unwrap(), Completion { head: 0, written: 10 });
        for (id, written) in
            [(0, 11), (1, 0), (SIZE.into(), 0), (if packed { 0xffff } else { 1 << 16 }, 0)]
        {
            assert!(matches!(pop(packed, id, written), Some(Err(Error::Lie(_)))));
        }
    }
}

proptest! {
    #[test]
    fn a_ring_returns_only_what_it_lent_and_loses_no_descriptor(format: [bool; 2], claims in claims(), seed: u64) {
        fastrand::seed(seed);
        let mut liar = Liar::new(format);
        let (mut ring, buffer) = (liar.add_queue(0, SIZE).unwrap(), liar.memory.allocate(256).unwrap());
        let mut lent = HashMap::new();
        for claim in claims {
            let count = fastrand::usize(1..4);
            if let Ok(head) = ring.add(&[], &vec![buffer; count]) {
                prop_assert_eq!(lent.insert(head, count), None);
            }
            ring.publish();
            if fastrand::u8(..8) == 0 { liar.scribble() } else { liar.claim(0, &claim) }
            if let Some(Some(done)) = unless_a_lie(ring.pop()) {
                prop_assert!(lent.remove(&done.head).is_some_and(|count| done.written as usize <= 256 * count));
            }
            prop_assert_eq!(usize::from(SIZE - ring.free_descriptors()), lent.values().sum::<usize>());
        }
    }

    #[test]
    fn a_port_gives_a_frame_or_an_error(format: [bool; 2], claims in claims(), seed: u64) {
        fastrand::seed(seed);
        let liar = Liar::new(format);
        let (mut port, mut frame) = (Port::start(liar.device(), 1, MAX_FRAME_LEN).unwrap().remove(0), [0; MAX_FRAME_LEN]);
        for claim in claims {
            match fastrand::usize(..3) {
                2 => liar.scribble(),
                queue => liar.claim(queue, &claim),
            }
            prop_assert!(unless_a_lie(port.receive(&mut frame)).flatten() <= Some(MAX_FRAME_LEN));
            unless_a_lie(port.send(&frame[..fastrand::usize(14..=MAX_FRAME_LEN)]).and(port.flush()));
        }
    }

    #[test]
    fn a_disk_finishes_each_request_once_with_all_its_data_or_none(format: [bool; 2], claims in claims(), seed: u64) {
        fastrand::seed(seed);
        let liar = Liar::new(format);
        let disk = Disk::start_queues(liar.device(), 1).unwrap().remove(0);
        let mut disk = disk.with_cipher(SectorCipher::new(&[1; 64], 512, 512).unwrap()).unwrap();
        let mut started = HashMap::new();
        for (tag, claim) in (0..).zip(claims) {
            let (read, write) = (Request::Read { offset: 0, len: 512 }, Request::Write { offset: 512, data: &[0; 512] });
            let (request, len) = fastrand::choice([(read, 512), (write, 0), (Request::Flush, 0)]).unwrap();
            if disk.start(request, tag).unwrap() {
                started.insert(tag, len);
            }
            liar.scribble();
            liar.claim(0, &claim);
            if let Some(Some(done)) = unless_a_lie(disk.finish()) {
                let len = started.remove(&done.tag);
                prop_assert!(len.is_some() && done.outcome.map_or(true, |data| Some(data.len()) == len));
            }
            prop_assert_eq!(disk.in_flight(), started.len());
        }
    }
}

#[test]
fn a_disk_that_never_answers_times_out() {
    let mut disk = Disk::start_queues(Liar::new([false; 2]).device(), 1).unwrap().remove(0);
    assert!(matches!(disk.read(0, &mut [0; 512]), Err(Error::TimedOut)));
    assert!(matches!(disk.flush(), Err(Error::Invalid(_))));
}
