//! `gangway check`: finds the mistakes in a configuration, and changes nothing.

use gangway_blk_backend::{Image, ImageOptions};

use crate::config::{self, BlkSpec, Device, Flags, Spec, StoreSpec};

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let config = flags.load()?;
    config.settings.poll_cpus()?;
    config.devices.iter().try_for_each(check_image)?;
    for (name, warning) in config::warnings(&config.devices) {
        eprintln!("gangway: warning: {name}: {warning}");
    }
    Ok(())
}

pub fn check_image(device: &Device) -> anyhow::Result<()> {
    inspect_image(device)?
}

/// The outer error is that it cannot be opened, and the inner one that it is not raw.
pub fn inspect_image(device: &Device) -> anyhow::Result<anyhow::Result<()>> {
    let Spec::Blk(BlkSpec { store: StoreSpec::Image { path, options }, .. }) = &device.spec else {
        return Ok(Ok(()));
    };
    // The daemon may be running, and hold the lock.
    let image = Image::open(path, ImageOptions { read_only: true, lock: false, ..*options });
    let header = image.map_err(|error| device.blame("path", error))?.foreign_header();
    Ok(header.map_or(Ok(()), |complaint| Err(device.blame("path", complaint))))
}
