//! Black-box tests of the `gangway` binary. They need root and the tools that `make test` installs.

mod blk;
mod cli;
mod containment;
mod dpdk;
mod guest_kernel;
mod libblkio;
mod life_cycle;
mod offloads;
mod polling;
mod qemu;
mod receive;
mod scribble;
mod support;
mod switch;
mod tap;
mod upstream;
