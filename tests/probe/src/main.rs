//! Makes and checks traffic inside a guest. With `--tls`, the guest's kernel does the encryption.

mod ciphers;
mod direct;
mod kernel;
mod transfer;

use std::ffi::CString;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::thread::{park, sleep};
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Parser};
use gangway_pmd::Address;
use gangway_probe::{Suite, handshake, judge, payload};
use rustix::net::{AddressFamily, SocketType};
use rustls::Side;
use transfer::{Spliced, Via, send_payload};

const BLOCK_LEN: usize = 1 << 17;

#[derive(Parser)]
enum Job {
    /// Writes a payload to standard output.
    Payload { len: usize },
    /// Sends a payload, and waits for the peer to close.
    Send {
        #[command(flatten)]
        end: End,
        len: usize,
        #[arg(long, default_value = "sendmsg")]
        via: Via,
        #[arg(long, default_value_t = BLOCK_LEN)]
        piece: usize,
        /// Pause before the last piece.
        #[arg(long)]
        pause: bool,
    },
    /// Receives a payload, and prints the verdict on it.
    Receive {
        #[command(flatten)]
        end: End,
        len: usize,
        #[arg(long)]
        splice: bool,
        /// Pause before the first read.
        #[arg(long)]
        pause: bool,
        /// Give up after so many seconds without data.
        #[arg(long)]
        timeout: Option<u64>,
    },
    /// Has kTLS fail a record, clears the error, and prints what came of trying again.
    Retry(End),
    /// Sends until the peer hangs up.
    Flood(End),
    /// Reads until the peer has finished.
    Drain(End),
    /// Accepts one connection after another, echoes a short request on each, and closes it.
    Answer { address: SocketAddr },
    /// Keeps a connection open for ESP to travel in, and prints its local port.
    EspInTcp(End),
    /// Sends a payload to an echo server, a piece at a time, and checks what comes back.
    Echo {
        address: SocketAddr,
        len: usize,
        #[arg(long)]
        udp: bool,
    },
    /// Fills a disk with a payload through the poll-mode driver, from two queues, as dm-crypt would.
    FillDisk { device: Address, key: PathBuf, sector_len: usize, offset: u64 },
    /// Waits until both queue pairs of a port have had a frame, through the poll-mode driver.
    WatchPairs { device: Address },
    /// Prints the MB/s of AES-GCM, in `ring` or in the kernel.
    CipherSpeed {
        #[arg(long)]
        kernel: bool,
    },
    /// Keeps an XDP program on an interface.
    Xdp { interface: u32 },
    /// Loads a kernel for `kexec`, or for kdump.
    LoadKernel {
        kernel: PathBuf,
        initramfs: PathBuf,
        parameters: String,
        #[arg(long)]
        crash: bool,
    },
    /// Starts the kernel that was loaded.
    Kexec,
}

#[derive(Args)]
struct End {
    address: SocketAddr,
    #[arg(long)]
    listen: bool,
    #[arg(long)]
    tls: Option<Suite>,
    /// Sign with TCP-MD5.
    #[arg(long)]
    md5: bool,
}

impl End {
    fn open(&self) -> Result<TcpStream> {
        let (stream, side) = if self.listen {
            let listener = TcpListener::bind(self.address)?;
            self.md5.then(|| kernel::sign_with_md5(&listener)).transpose()?;
            (listener.accept()?.0, Side::Server)
        } else if self.md5 {
            let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None)?;
            kernel::sign_with_md5(&socket)?;
            rustix::net::connect(&socket, &self.address)?;
            (socket.into(), Side::Client)
        } else {
            (connect(self.address)?, Side::Client)
        };
        if let Some(suite) = self.tls {
            kernel::start_ktls(&stream, handshake(&stream, side, suite)?)?;
        }
        Ok(stream)
    }
}

/// Waits for the peer to listen.
fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    loop {
        match TcpStream::connect(address) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                sleep(Duration::from_millis(20));
            }
            outcome => return outcome,
        }
    }
}

/// Says so, and waits for a line on standard input.
fn pause_if(wanted: bool) -> io::Result<()> {
    if wanted {
        println!("paused");
        io::stdin().read_line(&mut String::new())?;
    }
    Ok(())
}

fn wait_to_be_killed() -> ! {
    loop {
        park();
    }
}

fn main() -> Result<()> {
    match Job::parse() {
        Job::Payload { len } => io::stdout().write_all(&payload(len))?,
        Job::Send { end, len, via, piece, pause } => {
            let mut stream = end.open()?;
            send_payload(&stream, via, len, piece, || pause_if(pause))?;
            // A peer that refused the data resets the connection, and gives its own verdict.
            let _ = stream.read(&mut [0]);
        }
        Job::Receive { end, len, splice, pause, timeout } => {
            let stream = end.open()?;
            stream.set_read_timeout(timeout.map(Duration::from_secs))?;
            pause_if(pause)?;
            let verdict = if splice { judge(Spliced(&stream), len) } else { judge(&stream, len) };
            println!("{verdict:?}");
        }
        Job::Answer { address } => answer(address)?,
        Job::Retry(end) => {
            const FAULT: &str = "/sys/module/cvmsim/parameters/fail_tls";
            let mut stream = end.open()?;
            std::fs::write(FAULT, "1")?;
            let first = stream.write(&payload(1000));
            std::fs::write(FAULT, "0")?;
            stream.take_error()?;
            println!("{:?}", [first.is_ok(), stream.write(&payload(1000)).is_ok()]);
        }
        Job::Flood(end) => {
            let (mut stream, block) = (end.open()?, payload(BLOCK_LEN));
            while stream.write_all(&block).is_ok() {}
        }
        Job::Drain(end) => {
            let (mut stream, mut block) = (end.open()?, vec![0; BLOCK_LEN]);
            while stream.read(&mut block)? > 0 {}
        }
        Job::EspInTcp(end) => {
            let stream = end.open()?;
            kernel::set_upper_layer(&stream, "espintcp")?;
            println!("{}", stream.local_addr()?.port());
            wait_to_be_killed();
        }
        Job::Echo { address, len, udp: true } => direct::echo_udp(address, len)?,
        Job::Echo { address, len, udp: false } => direct::echo_tcp(connect(address)?, len)?,
        Job::FillDisk { device, key, sector_len, offset } => {
            direct::fill_disk(&device, &std::fs::read(key)?, sector_len, offset)?
        }
        Job::WatchPairs { device } => direct::watch_pairs(&device)?,
        Job::CipherSpeed { kernel: false } => println!("{}", ciphers::of_ring()?),
        Job::CipherSpeed { kernel: true } => println!("{}", ciphers::of_the_kernel()?),
        Job::Xdp { interface } => {
            let _link = kernel::attach_xdp(interface)?;
            println!("attached");
            wait_to_be_killed();
        }
        Job::LoadKernel { kernel, initramfs, parameters, crash } => {
            let (kernel, initramfs) = (File::open(kernel)?, File::open(initramfs)?);
            kernel::load_kernel(&kernel, &initramfs, &CString::new(parameters)?, crash)?;
        }
        Job::Kexec => return Err(kernel::kexec().into()),
    }
    Ok(())
}

fn answer(address: SocketAddr) -> Result<()> {
    let listener = TcpListener::bind(address)?;
    let serve = || -> io::Result<()> {
        loop {
            let (mut stream, mut request) = (listener.accept()?.0, [0; 64]);
            let len = stream.read(&mut request)?;
            stream.write_all(&request[..len])?;
        }
    };
    let cpus = std::thread::available_parallelism()?.get();
    std::thread::scope(|scope| {
        (1..cpus).for_each(|_| _ = scope.spawn(serve));
        Ok(serve()?)
    })
}
