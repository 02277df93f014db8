//! Why a frame is not forwarded.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// No station could have sent it, it is a PAUSE frame, or its offloads would change its link header.
    Malformed,
    /// The operator has taken its port down.
    Down,
    /// It is for the daemon itself.
    Local,
    /// It has a tag, and comes from an access port.
    Tagged,
    /// Its source address is not the port's to use.
    Spoofed,
    /// It is for the bridge at the other end of the link, and its port may not talk to that.
    LinkLocal,
    /// It comes from, or claims, an IP address or a MAC address that is not the port's.
    IpSpoofed,
    /// It answers DHCP, advertises a router or redirects, and so would steer other stations.
    IpService,
    /// It is not IP or ARP, or its headers or offloads leave in doubt what a receiver would see.
    IpUnchecked,
    /// Both its port and that of its destination are isolated.
    Isolated,
}
