//! A network namespace, in which this process plays the host.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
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

    /// The frames that the host has received on `link`.
    pub fn received(&self, link: &str) -> u64 {
        // Unlike /sys, this follows the thread's namespace.
        let table = std::fs::read_to_string("/proc/thread-self/net/dev").expect("/proc is mounted");
        let row = table.lines().find_map(|row| row.trim().strip_prefix(link)?.strip_prefix(':'));
        row.and_then(|row| row.split_whitespace().nth(1)?.parse().ok()).expect("the link exists")
    }

    /// Gives the host its addresses on `tap`.
    pub fn configure(&self, tap: &str) {
        self.ip(&format!("address add {HOST_V4}/24 dev {tap}"));
        self.ip(&format!("address add {HOST_V6}/64 dev {tap} nodad"));
    }

    /// Gives the host the address of station 1 on `link`, and tells it where stations 2 and 3 are:
    /// both behind the address of station 2.
    pub fn introduce(&self, link: &str) {
        self.ip(&format!("link set {link} address 02:00:00:00:00:01"));
        self.configure(link);
        for station in [2, 3] {
            self.ip(&format!(
                "neighbour add 192.0.2.{station} lladdr 02:00:00:00:00:02 dev {link}"
            ));
        }
    }

    /// Makes a veth pair in the place of a NIC, `nic0`, and of the far end of its cable, `far0`.
    pub fn lay_cable(&self, queues: usize) {
        let queues = format!("numrxqueues {queues} numtxqueues {queues}");
        self.ip(&format!("link add nic0 {queues} type veth peer name far0 {queues}"));
        // A wire carries no offloads.
        run(&mut command("ethtool", "--features far0 tx off"));
        self.ip("link set nic0 up");
        self.ip("link set far0 up");
    }

    /// Sets a sysctl of this namespace, which is named by its path under /proc/sys/net.
    pub fn set(&self, name: &str, value: &str) {
        std::fs::write(format!("/proc/sys/net/{name}"), value).expect("the kernel has the setting");
    }

    /// Makes the host send wire-sized segments, as if they came from a NIC.
    pub fn forbid_large_frames(&self, tap: &str) {
        self.ip(&format!("link set {tap} gso_max_segs 1"));
    }

    /// Sends `len` bytes to the guest over TCP, and checks their SHA-256 there.
    pub fn download(&self, guest: &mut Guest, host: IpAddr, len: usize) {
        let data = random_bytes(len as u64, len);
        let expected = sha256(&data);
        let (address, server) = serve_once(host, move |mut stream| stream.write_all(&data));
        let received =
            guest.run(&format!("nc {host} {} >/tmp/data; sha256sum </tmp/data", address.port()));
        server.join().expect("the server does not panic").expect("cannot send");
        assert_eq!(received, expected, "the guest received other bytes than the host sent");
    }

    /// Has the guest send `len` bytes over TCP, and checks their SHA-256 here.
    pub fn upload(&self, guest: &mut Guest, host: IpAddr, len: usize) {
        let (address, server) = serve_once(host, |mut stream| {
            let mut data = Vec::new();
            stream.read_to_end(&mut data).map(|_| data)
        });
        let sent = guest.make_data(len);
        guest.run(&format!("nc {host} {} -e cat /tmp/data", address.port()));
        let data = server.join().expect("the server does not panic").expect("cannot receive");
        assert_eq!(
            (data.len(), sha256(&data)),
            (len, sent),
            "the host received other bytes than the guest sent"
        );
    }
}

/// Gives this thread, and whatever it starts from now on, mounts that nobody else sees.
#[allow(unsafe_code)]
pub fn enter_own_mounts() {
    // SAFETY: only unsharing the file table is unsafe.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.expect("a mount namespace takes root");
    run(&mut command("mount", "--make-rprivate /"));
}

/// Hands one connection to `serve`, on a thread of its own.
pub fn serve_once<T: Send + 'static>(
    host: IpAddr,
    serve: impl FnOnce(TcpStream) -> T + Send + 'static,
) -> (SocketAddr, thread::JoinHandle<T>) {
    let listener = TcpListener::bind((host, 0)).expect("the host has that address");
    let address = listener.local_addr().expect("it is bound");
    (address, thread::spawn(move || serve(listener.accept().expect("cannot accept").0)))
}

/// As `sha256sum` prints it for its standard input.
fn sha256(data: &[u8]) -> String {
    format!("{:x}  -", Sha256::digest(data))
}
