//! Looks at what devices need, without starting them. Any of it may lie on a file system that hangs.

use std::time::Duration;

use gangway_blk_backend::Image;

use crate::config::{Device, Whereabouts};
use crate::threads::{gather, off_thread};

/// Runs `look` on each device, side by side. `None` for those that are left when there has been no
/// answer for `patience`.
pub async fn survey<'a, T: Send + 'static>(
    devices: impl IntoIterator<Item = &'a Device>,
    patience: Duration,
    look: impl Fn(&Device) -> T + Clone + Send + 'static,
) -> Vec<Option<T>> {
    let looks: Vec<_> = (devices.into_iter().cloned().zip(std::iter::repeat(look)))
        .map(|(device, look)| off_thread(move || look(&device)))
        .collect();
    gather(looks, patience).await
}

/// What would keep a device from starting, or from being served well.
pub struct Inspection {
    pub whereabouts: Whereabouts,
    /// Its socket's user or group is unknown, or its image cannot be opened.
    pub obstacle: Option<anyhow::Error>,
    /// Its image does not look raw.
    pub foreign_header: Option<anyhow::Error>,
}

impl Inspection {
    /// It may block.
    pub fn of(device: &Device) -> Self {
        let (header, obstacle) = match device.access().and_then(|_| open_unlocked(device)) {
            Ok(image) => (image.and_then(|image| image.foreign_header()), None),
            Err(error) => (None, Some(error)),
        };
        let foreign_header = header.map(|complaint| device.blame("path", complaint));
        Self { whereabouts: Whereabouts::look_up(device), obstacle, foreign_header }
    }

    /// For a device whose inspection has not come back.
    pub fn unanswered(device: &Device) -> Self {
        let obstacle = Some(device.blame("path", silence(device)));
        Self { whereabouts: Whereabouts::default(), obstacle, foreign_header: None }
    }
}

/// What to say of a device whose files or accounts give no answer.
pub fn silence(device: &Device) -> String {
    match device.image() {
        Some((path, _)) => format!("no answer yet from the store of {}", path.display()),
        None => format!("no answer yet about the socket or the interface of {}", device.name()),
    }
}

/// A running daemon may have the lock.
pub fn open_unlocked(device: &Device) -> anyhow::Result<Option<Image>> {
    let open =
        |(path, options)| Image::inspect(path, options).map_err(|it| device.blame_image(&it));
    device.image().map(open).transpose()
}
