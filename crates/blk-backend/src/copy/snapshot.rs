//! Standalone copies of disks, all as they were at one moment.

use std::io;
use std::sync::Arc;

use gangway_poll::Pool;
use gangway_qcow2::{Chain, Layer, Medium};

use super::copier::Copier;
use super::draft::{Draft, Unsynced};
use super::subject::{Subject, hold};
use crate::Image;
use crate::tracker::{Aim, Tracker};

/// Makes all files or none. Returns for each whether it is a reflink. Each thread that copies first
/// calls `prepare_thread`.
pub fn snapshot(
    subjects: &[Subject],
    may_reflink: bool,
    pollers: &Pool,
    prepare_thread: fn(),
) -> io::Result<Vec<bool>> {
    let mut shots = subjects.iter().map(Shot::new).collect::<io::Result<Vec<_>>>()?;
    hold(subjects)?;
    shots.iter_mut().try_for_each(|shot| shot.take(may_reflink))?;
    subjects.iter().try_for_each(|subject| subject.operation.release())?;

    let develop = |shot: &Shot<'_>| {
        prepare_thread();
        shot.develop(pollers).inspect_err(|error| {
            let cause = format!("{}: {error}", shot.subject.operation.path.display());
            subjects.iter().for_each(|subject| _ = subject.operation.cancel(&cause));
        })
    };
    std::thread::scope(|scope| {
        let start = |shot| {
            std::thread::Builder::new()
                .name("copy".into())
                .spawn_scoped(scope, move || develop(shot))
        };
        let started = shots.iter().map(start).try_for_each(|thread| thread.map(drop));
        started.inspect_err(|error| {
            subjects.iter().for_each(|it| _ = it.operation.cancel(&error.to_string()))
        })
    })?;
    subjects.iter().try_for_each(|subject| subject.operation.commit())?;
    shots.iter_mut().try_for_each(|shot| shot.draft.name.publish())?;
    let keep = |shot: Shot<'_>| {
        shot.draft.name.keep();
        shot.tracker.is_none()
    };
    Ok(shots.into_iter().map(keep).collect())
}

struct Shot<'a> {
    subject: &'a Subject,
    image: Arc<Image>,
    draft: Draft,
    /// Unless a reflink has done it all.
    tracker: Option<Arc<Tracker>>,
}

impl<'a> Shot<'a> {
    fn new(subject: &'a Subject) -> io::Result<Self> {
        let image = subject.image()?;
        Ok(Self {
            subject,
            draft: Draft::new(&subject.operation.path, &image, false)?,
            image,
            tracker: None,
        })
    }

    /// The disk must be held.
    fn take(&mut self, may_reflink: bool) -> io::Result<()> {
        let stands_alone = self.image.qcow2.as_ref().is_none_or(|it| it.backing_files.is_empty());
        let [from, to] = [&self.image.file, &self.draft.file].map(|file| file.handle(false));
        if !(may_reflink && stands_alone && rustix::fs::ioctl_ficlone(to, from).is_ok()) {
            let tracker = Tracker::new(Aim::Past, self.image.len(), self.image.len());
            self.tracker = Some(self.subject.operation.track(&self.image.file, tracker)?);
        }
        Ok(())
    }

    fn develop(&self, pollers: &Pool) -> io::Result<()> {
        let (file, size) = (&self.draft.file, self.image.len());
        let Some(tracker) = &self.tracker else { return file.sync() };
        let copier = Copier::new(self.subject, Arc::clone(tracker), file, pollers);
        // A reflink that has failed may have left something.
        file.grow(0)?;
        if self.image.qcow2.is_some() {
            gangway_qcow2::create(&**file, size)?;
            let layer = Layer::open(Arc::new(Unsynced(Arc::clone(file))), true);
            let chain =
                layer.and_then(|it| Chain::new(vec![it], None, true)).map_err(io::Error::other)?;
            self.copy(copier, |offset, bytes| chain.write(offset, bytes))?;
        } else {
            file.grow(size)?;
            self.copy(copier, |offset, bytes| file.write(offset, bytes))?;
            // Direct I/O may have filled the last block up.
            file.grow(size)?;
        }
        file.sync()
    }

    fn copy(
        &self,
        mut copier: Copier<'_>,
        write: impl Fn(u64, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let within = |bytes: &std::ops::Range<u64>| bytes.start..bytes.end.min(self.image.len());
        while let Some(next) = copier.tracker.next(0) {
            let (piece, is_hole) = copier.piece(next.clone(), self.image.hole_len(within(&next))?);
            if !is_hole {
                let write =
                    |at, bytes: &[u8], is_zero| if is_zero { Ok(()) } else { write(at, bytes) };
                copier.copy(within(&piece), |at, bytes| self.image.read(at, bytes), write)?;
            }
            copier.tracker.strike_off(&piece);
            copier.pace(&piece, is_hole)?;
        }
        Ok(())
    }
}
