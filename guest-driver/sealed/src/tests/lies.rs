//! A store that flips, swaps, replays and tears blocks, or lies about flushes.

use fastrand::Rng;

use super::mocks::Blocks;
use super::model::read_tag;
use super::*;

fn tamper(rng: &mut Rng, blocks: &mut Blocks, old: &Blocks) {
    for _ in 0..rng.usize(1..20) {
        let [one, other] = [(); 2].map(|()| *rng.choice(blocks.keys()).unwrap());
        let earlier = old.get(&one).cloned().unwrap_or(vec![0; BLOCK_LEN]);
        let (theirs, block) = (blocks[&other].clone(), blocks.get_mut(&one).unwrap());
        match rng.u8(..4) {
            0 => block[rng.usize(..BLOCK_LEN)] ^= 1 << rng.u8(..8),
            1 => *block = earlier,
            2 => block[..512].copy_from_slice(&earlier[..512]),
            _ => {
                let ours = std::mem::replace(block, theirs);
                blocks.insert(other, ours);
            }
        }
    }
}

/// Returns how many reads failed. All others must agree with one of the states.
fn count_failures(disk: &mut Disk, states: &[Vec<u32>]) -> usize {
    let tags: Vec<_> = (0..disk.blocks()).map(|index| read_tag(disk, index)).collect();
    let agrees = |state: &Vec<u32>| {
        tags.iter().zip(state).all(|(read, tag)| match read {
            Ok(read) => read == tag,
            Err(error) => matches!(error, Error::Tampered { .. }),
        })
    };
    assert!(states.iter().any(agrees), "a read returned wrong data");
    tags.iter().filter(|it| it.is_err()).count()
}

#[test]
fn reads_are_right_or_fail_while_the_disk_is_open_and_after_a_reboot() {
    let (mut failures, mut refusals) = (0, 0);
    for seed in 0..300 {
        let (host, mut model) = (Host::formatted(400, true), Model::new(seed, 400));
        let mut disk = host.open().unwrap();
        model.work(&mut disk, 100).unwrap();
        let old = host.snapshot();
        model.work(&mut disk, 100).unwrap();
        model.flush(&mut disk).unwrap();
        tamper(&mut model.rng, &mut host.state().blocks, &old);
        failures += count_failures(&mut disk, &[model.current()]);
        match host.open() {
            Ok(mut disk) => {
                let failures = count_failures(&mut disk, &[model.current()]);
                assert_eq!(
                    verify(host.store(), &host.identity, Some(&mut host.clone())).is_err(),
                    failures > 0
                );
            }
            Err(_) => refusals += 1,
        }
    }
    assert!(failures > 300 && (20..280).contains(&refusals), "{failures} and {refusals}");
}

#[test]
fn lies_about_flushes_give_errors_or_without_a_witness_one_whole_earlier_state() {
    let mut refusals = 0;
    for seed in 0..400 {
        let is_witnessed = seed % 2 == 0;
        let (host, mut model) = (Host::formatted(400, is_witnessed), Model::new(seed, 400));
        let (mut disk, mut states) = (host.open().unwrap(), Vec::new());
        model.work(&mut disk, 100).unwrap();
        for round in 0..3 + seed % 7 {
            model.write(&mut disk, &[seed, round]).unwrap();
            states.push(model.current());
            model.flush(&mut disk).unwrap();
            // Each slot first gets one of these states.
            host.state().ignores_flushes = round > 0;
        }
        host.cut_power(&mut model.rng);
        let allowed = if is_witnessed { &states[states.len() - 1..] } else { &states };
        match host.open() {
            Ok(mut disk) => _ = count_failures(&mut disk, allowed),
            Err(_) => refusals += 1,
        }
    }
    assert!((20..390).contains(&refusals), "{refusals}");
}

#[test]
fn damage_to_the_last_write_passes_for_a_power_cut_only_if_the_disk_was_not_closed() {
    for is_closed in [false, true] {
        let (host, mut model) = (Host::formatted(100, false), Model::new(1, 100));
        let (mut disk, blank) = (host.open().unwrap(), host.snapshot());
        model.write(&mut disk, &[7]).unwrap();
        if is_closed { disk.close() } else { model.flush(&mut disk) }.unwrap();
        let data = host.snapshot().into_keys().find(|at| !blank.contains_key(at)).unwrap();
        host.state().blocks.get_mut(&data).unwrap()[0] ^= 1;
        let read = read_tag(&mut host.open().unwrap(), 7);
        assert_eq!(read.ok(), (!is_closed).then_some(0));
    }
}
