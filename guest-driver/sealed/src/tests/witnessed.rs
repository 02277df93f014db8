//! Rollbacks, forks and lost messages.

use super::model::{read_tag, read_tags};
use super::*;

#[test]
fn a_rollback_is_refused_until_the_tenant_accepts_it() {
    for is_witness_lost in [false, true] {
        let (host, mut model) = (Host::formatted(300, true), Model::new(1, 300));
        let mut disk = host.open().unwrap();
        model.work(&mut disk, 100).unwrap();
        model.flush(&mut disk).unwrap();
        let (backup, tags, then) = (host.snapshot(), model.current(), disk.sequence());
        model.write(&mut disk, &[7]).unwrap();
        model.flush(&mut disk).unwrap();
        host.state().blocks = backup;
        let error = host.open().err().unwrap();
        assert!(
            matches!(error, Error::RolledBack { store, witness } if [store, witness] == [then, disk.sequence()])
        );
        if is_witness_lost {
            host.state().record = None;
            assert!(matches!(host.open(), Err(Error::Witness(Refusal::Unknown))));
        }

        let found = sequences(host.store(), &host.identity, Some(&mut host.clone())).unwrap();
        assert_eq!(
            found,
            Sequences { store: then, witness: (!is_witness_lost).then_some(disk.sequence()) }
        );
        let accept = |number| restore(host.store(), &host.identity, &mut host.clone(), number);
        assert!(matches!(accept(then + 1), Err(Error::NotAccepted(_))));
        accept(then).unwrap();
        assert_eq!(read_tags(&mut host.open().unwrap()).unwrap(), tags);
    }
}

#[test]
fn of_two_copies_the_first_can_commit_nothing_more() {
    let (host, mut model) = (Host::formatted(300, true), Model::new(1, 300));
    let mut first = host.open().unwrap();
    model.work(&mut first, 100).unwrap();
    model.flush(&mut first).unwrap();
    let fork = Host::new(300, true);
    fork.state().blocks = host.snapshot();
    let mut second = host.open_on(&fork).unwrap();

    let mut loser = Model::new(2, 300);
    let error = loser.write(&mut first, &[1]).and_then(|()| loser.flush(&mut first)).unwrap_err();
    assert!(error.to_string().contains("another copy"));
    assert!(matches!(read_tag(&mut first, 0), Err(Error::Stopped(_))));
    model.work(&mut second, 100).unwrap();
    model.flush(&mut second).unwrap();
    assert!(matches!(host.open(), Err(Error::RolledBack { .. })));
    model.assert_is_current(&mut host.open_on(&fork).unwrap());
}

#[test]
fn lost_requests_and_answers_only_make_work_wait() {
    let mut waits = 0;
    for seed in 0..100 {
        let (host, mut model) = (Host::formatted(220, true), Model::new(seed, 220));
        let mut disk = host.open().unwrap();
        for _ in 0..100 {
            host.state().loses_requests = model.rng.u8(..3) == 0;
            host.state().loses_answers = model.rng.bool();
            waits +=
                model.work(&mut disk, 3).inspect_err(|it| assert!(it.is_wait())).is_err() as u32;
        }
        model.assert_is_current(&mut disk);
        host.cut_power(&mut model.rng);
        host.state().loses_requests = false;
        host.state().loses_answers = false;
        model.recover(&mut host.open().unwrap());
    }
    assert!(waits > 1000);
}

#[test]
fn later_writes_do_not_keep_a_flush_waiting() {
    let (host, mut model) = (Host::formatted(300, true), Model::new(1, 300));
    let mut disk = host.open().unwrap();
    model.write(&mut disk, &[1]).unwrap();
    let mark = disk.mark();
    host.state().loses_answers = true;
    assert!(disk.flush(mark).unwrap_err().is_wait());
    model.write(&mut disk, &[2]).unwrap();
    host.state().loses_answers = false;
    disk.flush(mark).unwrap();
    assert_eq!(disk.sequence(), 1);
}

#[test]
fn no_change_slips_in_while_a_checkpoint_awaits_its_answer() {
    let (host, mut model) = (Host::formatted(300, true), Model::new(1, 300));
    let mut disk = host.open().unwrap();
    host.state().loses_answers = true;
    // With no flush, only a checkpoint asks the witness.
    while model.write(&mut disk, &[1]).is_ok() {}
    assert!(model.write(&mut disk, &[1]).unwrap_err().is_wait());
    assert!(disk.discard(1..2).unwrap_err().is_wait());
    model.assert_is_current(&mut disk);
    host.state().loses_answers = false;
    model.write(&mut disk, &[1]).unwrap();
}
