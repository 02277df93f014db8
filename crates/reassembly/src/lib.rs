//! TCP coalescing and segmentation. There is no I/O here, and time is passed in.

mod coalesce;
mod flow;
mod frame;
mod merge;
pub mod rule_frame;
mod rules;
mod segment;
mod spool;

pub use coalesce::{Coalescer, Output, Verdict};
pub use frame::{FrameSource, Pieces};
pub use rules::Rules;
pub use segment::{Uncuttable, segment};
pub use spool::Spool;
