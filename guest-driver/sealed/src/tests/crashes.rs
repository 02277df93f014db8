//! An honest store that loses power.

use super::*;

#[test]
fn a_crash_at_any_step_leaves_a_prefix_with_all_that_was_flushed() {
    for (seed, is_witnessed) in [(1, false), (2, false), (1, true), (2, true)] {
        for step in 0.. {
            let (host, mut model) = (Host::formatted(220, is_witnessed), Model::new(seed, 220));
            let mut rng = fastrand::Rng::with_seed(step as u64);
            host.state().steps_left = step;
            if host.open().and_then(|mut disk| model.work(&mut disk, 120)).is_ok() {
                assert!(step > 120, "the work took only {step} steps");
                break;
            }
            // Only the guest may have died, with the cache still unflushed. Then recovery crashes too.
            if rng.bool() {
                host.cut_power(&mut rng);
            }
            host.state().steps_left = rng.usize(..8);
            _ = host.open();
            host.cut_power(&mut rng);

            let mut disk = host.open().unwrap();
            model.recover(&mut disk);
            model.work(&mut disk, 30).unwrap();
            host.cut_power(&mut rng);
            model.recover(&mut host.open().unwrap());
        }
    }
}

#[test]
fn a_failed_flush_stops_the_disk_for_good() {
    let (host, mut model) = (Host::formatted(100, false), Model::new(1, 100));
    let mut disk = host.open().unwrap();
    model.write(&mut disk, &[1]).unwrap();
    // Enough for the log.
    host.state().steps_left = 1;
    assert!(matches!(model.flush(&mut disk), Err(Error::Stopped(_))));
    host.state().steps_left = usize::MAX;
    assert!(matches!(model.flush(&mut disk), Err(Error::Stopped(_))));
    assert!(matches!(model::read_tag(&mut disk, 1), Err(Error::Stopped(_))));
}
