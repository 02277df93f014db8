//! Hands frames out, to guests and uplinks.

mod finish;
mod guest;
mod need;
mod tap;
mod xdp;

pub(crate) use guest::{Landing, Receiver, RxQueue, RxState, Target};
pub(crate) use need::Need;
pub(crate) use tap::TapWriter;
pub(crate) use xdp::XdpSockets;
