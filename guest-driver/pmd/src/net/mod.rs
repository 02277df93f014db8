//! The network, in layers: a port, ESP over it, a thread for both, and sockets on top.

mod crypto_thread;
mod esp;
mod link;
mod port;
mod queues;
mod stack;

pub use crypto_thread::CryptoThread;
pub use esp::{Association, Esp};
use link::{BATCH, ETHERNET_HEADER_LEN, check_len};
pub use link::{Frame, Link, MAX_FRAME_LEN};
pub use port::Port;
pub use queues::{Arrival, Burst, ReceiveQueue, SendQueue};
pub use stack::{Host, Stack, Tcp, Udp};
