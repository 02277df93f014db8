//! What a disk should hold. A block is its tag over and over, and 0 is a block of zeroes.

use fastrand::Rng;

use crate::*;

pub struct Model {
    pub rng: Rng,
    /// As of the last flush.
    durable: Vec<u32>,
    /// The blocks and the tag of each change since.
    changes: Vec<(std::ops::Range<usize>, u32)>,
}

pub fn read_tag(disk: &mut Disk, index: u64) -> Result<u32> {
    let mut block = Block([0xee; BLOCK_LEN]);
    disk.read(&mut [(index, &mut block)])?;
    Ok(tag_of(&block))
}

fn tag_of(block: &Block) -> u32 {
    assert!(block.0[4..] == block.0[..BLOCK_LEN - 4], "nobody wrote this");
    bytemuck::pod_read_unaligned(&block.0[..4])
}

pub fn read_tags(disk: &mut Disk) -> Result<Vec<u32>> {
    let (mut tags, mut buffers) = (Vec::new(), [Block::ZERO; MAX_BATCH]);
    for first in (0..disk.blocks()).step_by(MAX_BATCH) {
        let mut batch: Vec<_> = (first..disk.blocks()).zip(&mut buffers).collect();
        disk.read(&mut batch)?;
        tags.extend(batch.iter().map(|(_, block)| tag_of(block)));
    }
    Ok(tags)
}

impl Model {
    pub fn new(seed: u64, blocks: u64) -> Self {
        Self { rng: Rng::with_seed(seed), durable: vec![0; blocks as usize], changes: Vec::new() }
    }

    pub fn current(&self) -> Vec<u32> {
        let mut tags = self.durable.clone();
        self.changes.iter().for_each(|(range, tag)| tags[range.clone()].fill(*tag));
        tags
    }

    pub fn write(&mut self, disk: &mut Disk, indices: &[u64]) -> Result<()> {
        let tags: Vec<_> = indices.iter().map(|_| self.rng.u32(1..)).collect();
        let fill = |tag: &u32| Block(tag.to_ne_bytes().repeat(BLOCK_LEN / 4).try_into().unwrap());
        let mut blocks: Vec<_> = tags.iter().map(fill).collect();
        let outcome = disk.write(&mut indices.iter().copied().zip(&mut blocks).collect::<Vec<_>>());
        if outcome.as_ref().is_err_and(Error::is_wait) {
            assert_eq!(blocks.iter().map(tag_of).collect::<Vec<_>>(), tags);
        }
        outcome?;
        self.changes.extend(indices.iter().map(|&it| it as usize..it as usize + 1).zip(tags));
        Ok(())
    }

    pub fn flush(&mut self, disk: &mut Disk) -> Result<()> {
        disk.flush(disk.mark())?;
        (self.durable, self.changes) = (self.current(), Vec::new());
        Ok(())
    }

    /// Stops at the first failure.
    pub fn work(&mut self, disk: &mut Disk, steps: usize) -> Result<()> {
        let blocks = disk.blocks();
        for _ in 0..steps {
            let first = self.rng.u64(..blocks);
            match self.rng.u8(..20) {
                0 => {
                    let longest = [3, 3, 3, 30, 250][self.rng.usize(..5)];
                    let end = blocks.min(first + self.rng.u64(1..longest));
                    disk.discard(first..end)?;
                    self.changes.push((first as usize..end as usize, 0));
                }
                1..4 => self.flush(disk)?,
                4..8 => {
                    let last = self.changes.iter().rfind(|it| it.0.contains(&(first as usize)));
                    assert_eq!(
                        read_tag(disk, first)?,
                        last.map_or(self.durable[first as usize], |it| it.1)
                    );
                }
                _ => {
                    let (count, stride) = (self.rng.u64(1..=MAX_BATCH as u64), self.rng.u64(..60));
                    self.write(
                        disk,
                        &Vec::from_iter((0..count).map(|it| (first + it * stride) % blocks)),
                    )?;
                }
            }
        }
        Ok(())
    }

    pub fn assert_is_current(&self, disk: &mut Disk) {
        assert_eq!(read_tags(disk).unwrap(), self.current());
    }

    /// The disk must hold all that was flushed, and the first so many of the changes since.
    pub fn recover(&mut self, disk: &mut Disk) {
        let (found, mut changes) = (read_tags(disk).unwrap(), self.changes.drain(..));
        while self.durable != found {
            let (range, tag) = changes.next().expect("the disk was never in this state");
            self.durable[range].fill(tag);
        }
    }
}
