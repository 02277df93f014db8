//! A disk under an operation, and how to hold it still.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use crate::{Disk, Image, Operation, Purpose};

/// A disk, and the operation that it has now. That ends when this is dropped, unless it is a pause.
pub struct Subject {
    pub disk: Arc<Disk>,
    pub operation: Arc<Operation>,
}

impl Subject {
    /// It never waits.
    pub fn begin(disk: Arc<Disk>, purpose: Purpose, path: PathBuf) -> io::Result<Self> {
        Ok(Self { operation: disk.begin(purpose, path)?, disk })
    }

    pub(super) fn image(&self) -> io::Result<Arc<Image>> {
        self.disk.image().ok_or(io::Error::other("it has no image"))
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        if self.operation.purpose != Purpose::Pause {
            self.operation.finish();
        }
    }
}

/// Returns at a moment when none of the disks has a request in flight, and keeps them so.
pub(super) fn hold(subjects: &[Subject]) -> io::Result<()> {
    // So that little is left to write while the guests wait.
    subjects.iter().try_for_each(|it| it.disk.sync())?;
    subjects.iter().try_for_each(|it| it.operation.hold())?;
    subjects.iter().try_for_each(|it| it.operation.await_calm())
}

/// On success, all that the disks have acknowledged is durable, and they stay still until their
/// operations are cancelled.
pub fn pause(subjects: &[Subject]) -> io::Result<()> {
    hold(subjects)?;
    subjects.iter().try_for_each(|it| it.disk.sync())?;
    subjects.iter().try_for_each(|it| it.operation.rest())
}
