//! TCP coalescing, segmentation and checksums. There is no I/O here, and time is passed in.

mod checksum;
mod coalesce;
mod flow;
mod frame;
mod merge;
mod offload;
mod packet;
pub mod rule_frame;
mod rules;
mod segment;
mod spool;

pub use checksum::finish_checksum;
pub use coalesce::{Coalescer, Output, Verdict};
pub use frame::{FrameSource, Pieces};
pub use offload::{Capabilities, Checksum, Gso, GsoKind, IpVersion, Offload};
pub use packet::flow_hash;
pub use rules::Rules;
pub use segment::{Uncuttable, segment};
pub use spool::Spool;
