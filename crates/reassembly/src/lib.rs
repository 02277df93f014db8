//! TCP coalescing and segmentation. There is no I/O here, and time is passed in.

mod coalesce;
mod flow;
mod flows;
mod forecast;
mod frame;
mod merge;
mod open;
mod pace;
pub mod rule_frame;
mod rules;
mod segment;
mod sink;
mod spool;
mod timers;

pub use coalesce::{Coalescer, Verdict};
pub use forecast::{Forecast, Glimpse};
pub use frame::{FrameSource, Pieces};
pub use rules::Rules;
pub use segment::{Cutter, Uncuttable, segment};
pub use sink::{Merged, Sink};
pub use spool::Spool;
