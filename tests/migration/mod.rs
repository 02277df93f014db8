//! A guest moves from one daemon to another.

mod dirty_log;
mod handover;
mod linux;
