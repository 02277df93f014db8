//! The network: ports, switches and uplinks.

mod coalescing;
mod cutting;
mod disabled_queues;
mod dpdk;
mod linux;
mod offloads;
mod pollers;
mod rates;
mod receive;
mod rules;
mod switch;
pub mod tap;
mod vlan;
mod xdp;
