//! What a tenant is told when there is no gangway to ask. `tests/net/linux.rs` has one.

use gangway_rig::{Network, command};

#[test]
fn each_failure_names_its_cause() {
    let network = Network::enter();
    network.lay_cable(1);
    network.ip("link add idle0 type veth");
    for (arguments, code, cause) in [
        ("coalesce eth9", 1, "eth9: no such interface"),
        ("coalesce lo", 1, "not an Ethernet interface"),
        ("coalesce idle0 off", 1, "cannot send: Network is down"),
        ("coalesce nic0 off", 1, "is this interface served by gangway?"),
        ("coalesce nic0 maybe", 2, "possible values: on, off"),
        ("coalesce nic0 --segments 1", 2, "1 is not in 2.."),
        ("coalesce nic0 --hold 50", 2, "time unit needed"),
    ] {
        let output = command(env!("CARGO_BIN_EXE_gangway-guest"), arguments).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(code) && message.contains(cause),
            "{arguments}: {message}"
        );
    }
}
