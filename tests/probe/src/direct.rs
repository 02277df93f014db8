//! Drives the poll-mode library, and talks to its echo server.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};

use anyhow::{Result, ensure};
use gangway_pmd::{Address, Disk, Link, MAX_FRAME_LEN, Port, SectorCipher};
use gangway_probe::payload;

pub fn echo_udp(server: SocketAddr, len: usize) -> Result<()> {
    let (socket, mut answer) = (UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?, [0; 2000]);
    // The most that fits ESP, and then each length of padding.
    for (piece, cut) in payload(len).chunks_exact(1438).zip((0..4).cycle()) {
        socket.send_to(&piece[cut..], server)?;
        let len = socket.recv(&mut answer)?;
        ensure!(answer[..len] == piece[cut..], "the answer differs");
    }
    Ok(())
}

pub fn echo_tcp(mut stream: TcpStream, len: usize) -> Result<()> {
    for piece in payload(len).chunks(64 << 10) {
        let mut answer = vec![0; piece.len()];
        stream.write_all(piece).and_then(|()| stream.read_exact(&mut answer))?;
        ensure!(answer == piece, "the answer differs");
    }
    stream.shutdown(std::net::Shutdown::Write)?;
    ensure!(stream.read(&mut [0])? == 0, "the server said more");
    Ok(())
}

pub fn fill_disk(device: &Address, key: &[u8], sector_len: usize, offset: u64) -> Result<()> {
    let queues = Disk::open(device, 2)?.into_iter();
    let queues = queues.map(|disk| disk.with_cipher(SectorCipher::new(key, sector_len, offset)?));
    let mut queues = queues.collect::<Result<Vec<_>, _>>()?;
    let data = payload(queues[0].size() as usize);
    let half = data.len() / 2;
    for (disk, start) in queues.iter_mut().zip([0, half]) {
        disk.write(start as u64, &data[start..][..half])?;
        disk.flush()?;
    }
    Ok(())
}

pub fn watch_pairs(device: &Address) -> Result<()> {
    let (mut ports, mut frame) = (Port::open(device, 2)?, [0; MAX_FRAME_LEN]);
    println!("{:02x?}", ports[0].mac());
    for port in &mut ports {
        while port.receive(&mut frame)?.is_none() {}
    }
    Ok(())
}
