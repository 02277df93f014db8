//! What a port needs of its forwarder next.

use std::time::Instant;

#[derive(Clone, Copy, Default)]
pub(crate) struct Need {
    /// Another look, once the guest has posted buffers.
    pub(crate) buffers: bool,
    /// Another look at this time.
    pub(crate) time: Option<Instant>,
}

impl Need {
    #[inline]
    pub(crate) fn add_time(&mut self, time: Option<Instant>) {
        if let Some(time) = time {
            self.time = Some(self.time.map_or(time, |earlier| earlier.min(time)));
        }
    }
}
