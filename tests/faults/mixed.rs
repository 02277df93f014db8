//! Faults, reloads, live changes and kills in a seeded order, beside a tenant who has no part in them.
//!
//! That tenant must get on after every step, while the faults last. So it can have waited for
//! nothing but a restart.

use std::fs::{self, File};
use std::path::Path;

use gangway_rig::{Base, Daemon, DiskLoad, command, wait_until};
use rustix::process::Signal;

use super::table;
use crate::support::*;

const STEPS: usize = 60;
const VICTIMS: [&str; 4] = ["frozen", "thin", "locked", "late"];

/// Connects the victims' guests that are waiting to, and gives them more to do.
fn tend(daemon: &Daemon, loads: &mut [DiskLoad]) {
    for (name, load) in VICTIMS.into_iter().zip(loads) {
        if listed(daemon, name)["state"] == "waiting" {
            load.reconnect(Base::Used);
        }
        load.top_up();
    }
}

/// Runs a command, which may fail or wait for a victim, while the bystander works.
fn command_beside(daemon: &Daemon, line: &str, bystander: &mut DiskLoad) {
    let mut client = command(BINARY, &format!("{line} --control control.sock"));
    client.current_dir(daemon.path("."));
    std::thread::scope(|scope| {
        let client = scope.spawn(move || client.output().unwrap());
        while !client.is_finished() {
            bystander.run(20);
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    });
}

#[test]
fn a_bystander_is_served_through_any_mix_of_faults_and_nobody_loses_a_write() {
    let seed = std::env::var("GANGWAY_SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("GANGWAY_SEED={seed}");
    let (mut dice, device, directory) =
        (fastrand::Rng::with_seed(seed), LoopDevice::blank(64 << 20, 512), scratch());
    let (ext4, tmpfs) = (Mount::ext4(&device), Mount::tmpfs("4M"));
    let here = |name: &str| directory.path().join(name);
    ["locked.img", "late.img"].into_iter().for_each(|name| fs::write(here(name), image()).unwrap());
    let images = [
        ext4.add("frozen.img", &image()),
        tmpfs.add_sparse("thin.img", DiskLoad::LEN as u64),
        here("locked.img"),
        here("late.img"),
    ];
    let configure = |serials: [u32; 4]| {
        let victim =
            |at: usize| table(VICTIMS[at], &images[at], &format!("serial = '{}'", serials[at]));
        let victims: String = (0..VICTIMS.len()).map(victim).collect();
        fs::write(here("gangway.toml"), victims + &table("bystander", "disk.img", "")).unwrap();
    };
    let mut serials = [0; 4];
    configure(serials);
    let flags =
        format!("--config gangway.toml --on-full wait --state {}", tmpfs.path("state").display());
    // The last one runs. The others may be unable to end.
    let mut daemons = vec![Daemon::start(Path::new(BINARY), directory.path(), &flags)];
    let mut bystander = DiskLoad::connect(&here("bystander.sock"), false, 0);
    let mut loads =
        VICTIMS.map(|name| DiskLoad::connect(&here(&format!("{name}.sock")), dice.bool(), 0));
    let (mut frozen, mut filler, mut lock) = (None, None, None::<File>);

    for step in 0..STEPS {
        let (daemon, victim, action) = (daemons.last().unwrap(), dice.usize(..4), dice.u8(..10));
        println!("step {step}: action {action}, victim {victim}");
        bystander.top_up();
        match action {
            0 if frozen.take().is_none() => frozen = Some(ext4.freeze()),
            1 if filler.take().is_none() => filler = Some(tmpfs.fill()),
            2 if here("late.img").exists() => {
                fs::rename(here("late.img"), here("away.img")).unwrap()
            }
            2 => fs::rename(here("away.img"), here("late.img")).unwrap(),
            3 => lock = None,
            4 => command_beside(
                daemon,
                &format!("set {} iops={}", VICTIMS[victim], 5000 + step),
                &mut bystander,
            ),
            5 => {
                command_beside(daemon, "add blk socket=brief.sock,null=1M", &mut bystander);
                daemon.control("remove", "brief");
            }
            6 | 7 => {
                serials[victim] += 1;
                configure(serials);
                command_beside(daemon, "reload", &mut bystander);
            }
            8 | 9 => {
                daemon.process.signal(if action == 8 { Signal::KILL } else { Signal::TERM });
                wait_until("its main thread has ended", || daemon.process.is_dead());
                if lock.is_none() && dice.bool() {
                    lock = Some(lock_image(&here("locked.img")));
                }
                let successor = daemon.successor();
                await_condition(&successor, "bystander", "ok");
                bystander.reconnect(Base::Used);
                daemons.push(successor);
            }
            _ => {}
        }
        tend(daemons.last().unwrap(), &mut loads);
        bystander.run(200);
    }

    drop((frozen, filler, lock));
    let _ = fs::rename(here("away.img"), here("late.img"));
    let daemon = daemons.last_mut().unwrap();
    VICTIMS.into_iter().for_each(|name| _ = await_condition(daemon, name, "ok"));
    tend(daemon, &mut loads);
    loads.iter_mut().zip(&images).for_each(|(load, image)| load.assert_stored_in(image));
    bystander.assert_stored_in(&here("disk.img"));
    assert!(daemon.process.terminate().success());
}
