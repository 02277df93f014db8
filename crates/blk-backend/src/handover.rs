//! Gives an image's lock up to the daemon that its guest has moved to.
//!
//! A VMM tells us nothing when it migrates or saves a guest that is paused. So the next daemon asks,
//! by a lock of its own on the image, and we have to look for that.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::Disk;

const INTERVAL: Duration = Duration::from_millis(250);
/// On a network file system each look is a request, so looking may take only this part of the time.
const DUTY_CYCLE: u32 = 200;

/// By file system. Each has a thread, so that one that hangs holds up no other.
static DISKS: Mutex<BTreeMap<u64, Vec<Weak<Disk>>>> = Mutex::new(BTreeMap::new());

/// From now on, the disk's lock goes to a daemon that asks for it while no queue runs here.
pub fn hand_over_on_request(disk: &Arc<Disk>, prepare_thread: fn()) -> io::Result<()> {
    let Some(image) = disk.image().filter(|image| image.locks_others_out()) else { return Ok(()) };
    let (file_system, mut disks) = (image.file.file_system, disks());
    if !disks.contains_key(&file_system) {
        thread::Builder::new().name("handover".into()).spawn(move || {
            prepare_thread();
            watch(file_system);
        })?;
    }
    // Its image may have moved from another file system.
    let is_other = |other: &Weak<Disk>| other.as_ptr() != Arc::as_ptr(disk);
    disks
        .iter_mut()
        .filter(|_| disk.operation().is_some())
        .for_each(|(_, all)| all.retain(is_other));
    disks.entry(file_system).or_default().push(Arc::downgrade(disk));
    Ok(())
}

fn watch(file_system: u64) {
    let mut pause = INTERVAL;
    loop {
        thread::sleep(pause);
        let mut all = disks();
        let here = all.entry(file_system).or_default();
        here.retain(|disk| disk.strong_count() > 0);
        if here.is_empty() {
            all.remove(&file_system);
            return;
        }
        let (here, start) = (here.clone(), Instant::now());
        drop(all);
        let wanted = here.iter().filter_map(Weak::upgrade).filter(|disk| disk.is_asked_for());
        let wanted: Vec<Arc<Disk>> = wanted.collect();
        pause = (start.elapsed() * DUTY_CYCLE).clamp(INTERVAL, 8 * INTERVAL);
        wanted.iter().for_each(|disk| disk.hand_over_if_at_rest());
    }
}

fn disks() -> MutexGuard<'static, BTreeMap<u64, Vec<Weak<Disk>>>> {
    DISKS.lock().expect("nothing panics under this lock")
}
