//! The entries of the tables that map a disk's clusters.

/// The cluster is referenced just once, and so can be written in place.
pub(crate) const EXCLUSIVE: u64 = 1 << 63;
const COMPRESSED: u64 = 1 << 62;
pub(crate) const ZERO: u64 = 1;
pub(crate) const OFFSET: u64 = 0x00ff_ffff_ffff_fe00;
/// Stands in the cache for an entry that has failed its check. No valid one has both top bits.
pub(crate) const DAMAGED: u64 = u64::MAX;
const SECTOR_LEN: u64 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    /// The backing file shows through.
    Unallocated,
    /// With the cluster that is set aside for it, if any.
    Zero(Option<u64>),
    Data(u64),
    /// It ends somewhere in the last sector.
    Compressed {
        start: u64,
        end: u64,
    },
    Damaged,
}

impl Entry {
    #[inline]
    pub(crate) fn decode(word: u64, cluster_bits: u32) -> Self {
        match (word & (EXCLUSIVE | COMPRESSED), word & OFFSET, word & !(EXCLUSIVE | OFFSET)) {
            (COMPRESSED, ..) => {
                let offset_bits = 70 - cluster_bits;
                let (start, sectors) =
                    (word & ((1 << offset_bits) - 1), (word & !COMPRESSED) >> offset_bits);
                Self::Compressed { start, end: (start / SECTOR_LEN + sectors + 1) * SECTOR_LEN }
            }
            (_, offset, _) if offset.trailing_zeros() < cluster_bits => Self::Damaged,
            (_, 0, 0) => Self::Unallocated,
            (_, offset, 0) => Self::Data(offset),
            (_, offset, ZERO) => Self::Zero(Some(offset).filter(|&offset| offset > 0)),
            _ => Self::Damaged,
        }
    }

    /// Whether the next cluster, which lies `distance` bytes on, continues this one's run.
    #[inline]
    pub(crate) fn is_continued_by(self, next: Self, distance: u64) -> bool {
        match (self, next) {
            (Self::Data(first), Self::Data(next)) => next == first + distance,
            (Self::Unallocated | Self::Zero(None), _) => self == next,
            _ => false,
        }
    }
}
