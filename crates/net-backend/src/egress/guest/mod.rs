//! The receiving side of a guest's port.

mod buffers;
mod direct;
mod merge;
mod queue;
mod receiver;
mod ring;
mod state;

pub(crate) use direct::Landing;
pub(crate) use queue::RxQueue;
pub(crate) use receiver::{Receiver, Target};
pub(crate) use state::RxState;
