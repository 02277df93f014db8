//! Debian's libvirtd, with the XML that `gangway args` prints and with our hook.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use gangway_rig::{Guest, Image, Network, Process, command, enter_own_mounts, run, wait_until};

use crate::support::*;

const HOOK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../packaging/libvirt-hook");
const DEVICES: &str = "/etc/gangway/domains/vm.toml";
/// There is no systemd to make cgroups, and no AppArmor.
const QEMU_CONF: &str = "cgroup_controllers = []\nnamespaces = []\nremember_owner = 0\nmax_core = 0\nsecurity_driver = 'none'\n";

/// A host with its own /run, /etc and /var/lib, which the thread sees until it makes the next.
struct Machine {
    host: Host,
    _libvirt: [Process; 2],
    socket: PathBuf,
    tap: String,
}

impl Machine {
    fn enter(network: &Network, number: u8) -> Self {
        let (directory, tap) = (scratch(), format!("tap{number}"));
        let (home, socket) = (directory.path(), directory.path().join("libvirt-sock"));
        fs::set_permissions(home, fs::Permissions::from_mode(0o777)).unwrap();
        enter_own_mounts();
        let set_up = format!(
            "mkdir etc work; mount -t overlay etc -o lowerdir=/etc,upperdir=etc,workdir=work /etc
             for place in /run /var/lib/libvirt /var/log /var/cache /etc/libvirt /usr/local/bin; do mount -t tmpfs -o mode=755 none $place; done
             mkdir -p /run/gangway /etc/gangway/domains; rm -f {DEVICES}; mount --bind . /run/gangway
             install -D {HOOK} /etc/libvirt/hooks/qemu.d/gangway; ln -s {BINARY} /usr/local/bin/gangway"
        );
        run(command("sh", "-ec").arg(set_up).current_dir(home));
        let settings = format!(
            "unix_sock_dir = '{}'\nauth_unix_rw = 'none'\nhost_uuid = '00000000-0000-4000-8000-00000000000{number}'\n",
            home.display()
        );
        fs::write("/etc/libvirt/libvirtd.conf", settings).unwrap();
        fs::write("/etc/libvirt/qemu.conf", QEMU_CONF).unwrap();
        network.ip(&format!("tuntap add {tap} mode tap"));
        network.ip(&format!("link set {tap} master br0 up"));

        // The source and the target of a migration must have different names.
        let start = |program: &str| {
            let mut launcher = command("unshare", "--uts sh -ec");
            launcher.arg(format!("hostname host{number}; exec /usr/sbin/{program}"));
            Process::spawn(launcher, home, program)
        };
        let log = start("virtlogd");
        wait_until("virtlogd listens", || Path::new("/run/libvirt/virtlogd-sock").exists());
        let mut libvirtd = start("libvirtd");
        libvirtd.wait_until_ready(|_| socket.exists());
        Self { host: Host::start_in(directory, ""), _libvirt: [libvirtd, log], socket, tap }
    }

    fn uri(&self) -> String {
        format!("qemu+unix:///system?socket={}", self.socket.display())
    }

    #[track_caller]
    fn virsh(&self, line: &str) -> String {
        run(command("virsh", &format!("-c {} {line}", self.uri())).current_dir(self.host.path(".")))
    }

    /// Adds a disk and a port to the domain's file.
    fn describe(&self, number: u8, image: &Path) {
        let place = if number == 2 { format!("tap = '{}'", self.tap) } else { String::new() };
        let socket = |kind| {
            format!(
                "socket = '/run/gangway/{kind}{number}.sock'\nsocket-group = 'kvm'\nsocket-mode = '0660'"
            )
        };
        let text = format!(
            "[[blk]]\n{}\npath = '{}'\n[[net]]\n{}\nmac = '52:54:00:00:00:0{number}'\n{place}\n",
            socket("disk"),
            image.display(),
            socket("net")
        );
        fs::write(DEVICES, fs::read_to_string(DEVICES).unwrap_or_default() + &text).unwrap();
    }

    fn args(&self, words: &str) -> String {
        self.host.control(
            "args",
            &format!("--config {DEVICES} --vmm libvirt --confidential --no-rom {words}"),
        )
    }

    fn guest(&self) -> Guest {
        let socat = command("socat", "-d -d - UNIX-CONNECT:shell.sock");
        let mut channel = Process::spawn(socat, self.host.directory.path(), "shell");
        channel.wait_until_ready(|socat| socat.log().contains("starting data transfer"));
        Guest::behind(channel)
    }
}

/// QEMU is not libvirtd's child.
impl Drop for Machine {
    fn drop(&mut self) {
        let _ = command("virsh", &format!("-c {} destroy vm", self.uri())).output();
    }
}

/// `parts` is what `args` has printed.
fn domain(parts: &str, boot: &Path) -> String {
    let (boot, slots) =
        (boot.display(), "<controller type='pci' model='pcie-root-port'/>".repeat(5));
    let serial = format!(
        "<devices><controller type='pci' model='pcie-root'/>{slots}<controller type='usb' model='none'/><memballoon model='none'/><serial type='null'/>
         <serial type='unix'><source mode='bind' path='/run/gangway/shell.sock'/></serial>"
    );
    format!(
        "<domain type='qemu'><name>vm</name><vcpu>2</vcpu><features><acpi/></features>
         <os><type machine='q35'>hvm</type><kernel>{boot}/vmlinuz</kernel><initrd>{boot}/initramfs</initrd>
         <cmdline>console=ttyS0 quiet no_timer_check swiotlb=force</cmdline></os>{}</domain>",
        parts.replace("<devices>", &serial)
    )
}

#[test]
fn a_domain_starts_reboots_grows_is_saved_migrates_and_rides_out_a_restart() {
    let (network, store) = (Network::enter(), scratch());
    network.ip("link add br0 address 02:00:00:00:00:01 up type bridge");
    network.configure("br0");
    fs::set_permissions(store.path(), fs::Permissions::from_mode(0o777)).unwrap();
    for file in Image::Stock.kernel_and_initramfs() {
        fs::copy(&file, store.path().join(file.file_name().unwrap())).unwrap();
    }
    let [root, data] = ["disk.img", "data.img"].map(|name| store.path().join(name));
    fs::write(&data, image()).unwrap();

    let first = Machine::enter(&network, 1);
    first.describe(2, &root);
    let parts = first.args("disk2 net2 --memory 512M --queues 2");
    fs::write(first.host.path("vm.xml"), domain(&parts, store.path())).unwrap();
    first.virsh("define --validate vm.xml");
    first.virsh("start --paused vm");
    let mut guest = first.guest();
    first.virsh("resume vm");
    guest.finish_boot();
    assert_eq!(states(&first.host), "disk2 connected, net2 connected");
    guest.verify_disk("vda", 4);
    guest.reboot();
    guest.reverify_disk("vda", 4);

    first.describe(3, &data);
    first.host.control("plug", &format!("vm {DEVICES}"));
    for name in ["disk3", "net3"] {
        fs::write(first.host.path(name), first.args(&format!("{name} --hotplug"))).unwrap();
        first.virsh(&format!("attach-device vm {name} --persistent"));
    }
    guest.run("until [ -e /sys/block/vdb ] && ip link set eth1 up; do sleep 0.2; done; arping -D -c 1 -I eth1 192.0.2.9");
    assert!(first.host.counter("net3", "tx_frames") > 0);
    let load = GuestLoad::start(&mut guest);

    let saved = store.path().join("saved");
    first.virsh(&format!("save vm {}", saved.display()));
    assert_eq!(states(&first.host), "");
    first.virsh(&format!("restore {}", saved.display()));
    load.assert_goes_on(&mut first.guest());

    let mut second = Machine::enter(&network, 2);
    [(2, &root), (3, &data)].into_iter().for_each(|(number, image)| second.describe(number, image));
    let channel = store.path().join("migration.sock");
    first.virsh(&format!(
        "migrate --live --timeout 2 --timeout-suspend vm {} unix://{}",
        second.uri(),
        channel.display()
    ));
    assert_eq!(states(&first.host), "");
    let mut guest = second.guest();
    load.assert_goes_on(&mut guest);

    second.host.process.kill();
    second.host.start_again();
    load.finish(&mut guest);
    second.virsh("destroy vm");
    assert_eq!(states(&second.host), "");
}
