//! TCP coalescing, segmentation and checksums. There is no I/O here, and time is passed in.

mod checksum;
mod coalesce;
mod offload;
mod packet;
mod run;
mod segment;

pub use checksum::finish_checksum;
pub use coalesce::{Coalescer, FrameSource, Output, Verdict};
pub use offload::{Checksum, Gso, IpVersion, Offload};
pub use packet::flow_hash;
pub use segment::{NotTcp, segment};
