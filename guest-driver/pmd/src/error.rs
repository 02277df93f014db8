use std::io;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The caller has asked for something that cannot be.
    #[error("{0}")]
    Invalid(&'static str),
    /// The device has broken the protocol. Nothing was harmed, but it is best closed.
    #[error("the device {0}")]
    Lie(String),
    #[error("the device lacks the features {0:#x}")]
    MissingFeatures(u64),
    #[error("the device has too few queues")]
    TooFewQueues,
    #[error("the device does not answer")]
    TimedOut,
    #[error("the disk failed the request with status {0}")]
    Failed(u8),
    #[error("a frame was not sent: it is not ARP, nor a whole IPv4 packet for a known peer")]
    Unprotected,
    #[error("a key has protected 2^32 packets, and must be replaced")]
    KeyExhausted,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<vhost::Error> for Error {
    fn from(error: vhost::Error) -> Self {
        Self::Io(io::Error::other(error))
    }
}
