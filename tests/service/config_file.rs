//! The TOML file, and `gangway check`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use gangway_rig::{Daemon, command, run};

use crate::support::*;

const SAVED_BY_A_PERSON: &str = r#"# Données de José
poll-cpus = [0]

[[blk]]
socket = "le disque.sock"
path = 'mes données.img'
block-size = "4k"
readonly = true
iops = 20_000
socket-mode = 0o640

[[net]]
socket = "port.sock"
mac = "52:54:00:AB:cd:0F"
coalesce = false
"#;

#[test]
fn files_work_as_people_save_them_and_paths_start_at_the_file() {
    let windows = SAVED_BY_A_PERSON.replace('\n', "\r\n");
    let utf16 = format!("\u{feff}{windows}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [SAVED_BY_A_PERSON.into(), format!("\u{feff}{windows}").into_bytes(), utf16] {
        let directory = scratch();
        let home = directory.path().join("hôte 1");
        fs::create_dir(&home).unwrap();
        fs::write(home.join("mes données.img"), image()).unwrap();
        fs::write(home.join("a.toml"), bytes).unwrap();
        run(command(BINARY, "check --config").arg(home.join("a.toml")));
        assert_eq!(fs::read_dir(&home).unwrap().count(), 2, "check changes nothing");

        let mut launcher = command("sh", "-c");
        launcher.args(["exec \"$0\" \"$@\" --config 'hôte 1/a.toml'", BINARY]);
        let daemon = Daemon::start_with(launcher, Path::new(BINARY), directory.path(), "");
        let mut disk = Disk::connect(&daemon, "hôte 1/le disque.sock");
        assert_eq!(disk.read(0, 4096).unwrap(), image()[..4096]);
        assert_eq!(disk.write(0, &[0; 4096]), IO_ERROR);
        assert_eq!(home.join("le disque.sock").metadata().unwrap().mode() & 0o777, 0o640);
        assert_eq!(daemon.device("port")["state"], "waiting");
    }
}

#[test]
fn a_mistake_is_refused_with_its_file_line_and_cause() {
    let directory = scratch();
    run(command("qemu-img", "create -f qcow2 cow.img 1G").current_dir(&directory));
    std::os::unix::fs::symlink("disk.img", directory.path().join("alias.img")).unwrap();
    let long = format!("[[net]]\nsocket = '{}'", "x".repeat(100));
    let assert_fault = |bytes: &[u8], line: usize, cause: &str| {
        fs::write(
            directory.path().join("a.toml"),
            [b"# A comment\n[[blk]]\nsocket = 'a'\npath = 'disk.img'\n", bytes].concat(),
        )
        .unwrap();
        assert_refused(
            directory.path(),
            "check --config a.toml",
            &format!("gangway: a.toml:{line}: "),
        );
        assert_refused(directory.path(), "check --config a.toml", cause);
    };
    for (text, line, cause) in [
        ("read_only = true", 5, "unknown key 'read_only'; did you mean 'readonly'?"),
        ("\nqueues = 0", 6, "queues=0: expected a number from 1 to 256"),
        ("direct = 'yes'", 5, "expected on or off"),
        ("name = ['a']", 5, "name needs one value"),
        ("name = \"a\\u001b[2J\"", 5, "name has a control character"),
        ("socket-owner = 'no-such-user'", 5, "there is no such user"),
        ("path = 'b'", 5, "duplicate key"),
        ("iops = 20K", 5, ""),
        ("[[blk]]\nsocket = 'b'\npath = 'missing.img'", 7, "missing.img: No such file"),
        ("[[blk]]\nsocket = 'b'\npath = 'alias.img'", 7, "alias.img is used twice"),
        ("[[blk]]\nsocket = 'b'\npath = 'cow.img'", 7, "looks like qcow2"),
        ("[[blk]]\nsocket = 'b'", 5, "give either path= or null="),
        ("[[net]]\nname = 'b'\nsocket = './a'", 7, "is used twice"),
        ("[net]\nsocket = 'b'", 5, "write [[net]] above each"),
        ("[[uplinks]]\ntap = 'b'", 5, "did you mean 'uplink'?"),
        ("[[uplink]]\ntap = 'a b'", 6, "1 to 15 bytes"),
        (&long, 6, "at most 107 bytes"),
    ] {
        assert_fault(text.as_bytes(), line, cause);
    }
    assert_fault(b"name = 'caf\xe9'", 5, "not UTF-8");
    for (text, cause) in [
        ("\npoll-cpus = '0,4000'", "a.toml:2: poll-cpus=0,4000: cannot poll on CPU 4000"),
        ("poll_cpus = 0", "did you mean 'poll-cpus'?"),
    ] {
        fs::write(directory.path().join("a.toml"), text).unwrap();
        ["check", "serve"].into_iter().for_each(|verb| {
            assert_refused(directory.path(), &format!("{verb} --config a.toml"), cause)
        });
    }
    assert_refused(directory.path(), "serve --config missing.toml", "cannot read missing.toml");
}

#[test]
fn a_device_from_the_file_fails_alone_until_it_is_mended() {
    let host = serve_file(
        "[[blk]]\nsocket = 'late.sock'\npath = 'late.img'\n[[blk]]\nsocket = 'disk.sock'\npath = 'disk.img'\n\
         [[net]]\nsocket = 'missing/net.sock'",
        "",
    );
    assert_eq!(states(&host), "late failed, disk waiting, net failed");
    assert!(host.control("list", "").contains("gangway.toml:3: cannot use the image"));
    assert!(host.process.log().contains("ERROR late: failed") && host.stats("").contains("failed"));
    assert_eq!(host.counter("late", "reads"), 0);
    Disk::connect(&host, "disk.sock").assert_works();

    fs::write(host.path("late.img"), image()).unwrap();
    assert_daemon_refuses(&host, "reload", "", "not every device runs");
    Disk::connect(&host, "late.sock").assert_works();
    fs::create_dir(host.path("missing")).unwrap();
    assert_eq!(answer(&host, "reload", "")["failed"], serde_json::json!([]));
    assert_eq!(states(&host), "late waiting, disk waiting, net waiting");
}
