//! What a disk counts.

gangway_session::counters! {
    /// Requests that succeeded, by type, those that failed, the syncs of the store, and the time
    /// that requests have spent with it, behind a rate limit, and in all.
    pub struct BlkCounters, tallied by Tally {
        reads, read_bytes, writes, written_bytes, flushes, discards, write_zeroes, errors, syncs,
        request_nanos, throttled_nanos, latency_nanos,
    }
}
