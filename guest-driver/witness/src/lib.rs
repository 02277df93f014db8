//! The witness of sealed disks, and its client. docs/sealed-format.md has the protocol.

mod address;
mod client;
mod messages;
mod random;
mod records;
mod server;
mod tls;

pub use address::{Address, DEFAULT_PORT};
pub use client::Client;
pub use server::{Server, init};
pub use tls::Credential;
