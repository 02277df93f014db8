//! `gangway check`: finds the mistakes in a configuration, and changes nothing.

use anyhow::bail;
use gangway_blk_backend::{Image, ImageOptions};

use crate::config::{Config, StoreSpec};

pub fn run(config: &Config) -> anyhow::Result<()> {
    config.check()?;
    for spec in &config.blk {
        let StoreSpec::Image { path, options } = &spec.store else { continue };
        // The daemon may be running, and hold the lock.
        let image = Image::open(path, ImageOptions { read_only: true, lock: false, ..*options })?;
        if let Some(format) = image.resembles {
            bail!("the image {} {format}", path.display());
        }
    }
    config.warnings().for_each(|warning| eprintln!("gangway: warning: {warning}"));
    Ok(())
}
