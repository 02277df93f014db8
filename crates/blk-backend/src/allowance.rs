//! What a disk's queues have taken of the slots that they share.

use std::sync::atomic::AtomicUsize;

#[derive(Default)]
pub(crate) struct Allowance {
    pub(crate) slots: AtomicUsize,
    pub(crate) busy_queues: AtomicUsize,
}
