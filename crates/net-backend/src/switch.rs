//! Decides which ports a frame goes to.

use std::time::Instant;

use crate::mac_table::{MacTable, Station};
use crate::port::PortInfo;

/// One poller's copy of a switch.
#[derive(Default)]
pub(crate) struct Switch {
    /// The numbers of its ports.
    members: Vec<usize>,
    pub(crate) macs: MacTable,
}

#[derive(Clone, Copy)]
pub(crate) enum Route {
    One(usize),
    /// To the ports that may have the address behind them.
    Unknown,
    Group,
}

impl Switch {
    pub(crate) fn add(&mut self, port: &PortInfo) {
        self.members.push(port.number);
        match port.options.mac {
            Some(address) => self.macs.fix(port.number, address),
            None => self.macs.allow(port.number, port.options.max_macs, port.options.mac_age),
        }
    }

    pub(crate) fn remove(&mut self, port: usize) {
        self.members.retain(|&member| member != port);
        self.macs.remove(port);
    }

    #[inline]
    pub(crate) fn route(&self, destination: Station, now: Instant) -> Route {
        if destination.address.is_group() {
            return Route::Group;
        }
        self.macs.find(destination, now).map_or(Route::Unknown, Route::One)
    }

    /// Goes through the ports that a route may lead to.
    #[inline]
    pub(crate) fn candidate(&self, route: Route, position: usize) -> Option<usize> {
        match route {
            Route::One(port) => (position == 0).then_some(port),
            Route::Unknown | Route::Group => self.members.get(position).copied(),
        }
    }
}

impl Route {
    /// Whether a frame of `vlan` that has come in at `from` goes out at `to`, one of its candidates.
    #[inline]
    pub(crate) fn admits(self, from: &PortInfo, to: &PortInfo, vlan: u16) -> bool {
        // A tenant with a fixed address has no use for frames to others, and should not see them.
        let is_stray = matches!(self, Self::Unknown) && to.options.mac.is_some();
        to.number != from.number && !is_stray && to.options.vlan.is_none_or(|own| own == vlan)
    }
}
