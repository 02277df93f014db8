//! `gangway move`.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gangway_rig::{Base, DiskLoad, Process, command, run};

use super::{await_end, start_copy};
use crate::support::*;

const FILE: &str = "[[blk]]\nsocket = 'disk.sock'\npath = 'disk.img'\n";

fn image_of(host: &Host) -> PathBuf {
    host.path(listed(host, "disk")["keys"]["path"].as_str().unwrap())
}

fn run_during(load: &mut DiskLoad, mut client: Process) {
    while !client.has_exited() {
        load.run(10);
    }
    assert_eq!(client.log(), "");
}

#[test]
fn after_a_kill_at_any_moment_the_next_daemon_serves_a_whole_and_current_image() {
    for keys in ["path=disk.img", OVERLAY] {
        let directory = scratch();
        make_overlay(directory.path(), "disk.img", "-o size=64M");
        fs::File::options()
            .write(true)
            .open(directory.path().join("disk.img"))
            .unwrap()
            .set_len(64 << 20)
            .unwrap();
        let mut host = Host::start_in(directory, &format!("--blk socket=disk.sock,{keys}"));
        let (mut load, mut outcomes) =
            (DiskLoad::connect(&host.path("disk.sock"), false, 0), [0; 2]);
        // It hunts for the moment of the commit.
        let mut delay = Duration::from_millis(20);
        for round in (0..).take_while(|&round| round < 200) {
            fs::create_dir(host.path(&round.to_string())).unwrap();
            let line = format!("move --control control.sock disk {round}/image");
            let (_client, start) = (
                Process::spawn(command(BINARY, &line), host.directory.path(), "client"),
                Instant::now(),
            );
            (round < 50).then(|| load.move_on());
            while start.elapsed() < delay {
                load.run(1);
            }
            host.process.kill();
            host.start_again();
            load.reconnect(Base::Used);
            load.drain();
            let has_moved = image_of(&host).ends_with(format!("{round}/image"));
            fs::write(host.path("flat"), contents(&image_of(&host))).unwrap();
            load.assert_stored_in(&host.path("flat"));
            delay = delay.mul_f64(if has_moved { 0.8 } else { 1.25 });
            outcomes[usize::from(has_moved)] += 1;
            if outcomes.iter().all(|&count| count >= 8) {
                break;
            }
        }
        assert!(outcomes.iter().all(|&count| count >= 8), "{outcomes:?}");
    }
}

#[test]
fn the_old_image_is_never_served_by_accident() {
    let mut host = serve_file(&format!("{FILE}bandwidth = '8M'\n"), "");
    let (mut load, elsewhere) =
        (DiskLoad::connect(&host.path("disk.sock"), true, 0), scratch_in("/dev/shm"));
    let (new, state) = (elsewhere.path().join("new"), host.path("control.sock.state"));
    let client = start_copy(&host, "disk", &format!("move disk {}", new.display()));
    let state_under_way = fs::read(&state).unwrap();
    run_during(&mut load, client);

    for text in [FILE.to_owned(), format!("{FILE}serial = 'restarts it'\n")] {
        fs::write(host.path("gangway.toml"), &text).unwrap();
        if answer(&host, "reload", "")["restarted"][0] == "disk" {
            load.reconnect(Base::Used);
        }
        load.run(100);
        assert_eq!(image_of(&host), new);
    }
    // As if the daemon had been killed just after the commit.
    host.process.kill();
    fs::write(&state, state_under_way).unwrap();
    fs::write(host.path("gangway.toml"), format!("{FILE}bandwidth = '8M'\n")).unwrap();
    host.start_again();
    assert_eq!(image_of(&host), new);
    load.reconnect(Base::Used);
    load.assert_stored_in(&new);

    host.process.kill();
    fs::remove_file(&state).unwrap();
    host.start_again();
    assert!(await_condition(&host, "disk", "retrying").contains(&format!("has moved to {new:?}")));
    assert_refused(&host.path("."), "check --config gangway.toml", "has moved to");
    fs::write(host.path("gangway.toml"), FILE.replace("disk.img", new.to_str().unwrap())).unwrap();
    host.control("reload", "");
    load.reconnect(Base::Used);
    load.assert_stored_in(&new);
}

#[test]
fn a_disk_moves_onto_a_block_device_and_off_it_with_no_guest_noticing() {
    let directory = scratch();
    fs::write(directory.path().join("device"), vec![0xee; 2 * IMAGE_LEN]).unwrap();
    let device = LoopDevice::new(&directory.path().join("device"), 4096);
    let (mut host, path) =
        (Host::start_in(directory, "--blk socket=disk.sock,path=disk.img"), device.0.display());
    let mut load = DiskLoad::connect(&host.path("disk.sock"), false, 0);
    assert_daemon_refuses(&host, "move", &format!("disk {path}"), "it exists");
    for target in [format!("{path} --overwrite"), "back".into()] {
        let line = format!("move --control control.sock disk {target}");
        run_during(
            &mut load,
            Process::spawn(command(BINARY, &line), host.directory.path(), "client"),
        );
    }
    assert!(fs::read(&device.0).unwrap()[IMAGE_LEN..].iter().all(|&byte| byte == 0));
    host.process.kill();
    host.start_again();
    load.reconnect(Base::Used);
    load.assert_stored_in(&host.path("back"));

    let spec = format!("blk socket=old.sock,path={path}");
    assert_daemon_refuses(&host, "add", &spec, "has moved to");
    let message = fs::read_to_string(host.path("refused.log")).unwrap();
    run(command("sh", "-c").arg(message.split('`').nth(1).unwrap()));
    host.control("add", &spec);
}

#[test]
fn one_that_is_cancelled_changes_nothing() {
    let host = Host::start("--blk socket=disk.sock,path=disk.img,bandwidth=1M");
    let keys = listed(&host, "disk")["keys"].clone();
    let client = start_copy(&host, "disk", "move disk new");
    host.control("cancel", "disk");
    assert!(await_end(client).contains("disk stays where it is: it was cancelled"));
    assert!(listed(&host, "disk")["keys"] == keys && !host.path("new.partial").exists());
    Disk::connect(&host, "disk.sock").assert_works();
}
