//! Black-box tests of the `gangway` binary. They need root and the tools that `make test` installs.

mod blk;
mod cli;
mod cloud_hypervisor;
mod containment;
mod copies;
mod exits;
mod faults;
mod guest_kernel;
mod library;
mod life_cycle;
mod migration;
mod net;
mod packed;
mod polling;
mod promises;
mod qemu;
mod restarts;
mod sandbox;
mod scribble;
mod sealed;
mod service;
mod shares;
mod soak;
mod support;
mod upstream;
