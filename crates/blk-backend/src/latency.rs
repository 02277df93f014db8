//! How long a disk's requests take, as a histogram.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Each doubling of the time has this many buckets, so a bucket's end is at most an eighth too high.
const STEPS: u64 = 8;
/// The unit of the first buckets is 2^7 ns, and the last ends after more than half an hour.
const UNIT_BITS: u32 = 7;
const BUCKETS: usize = 256;

pub struct Latencies(Box<[AtomicU64]>);

impl Default for Latencies {
    fn default() -> Self {
        Self((0..BUCKETS).map(|_| 0.into()).collect())
    }
}

impl Latencies {
    #[inline]
    pub(crate) fn add(&self, nanos: u64, count: u64) {
        let units = nanos >> UNIT_BITS;
        let shift = (units | STEPS).ilog2() - STEPS.ilog2();
        let bucket = u64::from(shift) * STEPS + (units >> shift);
        self.0[(bucket as usize).min(BUCKETS - 1)].fetch_add(count, Relaxed);
    }

    /// Those that are not empty, in order: the nanoseconds at which each ends, and its count.
    pub fn buckets(&self) -> Vec<(u64, u64)> {
        let end = |bucket: u64| {
            let shift = (bucket / STEPS).saturating_sub(1);
            (bucket - shift * STEPS + 1) << shift << UNIT_BITS
        };
        let all = (0..BUCKETS as u64)
            .map(end)
            .zip(&self.0)
            .map(|(end, count)| (end, count.load(Relaxed)));
        all.filter(|&(_, count)| count > 0).collect()
    }
}

/// The end of the bucket up to which `percent` of the counts lie. `None` if there are none.
pub fn percentile(buckets: &[(u64, u64)], percent: u64) -> Option<u64> {
    let total: u64 = buckets.iter().map(|(_, count)| count).sum();
    let mut left = (total * percent).div_ceil(100).max(1);
    let reaches = |&&(_, count): &&(u64, u64)| {
        left = left.saturating_sub(count);
        left == 0
    };
    buckets.iter().find(reaches).map(|&(end, _)| end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_falls_into_a_bucket_that_ends_just_after_it() {
        for nanos in (0..41).flat_map(|bits| [(1 << bits) - 1, 1 << bits, (3 << bits) / 2 + 1]) {
            let latencies = Latencies::default();
            latencies.add(nanos, 3);
            let [(end, 3)] = latencies.buckets()[..] else { panic!("{nanos}") };
            assert!(nanos < end && end <= nanos + (nanos / 8).max(128), "{nanos} before {end}");
        }
    }

    #[test]
    fn percentiles_go_by_the_counts() {
        let buckets = [(10, 50), (20, 49), (30, 1)];
        assert_eq!(
            [50, 51, 99, 100].map(|it| percentile(&buckets, it)),
            [10, 20, 20, 30].map(Some)
        );
        assert_eq!(percentile(&[(10, 0)], 50), None);
    }
}
