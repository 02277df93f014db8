//! The daemon as an operator meets it.

mod args;
mod config_file;
mod libvirt;
mod live;
mod messages;
mod package;
mod reload;
mod seeing;
mod vms;
