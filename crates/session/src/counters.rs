//! Statistics that cost the data path no lock, and no atomic operation for each packet.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default, serde::Serialize)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        if amount != 0 {
            self.0.fetch_add(amount, Relaxed);
        }
    }
}

/// Declares a struct of shared [`Counter`]s, and a tally with the same fields as plain numbers.
/// A queue counts in its own tally and flushes it once a batch.
#[macro_export]
macro_rules! counters {
    ($(#[$doc:meta])* pub struct $shared:ident, tallied by $tally:ident { $($field:ident),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Default, serde::Serialize)]
        pub struct $shared {
            $(pub(crate) $field: $crate::Counter,)*
        }

        #[derive(Default)]
        pub(crate) struct $tally {
            $(pub(crate) $field: u64,)*
        }

        impl $tally {
            #[inline]
            pub(crate) fn flush(&mut self, shared: &$shared) {
                $(shared.$field.add(std::mem::take(&mut self.$field));)*
            }
        }
    };
}
