//! The host's interfaces come, go and move, and the operator changes ports under their guests.

use std::fs;

use gangway_rig::{Network, Process, command, run, wait_until};

use super::switch::{reach, three_ports};
use crate::support::*;

const PORT: &str = "--net socket=net.sock,mac=02:00:00:00:00:02";

/// A further namespace, to which the file `ns` in the host's directory leads.
struct Elsewhere(Process);

impl Elsewhere {
    fn new(host: &Host) -> Self {
        let mut holder = command("unshare", "--net sh -c");
        holder.arg("echo ready; exec cat");
        let mut holder = Process::spawn(holder, host.directory.path(), "namespace");
        holder.hear_until("ready");
        let _ = fs::remove_file(host.path("ns"));
        std::os::unix::fs::symlink(format!("/proc/{}/ns/net", holder.id()), host.path("ns"))
            .unwrap();
        Self(holder)
    }

    fn ip(&self, arguments: &str) -> String {
        run(&mut command("nsenter", &format!("--net --target {} ip {arguments}", self.0.id())))
    }
}

#[test]
fn an_uplink_shows_its_link_and_picks_up_a_new_tap_and_a_new_bridge() {
    let network = Network::enter();
    let make_bridge = || network.ip("link add br0 up type bridge");
    make_bridge();
    let mut host =
        Host::start(&format!("--keep-taps {PORT} --uplink tap=tap0,bridge=br0{}", two_pollers()));
    let index = || network.ip("-oneline link show tap0").split(':').next().unwrap().to_owned();
    let first = index();
    host.process.kill();
    host.start_again();
    assert!(index() == first && network.ip("link show tap0").contains("master br0"));
    for link in ["tap0", "br0"] {
        network.ip(&format!("link set {link} down"));
        assert!(await_condition(&host, "tap0", "link-down").contains("is down"));
        network.ip(&format!("link set {link} up"));
    }
    for link in ["tap0", "br0"] {
        network.ip(&format!("link delete {link}"));
        assert!(await_condition(&host, "tap0", "link-gone").contains("is missing"));
    }
    network.ip("tuntap add tap0 mode tap multi_queue");
    network.ip("link set tap0 up");
    make_bridge();
    wait_until("it joins the bridge", || {
        network.ip("link show br0").contains("state UP")
            && network.ip("link show tap0").contains("master br0")
    });
    await_condition(&host, "tap0", "ok");
    assert_eq!(listed(&host, "tap0")["state"], "connected");
    assert_echoes(&network, &host, "br0");

    network.ip("link add br1 type bridge");
    host.control("remove", "tap0");
    for (bridge, cause) in
        [("br1", "a port of another"), ("lo", "not a bridge"), ("br2", "no bridge br2")]
    {
        assert_daemon_refuses(&host, "add", &format!("uplink tap=tap0,bridge={bridge}"), cause);
    }
    host.control("add", "uplink tap=tap0");
    host.control("remove", "tap0 --delete-tap");
    assert!(!network.ip("link").contains("tap0"));
}

#[test]
fn a_nic_that_is_made_again_is_taken_again() {
    let network = Network::enter();
    network.lay_cable(1);
    let host = Host::start(&format!("{PORT} --uplink xdp=nic0"));
    network.ip("link delete nic0");
    await_condition(&host, "nic0", "link-gone");
    network.lay_cable(2);
    await_condition(&host, "nic0", "ok");
    assert_echoes(&network, &host, "far0");
}

#[test]
fn a_tap_that_moves_to_another_namespace_is_not_replaced_in_silence() {
    let network = Network::enter();
    let mut host =
        serve_file("[[uplink]]\ntap = 'tap0'\n[[uplink]]\ntap = 'tap1'\n", "--keep-taps");
    let elsewhere = Elsewhere::new(&host);
    let move_away = |tap| network.ip(&format!("link set {tap} netns {}", elsewhere.0.id()));
    move_away("tap0");
    assert!(await_condition(&host, "tap0", "link-moved").contains("netns="));
    host.wait_for_log("netns=");
    host.process.terminate();
    move_away("tap1");
    host.start_again();
    for (tap, news) in [("tap0", "was renamed or moved"), ("tap1", "had vanished")] {
        let list = host.control("list", tap);
        assert!(list.contains(news) && list.contains("netns="), "{list}");
        host.wait_for_log(news);
    }

    fs::write(host.path("gangway.toml"), "[[uplink]]\ntap = 'tap0'\nnetns = 'ns'\n").unwrap();
    elsewhere.ip("link set tap0 up");
    host.control("reload", "");
    await_condition(&host, "tap0", "ok");
    assert!(elsewhere.ip("link show tap0").contains("LOWER_UP"));
    assert!(!host.control("list", "").contains("moved"));
}

#[test]
fn a_port_follows_its_tap_into_a_namespace_that_is_made_again() {
    let network = Network::enter();
    let host = Host::start(&format!("{PORT},tap=tap0,netns=ns"));
    let mut nic = Nic::connect(&host, "net.sock", PLAIN);
    for _ in 0..2 {
        await_condition(&host, "net", "link-gone");
        let elsewhere = Elsewhere::new(&host);
        elsewhere.ip("tuntap add tap0 mode tap");
        elsewhere.ip("link set tap0 up");
        await_condition(&host, "net", "ok");
        nic.send(&frame(2, 1, 777));
        assert!(elsewhere.ip("-json -stats link show tap0").contains(r#""rx":{"bytes":777,"#));
    }
    assert!(!network.ip("link").contains("tap0"));
    assert_daemon_refuses(&host, "add", "uplink tap=x,netns=disk.img", "not a network namespace");

    let _elsewhere = Elsewhere::new(&host);
    let line = format!("--bounding-set -sys_admin {BINARY} serve --uplink tap=x,netns=ns");
    let output = command("setpriv", &line).current_dir(host.path(".")).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("takes CAP_SYS_ADMIN"), "{output:?}");
}

#[test]
fn a_port_is_cut_off_readdressed_and_moved_under_its_guest() {
    let (host, mut nics) = three_ports([",mac=02:00:00:00:00:01", "", ",switch=jail"]);
    let mut after = |changes: &str, source| {
        host.control("set", &format!("a {changes}"));
        [reach(&mut nics, 0, source, EVERYONE), reach(&mut nics, 1, 2, EVERYONE)]
    };
    assert_eq!(after("link=down", 1), [[0; 0]; 2]);
    assert_eq!(listed(&host, "a")["condition"], "link-down");
    assert_eq!(after("link=up", 1), [[1], [0]]);
    assert_eq!(after("mac=02:00:00:00:00:07", 1), [vec![], vec![0]]);
    assert_eq!(after("vlan=5 switch=jail --unset mac --unset vlan", 1), [vec![2], vec![]]);
    host.control("set", "b vlan=5");
    assert_eq!(after("--unset switch vlan=6 mac=02:00:00:00:00:01", 1), [[0; 0]; 2]);
    assert_eq!(after("vlan=5", 1), [[1], [0]]);
    assert_eq!(
        ["tx", "rx"].map(|it| host.counter("a", &format!("{it}_dropped_link_down"))),
        [1; 2]
    );
    assert_daemon_refuses(&host, "set", "b mac=02:00:00:00:00:01", "two ports");
    assert!(!host.process.log().contains("disconnected"));
}
