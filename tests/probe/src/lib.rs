//! What both ends of a test connection must agree on: the payload, and how to set up TLS.

mod payload;
mod tls;

pub use payload::{MARKER, Verdict, judge, payload};
pub use tls::{Suite, TlsStream, accept, handshake};
