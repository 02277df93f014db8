//! The daemon as an operator meets it.

mod args;
mod config_file;
mod live;
mod package;
mod reload;
mod seeing;
