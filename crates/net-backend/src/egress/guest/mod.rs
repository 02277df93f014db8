//! The receiving side of a guest's port.

mod queue;
mod receiver;
mod ring;
mod state;

pub(crate) use queue::RxQueue;
pub(crate) use receiver::{Receiver, Target};
pub(crate) use state::RxState;
