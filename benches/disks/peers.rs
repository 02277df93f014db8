//! Starts the other vhost-user-blk backends. Each serves disk.img at [`SOCKET`].

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, anyhow};
use gangway_rig::{Process, serve_stock_disk};
use serde_json::json;

use crate::Bench;
use crate::image::{Store, TestImage};

pub const SOCKET: &str = "peer.sock";
pub const STORAGE_DAEMON: &str = "qemu-storage-daemon";

pub fn start(peer: Command, directory: &Path) -> Process {
    let listeners = || {
        let sockets = fs::read_to_string("/proc/thread-self/net/unix").expect("/proc is mounted");
        // The flags of a socket that listens.
        sockets.lines().filter(|it| it.contains(" 00010000 ") && it.ends_with(SOCKET)).count()
    };
    let (before, mut peer) = (listeners(), Process::spawn(peer, directory, "peer"));
    peer.wait_until_ready(|_| listeners() > before);
    peer
}

/// Those that may be its best on the store.
pub fn storage_daemon_settings(image: &TestImage) -> Vec<&'static str> {
    const CACHED: [&str; 2] = ["aio=io_uring", "aio=threads"];
    const DIRECT: [&str; 2] = ["aio=native,cache.direct=on", "aio=io_uring,cache.direct=on"];
    match image.store {
        Store::Null => vec!["read-zeroes=off"],
        // From Linux 6.6, tmpfs takes O_DIRECT, which lets the peer use it without helper threads.
        Store::Tmpfs if image.takes_direct_io() => [&DIRECT[..1], &CACHED].concat(),
        Store::Tmpfs | Store::Cached => CACHED.into(),
        Store::Direct | Store::Loop => DIRECT.into(),
    }
}

pub fn storage_daemon(bench: &Bench, store: Store, setting: &str) -> Command {
    let driver = if store == Store::Null {
        "null-co,size=1073741824"
    } else {
        "file,filename=disk.img,locking=off"
    };
    storage_daemon_on(bench, &format!("{driver},{setting}"))
}

/// `driver` goes on with its options.
pub fn storage_daemon_on(bench: &Bench, driver: &str) -> Command {
    let arguments = format!(
        "--object iothread,id=io,poll-max-ns=1000000 --blockdev node-name=disk,driver={driver} \
         --export type=vhost-user-blk,id=export,node-name=disk,addr.type=unix,addr.path={SOCKET},writable=on,iothread=io"
    );
    bench.peer(STORAGE_DAEMON, &arguments)
}

pub fn stock(bench: &Bench, store: Store) -> Command {
    bench.peer(
        std::env::current_exe().expect("/proc is mounted"),
        &format!("--serve-stock {store:?}"),
    )
}

/// What the process that [`stock`] starts does.
pub fn serve_stock(store: Store) -> Result<()> {
    let flags = if store.is_direct() { libc::O_DIRECT } else { 0 };
    let open = || File::options().read(true).write(true).custom_flags(flags).open("disk.img");
    let image = (store != Store::Null).then(open).transpose()?;
    serve_stock_disk(Path::new(SOCKET), image).map_err(|error| anyhow!(error))
}

pub fn cloud_hypervisor(bench: &Bench, directory: &Path, store: Store) -> Command {
    let keys =
        format!("path=disk.img,socket={SOCKET},poll_queue=true,direct={}", store.is_direct());
    bench.peer(directory.join("vhost_user_block"), &format!("--block-backend {keys}"))
}

/// `driver` is `aio` or `uring`, or `null` for that store. It takes huge pages.
pub fn spdk(bench: &Bench, program: &Path, directory: &Path, driver: &str) -> Command {
    let disk = match driver {
        "null" => json!({ "name": "disk", "block_size": 512, "num_blocks": 1 << 21 }),
        _ => json!({ "name": "disk", "block_size": 512, "filename": "disk.img" }),
    };
    let subsystem = |name, method: &str, params| json!({ "subsystem": name, "config": [{ "method": method, "params": params }] });
    let config = json!({ "subsystems": [
        subsystem("bdev", &format!("bdev_{driver}_create"), disk),
        subsystem("vhost_blk", "vhost_create_blk_controller", json!({ "ctrlr": SOCKET, "dev_name": "disk" })),
    ] });
    fs::write(directory.join("spdk.json"), config.to_string()).expect("there is room");
    let arguments = format!(
        "--cpumask [{}] --mem-size 512 --single-file-segments --env-context=--in-memory --no-pci --iova-mode va \
         --json spdk.json --rpc-socket rpc.sock --disable-cpumask-locks -S .",
        bench.backend_cpu
    );
    let mut peer = bench.peer(program, &arguments);
    peer.env("RUNTIME_DIRECTORY", directory);
    peer
}
