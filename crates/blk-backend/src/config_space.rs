//! The configuration space of a disk (virtio 1.2, section 5.2.4).

use std::mem::offset_of;

use virtio_bindings::virtio_blk::virtio_blk_config;

use crate::write_cache::Toggle;
use crate::{Disk, SECTOR_LEN};

pub(crate) const WRITE_BACK: usize = offset_of!(virtio_blk_config, wce);

/// Advice that keeps one request well within a driver's patience, even if zeroes must be written.
const MAX_DISCARD_LEN: u64 = 1 << 30;
const MAX_ZEROES_LEN: u64 = 32 << 20;
/// A file system frees nothing smaller.
const LEAST_DISCARD_LEN: u32 = 4096;

pub(crate) fn encode(disk: &Disk) -> Vec<u8> {
    let options = &disk.options;
    let physical_len =
        disk.image().map_or(0, |it| it.file.geometry.physical_len).max(options.block_len);
    let blocks_in_physical = physical_len / options.block_len;
    let sectors = |len: u64| (len / SECTOR_LEN) as u32;

    let mut space = vec![0; size_of::<virtio_blk_config>()];
    macro_rules! set {
        ($($field:ident: $type:ty = $value:expr;)*) => {$(
            let bytes = <$type>::to_le_bytes($value);
            space[offset_of!(virtio_blk_config, $field)..][..bytes.len()].copy_from_slice(&bytes);
        )*};
    }
    set! {
        capacity: u64 = disk.sectors();
        size_max: u32 = options.size_max.unwrap_or(0);
        seg_max: u32 = options.seg_max;
        blk_size: u32 = options.block_len;
        physical_block_exp: u8 = blocks_in_physical.ilog2() as u8;
        min_io_size: u16 = blocks_in_physical as u16;
        wce: u8 = (disk.write_cache.get() != Toggle::Off).into();
        num_queues: u16 = options.queues;
        max_discard_sectors: u32 = sectors(MAX_DISCARD_LEN);
        max_discard_seg: u32 = 1;
        discard_sector_alignment: u32 = sectors(physical_len.max(LEAST_DISCARD_LEN).into());
        max_write_zeroes_sectors: u32 = sectors(MAX_ZEROES_LEN);
        max_write_zeroes_seg: u32 = 1;
        write_zeroes_may_unmap: u8 = options.discard.into();
    }
    space
}
