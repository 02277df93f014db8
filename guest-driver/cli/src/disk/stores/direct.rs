//! A block device or a file, by direct I/O, so that no request waits for the page cache.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, bail};
use gangway_sealed::{BLOCK_LEN, Block, Store};
use io_uring::{IoUring, opcode, types};

use super::runs;

const DEPTH: usize = 256;
const LONGEST_RUN: usize = 256;

pub struct Direct {
    file: File,
    blocks: u64,
    ring: IoUring,
}

impl Direct {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let flags = libc::O_DIRECT | libc::O_EXCL;
        let mut file = match File::options().read(true).write(true).custom_flags(flags).open(path) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                bail!("it is mounted, or already open")
            }
            other => other.context("cannot open it")?,
        };
        // O_EXCL guards only block devices.
        if file.metadata()?.is_file() {
            let lock = rustix::fs::FlockOperation::NonBlockingLockExclusive;
            rustix::fs::flock(&file, lock).context("it is already open")?;
        }
        let blocks = file.seek(SeekFrom::End(0))? / BLOCK_LEN as u64;
        Ok(Self {
            file,
            blocks,
            ring: IoUring::new(DEPTH as u32).context("the kernel refuses io_uring")?,
        })
    }

    /// # Safety
    ///
    /// Each pointer must lead to a block that is borrowed for the call, and mutably for a read.
    #[allow(unsafe_code)]
    unsafe fn transfer(&mut self, blocks: &[(u64, *mut Block)], is_write: bool) -> io::Result<()> {
        let vector = |(_, block): &(u64, *mut Block)| libc::iovec {
            iov_base: block.cast(),
            iov_len: BLOCK_LEN,
        };
        let (vectors, file) =
            (blocks.iter().map(vector).collect::<Vec<_>>(), types::Fd(self.file.as_raw_fd()));
        for group in runs(blocks, LONGEST_RUN).chunks(DEPTH) {
            for run in group {
                let (start, count) = (vectors[run.clone()].as_ptr(), run.len() as u32);
                let offset = blocks[run.start].0 * BLOCK_LEN as u64;
                let entry = match is_write {
                    true => opcode::Writev::new(file, start, count).offset(offset).build(),
                    false => opcode::Readv::new(file, start, count).offset(offset).build(),
                };
                let entry = entry.user_data((run.len() * BLOCK_LEN) as u64);
                // SAFETY: the vectors and the blocks outlast the wait for every entry, below.
                unsafe { self.ring.submission().push(&entry) }.expect("the ring holds a group");
            }
            self.wait(group.len())?;
        }
        Ok(())
    }

    /// Returns only when the kernel has let go of all buffers.
    fn wait(&mut self, mut count: usize) -> io::Result<()> {
        let mut outcome = Ok(());
        while count > 0 {
            // It can only be interrupted or short of memory, and either passes.
            _ = self.ring.submit_and_wait(count);
            for done in self.ring.completion() {
                count -= 1;
                if done.result() < 0 {
                    outcome = Err(io::Error::from_raw_os_error(-done.result()));
                } else if done.result() as u64 != done.user_data() {
                    outcome = Err(io::Error::other("a request was cut short"));
                }
            }
        }
        outcome
    }
}

#[allow(unsafe_code)]
impl Store for Direct {
    fn blocks(&self) -> u64 {
        self.blocks
    }

    fn read(&mut self, blocks: &mut [(u64, &mut Block)]) -> io::Result<()> {
        let blocks: Vec<_> = blocks.iter_mut().map(|(at, block)| (*at, &raw mut **block)).collect();
        // SAFETY: the blocks are borrowed mutably.
        unsafe { self.transfer(&blocks, false) }
    }

    fn write(&mut self, blocks: &[(u64, &Block)]) -> io::Result<()> {
        let blocks: Vec<_> =
            blocks.iter().map(|&(at, block)| (at, (&raw const *block).cast_mut())).collect();
        // SAFETY: the blocks are borrowed, and a write only reads them.
        unsafe { self.transfer(&blocks, true) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.sync_data()
    }
}
