//! Keeps a guest from carrying on with another disk than the one that it had.
//!
//! Its VMM connects again by the socket's path, which may be another tenant's by then.

use std::collections::VecDeque;
use std::sync::Mutex;

use gangway_session::Arrival;
use gangway_vring::{DeviceStamp, FileId};

use crate::{Disk, DiskId};

/// A socket has one VMM at a time, so few can be waiting to come back.
const REMEMBERED: usize = 4;

#[derive(Debug, thiserror::Error)]
#[error(
    "its guest was running on another disk, with the ID {0}. Stop that VMM or, if this is that disk's data, set resumes={0}"
)]
pub(crate) struct Stranger(DiskId);

/// The disks that the last guests at one socket path have had, each by the file of its memory. A
/// guest that resets its device makes its VMM drop the inflight log, and is then known only by that.
#[derive(Default)]
pub struct PastGuests(Mutex<VecDeque<(FileId, DeviceStamp)>>);

impl PastGuests {
    /// A VMM reads the configuration when a device is plugged in, and not when it connects again.
    pub(crate) fn admit(
        &self,
        guest: Arrival,
        has_read_config: bool,
        disk: &Disk,
    ) -> Result<(), Stranger> {
        let mut past = self.0.lock().expect("nothing panics under this lock");
        let position = past.iter().position(|&(memory, _)| Some(memory) == guest.memory);
        let remembered = position.and_then(|position| past.remove(position));
        let had = match (guest.stamp, remembered) {
            ([0, _], Some((_, stamp))) if !has_read_config => stamp,
            (stamp, _) => stamp,
        };
        let is_welcome = had[0] == 0 || disk.succeeds(had);
        let has = if is_welcome { disk.stamp() } else { had };
        guest.memory.inspect(|&memory| past.push_front((memory, has)));
        past.truncate(REMEMBERED);
        if is_welcome { Ok(()) } else { Err(Stranger(DiskId(had[0]))) }
    }
}
