//! Which of a poller's ports need a look, and when. A port that needs none costs nothing.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::{Duration, Instant};

/// How long a guest's ring is polled for buffers. After that, the guest is asked for a kick.
const BUFFER_PATIENCE: Duration = Duration::from_millis(2);

/// How a port waits for its guest to post buffers.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Hunger {
    #[default]
    None,
    Polled {
        until: Instant,
    },
    AwaitsKick,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    is_touched: bool,
    is_in_rotation: bool,
    hunger: Hunger,
    /// Its earliest time among the timers. Any later ones there are void.
    timer: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Agenda {
    /// By port.
    entries: Vec<Entry>,
    /// Those that may have something to publish.
    touched: Vec<usize>,
    /// Those whose rings are polled, or were until lately.
    rotation: VecDeque<usize>,
    timers: BinaryHeap<Reverse<(Instant, usize)>>,
}

impl Agenda {
    pub(super) fn make_room_for(&mut self, port: usize) {
        self.entries.resize(self.entries.len().max(port + 1), Entry::default());
    }

    #[inline(always)]
    pub(super) fn touch(&mut self, port: usize) {
        if !std::mem::replace(&mut self.entries[port].is_touched, true) {
            self.touched.push(port);
        }
    }

    #[inline]
    pub(super) fn next_touched(&mut self) -> Option<usize> {
        self.touched.pop().inspect(|&port| self.entries[port].is_touched = false)
    }

    /// The port may get its look sooner, and must then ask again.
    #[inline]
    pub(super) fn set_timer(&mut self, port: usize, time: Instant) {
        let timer = &mut self.entries[port].timer;
        if timer.is_none_or(|earlier| time < earlier) {
            *timer = Some(time);
            self.timers.push(Reverse((time, port)));
        }
    }

    #[inline]
    pub(super) fn first_timer(&self) -> Option<Instant> {
        self.timers.peek().map(|&Reverse((time, _))| time)
    }

    #[inline]
    pub(super) fn next_due(&mut self, now: Instant) -> Option<usize> {
        while self.first_timer()? <= now {
            let Reverse((time, port)) = self.timers.pop()?;
            if self.entries[port].timer.take_if(|timer| *timer == time).is_some() {
                return Some(port);
            }
        }
        None
    }

    #[inline]
    pub(super) fn hunger(&self, port: usize) -> Hunger {
        self.entries[port].hunger
    }

    #[inline]
    pub(super) fn stop_polling(&mut self, port: usize, hunger: Hunger) {
        self.entries[port].hunger = hunger;
    }

    /// Has the port polled for a while from now.
    pub(super) fn start_polling(&mut self, port: usize, now: Instant) {
        let entry = &mut self.entries[port];
        entry.hunger = Hunger::Polled { until: now + BUFFER_PATIENCE };
        if !std::mem::replace(&mut entry.is_in_rotation, true) {
            self.rotation.push_back(port);
        }
    }

    /// The polled ports take turns.
    #[inline]
    pub(super) fn next_polled(&mut self) -> Option<usize> {
        loop {
            let port = self.rotation.pop_front()?;
            let entry = &mut self.entries[port];
            entry.is_in_rotation = matches!(entry.hunger, Hunger::Polled { .. });
            if entry.is_in_rotation {
                self.rotation.push_back(port);
                return Some(port);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_due_once_at_its_earliest_time_and_polled_only_while_it_is_hungry() {
        let (mut agenda, start) = (Agenda::default(), Instant::now());
        let at = |micros| start + Duration::from_micros(micros);
        agenda.make_room_for(1);
        [(0, 30), (0, 10), (0, 20), (1, 15)]
            .into_iter()
            .for_each(|(port, time)| agenda.set_timer(port, at(time)));
        assert_eq!(
            [9, 10, 40, 40].map(|time| agenda.next_due(at(time))),
            [None, Some(0), Some(1), None]
        );

        [0, 1, 1].into_iter().for_each(|port| agenda.start_polling(port, start));
        assert_eq!([(); 3].map(|()| agenda.next_polled()), [0, 1, 0].map(Some));
        agenda.stop_polling(1, Hunger::AwaitsKick);
        assert_eq!([(); 2].map(|()| agenda.next_polled()), [Some(0); 2]);
    }
}
