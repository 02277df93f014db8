//! What an operator is told, after a slip and without one.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use gangway_rig::command;

use crate::support::*;

/// Standard output and standard error, of a command that runs behind `launcher`.
fn told(host: &Host, launcher: &str, line: &str) -> String {
    let mut command = command("env", &format!("GANGWAY_CONTROL=control.sock {launcher} {line}"));
    let output = command.current_dir(host.path(".")).output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn each_slip_gets_its_remedy() {
    let host = Host::start("--blk socket=disk.sock,path=disk.img --net socket=net.sock");
    for (line, said, unsaid) in [
        ("set disk read-iops=1", "unknown key 'read-iops'", "tx-rate"),
        ("set disk tx-rate=1Gbit", "the keys are vm, tenant", "socket"),
        ("set net queues=2", "cannot change live; these can: vm, link", "iops"),
        ("set disk bandwidth=100MB/s", "write K, M, G or T", "512"),
        ("set disk bandwidth=100M/s", "now has bandwidth=100M/s", "gangway:"),
        ("set disk iops=0", "--unset iops", "above zero"),
        ("resize disk 1GB", "write K, M, G or T", "512"),
        ("resize disk +100M", "has 113246208 bytes", "gangway:"),
        ("resize disk 1.5G", "has 1610612736 bytes", "gangway:"),
        ("list disk", " 1536M ", "net.sock"),
        ("list", concat!("gangway ", env!("CARGO_PKG_VERSION")), "gangway:"),
        ("list", "net: is the only port of the switch default", "pose"),
        ("stats disk", " 1536M", "net"),
        ("stats dsik", "there is no device dsik", "unexpected"),
        ("add net socket=nomac.sock", "nomac: shares the switch default and has no mac=", "only"),
        ("add net socket=a.sock mac=02:00:00:00:00:01", "join the keys with commas", "added"),
        ("add net socket=a.sock, mac=02:00:00:00:00:01", "join the keys with commas", "added"),
        ("add --help", "gangway add blk socket=", "--blk"),
        ("args net --vmm qemu --no-rom", ",romfile=", "error"),
        ("args net --vmm qemu", "warning: net has no mac=", "romfile"),
    ] {
        let words = told(&host, BINARY, line);
        assert!(words.contains(said) && !words.contains(unsaid), "{line}: {words}");
    }
    assert_eq!(host.counter("disk", "size"), 3 << 29);
}

#[test]
fn a_user_who_lacks_a_right_is_told_which() {
    let host = Host::start("--net socket=net.sock");
    fs::copy(BINARY, host.path("copy")).unwrap();
    for (file, mode) in [(".", 0o777), ("disk.img", 0o600)] {
        fs::set_permissions(host.path(file), fs::Permissions::from_mode(mode)).unwrap();
    }
    for (line, said) in [
        ("list", "use sudo, or join the group that the daemon has in control-group"),
        ("serve --blk socket=a.sock,path=disk.img", "gangway runs as nobody, so chown the image"),
        ("serve --net socket=a.sock,socket-group=root", "takes CAP_CHOWN"),
    ] {
        let words = told(&host, "setpriv --reuid nobody --regid 65534 --clear-groups ./copy", line);
        assert!(words.contains(said), "{line}: {words}");
    }
}

#[test]
fn a_tail_that_is_not_served_and_serial_numbers_that_collide_get_warnings() {
    let directory = scratch();
    fs::write(directory.path().join("odd.img"), [1; 1000]).unwrap();
    let twin = |end| format!("--blk socket=customer-portal-prod-01-{end}.sock,null=1M");
    let devices = format!("--blk socket=odd.sock,path=odd.img {} {}", twin("root"), twin("data"));
    let host = Host::start_in(directory, &devices);
    for warning in ["odd: the last 488 bytes", "same serial number as customer-portal-prod-01-root"]
    {
        host.wait_for_log(warning);
        assert!(host.control("list", "").contains(warning));
    }
    host.control("resize", "odd 1K");
    host.control("remove", "customer-portal-prod-01-root");
    assert!(!host.control("list", "").contains("warning"));
}
