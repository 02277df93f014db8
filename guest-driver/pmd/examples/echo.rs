//! Echoes UDP and TCP on port 7, for one peer, inside ESP.

use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use gangway_pmd::{Address, Association, CryptoThread, Esp, Host, Link, Port, Stack};
use zeroize::Zeroizing;

const ECHO: u16 = 7;

#[derive(Parser)]
struct Flags {
    /// A PCI address, or a vhost-user socket
    device: Address,
    /// Ours, in a /24
    address: Ipv4Addr,
    peer: Ipv4Addr,
    /// The file with the key of what we send, which has SPI 0x100
    outbound_key: PathBuf,
    /// And of what we receive, with SPI 0x200
    inbound_key: PathBuf,
    /// Leave the encryption to a second thread
    #[arg(long)]
    crypto_thread: bool,
}

fn main() -> Result<()> {
    let flags = Flags::parse();
    let port = Port::open(&flags.device, 1)?.remove(0);
    let mac = port.mac().unwrap_or([2, 0, 0, 0, 0, flags.address.octets()[3]]);
    let host = Host { mac, address: flags.address, prefix_len: 24, gateway: None };
    let mut esp = Esp::new(port);
    esp.set_peer(flags.peer, load(0x100, &flags.outbound_key)?, load(0x200, &flags.inbound_key)?)?;
    match flags.crypto_thread {
        true => serve(Stack::new(CryptoThread::spawn(esp)?, host)?),
        false => serve(Stack::new(esp, host)?),
    }
}

fn load(spi: u32, file: &Path) -> Result<Association> {
    let key = Zeroizing::new(std::fs::read(file).with_context(|| format!("cannot read {file:?}"))?);
    Ok(Association::new(spi, &key)?)
}

fn serve(mut stack: Stack<impl Link>) -> Result<()> {
    let (udp, mut tcp) = (stack.bind(ECHO)?, stack.listen(ECHO)?);
    let (mut datagram, mut stream, mut unsent) = (Vec::new(), [0; 16 << 10], 0..0);
    println!("listening");
    loop {
        stack.poll()?;
        while let Ok((bytes, peer)) = stack.receive_from(&udp) {
            bytes.clone_into(&mut datagram);
            // An answer that finds no room is lost, as UDP allows.
            let _ = stack.send_to(&udp, &datagram, peer);
        }
        let moved: io::Result<usize> = match unsent.is_empty() {
            true => stack.read(&tcp, &mut stream).inspect(|&len| unsent = 0..len),
            false => stack.write(&tcp, &stream[unsent.clone()]).inspect(|len| unsent.start += len),
        };
        if moved.map_or_else(|error| error.kind() != ErrorKind::WouldBlock, |len| len == 0) {
            stack.close(tcp);
            (tcp, unsent) = (stack.listen(ECHO)?, 0..0);
        }
    }
}
