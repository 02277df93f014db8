//! Streams a port's frames as a pcap file. A reader that is too slow loses frames, and slows no port.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::UNIX_EPOCH;

use anyhow::bail;
use gangway_net_backend::PortControl;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use crate::host::{Controls, Host};
use crate::threads::off_thread;

/// What tcpdump takes for whole frames.
const WHOLE_FRAMES: u32 = 262_144;
const MAX_WAITING: usize = 512;
/// Of a file with nanoseconds, in version 2.4, from an Ethernet.
const MAGIC: u32 = 0xa1b2_3c4d;
const VERSION: u32 = 2 | 4 << 16;
const ETHERNET: u32 = 1;

pub(super) fn port(host: &Host, name: &str) -> anyhow::Result<PortControl> {
    let Controls::Port(port, _) = host.controls(name)? else {
        bail!("{name} is a disk, not a port")
    };
    Ok(port)
}

pub(super) async fn run(
    mut stream: UnixStream,
    port: PortControl,
    count: Option<u64>,
    snap_len: Option<u32>,
) -> anyhow::Result<()> {
    let snap_len =
        snap_len.filter(|&len| len > 0).map_or(WHOLE_FRAMES, |len| len.min(WHOLE_FRAMES));
    let ((sender, records), missed) = (mpsc::channel(MAX_WAITING), Arc::new(AtomicU64::new(0)));
    let (observed, misses) = (port.clone(), Arc::clone(&missed));
    let observer = Arc::new(move |frame: &[u8]| match sender.try_reserve() {
        Ok(place) => place.send(record(frame, snap_len)),
        Err(_) => _ = misses.fetch_add(1, Relaxed),
    });
    let key = off_thread(move || observed.observe(observer)).await;
    let outcome = async {
        super::reply(&mut stream, json!({ "name": port.status().name })).await?;
        let header = [MAGIC, VERSION, 0, 0, snap_len, ETHERNET].map(u32::to_le_bytes);
        stream.write_all(header.as_flattened()).await?;
        copy(records, &mut stream, count.unwrap_or(u64::MAX)).await
    }
    .await;
    if let (missed @ 1.., None) = (missed.load(Relaxed), count) {
        port.status().info(format_args!("a capture was too slow for {missed} frames"));
    }
    off_thread(move || port.stop_observing(key)).await;
    outcome
}

async fn copy(
    mut records: mpsc::Receiver<Vec<u8>>,
    stream: &mut UnixStream,
    mut left: u64,
) -> anyhow::Result<()> {
    let (mut batch, mut nothing) = (Vec::new(), [0]);
    while left > 0 {
        let count = tokio::select! {
            count = records.recv_many(&mut batch, left.min(64) as usize) => count,
            _ = stream.read(&mut nothing) => 0,
        };
        if count == 0 {
            break;
        }
        stream.write_all(&std::mem::take(&mut batch).concat()).await?;
        left -= count as u64;
    }
    Ok(())
}

fn record(frame: &[u8], snap_len: u32) -> Vec<u8> {
    let (time, kept) = (UNIX_EPOCH.elapsed().unwrap_or_default(), snap_len.min(frame.len() as u32));
    let header = [time.as_secs() as u32, time.subsec_nanos(), kept, frame.len() as u32];
    [header.map(u32::to_le_bytes).as_flattened(), &frame[..kept as usize]].concat()
}
