//! Where a frame goes, and in what form.

use crate::mac_table::Station;
use crate::port::Port;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Reach {
    One(usize),
    /// The ports that may have an unknown address behind them.
    Unknown,
    All,
}

/// The way of one frame. [`Switch::next_exit`](crate::Switch::next_exit) goes through its ports.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The frame has changed the address table, and the other copies of the switch should
    /// [`learn`](crate::Switch::learn) this too.
    pub news: Option<Station>,
    pub is_tagged: bool,
    pub(crate) from: usize,
    pub(crate) is_from_access_port: bool,
    pub(crate) is_from_isolated_port: bool,
    pub(crate) vlan: u16,
    pub(crate) reach: Reach,
    /// How many ports have been considered, and the number after that of the last.
    pub(crate) position: usize,
    pub(crate) next_number: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    pub port: usize,
    pub tagging: Tagging,
}

/// What becomes of a frame's outer 802.1Q tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tagging {
    Keep,
    Add(u16),
    Remove,
}

impl Route {
    /// Whether it may have more than one exit.
    #[inline]
    pub fn is_flood(&self) -> bool {
        !matches!(self.reach, Reach::One(_))
    }

    /// `None` if the frame does not leave at `to`.
    #[inline]
    pub(crate) fn exit_at(&self, to: &Port) -> Option<Exit> {
        // A tenant with a fixed address has no use for frames to others, and should not see them.
        let is_stray = matches!(self.reach, Reach::Unknown) && to.fixed_addresses().is_some();
        let is_cut_off = self.is_from_isolated_port && to.is_isolated;
        if to.number == self.from
            || is_stray
            || is_cut_off
            || to.vlan.is_some_and(|own| own != self.vlan)
        {
            return None;
        }
        let tagging = match (self.is_from_access_port, to.vlan) {
            (true, None) => Tagging::Add(self.vlan),
            (false, Some(_)) => Tagging::Remove,
            _ => Tagging::Keep,
        };
        Some(Exit { port: to.number, tagging })
    }
}
