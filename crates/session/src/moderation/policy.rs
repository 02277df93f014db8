//! Learns by trial whether holding interrupts back pays for a queue, and for how long.
//!
//! Looking on is not enough: if an interrupt stops the very CPU that submits, a deep queue looks like
//! a driver that waits for each request. So stretches of prompt interrupts and of held ones alternate.

use std::time::Duration;

/// Batches of completions in a hold. More would add latency and save next to nothing.
const MOST_BATCHES: f32 = 16.0;
/// A driver that stalls sooner has too little to do while its interrupt is on the way.
const FEWEST_BATCHES: u32 = 6;
/// What becomes of the limit after a hold that cost nothing, and after two stalls or a failed trial.
const GROWTH: f32 = 1.0 + 1.0 / 64.0;
const SHRINKAGE: f32 = 0.75;
/// Prompt interrupts, over which the pace without holds is measured.
const SHORTEST_WATCH: u32 = 32;
/// Holds between two verdicts, and between two watches.
const TRIAL_LEN: u32 = 16;
const LONGEST_RUN: u32 = 512;
/// After a trial that fails, a watch has up to this many interrupts for each batch that was held in vain.
const MOST_BACKOFF: u32 = 1024;
/// Holds that take more than this share of the bound must make the driver this much faster.
const CHEAP_SHARE: u32 = 8;
const NEEDED_GAIN: f32 = 1.1;

pub(super) struct Ending {
    pub(super) batches: u32,
    /// Zero if the driver no longer wanted the interrupt.
    pub(super) delay: Duration,
    pub(super) has_stalled: bool,
}

/// Completions, and the time that they took.
#[derive(Default)]
struct Pace {
    batches: u64,
    entries: u64,
    time: Duration,
}

impl Pace {
    fn per_entry(&self) -> Duration {
        self.time.div_f32(self.entries.max(1) as f32)
    }
}

#[derive(Default)]
struct Trial {
    holds: u32,
    batches: u32,
    failures: u32,
    delay: Duration,
}

pub(super) struct Policy {
    /// The interrupts that still go out at once.
    watch: u32,
    /// Of this watch, or of the holds since.
    pace: Pace,
    /// Of the last watch.
    prompt_pace: Pace,
    trial: Trial,
    run_len: u32,
    backoff: u32,
    limit: f32,
    has_stalled: bool,
}

impl Policy {
    pub(super) fn new() -> Self {
        let (pace, prompt_pace, trial) = Default::default();
        Self {
            watch: SHORTEST_WATCH,
            pace,
            prompt_pace,
            trial,
            run_len: 0,
            backoff: 0,
            limit: MOST_BATCHES,
            has_stalled: false,
        }
    }

    /// In batches.
    pub(super) fn limit(&self) -> u32 {
        self.limit as u32
    }

    /// The time between two batches in the last watch.
    pub(super) fn prompt_gap(&self) -> Duration {
        self.prompt_pace.time.div_f32(self.prompt_pace.batches.max(1) as f32)
    }

    #[inline]
    pub(super) fn count(&mut self, entries: u32, time: Duration) {
        self.pace.batches += 1;
        self.pace.entries += u64::from(entries);
        self.pace.time += time;
    }

    /// Is asked for each interrupt.
    pub(super) fn allows_hold(&mut self, max_delay: Duration) -> bool {
        let Some(left) = self.watch.checked_sub(1) else { return true };
        self.watch = left;
        if left == 0 {
            self.prompt_pace = std::mem::take(&mut self.pace);
            if self.prompt_gap() >= max_delay / 2 {
                self.watch = SHORTEST_WATCH;
            }
        }
        false
    }

    pub(super) fn learn(
        &mut self,
        Ending { batches, delay, has_stalled }: Ending,
        max_delay: Duration,
    ) {
        let trial = &mut self.trial;
        (trial.holds, trial.batches, trial.delay) =
            (trial.holds + 1, trial.batches + batches, trial.delay + delay);
        self.run_len += 1;
        match (has_stalled, std::mem::replace(&mut self.has_stalled, has_stalled)) {
            (false, _) => self.limit = (self.limit * GROWTH).min(MOST_BATCHES),
            _ if batches < FEWEST_BATCHES => trial.failures += 1,
            (true, true) => self.limit *= SHRINKAGE,
            // The driver may just have had something else to do.
            (true, false) => {}
        }
        if 2 * trial.failures > self.run_len.min(TRIAL_LEN) {
            self.give_up();
        } else if trial.holds == TRIAL_LEN {
            let is_short = trial.delay / TRIAL_LEN <= max_delay / CHEAP_SHARE;
            let is_cheap = trial.failures == 0 && is_short;
            if !is_cheap
                && self.pace.per_entry().mul_f32(NEEDED_GAIN) > self.prompt_pace.per_entry()
            {
                return self.give_up();
            }
            (self.trial, self.backoff) = (Trial::default(), 0);
            if self.run_len >= LONGEST_RUN {
                self.begin_watch(0);
            }
        }
    }

    fn give_up(&mut self) {
        self.begin_watch(self.trial.batches * self.backoff);
        self.backoff = (4 * self.backoff).clamp(4, MOST_BACKOFF);
        self.limit = (self.limit * SHRINKAGE).max(FEWEST_BATCHES as f32);
    }

    fn begin_watch(&mut self, len: u32) {
        (self.pace, self.trial, self.run_len) = Default::default();
        self.watch = len.max(SHORTEST_WATCH);
    }
}
