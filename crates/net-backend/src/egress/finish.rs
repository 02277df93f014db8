//! Does offloads in software, for a receiver that lacks them.

use gangway_packet::checksum::finish_checksum;
use gangway_packet::{Checksum, Offload};
use gangway_reassembly::{FrameSource, segment};

use crate::counters::Tally;
use crate::frame::Frame;

#[derive(Default)]
pub(crate) struct Finisher {
    scratch: Vec<u8>,
}

impl Finisher {
    /// Passes `emit` the frames that `frame` stands for, with their checksums complete.
    #[inline(never)]
    pub(crate) fn finish(
        &mut self,
        frame: &Frame<'_>,
        tally: &mut Tally,
        mut emit: impl FnMut(&Frame<'_>, &mut Tally),
    ) {
        self.scratch.resize(self.scratch.len().max(frame.len), 0);
        let bytes = &mut self.scratch[..frame.len];
        frame.copy_out(bytes);
        let mut emit = |bytes: &[u8]| emit(&Frame::private(Offload::default(), bytes), tally);
        if let Some(gso) = frame.offload.gso {
            let failed = segment(bytes, frame.offload.checksum, gso, emit).is_err();
            tally.rx_dropped_unfit += u64::from(failed);
        } else if let Checksum::Partial { start, offset } = frame.offload.checksum {
            finish_checksum(bytes, start, offset);
            emit(bytes);
        }
    }
}
