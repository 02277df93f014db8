//! A PCI device whose registers read as anything.

use std::io;
use std::sync::Mutex;

use proptest::prelude::*;

use crate::memory::{PIECE_LEN, SharedMemory};
use crate::transport::pci::{self, Registers};
use crate::{Disk, Error, Link, MAX_FRAME_LEN, Port, Request, Result};

const HEADER: usize = 0;
const BAR: usize = 256;
const LEN: usize = 512;
/// Places in the BAR.
const STATUS: usize = BAR + 20;
const DOORBELLS: u8 = 64;
const CONFIG: u8 = 128;

/// Only the status register keeps what is written to it.
struct Fake(Mutex<[u8; LEN]>);

impl Registers for Fake {
    fn locate(&self, region: u32) -> io::Result<u64> {
        assert!(region <= 7 && region != 6, "region {region} is no BAR");
        Ok(if region == 7 { HEADER } else { BAR } as u64)
    }

    fn read(&self, place: u64, bytes: &mut [u8]) -> io::Result<()> {
        let all = self.0.lock().unwrap();
        let known = all.get(place as usize..place as usize + bytes.len());
        known.map(|known| bytes.copy_from_slice(known)).ok_or(io::ErrorKind::InvalidInput.into())
    }

    fn write(&self, place: u64, bytes: &[u8]) -> io::Result<()> {
        if place as usize == STATUS {
            self.0.lock().unwrap()[STATUS] = bytes[0];
        }
        Ok(())
    }
}

fn device(kind: u8, lies: &[(usize, u8)]) -> Fake {
    let mut all = [0; LEN];
    let mut put = |at: usize, bytes: &[u8]| all[at..][..bytes.len()].copy_from_slice(bytes);
    put(2, &[0x40 + kind, 0x10]);
    put(0x34, &[64]);
    for (at, next, role, start) in [(64, 84, 1, 0), (84, 104, 2, DOORBELLS), (104, 0, 4, CONFIG)] {
        put(at, &[9, next, 20, role, 0, 0, 0, 0, start, 0, 0, 0, 64, 0, 0, 0, 4]);
    }
    // All features, 8 queues of 256 entries, and 4 pairs or a capacity of 256 sectors.
    put(BAR + 4, &[0xdf, 0xff, 0xff, 0xff]);
    put(BAR + 18, &[8]);
    put(BAR + 24, &[0, 1]);
    put(BAR + usize::from(CONFIG), &[0, 1, 0, 0, 0, 0, 0, 0, 2]);
    lies.iter().for_each(|&(at, byte)| all[at] = byte);
    Fake(all.into())
}

fn memory() -> SharedMemory {
    SharedMemory::new(0, 80 * PIECE_LEN).unwrap()
}

fn use_disk(lies: &[(usize, u8)]) -> Result<()> {
    let device = pci::open(device(2, lies), &Disk::wishes(2), memory())?;
    Disk::start_queues(device, 2)?.iter_mut().try_for_each(|disk| {
        disk.start(Request::Read { offset: 0, len: 512 }, 0)?;
        disk.finish().map(drop)
    })
}

fn use_port(lies: &[(usize, u8)], pairs: u16) -> Result<()> {
    let device = pci::open(device(1, lies), &Port::wishes(pairs, MAX_FRAME_LEN), memory())?;
    Port::start(device, pairs, MAX_FRAME_LEN)?
        .iter_mut()
        .try_for_each(|port| port.send(&[0; 60]).and(port.flush()))
}

#[test]
fn the_fake_works_until_it_lies() {
    use_disk(&[]).and(use_port(&[], 1)).unwrap();
    // Nothing answers on the control queue.
    assert!(matches!(use_port(&[], 2), Err(Error::TimedOut)));
    assert!(matches!(use_disk(&[(BAR + 25, 0)]), Err(Error::TooFewQueues)));
    // A list that loops, a queue of two entries, a doorbell beyond its block, and too many sectors.
    for lies in
        [&[(65, 64)][..], &[(BAR + 24, 2), (BAR + 25, 0)], &[(BAR + 30, 16)], &[(BAR + 135, 0xff)]]
    {
        assert!(matches!(use_disk(lies), Err(Error::Lie(_))), "{lies:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn no_register_causes_a_panic(
        lies in prop::collection::vec((prop_oneof![52..124usize, BAR..BAR + 32, BAR + 128..BAR + 138], any::<u8>()), 1..4),
        pairs in 1..3u16,
    ) {
        let _ = (use_disk(&lies), use_port(&lies, pairs));
    }
}
