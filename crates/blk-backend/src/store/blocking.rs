//! Plain calls on an image's file, for threads that may block. Any range and any buffer will do.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use gangway_qcow2::{Aligned, Medium};
use rustix::fs::{FallocateFlags, SeekFrom, fallocate, fdatasync, seek};
use rustix::io::Errno;

use super::file::ImageFile;

const ZEROES_LEN: u64 = 1 << 20;

impl ImageFile {
    /// The blocks that a call must cover, unless it can be made as it is.
    fn widen(&self, offset: u64, bytes: &[u8]) -> Option<Range<u64>> {
        let (direct, end) = (self.geometry.direct?, offset + bytes.len() as u64);
        let blocks =
            offset / direct.block_len * direct.block_len..end.next_multiple_of(direct.block_len);
        let fits = blocks == (offset..end)
            && bytes.as_ptr().addr().is_multiple_of(direct.memory_alignment);
        (!fits && !bytes.is_empty()).then_some(blocks)
    }

    fn read_blocks(&self, mut offset: u64, mut bytes: &mut [u8]) -> io::Result<()> {
        let block_len = self.geometry.direct.map_or(1, |direct| direct.block_len);
        while !bytes.is_empty() {
            let count = self.handle(false).read_at(bytes, offset)?;
            (offset, bytes) = (offset + count as u64, &mut bytes[count..]);
            if count == 0 || !offset.is_multiple_of(block_len) {
                break;
            }
        }
        // The file has shrunk.
        if !bytes.is_empty() && offset < self.len() && offset >= self.measure()? {
            return Err(Errno::NODATA.into());
        }
        bytes.fill(0);
        Ok(())
    }

    fn write_blocks(&self, blocks: Range<u64>, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut whole = Aligned::new((blocks.end - blocks.start) as usize);
        if whole.len() > bytes.len() {
            self.read_blocks(blocks.start, &mut whole)?;
        }
        whole[(offset - blocks.start) as usize..][..bytes.len()].copy_from_slice(bytes);
        self.handle(false).write_all_at(&whole, blocks.start)
    }

    fn write_zeroes(&self, bytes: Range<u64>) -> io::Result<()> {
        let zeroes = Aligned::new(ZEROES_LEN.min(bytes.end - bytes.start) as usize);
        let write = |at: u64| self.write(at, &zeroes[..ZEROES_LEN.min(bytes.end - at) as usize]);
        bytes.clone().step_by(ZEROES_LEN as usize).try_for_each(write)
    }

    /// Where the hole at `offset` ends. A store that does not tell has none.
    pub(crate) fn end_of_hole(&self, offset: u64) -> u64 {
        match seek(self.handle(false), SeekFrom::Data(offset)) {
            Err(Errno::NXIO) if self.measure().is_ok_and(|len| len >= self.len()) => u64::MAX,
            found => found.unwrap_or(offset),
        }
    }
}

impl Medium for ImageFile {
    fn size(&self) -> io::Result<u64> {
        self.measure().inspect(|&len| self.len.store(len, Relaxed))
    }

    fn can_grow(&self) -> bool {
        !self.geometry.is_device
    }

    fn grow(&self, size: u64) -> io::Result<()> {
        self.handle(false).set_len(size).map(|()| self.len.store(size, Relaxed))
    }

    fn reserve(&self, range: Range<u64>) {
        // ext4 takes direct writes into holes one at a time. Without room, the write itself will fail.
        if self.geometry.direct.is_some() {
            let _ = fallocate(
                self.handle(false),
                FallocateFlags::KEEP_SIZE,
                range.start,
                range.end - range.start,
            );
        }
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let Some(blocks) = self.widen(offset, bytes) else {
            return self.read_blocks(offset, bytes);
        };
        let mut whole = Aligned::new((blocks.end - blocks.start) as usize);
        self.read_blocks(blocks.start, &mut whole)?;
        bytes.copy_from_slice(&whole[(offset - blocks.start) as usize..][..bytes.len()]);
        Ok(())
    }

    /// Nothing else may be writing a block that it covers only in part.
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let outcome = match self.widen(offset, bytes) {
            Some(blocks) => self.write_blocks(blocks, offset, bytes),
            None => self.handle(false).write_all_at(bytes, offset),
        };
        self.note_change(&(offset..offset + bytes.len() as u64));
        outcome
    }

    fn zero(&self, bytes: Range<u64>, may_unmap: bool) -> io::Result<()> {
        let unit = self.geometry.erase_len;
        let inner = bytes.start.next_multiple_of(unit)..bytes.end / unit * unit;
        if inner.is_empty() {
            return self.write_zeroes(bytes);
        }
        let mode = if may_unmap { FallocateFlags::PUNCH_HOLE } else { FallocateFlags::ZERO_RANGE };
        let erased = fallocate(
            self.handle(false),
            mode | FallocateFlags::KEEP_SIZE,
            inner.start,
            inner.end - inner.start,
        );
        self.note_change(&inner);
        match erased.map_err(io::Error::from) {
            Err(error)
                if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::InvalidInput) =>
            {
                self.write_zeroes(bytes)
            }
            outcome => outcome.and_then(|()| {
                [bytes.start..inner.start, inner.end..bytes.end]
                    .into_iter()
                    .try_for_each(|edge| self.write_zeroes(edge))
            }),
        }
    }

    fn sync(&self) -> io::Result<()> {
        Ok(self.syncs.run(|| fdatasync(self.handle(false)))?)
    }
}
