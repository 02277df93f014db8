//! The network: ports, switches and uplinks.

mod coalescing;
mod cutting;
mod disabled_queues;
mod dpdk;
mod filters;
mod in_place;
mod links;
mod linux;
mod offloads;
mod pollers;
mod rates;
mod receive;
mod rules;
mod sole_taker;
mod switch;
mod tap;
mod vlan;
mod wired;
mod xdp;
