//! The guest kernel patches, in guests with split memory. `make test-guest` builds and runs these.

mod direct_io;
mod disks;
mod doctor;
mod dpdk;
mod dpdk_offloads;
mod hardware;
mod lab;
mod packages;
mod pool;
mod receive;
mod tampering;
mod tls;
mod tunnels;
