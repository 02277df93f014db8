//! What a daemon tells the next about an uplink's TAP, so that one which has vanished is not made
//! anew in silence. A note is an empty file beside the control socket, and counts until the host reboots.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gangway_net_backend::Location;
use nix::time::{ClockId, clock_gettime};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TapNote {
    Present,
    Moved,
}

/// The default is never kept.
#[derive(Clone, Default)]
pub(super) struct Note(Vec<(TapNote, PathBuf)>);

impl Note {
    /// An operator who gives a namespace knows where the TAP is.
    pub(super) fn on(tap: &Location, control: Option<&Path>) -> Self {
        let Some(control) = control.filter(|_| tap.netns.is_none()) else { return Self::default() };
        let place = |(note, word)| {
            let mut path = control.as_os_str().to_owned();
            path.push(format!(".{word}:{}", tap.name));
            (note, path.into())
        };
        Self([(TapNote::Moved, "moved"), (TapNote::Present, "tap")].map(place).into())
    }

    /// It may block.
    pub(super) fn read(&self) -> Option<TapNote> {
        let uptime = Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME).ok()?);
        let age = |path: &Path| {
            Some(path.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default())
        };
        self.0.iter().find(|(_, path)| age(path).is_some_and(|age| age < uptime)).map(|it| it.0)
    }

    /// A failure costs only a warning after the next start. It may block.
    pub(super) fn write(&self, wanted: Option<TapNote>) {
        for (note, path) in &self.0 {
            let _ = if wanted == Some(*note) {
                File::create(path).map(drop)
            } else {
                fs::remove_file(path)
            };
        }
    }
}
