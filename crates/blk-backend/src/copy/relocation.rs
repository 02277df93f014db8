//! Carries a disk's image to another file or block device, byte for byte, while its guest goes on.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use gangway_poll::Pool;
use gangway_qcow2::Medium;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use super::Subject;
use super::copier::Copier;
use super::draft::Draft;
use crate::store::{Identity, ImageFile};
use crate::tracker::{Aim, Tracker};
use crate::{DiskId, Image, ImageOptions};

/// The guest is held once so little is left.
const LAST_LEN: u64 = 1 << 20;
/// If a round has copied more, the last sync could be a long one, and another round follows.
const QUIET_ROUND_LEN: u64 = 8 << 20;
const MOST_ROUNDS: usize = 4;
/// A device may have to write all of a hole.
const MAX_HOLE_LEN: u64 = 16 << 20;

pub struct Relocation {
    subject: Subject,
    image: Arc<Image>,
    draft: Draft,
}

impl Relocation {
    /// With `may_overwrite`, the target can be a block device.
    pub fn prepare(subject: Subject, may_overwrite: bool) -> io::Result<Self> {
        let image = subject.image()?;
        let draft = Draft::new(&subject.operation.path, &image, may_overwrite)?;
        let (target, len) = (&draft.file, image.file.len());
        if target.can_grow() {
            target.grow(len)?;
        }
        if target.len() < len {
            return Err(io::Error::other(format!("that device has fewer than {len} bytes")));
        }
        if target.can_grow() && !subject.disk.options.discard && image.holes_and_room()?.0 == 0 {
            // Not every store can reserve room.
            let _ = fallocate(target.handle(false), FallocateFlags::KEEP_SIZE, 0, len);
        }
        Ok(Self { subject, image, draft })
    }

    /// Once the new image is whole and durable, it calls `commit`, with the guest held. If that
    /// succeeds the disk goes on there, and the result is the ID by which its guest knows it.
    pub fn run(
        self,
        pollers: &Pool,
        commit: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<DiskId> {
        self.copy(pollers)?;
        let (Self { subject, image, draft }, id) = (&self, self.subject.disk.known_as());
        if draft.file.can_grow() {
            draft.file.grow(image.file.len())?;
        }
        if let Some(backing) = image.qcow2.as_ref().and_then(|it| it.relative_backing.as_ref()) {
            gangway_qcow2::set_backing_name(&*draft.file, backing)?;
        }
        Identity::bequeath(id, draft.file.handle(false));
        draft.file.sync()?;
        subject.operation.ensure_running()?;

        let Self { subject, image, draft: Draft { file, mut name } } = self;
        name.publish()?;
        drop(file);
        let options = ImageOptions { is_incoming: false, ..image.options.clone() };
        let heir = Image::open(&subject.operation.path, &options).map_err(io::Error::other)?;
        subject.disk.change_image(heir, || subject.operation.commit().and_then(|()| commit()))?;
        name.keep();
        // The guest goes on before the old image is closed.
        drop((subject, image));
        Ok(id)
    }

    /// Returns with the disk held, and nothing left.
    fn copy(&self, pollers: &Pool) -> io::Result<()> {
        let (Subject { disk, operation }, source, target) =
            (&self.subject, &self.image.file, &self.draft.file);
        let most = source.len().max(self.image.len()).max(target.len());
        let tracker = operation.track(source, Tracker::new(Aim::Present, 0, most))?;
        // Only now, since a qcow2 file grows. The rest of a larger device must not show old data.
        tracker.add(&(0..source.len().max(target.len())));
        let mut mirror = Mirror {
            copier: Copier::new(&self.subject, Arc::clone(&tracker), target, pollers),
            source,
            target,
        };

        let (mut position, end) = (0, source.len().max(target.len()));
        while let Some(next) = tracker.next(position).filter(|_| position < end) {
            position = mirror.step(next, target.can_grow())?;
        }
        for _ in 0..MOST_ROUNDS {
            target.sync().and_then(|()| disk.sync())?;
            let before = operation.progress().0;
            tracker.set_brake(true);
            mirror.catch_up(LAST_LEN)?;
            tracker.set_brake(false);
            if operation.progress().0 - before <= QUIET_ROUND_LEN {
                break;
            }
        }
        operation.hold()?;
        operation.await_calm()?;
        mirror.catch_up(0)
    }
}

struct Mirror<'a> {
    copier: Copier<'a>,
    source: &'a ImageFile,
    target: &'a ImageFile,
}

impl Mirror<'_> {
    fn catch_up(&mut self, tolerated: u64) -> io::Result<()> {
        let (tracker, mut position) = (Arc::clone(&self.copier.tracker), 0);
        while tracker.left_len() > tolerated {
            position = tracker.next(position).map_or(Ok(0), |next| self.step(next, false))?;
        }
        Ok(())
    }

    /// Copies the first piece of `next`, and returns where that ends. `is_blank` is about the target.
    fn step(&mut self, next: Range<u64>, is_blank: bool) -> io::Result<u64> {
        let (source, target) = (self.source, self.target);
        let hole_len = || source.end_of_hole(next.start).saturating_sub(next.start);
        let most =
            if is_blank { u64::MAX } else { MAX_HOLE_LEN.max(self.copier.tracker.chunk_len) };
        let (piece, is_hole) = self.copier.piece(next.clone(), hole_len().min(most));
        // First, so that any later write puts it back.
        self.copier.tracker.strike_off(&piece);
        let end = if target.can_grow() { source.len() } else { target.len() };
        let bytes = piece.start..piece.end.min(end).max(piece.start);
        let may_unmap = self.copier.may_unmap();
        let zero =
            |bytes: Range<u64>| if is_blank { Ok(()) } else { target.zero(bytes, may_unmap) };
        if source.len() > end && !target.can_grow() {
            return Err(Errno::NOSPC.into());
        } else if !is_hole {
            let write = |at, bytes: &[u8], is_zero| match is_zero {
                true => zero(at..at + bytes.len() as u64),
                false => target.write(at, bytes),
            };
            self.copier.copy(bytes, |at, bytes| source.read(at, bytes), write)?;
        } else if hole_len() >= piece.end - piece.start {
            zero(bytes)?;
        } else {
            self.copier.tracker.add(&piece);
            return Ok(piece.start);
        }
        self.copier.pace(&piece, is_hole).map(|()| piece.end)
    }
}
