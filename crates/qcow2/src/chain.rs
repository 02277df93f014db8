//! An image with its backing files, as one disk.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use miniz_oxide::inflate::core::inflate_flags::TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF;
use miniz_oxide::inflate::core::{DecompressorOxide, decompress};

use crate::aligned::Aligned;
use crate::error::{Refusal, damage};
use crate::header::write_size;
use crate::layer::{Layer, NO_PANIC, Run};
use crate::medium::Medium;
use crate::table::{EXCLUSIVE, Entry, ZERO};
use crate::writer::{Change, Writer, read_counts};

/// For the second-level tables of all layers together. With clusters of 64 KiB, it maps 250 GiB.
const CACHE_LEN: usize = 32 << 20;
/// So many clusters are kept after they have been inflated, for reads that follow each other.
const INFLATED: usize = 4;
/// Zeroes are written, and their entries committed, in steps of this size.
const ZEROING_STEP: u64 = 4 << 20;
/// A file's last bytes may make no whole block, which only [`Chain::read`] copes with.
const BLOCK_LEN: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The top layer is 0, and only it may be written.
    Data {
        layer: usize,
        offset: u64,
    },
    Zero,
    /// With the place of the whole cluster.
    Compressed {
        layer: usize,
        start: u64,
        end: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub place: Place,
    pub len: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Zeroing {
    /// Clusters keep their room in the store.
    Keep,
    Unmap,
    /// Likewise, but what would take new room stays as it is.
    Discard,
}

pub struct Chain {
    layers: Vec<Layer>,
    /// A raw file beneath those, and its size.
    base: Option<(Arc<dyn Medium>, u64)>,
    size: AtomicU64,
    writer: Option<Writer>,
    inflated: Mutex<VecDeque<(Place, Arc<[u8]>)>>,
}

impl Chain {
    /// `layers` goes from the top down, and only the first may be writable. With `is_ours`, nobody
    /// else is writing it. Without, it is checked less, and cannot be written.
    pub fn new(
        layers: Vec<Layer>,
        base: Option<Arc<dyn Medium>>,
        is_ours: bool,
    ) -> Result<Self, Refusal> {
        let top = &layers[0];
        layers.iter().for_each(|layer| layer.set_cache_len(CACHE_LEN / layers.len()));
        let writer = (top.is_writable && is_ours).then(|| Writer::new(top)).transpose()?;
        if top.is_writable && !is_ours {
            read_counts(top)?;
        }
        layers.iter().filter(|layer| !layer.is_writable).try_for_each(Layer::check_ahead)?;
        let base = base.map(|base| base.size().map(|size| (base, size))).transpose()?;
        Ok(Self { size: top.header.size.into(), layers, base, writer, inflated: Mutex::default() })
    }

    #[inline]
    pub fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    /// Where the first of these bytes are. It never waits for I/O, and gives `None` if the other
    /// calls have to see to them.
    #[inline]
    pub fn map(&self, bytes: Range<u64>) -> Option<Extent> {
        let cached = |layer: &Layer, bytes: &Range<u64>| {
            layer.cached_run(bytes).filter(|run| run.entry != Entry::Damaged).ok_or(())
        };
        let mut extent = self.descend(bytes, cached).ok()?;
        if let Place::Data { layer, offset } = extent.place
            && (layer > 0 || self.writer.is_none())
        {
            let file_len = self.layers.get(layer).map_or(self.base_len(), |layer| layer.file_len);
            extent.len = extent.len.min((file_len / BLOCK_LEN * BLOCK_LEN).saturating_sub(offset));
        }
        Some(extent).filter(|it| it.len > 0 && !matches!(it.place, Place::Compressed { .. }))
    }

    pub fn find(&self, bytes: Range<u64>) -> io::Result<Extent> {
        self.descend(bytes, Layer::run)
    }

    #[inline]
    fn descend<E>(
        &self,
        mut bytes: Range<u64>,
        look: impl Fn(&Layer, &Range<u64>) -> Result<Run, E>,
    ) -> Result<Extent, E> {
        let start = bytes.start;
        for (number, layer) in self.layers.iter().enumerate() {
            let Run { entry, len } = look(layer, &bytes)?;
            let below = self.layers.get(number + 1).map_or(self.base_len(), |it| it.header.size);
            let place = match entry {
                Entry::Unallocated if start < below => {
                    bytes.end = below.min(start + len);
                    continue;
                }
                Entry::Data(cluster) => Place::Data {
                    layer: number,
                    offset: cluster + (start & (layer.cluster_len() - 1)),
                },
                Entry::Compressed { start, end } => Place::Compressed { layer: number, start, end },
                Entry::Unallocated | Entry::Zero(_) | Entry::Damaged => Place::Zero,
            };
            return Ok(Extent { place, len });
        }
        Ok(Extent {
            place: Place::Data { layer: self.layers.len(), offset: start },
            len: bytes.end - start,
        })
    }

    fn base_len(&self) -> u64 {
        self.base.as_ref().map_or(0, |(_, len)| *len)
    }

    pub fn read(&self, mut offset: u64, mut bytes: &mut [u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let Extent { place, len } = self.find(offset..offset + bytes.len() as u64)?;
            let (part, rest) = bytes.split_at_mut(len as usize);
            match (place, &self.base) {
                (Place::Zero, _) => part.fill(0),
                (Place::Data { layer, offset }, Some((base, _))) if layer == self.layers.len() => {
                    base.read(offset, part)?;
                }
                (Place::Data { layer, offset }, _) => {
                    self.layers[layer].medium.read(offset, part)?
                }
                (Place::Compressed { layer, start, end }, _) => {
                    let cluster = self.inflate(place, &self.layers[layer], start..end)?;
                    part.copy_from_slice(&cluster[offset as usize % cluster.len()..][..part.len()]);
                }
            }
            (offset, bytes) = (offset + len, rest);
        }
        Ok(())
    }

    fn inflate(&self, key: Place, layer: &Layer, stored: Range<u64>) -> io::Result<Arc<[u8]>> {
        let kept = || self.inflated.lock().expect(NO_PANIC);
        if let Some((_, cluster)) = kept().iter().find(|(other, _)| *other == key) {
            return Ok(Arc::clone(cluster));
        }
        let [mut input, mut output] =
            [stored.end - stored.start, layer.cluster_len()].map(|len| vec![0; len as usize]);
        layer.medium.read(stored.start, &mut input)?;
        let (mut state, flags) =
            (Box::<DecompressorOxide>::default(), TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF);
        if decompress(&mut state, &input, &mut output, 0, flags).2 < output.len() {
            return Err(damage());
        }
        let (cluster, mut kept) = (Arc::from(output), kept());
        kept.truncate(INFLATED - 1);
        kept.push_front((key, Arc::clone(&cluster)));
        Ok(cluster)
    }

    fn reads_as_zeroes(&self, mut bytes: Range<u64>) -> io::Result<bool> {
        while !bytes.is_empty() {
            let Extent { place: Place::Zero, len } = self.find(bytes.clone())? else {
                return Ok(false);
            };
            bytes.start += len;
        }
        Ok(true)
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.change(offset..offset + bytes.len() as u64, |run, entry, change| {
            let part = &bytes[(run.start - offset) as usize..(run.end - offset) as usize];
            self.write_run(run.start, part, entry, change)
        })
    }

    pub fn zero(&self, bytes: Range<u64>, how: Zeroing) -> io::Result<()> {
        for start in
            (bytes.start / ZEROING_STEP * ZEROING_STEP..bytes.end).step_by(ZEROING_STEP as usize)
        {
            let step = start.max(bytes.start)..bytes.end.min(start + ZEROING_STEP);
            self.change(step, |run, entry, change| self.zero_run(run, entry, how, change))?;
        }
        Ok(())
    }

    /// Shows `edit` each run of the top layer, and commits what that has asked for.
    fn change(
        &self,
        mut bytes: Range<u64>,
        edit: impl Fn(Range<u64>, Entry, &mut Change) -> io::Result<()>,
    ) -> io::Result<()> {
        let (top, writer, mut change) = (&self.layers[0], self.writer()?, Change::default());
        let _exclusion = (!bytes.is_empty()).then(|| writer.exclude(self.clusters_around(&bytes)));
        while !bytes.is_empty() {
            let edited = top.run(&bytes).and_then(|Run { entry, len }| {
                edit(bytes.start..bytes.start + len, entry, &mut change).map(|()| len)
            });
            bytes.start +=
                edited.inspect_err(|_| writer.give_back(top, std::mem::take(&mut change.taken)))?;
        }
        writer.commit(top, change)
    }

    fn write_run(
        &self,
        start: u64,
        bytes: &[u8],
        entry: Entry,
        change: &mut Change,
    ) -> io::Result<()> {
        let (top, end) = (&self.layers[0], start + bytes.len() as u64);
        let whole = self.clusters_around(&(start..end));
        let (len, lead) = (whole.end - whole.start, start - whole.start);
        let (place, is_blank) = match entry {
            Entry::Data(place) => return top.medium.write(place + lead, bytes),
            Entry::Zero(Some(place)) => (place, false),
            _ => {
                let grant = self.writer()?.take(top, len)?;
                change.taken.push(grant.bytes.clone());
                (grant.bytes.start, grant.is_blank)
            }
        };
        let edges_are_zero = || {
            Ok::<_, io::Error>(
                self.reads_as_zeroes(whole.start..start)?
                    && self.reads_as_zeroes(end..whole.end)?,
            )
        };
        if whole == (start..end) || is_blank && edges_are_zero()? {
            top.medium.write(place + lead, bytes)?;
        } else {
            let (mut clusters, cluster_len) = (Aligned::new(len as usize), top.cluster_len());
            // The first and the last cluster, as far as they are written only in part.
            let mut edges = vec![start, end];
            edges.retain(|edge| edge % cluster_len != 0);
            edges.dedup_by_key(|edge| *edge / cluster_len);
            for at in edges.into_iter().map(|edge| edge / cluster_len * cluster_len) {
                self.read(
                    at,
                    &mut clusters[(at - whole.start) as usize..][..cluster_len as usize],
                )?;
            }
            clusters[lead as usize..][..bytes.len()].copy_from_slice(bytes);
            top.medium.write(place, &clusters)?;
        }
        self.replace(whole, entry, |distance| (place + distance) | EXCLUSIVE, change);
        Ok(())
    }

    fn zero_run(
        &self,
        run: Range<u64>,
        entry: Entry,
        how: Zeroing,
        change: &mut Change,
    ) -> io::Result<()> {
        let (top, len) = (&self.layers[0], self.layers[0].cluster_len());
        if let Entry::Data(place) = entry {
            let start = place + run.start % len;
            return top.medium.zero(start..start + (run.end - run.start), how != Zeroing::Keep);
        }
        let inner = run.start.next_multiple_of(len)..run.end / len * len;
        let has_inner = top.header.has_zero_flag && !inner.is_empty();
        let inner = if has_inner { inner } else { run.end..run.end };
        for edge in [run.start..inner.start, inner.end..run.end] {
            if how != Zeroing::Discard && !self.reads_as_zeroes(edge.clone())? {
                self.write_run(
                    edge.start,
                    &vec![0; (edge.end - edge.start) as usize],
                    entry,
                    change,
                )?;
            }
        }
        if !self.reads_as_zeroes(inner.clone())? {
            self.replace(inner, entry, |_| ZERO, change);
        }
        Ok(())
    }

    /// `word` gives each cluster's new entry, by its distance from the first.
    fn replace(
        &self,
        clusters: Range<u64>,
        old: Entry,
        word: impl Fn(u64) -> u64,
        change: &mut Change,
    ) {
        let first = clusters.start;
        change.entries.extend(self.layers[0].clusters(clusters).map(|at| (at, word(at - first))));
        if let Entry::Compressed { start, end } = old {
            change.released.push(start..end);
        }
    }

    /// Durable when it returns. It must not run beside another of its kind.
    pub fn grow(&self, size: u64) -> io::Result<()> {
        let (top, old) = (&self.layers[0], self.size());
        self.writer()?.cover(top, size)?;
        // A longer backing file must not show, nor what the last cluster may have beyond the end.
        let below = self.layers.get(1).map_or(self.base_len(), |layer| layer.header.size);
        self.zero(
            old..size.min(below.max(old.next_multiple_of(top.cluster_len()))),
            Zeroing::Unmap,
        )?;
        top.medium.sync()?;
        write_size(&*top.medium, size)?;
        top.medium.sync()?;
        self.size.store(size, Relaxed);
        Ok(())
    }

    fn clusters_around(&self, bytes: &Range<u64>) -> Range<u64> {
        let len = self.layers[0].cluster_len();
        bytes.start / len * len..bytes.end.next_multiple_of(len)
    }

    fn writer(&self) -> io::Result<&Writer> {
        self.writer.as_ref().ok_or(io::ErrorKind::ReadOnlyFilesystem.into())
    }
}
