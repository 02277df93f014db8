//! A qcow2 image with a damaged header or damaged tables, and a guest's requests on it.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use arbitrary::{Result, Unstructured};
use gangway_qcow2::{Chain, Layer, Medium, Zeroing, create};

use crate::{Target, mostly};

const CLUSTER: u64 = 64 << 10;
const SIZE: u64 = 1 << 30;
/// A table that an image claims to have must not make us read or allocate more than this at once.
const MOST_LEN: usize = 4 << 20;
const ROOM: u64 = 8 << 20;
/// The header up to the disk's size. It says which backing file to open.
const GUARDED: usize = 24;

#[derive(Default)]
struct Memory(Mutex<Vec<u8>>);

impl Medium for Memory {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.lock().unwrap().len() as u64)
    }

    fn can_grow(&self) -> bool {
        true
    }

    fn grow(&self, size: u64) -> io::Result<()> {
        (size <= ROOM)
            .then(|| self.0.lock().unwrap().resize(size as usize, 0))
            .ok_or(io::ErrorKind::StorageFull.into())
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        assert!(bytes.len() <= MOST_LEN);
        let all = self.0.lock().unwrap();
        bytes.fill(0);
        io::Read::read(&mut all.get(offset as usize..).unwrap_or_default(), bytes).map(drop)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.lock().unwrap()[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn zero(&self, range: Range<u64>, _: bool) -> io::Result<()> {
        self.0.lock().unwrap()[range.start as usize..range.end as usize].fill(0);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

fn open(memory: &Arc<Memory>, is_writable: bool) -> Option<Chain> {
    Chain::new(vec![Layer::open(memory.clone(), is_writable).ok()?], None, true).ok()
}

pub(crate) fn target() -> Target {
    let memory = Arc::new(Memory::default());
    create(&*memory, SIZE).unwrap();
    open(&memory, true).unwrap().write(0, &[1; CLUSTER as usize + 512]).unwrap();
    let mut sound = memory.0.lock().unwrap().clone();
    sound.truncate(7 * CLUSTER as usize);
    Box::new(move |input| {
        let memory = Arc::new(Memory(Mutex::new(damage(input, sound.clone())?)));
        let (header, is_writable) =
            (memory.0.lock().unwrap()[..GUARDED].to_vec(), input.ratio(3, 4)?);
        let Some(chain) = open(&memory, is_writable).filter(|it| it.size() >= 512) else {
            return Ok(false);
        };
        for _ in 0..8 {
            let start = mostly(input, &[0, 512, CLUSTER, 3 * CLUSTER, SIZE / 2])? % chain.size()
                / 512
                * 512;
            let bytes = start..chain.size().min(start + 512 * input.int_in_range(1..=300)?);
            let mut data = vec![0xaa; (bytes.end - start) as usize];
            chain
                .map(bytes.clone())
                .inspect(|extent| assert!((1..=data.len() as u64).contains(&extent.len)));
            // Any of these may fail.
            let _ = match input.int_in_range(0..=5)? {
                0 | 1 => chain.read(start, &mut data),
                2 | 3 => chain.write(start, &data),
                4 => chain.zero(bytes, *input.choose(&[Zeroing::Unmap, Zeroing::Discard])?),
                _ => chain.grow(chain.size().saturating_add(mostly(input, &[512, SIZE])?)),
            };
        }
        assert_eq!(memory.0.lock().unwrap()[..GUARDED], header);
        Ok(true)
    })
}

/// Changes a few words, in the header or at the start of a table.
fn damage(input: &mut Unstructured<'_>, mut image: Vec<u8>) -> Result<Vec<u8>> {
    for _ in 0..input.int_in_range(0..=3)? {
        let cluster: u64 = *input.choose(&[0, 0, 1, 2, 3, 6, 6])?;
        let at = (cluster * CLUSTER
            + 8 * input.int_in_range(0..=if cluster == 0 { 15 } else { 3 })?)
            as usize;
        let flags = mostly(input, &[0, 1, 1 << 62, 1 << 63, 1 << 63 | 1, 0x7f << 56])?;
        let word = flags | mostly(input, &[0, 1, 2, 3, 4, 6, 7, 1 << 16, 1 << 39])? << 16;
        match input.arbitrary()? {
            true => image[at..at + 8].copy_from_slice(&word.to_be_bytes()),
            false => {
                image[at + input.choose_index(8)?] =
                    mostly(input, &[0, 1, 2, 9, 21, 104, 255])? as u8
            }
        }
    }
    Ok(image)
}
