//! The version of the vhost-user protocol.

/// Goes in the flags of each message's header.
pub(crate) const VERSION: u32 = 1;
