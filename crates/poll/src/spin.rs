//! How long a task is polled after its last work.

use std::time::Duration;

/// The bounds of a task's budget.
#[derive(Clone, Copy)]
pub struct Spin {
    pub least: Duration,
    pub most: Duration,
}

impl Default for Spin {
    /// The least covers a guest's time between two dependent requests, and a round trip to an NVMe
    /// disk. With pauses beyond the most, a kick is a small part of a request.
    fn default() -> Self {
        Self { least: Duration::from_micros(200), most: Duration::from_millis(2) }
    }
}

impl Spin {
    /// The next budget of a task that had been parked, and has work again `pause` after its last.
    pub(crate) fn after_pause(self, budget: Duration, pause: Duration) -> Duration {
        let wanted = if pause < self.most { budget.max(2 * pause) } else { budget - budget / 8 };
        wanted.min(self.most).max(self.least)
    }
}

#[test]
fn the_budget_covers_short_pauses_and_shrinks_over_long_ones() {
    let budgets =
        [300, 700, 1500, 9000, 9000, 9000, 9000].into_iter().scan(200, |budget, pause| {
            let [old, pause] = [*budget, pause].map(Duration::from_micros);
            *budget = Spin::default().after_pause(old, pause).as_micros() as u64;
            Some(*budget)
        });
    assert_eq!(budgets.collect::<Vec<_>>(), [600, 1400, 2000, 1750, 1531, 1339, 1171]);
}
