//! Gives out clusters, from the end of what is in use.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use rangemap::RangeSet;

use crate::layer::Layer;

/// The file grows by an eighth, within these bounds, since a write beyond its end would be a slow one.
const STEPS: [u64; 2] = [1 << 20, 16 << 20];

pub(crate) struct Space {
    file_len: u64,
    /// From here on, the file has only zeroes.
    blank_from: u64,
    /// Given back, with no table ever having pointed there.
    spare: RangeSet<u64>,
}

pub(crate) struct Grant {
    pub(crate) bytes: Range<u64>,
    pub(crate) is_blank: bool,
}

impl Space {
    /// Fills the file's last cluster up, so that all of it can be read.
    pub(crate) fn new(layer: &Layer) -> io::Result<Self> {
        let (mut file_len, mut blank_from) = (layer.file_len, u64::MAX);
        if layer.medium.can_grow() {
            file_len = file_len.next_multiple_of(layer.cluster_len());
            blank_from = file_len;
        }
        if file_len > layer.file_len {
            layer.medium.grow(file_len)?;
        }
        Ok(Self { file_len, blank_from, spare: RangeSet::new() })
    }

    pub(crate) fn take(&mut self, layer: &Layer, len: u64) -> io::Result<Grant> {
        let fitting = self.spare.iter().find(|spare| spare.end - spare.start >= len);
        let Some(start) = fitting.map(|spare| spare.start) else { return self.append(layer, len) };
        self.spare.remove(start..start + len);
        Ok(Grant { bytes: start..start + len, is_blank: false })
    }

    /// The result lies beyond all other clusters.
    pub(crate) fn append(&mut self, layer: &Layer, len: u64) -> io::Result<Grant> {
        let start = layer.end.load(Relaxed);
        let end = start + len;
        if end > self.file_len {
            if !layer.medium.can_grow() {
                return Err(io::ErrorKind::StorageFull.into());
            }
            let file_len =
                (end + (end / 8).min(STEPS[1])).next_multiple_of(STEPS[0].max(layer.cluster_len()));
            layer.medium.grow(file_len)?;
            layer.medium.reserve(std::mem::replace(&mut self.file_len, file_len)..file_len);
        }
        let is_blank = start >= self.blank_from;
        self.blank_from = self.blank_from.max(end);
        layer.end.store(end, Relaxed);
        Ok(Grant { bytes: start..end, is_blank })
    }

    /// So that a write which keeps failing does not make the file grow.
    pub(crate) fn give_back(&mut self, layer: &Layer, bytes: Range<u64>) {
        if layer.end.compare_exchange(bytes.end, bytes.start, Relaxed, Relaxed).is_err() {
            self.spare.insert(bytes);
        }
    }
}
