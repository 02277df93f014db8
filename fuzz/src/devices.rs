//! The daemon's devices, in this process.

use std::os::unix::net::UnixListener;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use gangway_blk_backend::{BlkDevice, BlkOptions, Disk, OnFull, Store};
use gangway_net_backend::{
    Attachment, GuestOptions, NetDevice, PortOptions, Rates, Rules, Switches,
};
use gangway_poll::Pool;
use gangway_rig::nic::Nic;
use gangway_session::Device;

pub(crate) const MAX_HOLD: Duration = Duration::from_micros(500);

static POLLERS: LazyLock<Pool> = LazyLock::new(|| Pool::start(&[], Default::default()).unwrap());

pub(crate) fn disk(store: Store) -> BlkDevice {
    let options = BlkOptions {
        serial: "fuzz".into(),
        read_only: false,
        discard: true,
        on_full: OnFull::Wait,
        block_len: 512,
        queues: 2,
        seg_max: 126,
        size_max: None,
        iops: None,
        bandwidth: None,
    };
    BlkDevice::new(
        Arc::new(Disk::new("disk".into(), store, options)),
        POLLERS.clone(),
        Arc::default(),
    )
}

pub(crate) fn switches() -> Switches {
    Switches::start(&POLLERS).unwrap()
}

pub(crate) fn port(vlan: Option<u16>, switches: &Switches) -> NetDevice {
    filtered_port(vlan, &[], switches)
}

pub(crate) fn filtered_port(vlan: Option<u16>, ips: &[&str], switches: &Switches) -> NetDevice {
    let port = PortOptions {
        attachment: Attachment::Switch("fuzz".into()),
        is_down: false,
        vlan,
        macs: Vec::new(),
        ips: ips.iter().map(|ip| ip.parse().unwrap()).collect(),
        is_isolated: false,
        link_local: None,
        max_macs: 16,
        mac_age: Duration::from_secs(1),
        tx: Rates::default(),
        rx: Rates::default(),
    };
    let guest = GuestOptions {
        queue_pairs: 2,
        has_receive_offloads: true,
        rules: Rules::default(),
        max_hold: MAX_HOLD,
        is_incoming: false,
    };
    NetDevice::new("port".into(), port, guest, switches)
}

/// Serves `device` on a thread, to the one driver that `connect` makes of its socket.
pub(crate) fn drive<T>(
    mut device: impl Device + 'static,
    connect: impl FnOnce(&std::path::Path) -> T,
) -> T {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("device.sock");
    let listener = UnixListener::bind(&socket).unwrap();
    std::thread::spawn(move || gangway_session::serve(&listener.accept().unwrap().0, &mut device));
    connect(&socket)
}

pub(crate) fn nic(port: NetDevice, features: &[u32]) -> Nic {
    let mut nic = drive(port, |socket| Nic::open(socket, features, 1, 256));
    nic.post(256, 2048);
    nic
}
