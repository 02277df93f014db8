//! Where the fields of a header lie, and how they are read and written.

/// Offsets in an IPv4 header.
pub mod ipv4 {
    pub const TOTAL_LEN: usize = 2;
    pub const ID: usize = 4;
    pub const FLAGS: usize = 6;
    pub const PROTOCOL: usize = 9;
    pub const CHECKSUM: usize = 10;
    pub const DONT_FRAGMENT: u8 = 0x40;
    /// In the word at `FLAGS`: the offset, and that more fragments follow.
    pub const FRAGMENT: u16 = 0x3fff;
}

/// Offsets in a UDP header.
pub mod udp {
    pub const LEN: usize = 4;
    pub const CHECKSUM: usize = 6;
    pub const PAYLOAD: usize = 8;
}

/// Offsets in an IPv6 header.
pub mod ipv6 {
    pub const PAYLOAD_LEN: usize = 4;
    pub const NEXT_HEADER: usize = 6;
}

/// Offsets and flags in a TCP header.
pub mod tcp {
    pub const SEQUENCE: usize = 4;
    pub const DATA_OFFSET: usize = 12;
    pub const FLAGS: usize = 13;
    pub const CHECKSUM: usize = 16;

    pub const FIN: u8 = 0x01;
    pub const PSH: u8 = 0x08;
    pub const ACK: u8 = 0x10;
    pub const ECE: u8 = 0x40;
    pub const CWR: u8 = 0x80;
}

#[inline]
pub fn read_u32(frame: &[u8], at: usize) -> u32 {
    let bytes = &frame[at..at + 4];
    u32::from_be_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
}

#[inline]
pub fn read_u16(frame: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([frame[at], frame[at + 1]])
}

#[inline]
pub fn write_u16(frame: &mut [u8], at: usize, value: u16) {
    frame[at..at + 2].copy_from_slice(&value.to_be_bytes());
}
