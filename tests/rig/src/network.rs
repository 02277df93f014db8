//! A network namespace, in which this process plays the host.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::thread;

use rustix::thread::{UnshareFlags, unshare_unsafe};
use sha2::{Digest, Sha256};

use crate::{Guest, command, random_bytes, run};

/// From the ranges that are set aside for examples.
pub const HOST_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
pub const HOST_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1));

/// Proof that the thread has left the machine's own network.
pub struct Network(());

impl Network {
    /// Moves this thread, and whatever it starts from now on, into an empty namespace.
    #[allow(unsafe_code)]
    pub fn enter() -> Self {
        // SAFETY: only unsharing the file table is unsafe.
        let entered = unsafe { unshare_unsafe(UnshareFlags::NEWNET) };
        entered.expect("a network namespace takes root; the make targets use sudo");
        Self(())
    }

    pub fn ip(&self, arguments: &str) -> String {
        run(&mut command("ip", arguments))
    }

    /// Gives the host its addresses on `tap`.
    pub fn configure(&self, tap: &str) {
        self.ip(&format!("address add {HOST_V4}/24 dev {tap}"));
        self.ip(&format!("address add {HOST_V6}/64 dev {tap} nodad"));
    }

    /// Makes the host send wire-sized segments, as if they came from a NIC.
    pub fn forbid_large_frames(&self, tap: &str) {
        self.ip(&format!("link set {tap} gso_max_segs 1"));
    }

    /// Sends `len` bytes to the guest over TCP, and checks their SHA-256 there.
    pub fn download(&self, guest: &mut Guest, host: IpAddr, len: usize) {
        let data = random_bytes(len as u64, len);
        let expected = sha256(&data);
        let (port, server) = serve_once(host, move |mut stream| stream.write_all(&data));
        let received = guest.run(&format!("nc {host} {port} >/tmp/data; sha256sum </tmp/data"));
        server.join().expect("the server does not panic").expect("cannot send");
        assert_eq!(received, expected, "the guest received other bytes than the host sent");
    }

    /// Has the guest send `len` bytes over TCP, and checks their SHA-256 here.
    pub fn upload(&self, guest: &mut Guest, host: IpAddr, len: usize) {
        let (port, server) = serve_once(host, |mut stream| {
            let mut data = Vec::new();
            stream.read_to_end(&mut data).map(|_| data)
        });
        let sent = guest.make_data(len);
        guest.run(&format!("nc {host} {port} -e cat /tmp/data"));
        let data = server.join().expect("the server does not panic").expect("cannot receive");
        assert_eq!(
            (data.len(), sha256(&data)),
            (len, sent),
            "the host received other bytes than the guest sent"
        );
    }
}

fn serve_once<T: Send + 'static>(
    host: IpAddr,
    serve: impl FnOnce(TcpStream) -> std::io::Result<T> + Send + 'static,
) -> (u16, thread::JoinHandle<std::io::Result<T>>) {
    let listener = TcpListener::bind((host, 0)).expect("the TAP is configured");
    let port = listener.local_addr().expect("it is bound").port();
    (port, thread::spawn(move || serve(listener.accept()?.0)))
}

/// As `sha256sum` prints it for its standard input.
fn sha256(data: &[u8]) -> String {
    format!("{:x}  -", Sha256::digest(data))
}
