//! qcow2 images, versions 2 and 3, as QEMU's docs/interop/qcow2.rst defines them.
//!
//! Nothing is kept back in memory: a change is in the file when its call returns. A cluster's data
//! and its reference count are synced before any table points to it, and a cluster that has been in
//! use is never given out again. So a crash can only leak clusters, and a place that [`Chain::map`]
//! has named stays valid for good.
//!
//! All calls but `map` may block, and may come from several threads at once.

mod aligned;
mod chain;
mod error;
mod header;
mod layer;
mod medium;
mod refcounts;
mod space;
mod table;
mod writer;

pub use aligned::Aligned;
pub use chain::{Chain, Extent, Place, Zeroing};
pub use error::{Refusal, Remedy};
pub use header::{Backing, create, set_backing_name};
pub use layer::Layer;
pub use medium::Medium;
