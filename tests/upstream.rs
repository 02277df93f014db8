//! Pins the limit of `vhost-user-backend` that keeps the daemon off it. If this fails, it is lifted.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use gangway_rig::{serve_stock_disk, wait_until};

use crate::support::*;

const GET_FEATURES: &[u32] = &[1, 1, 0];
const SET_FEATURES: &[u32] = &[2, 1, 8, 1 << 30, 1];
const SET_VRING_ENABLE: &[u32] = &[18, 1, 8, 0, 1];

/// Whether the backend still answers after these messages.
fn survives(socket: &Path, messages: [&[u32]; 2]) -> bool {
    let mut stream = None;
    wait_until("the backend listens", || {
        stream = UnixStream::connect(socket).ok();
        stream.is_some()
    });
    let mut stream = stream.unwrap();
    let words = [GET_FEATURES, messages[0], messages[1], GET_FEATURES].concat();
    stream.write_all(&words.into_iter().flat_map(u32::to_ne_bytes).collect::<Vec<_>>()).unwrap();
    stream.read_exact(&mut [0; 2 * 20]).is_ok()
}

#[test]
fn the_stock_backend_drops_qemus_order_of_messages_and_we_do_not() {
    let host = Host::start("--net socket=net.sock");
    for (messages, stock_survives) in
        [([SET_FEATURES, SET_VRING_ENABLE], true), ([SET_VRING_ENABLE, SET_FEATURES], false)]
    {
        let socket = host.path("stock.sock");
        let server = std::thread::spawn(move || serve_stock_disk(&socket, None).is_ok());
        assert_eq!(survives(&host.path("stock.sock"), messages), stock_survives);
        assert_eq!(server.join().unwrap(), stock_survives);
        assert!(survives(&host.path("net.sock"), messages));
    }
}
