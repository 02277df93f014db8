//! What the tests with a Linux guest have in common.

use std::fs::File;

use gangway_rig::{GuestConfig, Network};

use super::{Host, scratch};

pub const PORT: &str = "--net socket=net.sock,mac=52:54:00:00:00:02";
pub const MIB: usize = 1 << 20;
pub const NET: GuestConfig = GuestConfig { net: Some("net.sock"), ..GuestConfig::BARE };

pub fn with_uplink(devices: &str) -> (Network, Host) {
    let (network, directory) = (Network::enter(), scratch());
    File::create(directory.path().join("large.img")).unwrap().set_len(64 * MIB as u64).unwrap();
    let host = Host::start_in(directory, &format!("{devices} --uplink tap=tap0"));
    network.configure("tap0");
    (network, host)
}

pub fn assert_no_faults(host: &Host) {
    let is_advice = |line: &str| line.contains("is sparse") || line.contains("the only port");
    let log = host.process.log();
    assert_eq!(log.lines().find(|line| line.contains("WARN") && !is_advice(line)), None);
}
