//! One poller's state: its switches, its ways out to the ports, and its mailboxes.

mod agenda;
mod forwarder;
mod mailboxes;
mod port;

pub(crate) use forwarder::{Forwarder, kick_tag};
pub(crate) use mailboxes::{Mailboxes, Note, Ticket};
pub use port::Observer;
pub(crate) use port::{Egress, Port};
