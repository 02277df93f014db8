//! What a port counts.

gangway_session::counters! {
    /// `tx` is what a port sends into the switch, and `rx` what it gets from there.
    pub struct NetCounters, tallied by Tally {
        tx_frames, tx_bytes, rx_frames, rx_bytes, merged_segments, merged_frames, rule_frames,
        merged_in_place, read_in_place, held_frames, held_nanos, throttled_nanos,
        tx_dropped_malformed, tx_dropped_spoofed, tx_dropped_vlan, tx_dropped_disabled,
        tx_dropped_link_local, tx_dropped_isolated, tx_dropped_ip_spoofed, tx_dropped_ip_service,
        tx_dropped_ip_unchecked, tx_dropped_link_down, rx_dropped_link_down,
        rx_dropped_full, rx_dropped_unfit, rx_dropped_offline, rx_dropped_rate, rx_dropped_busy,
    }
}

impl Tally {
    #[inline]
    pub(crate) fn count_delivery(&mut self, len: usize) {
        self.rx_frames += 1;
        self.rx_bytes += len as u64;
    }
}
