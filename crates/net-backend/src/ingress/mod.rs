//! Takes frames in, from guests and uplinks.

mod batch;
mod express;
mod plain;
mod reader;
mod tap;
mod transmit;
mod xdp;

pub(crate) use batch::Sender;
pub(crate) use reader::Reader;
pub(crate) use tap::{SoleTaker, TapReader};
pub(crate) use transmit::TxTask;
pub(crate) use xdp::XdpReader;
