//! The Debian package: under real systemd in a guest, and unpacked here.

use std::path::{Path, PathBuf};

use gangway_rig::{Daemon, Guest, GuestConfig, command, run};

use crate::support::*;

fn built(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target").join(name)
}

const INSTALL: &str = "dpkg --install /root/gangway.deb";

#[test]
#[ignore = "needs the package: `make test-package`"]
fn the_units_start_reload_restart_and_stop_under_systemd() {
    let (directory, initramfs) = (scratch(), built("guest/systemd"));
    let config = GuestConfig { initramfs: Some(&initramfs), memory: "2G", ..GuestConfig::BARE };
    let mut guest = Guest::boot(directory.path(), config);
    let states = "gangway list | sed '1d;/^$/,$d' | tr -s ' ' | cut -d ' ' -f 1,3 | xargs";
    let main_pid = "systemctl show --value -p MainPID gangway";
    let await_successor = |guest: &mut Guest, signal: &str| {
        guest.run(&format!(
            "old=$({main_pid}); kill -{signal} $old; \
             until [ $({main_pid}) != $old ] && systemctl -q is-active gangway; do sleep 0.2; done"
        ));
    };

    guest.run(&format!("{INSTALL}; systemctl is-active gangway; systemctl is-enabled gangway"));
    assert_eq!(guest.run(&format!("stat -c %U /proc/$({main_pid})")), "gangway");
    // The examples in the file that it ships, and a block device.
    guest.run(
        "truncate -s 8M /var/lib/gangway/{vm1,loop}.img; chown gangway /var/lib/gangway/vm1.img; \
         sed -i -e 's/^#\\([a-z[]\\)/\\1/' -e '/^poll-cpus/d' -e '/^control-group/d' /etc/gangway/gangway.toml; \
         systemctl reload gangway; ip address add 192.0.2.1/24 dev gangway0; \
         chown gangway $(losetup --find --show /var/lib/gangway/loop.img); \
         gangway add blk socket=/run/gangway/live.sock,path=/dev/loop0",
    );
    let all = "vm1-disk waiting live waiting vm1-net waiting gangway0 connected";
    assert_eq!(guest.run(states), all);
    assert_eq!(
        guest.run("stat -c '%a %U %G' /run/gangway/{control,vm1-disk}.sock"),
        "600 gangway gangway\n770 gangway kvm"
    );

    guest.run("cp /etc/gangway/gangway.toml /root; echo 'quues = 1' >>/etc/gangway/gangway.toml");
    guest.run("if systemctl reload gangway; then exit 1; fi; cp /root/gangway.toml /etc/gangway");
    guest.run("until journalctl -u gangway -p err -o cat | grep '^the file is not loaded.*quues'; do sleep 0.2; done");

    await_successor(&mut guest, "KILL");
    guest.run("systemctl restart gangway");
    guest.run(INSTALL);
    assert_eq!(guest.run(states), all);
    assert!(guest.run("ip address show gangway0").contains("192.0.2.1"));
    guest.run(
        "busybox wget -qO /root/metrics http://127.0.0.1:9477/metrics; grep vm1-disk /root/metrics",
    );

    // The watchdog leaves a healthy daemon alone, and replaces one that stands still.
    guest.run(
        "mkdir /etc/systemd/system/gangway.service.d; cd /etc/systemd/system/gangway.service.d; \
         printf '[Service]\\nWatchdogSec=5\\nTimeoutAbortSec=1\\n' >quick.conf; systemctl daemon-reload; systemctl restart gangway",
    );
    let pid = guest.run(main_pid);
    assert_eq!(guest.run(&format!("sleep 11; {main_pid}")), pid);
    await_successor(&mut guest, "STOP");

    // A thread that cannot be killed holds up neither a restart nor the recovery from a kill.
    guest.run(
        "rm /etc/systemd/system/gangway.service.d/*; systemctl daemon-reload; cd /var/lib/gangway; truncate -s 16M fs.img; busybox mke2fs -F fs.img; \
         mkdir cold; mount -o loop fs.img cold; systemctl restart gangway",
    );
    for (name, ending) in [("one", "kill -KILL $old"), ("two", "systemctl restart gangway")] {
        let old = guest.run(main_pid);
        guest.run(&format!(
            "cd /var/lib/gangway; truncate -s 1M cold/{name}.img; chown gangway cold/{name}.img; busybox fsfreeze --freeze cold; \
             gangway add blk socket=/run/gangway/{name}.sock,path=$PWD/cold/{name}.img >/dev/null 2>&1 & \
             old={old}; until grep -qs '^State:.D' /proc/$old/task/*/status; do sleep 0.2; done; sleep 1; {ending}; \
             until [ $({main_pid}) != $old ] && systemctl -q is-active gangway && gangway list; do sleep 0.2; done"
        ));
        assert_eq!(guest.run(states), all);
        guest.run(&format!(
            "test -e /proc/{old}; busybox fsfreeze --unfreeze /var/lib/gangway/cold"
        ));
    }

    let drop_in = include_str!("../../docs/operations.md").split("```ini").nth(1).unwrap();
    let drop_in = drop_in.split("```").next().unwrap().replace('\n', "\\n");
    guest.run(&format!(
        "printf '{drop_in}' >/etc/systemd/system/gangway.service.d/quick.conf; systemctl daemon-reload; \
         ip link add nic0 up type veth; printf '[[uplink]]\\nxdp = \"nic0\"\\n' >>/etc/gangway/gangway.toml; \
         systemctl restart gangway; gangway add net socket=/run/gangway/given.sock,socket-owner=nobody; \
         gangway reload; rm -r /etc/systemd/system/gangway.service.d"
    ));

    guest.run(
        "systemd-sysusers --inline 'u gangway-acme'; \
         printf '[[net]]\\nsocket = \"/run/gangway-acme/net.sock\"\\n' >/etc/gangway/acme.toml; systemctl start gangway@acme",
    );
    assert_eq!(guest.run("stat -c %U /run/gangway-acme/net.sock"), "gangway-acme");
    for unit in ["gangway", "gangway@acme"] {
        println!(
            "{}",
            guest.run(&format!(
                "systemd-analyze security --offline=true --threshold=30 {unit}.service | tail -n 1"
            ))
        );
    }

    guest.run("systemctl stop gangway");
    assert_eq!(guest.run("systemctl show --value -p Result gangway"), "success");
    // By this note, the next daemon can tell that the TAP which it kept has been moved.
    assert_eq!(guest.run("ls /run/gangway"), "control.sock.tap:gangway0");
    guest.run("dpkg --force-depends --purge gangway; test ! -e /run/gangway-acme/net.sock -a -e /var/lib/gangway/vm1.img");
}

#[test]
#[ignore = "needs the package: `make test-package`"]
fn the_packaged_daemon_serves_a_guest_and_its_manual_and_completions_load() {
    let directory = scratch();
    let root = directory.path().join("root");
    run(command("dpkg-deb", "--extract").arg(built("gangway.deb")).arg(&root));
    let daemon = Daemon::start(
        &root.join("usr/bin/gangway"),
        directory.path(),
        "--blk socket=disk.sock,path=disk.img",
    );
    Guest::boot(directory.path(), GuestConfig { disks: &["disk.sock"], ..GuestConfig::BARE })
        .verify_disk("vda", 8);
    assert!(daemon.counter("disk", "writes") > 0);

    let shell = |line: &str| run(command("bash", "-ec").arg(line).current_dir(root.join("usr")));
    assert_eq!(shell("bin/gangway --version"), format!("gangway {}", env!("CARGO_PKG_VERSION")));
    let page = shell("zcat share/man/man8/gangway.8.gz | groff -man -ww -Tascii -P-cbou 2>&1");
    assert!(page.contains("--confidential") && !page.contains("warning"), "{page}");
    let complete =
        "COMP_WORDS=(gangway cap) COMP_CWORD=1; _gangway gangway cap gangway; echo $COMPREPLY";
    assert_eq!(
        shell(&format!(". share/bash-completion/completions/gangway; {complete}")),
        "capture"
    );
}
