//! What the pollers must agree on about a guest's port: where its frames go, and how to merge them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::time::Duration;

use gangway_reassembly::Rules;
use gangway_reassembly::rule_frame::{self, Answer, Request, Status};

use crate::options::GuestOptions;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum QueueState {
    Absent,
    /// It runs, but has had no buffer. A VMM may enable queues that the guest never uses.
    Unused,
    InUse,
}

/// Rules in one word, so that no poller sees half of a change.
struct SharedRules(AtomicU64);

impl SharedRules {
    /// Enough for [`Rules::MAX_HOLD`] in microseconds.
    const TIME_BITS: u32 = 24;

    fn new(rules: Rules) -> Self {
        Self(Self::pack(rules).into())
    }

    fn pack(rules: Rules) -> u64 {
        let start = u64::from(rules.enabled) << 8 | u64::from(rules.max_segments as u8);
        let append = |word: u64, time: Duration| word << Self::TIME_BITS | time.as_micros() as u64;
        append(append(start, rules.hold), rules.longest_hold)
    }

    fn get(&self) -> Rules {
        let word = self.0.load(Relaxed);
        let time = |bits: u64| Duration::from_micros(bits % (1 << Self::TIME_BITS));
        let [enabled, max_segments, ..] = word.to_be_bytes();
        Rules {
            enabled: enabled != 0,
            max_segments: max_segments.into(),
            hold: time(word >> Self::TIME_BITS),
            longest_hold: time(word),
        }
    }

    /// Returns whether they have changed.
    fn set(&self, rules: Rules) -> bool {
        let word = Self::pack(rules);
        self.0.swap(word, Relaxed) != word
    }
}

pub(crate) struct RxState {
    /// The forwarder of the first queue pair. The others follow in turn.
    first_forwarder: usize,
    forwarder_count: usize,
    /// The operator's rules, and the most that the guest may ask for.
    defaults: SharedRules,
    limits: SharedRules,
    /// Counts changes, so that a poller need only compare one word for each frame.
    version: AtomicU64,
    /// By pair. Only the pair's own poller writes its state.
    states: Box<[AtomicU8]>,
    rules: SharedRules,
}

impl RxState {
    pub(crate) fn new(
        options: GuestOptions,
        first_forwarder: usize,
        forwarder_count: usize,
    ) -> Self {
        Self {
            first_forwarder,
            forwarder_count,
            version: 1.into(),
            states: (0..options.queue_pairs).map(|_| (QueueState::Absent as u8).into()).collect(),
            rules: SharedRules::new(options.rules),
            defaults: SharedRules::new(options.rules),
            limits: SharedRules::new(options.limits()),
        }
    }

    pub(crate) fn forwarder_of(&self, pair: usize) -> usize {
        (self.first_forwarder + pair) % self.forwarder_count
    }

    /// Never zero.
    #[inline]
    pub(crate) fn version(&self) -> u64 {
        self.version.load(Acquire)
    }

    pub(crate) fn set_state(&self, pair: usize, state: QueueState) {
        self.states[pair].store(state as u8, Relaxed);
        self.version.fetch_add(1, Release);
    }

    pub(crate) fn pairs_that_are(&self, state: QueueState) -> impl Iterator<Item = usize> {
        (0..self.states.len()).filter(move |&pair| self.states[pair].load(Relaxed) == state as u8)
    }

    pub(crate) fn pair_count(&self) -> usize {
        self.states.len()
    }

    /// A guest's change may have crossed one of the operator's.
    pub(crate) fn rules(&self) -> Rules {
        let rules = self.rules.get();
        if rules.is_within(self.limits.get()) { rules } else { self.defaults.get() }
    }

    /// Whether the rules can be switched on.
    pub(crate) fn may_merge(&self) -> bool {
        self.limits.get().enabled
    }

    fn set_rules(&self, rules: Rules) {
        self.rules.set(rules);
        self.version.fetch_add(1, Release);
    }

    pub(crate) fn reset_rules(&self) {
        self.set_rules(self.defaults.get());
    }

    pub(crate) fn set_limits(&self, options: &GuestOptions) {
        if self.defaults.set(options.rules) | self.limits.set(options.limits()) {
            self.reset_rules();
        }
    }

    /// Acts on a rule frame from the guest, and returns the answer. `None` if it is no request.
    pub(crate) fn answer(&self, frame: &[u8]) -> Option<rule_frame::Bytes> {
        let Request { sender, id, change } = Request::parse(frame)?;
        let limits = self.limits.get();
        let status = match change.map(|change| change.apply(self.rules())) {
            None => Status::NotUnderstood,
            Some(wanted) if !wanted.is_within(limits) => Status::BeyondLimits,
            Some(wanted) => {
                self.set_rules(wanted);
                Status::Done
            }
        };
        Some(Answer { id, status, rules: self.rules(), limits }.encode(sender))
    }
}
