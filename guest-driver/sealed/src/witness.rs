//! The trusted keeper of a disk's head.

/// A head as the store and the witness keep it: encrypted and authenticated.
pub type SealedHead = [u8; 128];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The request may have taken effect, or may yet.
    #[error("the witness cannot be reached: {0}")]
    Unreachable(String),
    #[error("the witness does not know this disk")]
    Unknown,
    #[error("the witness does not take new disks with this address's token")]
    Uninvited,
    #[error("the witness says that another copy of the guest has opened this disk")]
    Replaced,
}

/// The record of one disk.
pub trait Witness: Send {
    /// Only if there is none.
    fn create(&mut self, head: &SealedHead) -> Result<(), Refusal>;
    fn read(&mut self) -> Result<SealedHead, Refusal>;
    /// Makes this the only client that can advance the head. Each attempt must use a new name for it.
    fn claim(&mut self) -> Result<SealedHead, Refusal>;
    /// After [`Refusal::Unreachable`], the next call is the same again, and must succeed if this one did.
    fn advance(&mut self, old: &SealedHead, new: &SealedHead) -> Result<(), Refusal>;
}
