//! An AF_XDP socket on one queue of a NIC, with the memory that its frames lie in.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use gangway_reassembly::FrameSource;
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use xdp::nic::NicIndex;
use xdp::slab::{Slab, StackSlab};
use xdp::socket::{SocketError, XdpSocket, XdpSocketBuilder};
use xdp::umem::{FrameSize, UmemCfgBuilder};
use xdp::{CompletionRing, RingConfigBuilder, RxRing, Umem, WakableFillRing, WakableTxRing};

const RX_FRAMES: u32 = 2048;
const TX_FRAMES: u32 = 1024;
/// The kernel keeps this much of each buffer for itself.
const HEADROOM: usize = 256;
pub(crate) const MAX_FRAME_LEN: usize = 4096 - HEADROOM;
/// Not every driver pads what an AF_XDP socket gives it.
const MIN_FRAME_LEN: usize = 60;

/// No `Packet` leaves a method of this type, so none outlives `memory`.
pub(crate) struct Socket {
    rx: RxRing,
    fill: WakableFillRing,
    tx: WakableTxRing,
    completions: CompletionRing,
    /// Frames that we have queued, and whose buffers are not back yet.
    sending: usize,
    pub(crate) max_frame_len: usize,
    file: Arc<File>,
    /// The rings use its descriptor.
    _socket: XdpSocket,
    memory: Umem,
}

impl Socket {
    pub(crate) fn bind(interface: u32, queue: u32, max_frame_len: usize) -> io::Result<Self> {
        let frame_size =
            if max_frame_len + HEADROOM <= 2048 { FrameSize::TwoK } else { FrameSize::FourK };
        let layout =
            UmemCfgBuilder { frame_size, frame_count: RX_FRAMES + TX_FRAMES, ..Default::default() };
        let mut memory = Umem::map(layout.build().map_err(io::Error::other)?)?;
        let sizes = RingConfigBuilder {
            rx_count: RX_FRAMES,
            fill_count: RX_FRAMES,
            tx_count: TX_FRAMES,
            completion_count: TX_FRAMES,
        };
        let mut builder = XdpSocketBuilder::new().map_err(cause)?;
        let (rings, flags) = builder
            .build_wakable_rings(&memory, sizes.build().map_err(io::Error::other)?)
            .map_err(cause)?;
        let (mut fill, completions) = (rings.fill_ring, rings.completion_ring);
        let (rx, tx) = rings.rx_ring.zip(rings.tx_ring).expect("both rings have a size");
        // SAFETY: the ring and the memory end up in one `Socket`, or are dropped together.
        unsafe { fill.enqueue(&mut memory, RX_FRAMES as usize, false) }?;
        let socket = builder.bind(NicIndex::new(interface), queue, flags).map_err(cause)?;
        // SAFETY: `socket` is open until this function returns.
        let file = unsafe { BorrowedFd::borrow_raw(socket.as_raw_fd()) }.try_clone_to_owned()?;
        let file = Arc::new(file.into());
        Ok(Self {
            rx,
            fill,
            tx,
            completions,
            sending: 0,
            max_frame_len,
            file,
            _socket: socket,
            memory,
        })
    }

    /// Becomes readable when frames arrive.
    pub(crate) fn file(&self) -> Arc<File> {
        Arc::clone(&self.file)
    }

    /// Passes `take` up to `limit` frames, until it returns false. Returns whether there may be more.
    pub(crate) fn receive(&mut self, limit: usize, mut take: impl FnMut(&[u8]) -> bool) -> bool {
        let (mut count, mut one) = (0, StackSlab::<1>::new());
        let more = loop {
            // SAFETY: the packet is freed below.
            unsafe { self.rx.recv(&self.memory, &mut one) };
            let Some(packet) = one.pop_back() else { break false };
            let go_on = take(&packet);
            self.memory.free_packet(packet);
            count += 1;
            if !go_on || count == limit {
                break true;
            }
        };
        // SAFETY: as in `bind`. A wake-up fails only if the NIC is down, which `kick` reports.
        let _ = unsafe { self.fill.enqueue(&mut self.memory, count, true) };
        more
    }

    /// Queues a frame of at most `max_frame_len` for the next `kick`. Returns whether there was room.
    pub(crate) fn queue(&mut self, frame: &impl FrameSource) -> bool {
        if self.sending == TX_FRAMES as usize {
            return false;
        }
        // SAFETY: the packet goes to the ring, or is freed, below.
        let Some(mut packet) = (unsafe { self.memory.alloc() }) else { return false };
        let len = frame.total_len();
        if packet.adjust_tail(len.max(MIN_FRAME_LEN) as i32).is_err() {
            self.memory.free_packet(packet);
            return false;
        }
        frame.copy_out(&mut packet[..len]);
        // The buffer may hold another tenant's frame.
        packet[len..].fill(0);
        let mut one = StackSlab::<1>::new();
        one.push_front(packet);
        // SAFETY: the packet lies in this socket's memory. With no wake-up, the call cannot fail.
        let _ = unsafe { self.tx.send(&mut one, false) };
        let refused = one.pop_back().map(|packet| self.memory.free_packet(packet)).is_some();
        self.sending += usize::from(!refused);
        !refused
    }

    pub(crate) fn is_sending(&self) -> bool {
        self.sending > 0
    }

    /// Has the kernel send what is queued, or a part of it. Returns how many buffers came back.
    pub(crate) fn kick(&mut self) -> Result<usize, Errno> {
        let outcome = send(&self.file, &[], SendFlags::DONTWAIT);
        let returned = self.completions.dequeue(&mut self.memory, TX_FRAMES as usize);
        self.sending -= returned;
        match outcome {
            Ok(_) | Err(Errno::AGAIN | Errno::BUSY | Errno::NOBUFS) => Ok(returned),
            Err(error) => Err(error),
        }
    }
}

fn cause(error: SocketError) -> io::Error {
    match error {
        SocketError::SocketCreation(inner)
        | SocketError::Bind(inner)
        | SocketError::SetSockOpt { inner, .. }
        | SocketError::GetSockOpt { inner, .. }
        | SocketError::RingMap { inner, .. } => inner,
    }
}
