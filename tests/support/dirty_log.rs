//! A VMM's log of the pages that the daemon writes.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use gangway_pmd::raw::{Connection, Queue};
use vhost::{VhostBackend, VhostUserDirtyLogRegion, VringConfigData};

const VHOST_F_LOG_ALL: u64 = 1 << 26;
/// Enough for 8 GiB of guest addresses.
const LOG_LEN: u64 = 256 << 10;

pub struct DirtyLog(pub File);

impl DirtyLog {
    pub fn share(connection: &Connection) -> Self {
        let file =
            File::from(rustix::fs::memfd_create("log", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        file.set_len(LOG_LEN).unwrap();
        let region = VhostUserDirtyLogRegion {
            mmap_size: LOG_LEN,
            mmap_offset: 0,
            mmap_handle: file.as_raw_fd(),
        };
        connection.frontend.set_log_base(0, Some(region)).unwrap();
        Self(file)
    }

    /// Shares a log and switches it on, for the device and for its first queues.
    pub fn start(connection: &Connection, queues: &[&Queue]) -> Self {
        let log = Self::share(connection);
        Self::switch_on(connection, queues);
        log
    }

    pub fn switch_on(connection: &Connection, queues: &[&Queue]) {
        connection.frontend.set_features(connection.features() | VHOST_F_LOG_ALL).unwrap();
        for (index, queue) in queues.iter().enumerate() {
            let ring = VringConfigData {
                flags: 1,
                log_addr: Some(queue.ring.parts().used),
                ..connection.describe(queue)
            };
            connection.frontend.set_vring_addr(index, &ring).unwrap();
        }
    }

    /// The numbers of the marked pages, which are then clean again.
    pub fn take(&self) -> Vec<u64> {
        let mut bits = vec![0; LOG_LEN as usize];
        self.0.read_exact_at(&mut bits, 0).unwrap();
        self.0.write_all_at(&vec![0; bits.len()], 0).unwrap();
        (0..8 * LOG_LEN).filter(|page| bits[*page as usize / 8] & 1 << (page % 8) != 0).collect()
    }
}
