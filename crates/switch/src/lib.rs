//! Decides which ports a frame goes to.
//!
//! Headers go in, and a route or the reason for a drop comes out. There is no I/O here, and time is
//! passed in. Each poller has its own copy of a [`Switch`], and tells the others what it learns.
//!
//! ```text
//! head of a frame -> Switch::route -> Route -> Switch::next_exit -> Exit, Exit, ...
//!                          |
//!                          +-> Refusal
//! ```

mod filter;
mod ip;
mod mac_table;
mod port;
mod refusal;
mod route;
mod switch;
#[cfg(test)]
mod tests;

pub use ip::{IpFilter, Prefix};
pub use mac_table::Station;
pub use port::{Addresses, Port};
pub use refusal::Refusal;
pub use route::{Exit, Route, Tagging};
pub use switch::Switch;
