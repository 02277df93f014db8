//! The sequence numbers that may still be accepted (RFC 4303, section 3.4.3).

pub(super) struct Window {
    highest: u32,
    /// Bit `n` stands for `highest - n`.
    seen: u128,
}

impl Window {
    /// No packet has the number zero.
    pub(super) const NEW: Self = Self { highest: 0, seen: 1 };

    pub(super) fn is_fresh(&self, number: u32) -> bool {
        self.highest
            .checked_sub(number)
            .is_none_or(|age| self.seen.checked_shr(age).is_some_and(|bits| bits & 1 == 0))
    }

    /// Only for a fresh number, whose packet has proved authentic.
    pub(super) fn record(&mut self, number: u32) {
        if let Some(step) = number.checked_sub(self.highest) {
            (self.highest, self.seen) = (number, self.seen.unbounded_shl(step));
        }
        self.seen |= 1 << (self.highest - number);
    }
}
