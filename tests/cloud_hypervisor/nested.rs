//! The real program. It needs KVM, so it runs with the daemon inside an emulated guest.

use std::fs;
use std::path::Path;

use gangway_rig::{Guest, GuestConfig, Image, Network, command, run};

use crate::support::*;

/// The outer guest, and through it the shell of the inner one.
struct Nest {
    outer: Guest,
    answers: usize,
    devices: String,
}

impl Nest {
    /// The inner guest's disk and network are those of `host`, by way of the inner daemon.
    fn boot(host: &Host, net_mode: &str) -> Self {
        let initramfs = host.path("nest.cpio");
        pack(&initramfs);
        let config = GuestConfig {
            disks: &["disk.sock"],
            net: Some("net.sock"),
            number: 9,
            // With two emulated CPUs, the inner guest hangs as it boots.
            machine: "-smp 1",
            memory: "2G",
            initramfs: Some(&initramfs),
            ..GuestConfig::BARE
        };
        let mut outer = Guest::boot(host.directory.path(), config);
        outer.run(
            "modprobe kvm-amd || modprobe kvm-intel; modprobe -a tun bridge; \
             /nest/ip tuntap add tap0 mode tap; /nest/ip link add bridge0 up type bridge; \
             for link in tap0 eth0; do /nest/ip link set $link up master bridge0; done",
        );
        let devices = format!(
            "--blk socket=/run/disk.sock,path=/dev/vda --uplink tap=tap0 \
             --net socket=/run/net.sock,mac=52:54:00:00:00:02,mode={net_mode}"
        );
        let mut nest = Self { outer, answers: 0, devices };
        nest.start_daemon();
        nest.outer.run(
            "mkfifo /run/in; touch /run/out; /nest/cloud-hypervisor --api-socket /run/api.sock --cpus boot=2 \
             --kernel /nest/vmlinuz --initramfs /nest/initramfs --cmdline 'quiet no_timer_check channel=ttyS0' \
             --serial socket=/run/serial.sock --console off \
             $(/nest/gangway args --control /run/control.sock disk net --vmm cloud-hypervisor --memory 512M --queues 2 | \
               sed s/shared=on/shared=on,hotplug_size=256M/) >/dev/console 2>&1 & \
             until [ -S /run/serial.sock ]; do kill -0 $!; sleep 0.1; done; \
             /nest/socat - UNIX-CONNECT:/run/serial.sock <>/run/in >/run/out 2>/dev/console &",
        );
        nest.await_answer();
        nest.run(&Guest::network_setup(2));
        nest
    }

    fn start_daemon(&mut self) {
        let line = "/nest/gangway serve --control /run/control.sock";
        self.outer.run(&format!(
            ": >/run/log; {line} {} >/run/log 2>&1 & echo $! >/run/pid; \
             until grep -q ready /run/log; do cat /run/log; kill -0 $!; sleep 0.1; done",
            self.devices
        ));
    }

    fn await_exit(&mut self) {
        self.outer
            .run("while grep -qs 'State:.[^Z]' /proc/$(cat /run/pid)/status; do sleep 0.1; done");
    }

    fn await_answer(&mut self) -> String {
        self.answers += 1;
        // Linux reads 256 bytes for each interrupt of a serial port, and only a new byte brings another.
        let output = self.outer.run(&format!(
            "until [ $(grep -c '@done [0-9]' /run/out) -ge {} ]; do printf ' ' >/run/in; sleep 0.3; done; \
             tr -d '\\r' </run/out | sed s/@done/@ended/",
            self.answers
        ));
        let mut answers = output.rsplit("@ended ");
        let (status, text) = (answers.next().unwrap(), answers.next().unwrap());
        assert_eq!(status, "0", "a command failed in the inner guest:\n{text}");
        text.trim_start_matches('0').trim().to_owned()
    }

    fn ask_vmm(&mut self, action: &str, body: &str) {
        let request = format!(
            "PUT /api/v1/vm.{action} HTTP/1.1\\r\\nContent-Length: {}\\r\\n\\r\\n{body}",
            body.len()
        );
        // The server drops a client that has closed its side.
        let reply = self.outer.run(&format!(
            ": >/run/reply; {{ printf '{request}'; until [ -s /run/reply ]; do sleep 0.1; done; }} | \
             /nest/socat - UNIX-CONNECT:/run/api.sock >/run/reply; cat /run/reply"
        ));
        assert!(reply.starts_with("HTTP/1.1 204"), "{action}: {reply}");
    }
}

impl Shell for Nest {
    fn run(&mut self, line: &str) -> String {
        self.outer.run(&format!("printf '%s\\n' '{}' >/run/in", line.replace('\'', "'\\''")));
        self.await_answer()
    }
}

/// The stock initramfs, with a second archive behind it that fills /nest.
fn pack(initramfs: &Path) {
    let vmm = std::env::var("CLOUD_HYPERVISOR").expect("CLOUD_HYPERVISOR must name the binary");
    let [kernel, stock] = Image::Stock.kernel_and_initramfs();
    let script = r#"set -e; mkdir nest; cp "$1" nest/cloud-hypervisor; cp "$2" "$3" "$4" "$(command -v ip)" "$(command -v socat)" nest
        for program in cloud-hypervisor gangway ip socat; do ldd nest/$program || true; done |
            grep -o '/[^ ]*' | sort -u | xargs cp --parents --dereference --target-directory=.
        find . | cpio --create --format=newc --quiet | cat "$4" - >"$5""#;
    let root = tempfile::tempdir().unwrap();
    let paths = [Path::new(&vmm), Path::new(BINARY), &kernel, &stock]
        .map(|path| fs::canonicalize(path).unwrap());
    run(command("sh", "-c").args([script, "pack"]).args(paths).arg(initramfs).current_dir(&root));
}

fn with_nest(net_mode: &str, check: impl FnOnce(&mut Nest, &GuestLoad, &FakeStore)) {
    let (network, store) = (Network::enter(), FakeStore::new(image()));
    let host = Host::start(&format!(
        "--blk socket=disk.sock,path={} --net socket=net.sock --uplink tap=tap0",
        store.path().display()
    ));
    network.configure("tap0");
    let mut nest = Nest::boot(&host, net_mode);
    let load = GuestLoad::start(&mut nest);
    check(&mut nest, &load, &store);
    load.finish(&mut nest);
}

#[test]
#[ignore = "needs CLOUD_HYPERVISOR, and then `make test` runs it"]
fn a_guest_survives_kills_in_both_socket_modes() {
    for net_mode in ["server", "client"] {
        with_nest(net_mode, |nest, load, store| {
            for round in 0..6 {
                let stall = (round % 3 == 0).then(|| store.stall()).inspect(Stall::wait_for_a_call);
                nest.outer
                    .run(&format!("kill -{} $(cat /run/pid)", ["KILL", "KILL", "TERM"][round % 3]));
                drop(stall);
                nest.await_exit();
                nest.start_daemon();
                load.assert_goes_on(nest);
                let log = nest.outer.run("cat /run/log");
                assert!((round % 3 != 0 || log.contains(REPLAY)) && !log.contains("WARN"), "{log}");
            }
        });
    }
}

#[test]
#[ignore = "needs CLOUD_HYPERVISOR, and then `make test` runs it"]
fn a_guest_is_paused_and_given_more_memory() {
    with_nest("server", |nest, load, _| {
        let regions =
            |nest: &mut Nest| nest.outer.run("grep -c memfd:ch_ram /proc/$(cat /run/pid)/maps");
        for _ in 0..2 {
            nest.ask_vmm("pause", "");
            nest.ask_vmm("resume", "");
            load.assert_goes_on(nest);
        }
        assert_eq!(regions(nest), "2");
        nest.ask_vmm("resize", &format!(r#"{{"desired_ram": {}}}"#, 640 << 20));
        assert_eq!(regions(nest), "4");
        assert!(!nest.outer.run("cat /run/log").contains("WARN"));
    });
}
