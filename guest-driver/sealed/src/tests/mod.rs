//! Seeded tests against a model, with tiny limits.

mod crashes;
mod lies;
mod mocks;
mod model;
mod witnessed;

use mocks::Host;
use model::Model;

use crate::geometry::Geometry;
use crate::*;

#[test]
fn random_work_matches_the_model_in_each_mode_and_at_each_height_of_the_map() {
    for (seed, blocks) in (0..).zip([1, 102, 103, 400, 10_405]) {
        for is_witnessed in [false, true] {
            let (host, mut model) =
                (Host::formatted(blocks, is_witnessed), Model::new(seed, blocks));
            for _ in 0..4 {
                let mut disk = host.open().unwrap();
                model.work(&mut disk, 1000).unwrap();
                model.flush(&mut disk).unwrap();
                model.assert_is_current(&mut disk);
            }
            let in_use = model.current().iter().filter(|&&tag| tag != 0).count() as u64;
            assert_eq!(verify(host.store(), &host.identity, None).unwrap(), in_use);
        }
        let (host, mut model) = (Host::new(blocks, false), Model::new(seed, blocks));
        let mut disk = open(host.store(), &host.identity, Mode::Scratch).unwrap();
        model.work(&mut disk, 3000).unwrap();
        model.assert_is_current(&mut disk);
        assert!(!holds_data(&mut *host.store()).unwrap());
    }
}

#[test]
fn a_full_disk_can_be_overwritten_for_ever() {
    for blocks in [1, 9, 64, 103, 500] {
        let (host, mut model) = (Host::formatted(blocks, false), Model::new(blocks, blocks));
        let mut disk = host.open().unwrap();
        for step in 0..20 * blocks {
            model.write(&mut disk, &[step * 101 % blocks]).unwrap();
            if step % 4 == 0 {
                model.flush(&mut disk).unwrap();
            }
        }
        model.assert_is_current(&mut disk);
    }
}

#[test]
fn a_store_that_is_full_at_times_loses_nothing() {
    let (host, mut model) = (Host::formatted(300, false), Model::new(1, 300));
    let (mut disk, mut failures) = (host.open().unwrap(), 0);
    for round in 0..3000 {
        host.state().room = [0, 1, 3, usize::MAX][round % 4];
        failures += model
            .work(&mut disk, 3)
            .inspect_err(|it| assert!(matches!(it, Error::Store(_))))
            .is_err() as u32;
    }
    assert!(failures > 1000);
    model.flush(&mut disk).unwrap();
    model.assert_is_current(&mut host.open().unwrap());
}

#[test]
fn small_writes_reach_the_store_with_their_flush_and_outlast_its_failure() {
    let (host, mut model) = (Host::formatted(100, false), Model::new(1, 100));
    let (mut disk, blank) = (host.open().unwrap(), host.snapshot());
    [3, 4].into_iter().for_each(|index| model.write(&mut disk, &[index]).unwrap());
    assert!(host.snapshot() == blank);
    host.state().room = 0;
    assert!(matches!(model.write(&mut disk, &[5]), Err(Error::Store(_))));
    assert!(matches!(model.flush(&mut disk), Err(Error::Store(_))));
    model.assert_is_current(&mut disk);
    // One write and one flush.
    host.state().room = usize::MAX;
    host.state().steps_left = 2;
    model.flush(&mut disk).unwrap();
    host.cut_power(&mut model.rng);
    model.assert_is_current(&mut host.open().unwrap());
}

#[test]
fn each_mistake_has_its_own_error_and_changes_nothing() {
    let host = Host::formatted(50, false);
    let before = host.snapshot();
    let try_open = |identity| open(host.store(), &identity, Mode::Local).err().unwrap();
    let ours = || host.identity.clone();
    assert!(matches!(try_open(Identity::random(50)), Error::OtherDisk));
    assert!(matches!(try_open(Identity { key: [1; 32].into(), ..ours() }), Error::WrongKey));
    assert!(matches!(try_open(Identity { blocks: 49, ..ours() }), Error::WrongKey));
    assert!(matches!(try_open(Identity { blocks: 51, ..ours() }), Error::TooSmall { .. }));
    assert!(host.snapshot() == before && holds_data(&mut *host.store()).unwrap());
    let mut disk = host.open().unwrap();
    assert!(matches!(disk.read(&mut [(50, &mut { Block::ZERO })]), Err(Error::OutOfRange)));
    assert!(matches!(disk.discard(49..51), Err(Error::OutOfRange)));
    host.state().blocks.get_mut(&0).unwrap()[16] = 2;
    assert!(matches!(host.open(), Err(Error::Version(2))));
    assert!(matches!(Host::new(50, false).open(), Err(Error::NotSealed)));
}

#[test]
fn the_largest_disk_fits_and_the_next_does_not() {
    for room in [20, 1000, 123_456, 1 << 28, 1 << 40] {
        let blocks = largest_disk(room);
        assert!(Geometry { blocks }.store_blocks() <= room);
        assert!(Geometry { blocks: blocks + 1 }.store_blocks() > room);
    }
    assert_eq!(largest_disk(3), 0);
}
