//! Random work on images that qemu-img has made, on a store that loses power. qemu-img is the judge.

use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{fs, io};

use fastrand::Rng;
use gangway_qcow2::{Chain, Layer, Medium, Place, Zeroing};

const SECTOR: usize = 512;
const SIZE: usize = 3 << 20;
const OPTIONS: [&str; 6] = [
    "cluster_size=64k",
    "cluster_size=512,refcount_bits=64",
    "cluster_size=4k,compat=0.10",
    "cluster_size=1k,refcount_bits=1",
    "cluster_size=16k,refcount_bits=4,lazy_refcounts=on",
    "cluster_size=2M",
];

/// A file that notes what a power cut could leave of it, just before each sync.
#[derive(Default)]
struct Store(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    bytes: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<(usize, [u8; SECTOR])>,
    /// One of the possible outcomes so far, and how many there have been.
    wreck: (Vec<u8>, usize),
    dice: Rng,
    /// After so many writes, the store is full for one.
    luck: Option<usize>,
}

impl Contents {
    fn cut_power(&mut self) {
        self.wreck.1 += 1;
        if self.dice.usize(..self.wreck.1) == 0 {
            let mut wreck = self.durable.clone();
            wreck.resize(if self.dice.bool() { self.bytes.len() } else { wreck.len() }, 0);
            let odds = self.dice.f64();
            for (at, sector) in self.unsynced.iter().filter(|_| self.dice.f64() < odds) {
                if let Some(place) = wreck.get_mut(*at..at + SECTOR) {
                    place.copy_from_slice(sector);
                }
            }
            self.wreck.0 = wreck;
        }
    }
}

impl Store {
    fn of(path: &Path, seed: u64) -> Arc<Self> {
        let bytes = fs::read(path).unwrap();
        Arc::new(Self(Mutex::new(Contents {
            durable: bytes.clone(),
            bytes,
            dice: Rng::with_seed(seed),
            ..Contents::default()
        })))
    }
}

impl Medium for Store {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.lock().unwrap().bytes.len() as u64)
    }

    fn can_grow(&self) -> bool {
        true
    }

    fn grow(&self, size: u64) -> io::Result<()> {
        self.0.lock().unwrap().bytes.resize(size as usize, 0);
        Ok(())
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let contents = self.0.lock().unwrap();
        let stored = contents.bytes.get(offset as usize..).unwrap_or_default();
        let len = stored.len().min(bytes.len());
        bytes[..len].copy_from_slice(&stored[..len]);
        bytes[len..].fill(0);
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (contents, start) = (&mut *self.0.lock().unwrap(), offset as usize);
        if contents
            .luck
            .take_if(|luck| std::mem::replace(luck, luck.saturating_sub(1)) == 0)
            .is_some()
        {
            return Err(io::ErrorKind::StorageFull.into());
        }
        contents.bytes[start..][..bytes.len()].copy_from_slice(bytes);
        for at in (start / SECTOR * SECTOR..start + bytes.len()).step_by(SECTOR) {
            contents.unsynced.push((at, *contents.bytes[at..].first_chunk().unwrap()));
        }
        Ok(())
    }

    fn zero(&self, range: Range<u64>, _: bool) -> io::Result<()> {
        self.write(range.start, &vec![0; (range.end - range.start) as usize])
    }

    fn sync(&self) -> io::Result<()> {
        let contents = &mut *self.0.lock().unwrap();
        contents.cut_power();
        contents.durable.resize(contents.bytes.len(), 0);
        for (at, sector) in contents.unsynced.drain(..) {
            contents.durable[at..][..SECTOR].copy_from_slice(&sector);
        }
        Ok(())
    }
}

fn qemu_img(directory: &Path, line: &str) -> (i32, String) {
    let output =
        Command::new("qemu-img").args(line.split(' ')).current_dir(directory).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8_lossy(&output.stderr).into_owned())
}

/// Returns what qemu-img reads from `image`, which may have leaked clusters unless it `is_tidy`.
#[track_caller]
fn judge(directory: &Path, image: &[u8], is_tidy: bool) -> Vec<u8> {
    fs::write(directory.join("judged"), image).unwrap();
    let (code, complaints) = qemu_img(directory, "check -f qcow2 judged");
    assert!(code == 0 || code == 3 && !is_tidy, "{complaints}");
    assert_eq!(qemu_img(directory, "convert -f qcow2 judged flat").0, 0);
    fs::read(directory.join("flat")).unwrap()
}

/// Makes the file `top`, over a compressed base or compressed itself, and returns the disk's bytes.
fn make_images(directory: &Path, options: &str, dice: &mut Rng) -> Vec<u8> {
    let mut disk: Vec<u8> =
        (0..SIZE + (1 << 19)).map(|at| (at / 700) as u8 * u8::from(at >> 18 != 2)).collect();
    fs::write(directory.join("raw"), &disk).unwrap();
    let lines = match dice.bool() {
        true => vec![format!("convert -c -O qcow2 -o {options} raw top")],
        false => {
            disk.truncate(SIZE);
            vec![
                "convert -c -O qcow2 raw base".into(),
                format!("create -f qcow2 -b base -F qcow2 -o {options} top {SIZE}"),
            ]
        }
    };
    lines.iter().for_each(|line| assert_eq!(qemu_img(directory, line), (0, String::new())));
    disk
}

fn open(directory: &Path, store: &Arc<Store>) -> Chain {
    let mut layers = vec![Layer::open(store.clone(), true).unwrap()];
    if layers[0].backing().is_some() {
        layers.push(Layer::open(Store::of(&directory.join("base"), 0), false).unwrap());
    }
    Chain::new(layers, None, true).unwrap()
}

/// Does one thing to both, as the daemon would, and again if the store is full.
fn act(chain: &Chain, store: &Store, disk: &mut Vec<u8>, dice: &mut Rng) {
    let start = dice.usize(..disk.len() / SECTOR) * SECTOR;
    let most = [2, 20, 600][dice.usize(..3)];
    let end = disk.len().min(start + dice.usize(1..most) * SECTOR);
    let (range, twice) = (start as u64..end as u64, |act: &dyn Fn() -> io::Result<()>| {
        act().or_else(|_| act()).unwrap()
    });
    match dice.u8(..30) {
        0 => {
            disk.resize(disk.len() + end - start, 0);
            twice(&|| chain.grow(disk.len() as u64));
        }
        1..5 => {
            twice(&|| chain.zero(range.clone(), Zeroing::Unmap));
            disk[start..end].fill(0);
        }
        5..8 => {
            twice(&|| chain.zero(range.clone(), Zeroing::Discard));
            let old = disk[start..end].to_vec();
            chain.read(range.start, &mut disk[start..end]).unwrap();
            assert!(old.iter().zip(&disk[start..end]).all(|(old, new)| new == old || *new == 0));
        }
        _ => {
            disk[start..end].fill(dice.u8(1..));
            twice(&|| match chain
                .map(range.clone())
                .map(|extent| (extent.place, extent.len as usize))
            {
                Some((Place::Data { layer: 0, offset }, len)) if len == end - start => {
                    store.write(offset, &disk[start..end])
                }
                _ => chain.write(range.start, &disk[start..end]),
            });
        }
    }
}

#[test]
fn a_power_cut_corrupts_nothing_and_loses_nothing_that_was_synced() {
    for seed in 0..24 {
        let (mut dice, options) = (Rng::with_seed(seed), OPTIONS[seed as usize % OPTIONS.len()]);
        let (directory, meets_full_store) = (tempfile::tempdir().unwrap(), seed >= 18);
        let directory = directory.path();
        let mut disk = make_images(directory, options, &mut dice);
        let store = Store::of(&directory.join("top"), seed);
        for _ in 0..8 {
            let (chain, mut versions) = (open(directory, &store), vec![disk.clone()]);
            for _ in 0..12 {
                store.0.lock().unwrap().luck = meets_full_store.then(|| dice.usize(..8));
                act(&chain, &store, &mut disk, &mut dice);
                versions.push(disk.clone());
            }
            store.sync().unwrap();
            let wreck =
                judge(directory, &std::mem::take(&mut store.0.lock().unwrap().wreck).0, false);
            assert!(wreck.len() >= versions[0].len());
            for (number, sector) in wreck.chunks(SECTOR).enumerate() {
                let has = |version: &Vec<u8>| version.chunks(SECTOR).nth(number) == Some(sector);
                assert!(
                    versions.iter().any(has),
                    "seed {seed}: sector {number} was never written so"
                );
            }
        }
        let mut read = vec![0; disk.len()];
        open(directory, &store).read(0, &mut read).unwrap();
        let judged = judge(directory, &store.0.lock().unwrap().bytes, !meets_full_store);
        assert!(read == disk && judged == disk, "seed {seed}");
    }
}

#[test]
fn threads_that_share_clusters_and_tables_lose_none_of_each_others_writes() {
    for options in OPTIONS {
        let directory = tempfile::tempdir().unwrap();
        let mut disk =
            make_images(directory.path(), options, &mut Rng::with_seed(options.len() as u64));
        let store = Store::of(&directory.path().join("top"), 0);
        let chain = &open(directory.path(), &store);
        disk.chunks_mut(3 * SECTOR)
            .enumerate()
            .for_each(|(at, part)| part[..SECTOR].fill(at as u8));
        std::thread::scope(|scope| {
            for thread in 0..8 {
                let mut parts = disk.chunks(3 * SECTOR).enumerate().skip(thread).step_by(8);
                let write = |(at, part): (usize, &[u8])| {
                    chain.write((3 * SECTOR * at) as u64, &part[..SECTOR])
                };
                scope.spawn(move || parts.try_for_each(write).unwrap());
            }
        });
        assert!(judge(directory.path(), &store.0.lock().unwrap().bytes, true) == disk, "{options}");
    }
}
