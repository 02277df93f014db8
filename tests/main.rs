//! Black-box tests of the `gangway` binary. They need root and the tools that `make test` installs.

mod blk;
mod cli;
mod containment;
mod guest_kernel;
mod life_cycle;
mod net;
mod packed;
mod polling;
mod qemu;
mod scribble;
mod support;
mod upstream;
