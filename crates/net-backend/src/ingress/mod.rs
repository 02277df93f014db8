//! Takes frames in, from guests and uplinks.

mod batch;
mod express;
mod plain;
mod reader;
mod sender;
mod tap;
mod transmit;
mod xdp;

pub(crate) use reader::Reader;
pub(crate) use sender::Sender;
pub(crate) use tap::{SoleTaker, TapReader};
pub(crate) use transmit::TxTask;
pub(crate) use xdp::XdpReader;
