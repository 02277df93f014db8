//! The block device.

mod coarse_stores;
mod durability;
mod erasing;
mod faults;
mod images;
mod libblkio;
mod linux;
mod qcow2;
mod rates;
mod requests;
mod resizing;

use std::path::Path;

use crate::support::*;

const SECTORS: u64 = IMAGE_LEN as u64 / 512;

/// A daemon for each way of doing I/O: inline, cached and direct.
fn each_engine(check: impl Fn(&Host)) {
    for (parent, direct) in [("/dev/shm", "off"), ("/var/tmp", "off"), ("/var/tmp", "on")] {
        check(&Host::start_in(
            scratch_in(parent),
            &format!("--blk socket=disk.sock,path=disk.img,direct={direct}"),
        ));
    }
}

/// `more` goes on with further keys, or further flags.
fn serve(store: &Path, more: &str) -> Host {
    Host::start(&format!("--blk socket=disk.sock,path={}{more}", store.display()))
}
