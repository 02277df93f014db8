//! The link header: two addresses, any VLAN tags, and an EtherType.

/// With no tag.
pub const HEADER_LEN: usize = 14;
/// IEEE 802's first EtherType for local use. Such frames pass between a guest and the daemon alone.
pub const LOCAL_ETHER_TYPE: u16 = 0x88b5;
/// The VLAN of frames that have no tag, and come from no access port.
pub const UNTAGGED: u16 = 0;

pub const CUSTOMER_TAG: u16 = 0x8100;
const SERVICE_TAG: u16 = 0x88a8;
pub const TAG_LEN: usize = 4;
/// Where the addresses end.
pub const FIRST_TAG: usize = 12;

/// What a frame's link header says.
pub struct Tags {
    pub any: bool,
    /// From the outer tag, if that is an 802.1Q one.
    pub vlan: u16,
    /// Behind all tags.
    pub ether_type: u16,
    /// Of the whole link header.
    pub len: usize,
}

impl Tags {
    /// `None` if the head ends among the tags.
    #[inline]
    pub fn parse(head: &[u8]) -> Option<Self> {
        let word = |at: usize| head.get(at..)?.first_chunk().copied().map(u16::from_be_bytes);
        let mut at = FIRST_TAG;
        while matches!(word(at)?, CUSTOMER_TAG | SERVICE_TAG) {
            at += TAG_LEN;
        }
        let vlan = match word(FIRST_TAG)? {
            CUSTOMER_TAG => word(FIRST_TAG + 2)? & 0xfff,
            _ => UNTAGGED,
        };
        Some(Self { any: at > FIRST_TAG, vlan, ether_type: word(at)?, len: at + 2 })
    }
}
