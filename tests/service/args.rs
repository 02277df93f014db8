//! `gangway args`. Every test with a guest boots on what it prints for QEMU.

use std::fs;

use gangway_rig::{command, run};

use crate::support::*;

const DEVICES: &str = r#"
[[blk]]
name = "disk"
socket = "it's a, <disk> & $more.sock"
path = "disk.img"
queues = 2

[[net]]
socket = "net.sock"
mac = "52:54:00:AB:00:01"

[[net]]
socket = "other.sock"
switch = "other"
mode = "client"
"#;

#[test]
fn qemu_takes_odd_paths_through_a_shell() {
    let host = serve_file(DEVICES, "");
    let flags = host.control("args", "disk net --vmm qemu --memory 64M --queues 4");
    let line = format!(
        "echo quit | qemu-system-x86_64 -nodefaults -display none -S -monitor stdio -global virtio-net-pci.romfile= {flags}"
    );
    run(command("sh", "-c").arg(line).current_dir("/"));
    ["disk: connected", "net: connected"].into_iter().for_each(|line| host.wait_for_log(line));
    assert!(
        flags.contains("num-queues=2") && flags.contains("vectors=10") && !flags.contains("iommu")
    );
    assert_eq!(
        host.control("args", "--config gangway.toml disk net --vmm qemu --memory 64M --queues 4"),
        flags
    );
    assert_daemon_refuses(&host, "args", "dsik --vmm qemu", "there is no device dsik");
}

#[test]
fn cloud_hypervisor_gets_one_flag_for_each_kind() {
    let host = serve_file(DEVICES, "");
    let flags = host.control("args", "net disk other --vmm cloud-hypervisor --queues 2");
    let words = shlex::split(&flags.replace(host.directory.path().to_str().unwrap(), "")).unwrap();
    let expected = [
        "--memory",
        "size=4096M,shared=on",
        "--disk",
        "vhost_user=on,socket=\"/it's a, <disk> & $more.sock\",num_queues=2",
        "--net",
        "vhost_user=on,socket=/net.sock,num_queues=4,mac=52:54:00:ab:00:01",
        "vhost_user=on,socket=/other.sock,num_queues=4,vhost_mode=server",
    ];
    assert_eq!(words, expected);
}

#[test]
fn libvirts_schema_validates_the_xml() {
    let host = serve_file(DEVICES, "");
    for flags in ["", "--confidential --queues 2"] {
        let xml = host.control("args", &format!("disk net other --vmm libvirt {flags}"));
        let domain =
            format!("<domain type='kvm'><name>vm</name><os><type>hvm</type></os>{xml}</domain>");
        fs::write(host.path("vm.xml"), domain).unwrap();
        let xmllint = |flags: &[&str]| {
            run(command("xmllint", "--nonet").args(flags).arg(host.path("vm.xml")))
        };
        xmllint(&["--noout", "--relaxng", "/usr/share/libvirt/schemas/domain.rng"]);
        assert!(
            xmllint(&["--xpath", "string(//disk/source/@path)"])
                .ends_with("/it's a, <disk> & $more.sock")
        );
        assert_eq!(xml.matches("iommu='on'").count(), if flags.is_empty() { 0 } else { 3 });
    }
}
