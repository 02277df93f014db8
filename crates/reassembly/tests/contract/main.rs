//! The promise of coalescing: cutting a merged frame at its segment size gives back what came in.

mod bounds;
mod cutting;
mod frames;
mod guest;
mod holds;
mod in_place;
mod merging;
mod properties;
mod queue;
