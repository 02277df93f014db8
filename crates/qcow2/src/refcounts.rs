//! The reference counts. We never go by them, but keep them right for other programs.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::{Refusal, Remedy, require};
use crate::header::{MAX_TABLE_LEN, write_counts_place};
use crate::layer::{Layer, NO_PANIC};
use crate::medium::{read_words, write_words};
use crate::space::Space;

/// Counts are read and written in pieces of up to this size.
const PIECE_LEN: u64 = 4096;

#[derive(Clone)]
pub(crate) struct Refcounts {
    place: Range<u64>,
    /// Where each block of counts is, or zero.
    blocks: Vec<u64>,
    cluster_bits: u32,
    order: u32,
}

impl Refcounts {
    /// Also tells the layer where its metadata is.
    pub(crate) fn read(layer: &Layer, tables: impl Iterator<Item = u64>) -> Result<Self, Refusal> {
        let (place, end) = (layer.header.counts.clone(), layer.end.load(Relaxed));
        let blocks =
            read_words(&*layer.medium, place.start, (place.end - place.start) as usize / 8)?;
        let is_sound = |block: &u64| block.is_multiple_of(layer.cluster_len()) && *block < end;
        let is_sound = blocks[0] > 0 && blocks.iter().all(is_sound);
        require(is_sound, "its table of reference counts is damaged", Remedy::Repair)?;
        let fixed = [0..1, layer.header.l1.clone(), place.clone()].map(|it| layer.clusters(it));
        let pointed = tables.chain(blocks.iter().copied()).filter(|&cluster| cluster > 0);
        let are_apart = layer.add_metadata(fixed.into_iter().flatten().chain(pointed));
        require(are_apart, "its tables overlap", Remedy::Repair)?;
        let (cluster_bits, order) = (layer.header.cluster_bits, layer.header.count_order);
        Ok(Self { place, blocks, cluster_bits, order })
    }

    /// Where the last cluster that is in use ends. A file may go on beyond that, and a device does.
    pub(crate) fn end_of_use(&self, layer: &Layer) -> io::Result<u64> {
        // A longer run of empty blocks is not worth the time.
        const MOST_BLOCKS: usize = 8;
        let mut block = vec![0; layer.cluster_len() as usize];
        let used = self.blocks.iter().enumerate().rev().filter(|(_, place)| **place > 0);
        for (index, &place) in used.take(MOST_BLOCKS) {
            layer.medium.read(place, &mut block)?;
            if let Some(last) = block.iter().rposition(|&byte| byte != 0) {
                let bit = 8 * last as u64 + u64::from(block[last].ilog2());
                let count = ((index as u64) << self.block_bits()) + (bit >> self.order) + 1;
                let counted = count.saturating_mul(layer.cluster_len());
                return Ok(counted.max(layer.last_metadata() + layer.cluster_len()));
            }
        }
        Ok(u64::MAX)
    }

    /// A block has two to the power of this many counts.
    fn block_bits(&self) -> u32 {
        self.cluster_bits + 3 - self.order
    }

    fn index_of(&self, cluster: u64) -> usize {
        (cluster >> self.cluster_bits >> self.block_bits()) as usize
    }

    /// Where a cluster's count is in the file, in bits. `None` if its block is missing.
    fn locate(&self, cluster: u64) -> Option<u64> {
        let block = self.blocks.get(self.index_of(cluster)).filter(|&&block| block > 0)?;
        let position = (cluster >> self.cluster_bits) & ((1 << self.block_bits()) - 1);
        Some(8 * block + (position << self.order))
    }

    /// Counts each of these new clusters once. Sync before anything points to them.
    pub(crate) fn add(
        &mut self,
        layer: &Layer,
        space: &Mutex<Space>,
        mut clusters: BTreeSet<u64>,
    ) -> io::Result<()> {
        if clusters.iter().all(|&cluster| self.locate(cluster).is_some()) {
            return self.change(layer, clusters, |_| 1);
        }
        let (mut next, mut taken) = (self.clone(), Vec::new());
        if let Err(error) = next.prepare(layer, space, &mut clusters, &mut taken) {
            let mut space = space.lock().expect(NO_PANIC);
            taken.into_iter().rev().for_each(|bytes| space.give_back(layer, bytes));
            return Err(error);
        }
        layer.add_metadata(taken.into_iter().flat_map(|bytes| layer.clusters(bytes)));
        let medium = &*layer.medium;
        if next.place != self.place {
            medium.sync()?;
            let len = next.place.end - next.place.start;
            write_counts_place(medium, next.place.start, len >> self.cluster_bits)?;
            let old = std::mem::replace(self, next).place;
            medium.sync()?;
            return self.release(layer, [old]);
        }
        // A block's own count is in itself or in a later one, which so must be entered first.
        for index in (0..next.blocks.len()).rev() {
            if next.blocks[index] != self.blocks[index] {
                medium.sync()?;
                write_words(
                    medium,
                    self.place.start + 8 * index as u64,
                    &next.blocks[index..=index],
                )?;
                self.blocks[index] = next.blocks[index];
            }
        }
        Ok(())
    }

    /// Writes new blocks, and a larger table if those need one, but nothing that points to them.
    fn prepare(
        &mut self,
        layer: &Layer,
        space: &Mutex<Space>,
        clusters: &mut BTreeSet<u64>,
        taken: &mut Vec<Range<u64>>,
    ) -> io::Result<()> {
        let old_place = self.place.clone();
        let mut append = |len| {
            let bytes = space.lock().expect(NO_PANIC).append(layer, len)?.bytes;
            taken.push(bytes.clone());
            layer.medium.write(bytes.start, &vec![0; len as usize]).map(|()| bytes)
        };
        while let Some(&cluster) = clusters.iter().find(|&&cluster| self.locate(cluster).is_none())
        {
            let index = self.index_of(cluster);
            if index >= self.blocks.len() {
                let len = (16 * (index as u64 + 1))
                    .next_multiple_of(layer.cluster_len())
                    .min(MAX_TABLE_LEN);
                if 8 * index as u64 >= len {
                    return Err(io::ErrorKind::FileTooLarge.into());
                }
                if self.place != old_place {
                    layer.clusters(self.place.clone()).for_each(|it| _ = clusters.remove(&it));
                }
                self.place = append(len)?;
                self.blocks.resize(len as usize / 8, 0);
                clusters.extend(layer.clusters(self.place.clone()));
            }
            self.blocks[index] = append(layer.cluster_len())?.start;
            clusters.insert(self.blocks[index]);
        }
        if self.place != old_place {
            write_words(&*layer.medium, self.place.start, &self.blocks)?;
        }
        self.change(layer, clusters.iter().copied(), |_| 1)
    }

    /// Takes one off the count of each cluster that each range touches. Sync before this.
    pub(crate) fn release(
        &self,
        layer: &Layer,
        ranges: impl IntoIterator<Item = Range<u64>>,
    ) -> io::Result<()> {
        let clusters = ranges.into_iter().flat_map(|bytes| layer.clusters(bytes));
        self.change(layer, clusters, |count| count.saturating_sub(1))
    }

    fn change(
        &self,
        layer: &Layer,
        clusters: impl IntoIterator<Item = u64>,
        change: fn(u64) -> u64,
    ) -> io::Result<()> {
        let bits: Vec<u64> = clusters.into_iter().filter_map(|it| self.locate(it)).collect();
        let (piece_len, width) = (PIECE_LEN.min(layer.cluster_len()), 1_usize << self.order);
        let mut piece = vec![0; piece_len as usize];
        for group in bits.chunk_by(|a, b| a / 8 / piece_len == b / 8 / piece_len) {
            let start = group[0] / 8 / piece_len * piece_len;
            layer.medium.read(start, &mut piece)?;
            for bit in group.iter().map(|bit| (bit - 8 * start) as usize) {
                // Narrow counts fill a byte from its lowest bit, and wide ones are big-endian.
                let (bytes, shift) = (&mut piece[bit / 8..][..width.div_ceil(8)], bit % 8);
                let word = bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
                let mask = u64::MAX >> (64 - width) << shift;
                let word = word & !mask | change((word & mask) >> shift) << shift;
                bytes.copy_from_slice(&word.to_be_bytes()[8 - bytes.len()..]);
            }
            layer.medium.write(start, &piece)?;
        }
        Ok(())
    }
}
