//! Contenders that are all up at once, and take short turns while the others' processes are stopped.
//!
//! A VM's host moves its CPUs about, most of all while they are idle. That can make a cache line take four
//! times as long from one to the other. Turns that follow each other with no pause meet the same conditions.

use std::cell::RefCell;
use std::fs;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::bench::WARM_UP;

const TURNS: usize = 10;
const TURN: Duration = Duration::from_millis(35);
/// Not measured: the caches fill, and the store finishes the last contender's requests.
const HANDOVER: Duration = Duration::from_millis(5);
/// What all of a contender's periods come to.
pub const WHOLE_RELAY: Duration =
    WARM_UP.saturating_add(HANDOVER.saturating_add(TURN).saturating_mul(TURNS as u32));

/// Starts the next contender with the relay, or gives that back if none is left.
pub type Starter<'a> = dyn Fn(Relay<'_>) -> Option<Relay<'_>> + 'a;

pub struct Relay<'a> {
    start_next: &'a Starter<'a>,
    runners: Vec<Runner<'a>>,
}

struct Runner<'a> {
    processes: &'a [Pid],
    take_turn: &'a dyn Fn(),
}

impl<'a> Relay<'a> {
    /// For a contender that cannot be up beside the others, as they need the same TAP or image.
    pub const ALONE: Self = Self::new(&|relay| Some(relay));

    pub const fn new(start_next: &'a Starter<'a>) -> Self {
        Self { start_next, runners: Vec::new() }
    }

    /// Call it once the contender is up. `run` works for the time that it is given. Returns its result
    /// for each turn, after the later contenders have ended.
    pub fn take_turns<T>(self, mut run: impl FnMut(Duration) -> T) -> Vec<T> {
        run(WARM_UP);
        let mut processes = children();
        processes.retain(|pid| self.runners.iter().all(|other| !other.processes.contains(pid)));
        signal(&processes, Signal::STOP);

        let state = RefCell::new((run, Vec::new()));
        let take_turn = || {
            let (run, results) = &mut *state.borrow_mut();
            run(HANDOVER);
            results.push(run(TURN));
        };
        let mut relay: Relay<'_> = self;
        relay.runners.push(Runner { processes: &processes, take_turn: &take_turn });
        if let Some(Relay { runners, .. }) = (relay.start_next)(relay) {
            for runner in runners.iter().cycle().take(TURNS * runners.len()) {
                signal(runner.processes, Signal::CONT);
                (runner.take_turn)();
                signal(runner.processes, Signal::STOP);
            }
        }
        signal(&processes, Signal::CONT);
        let (_, results) = state.into_inner();
        assert_eq!(results.len(), TURNS, "a later contender has dropped the relay");
        results
    }

    /// The mean of the rates that `run` returns.
    pub fn mean(self, run: impl FnMut(Duration) -> f64) -> f64 {
        let mean = self.take_turns(run).iter().sum::<f64>() / TURNS as f64;
        assert!(mean > 0.0, "nothing is getting through");
        mean
    }

    /// Repeats `step`, which returns how many things it has done. Returns how many that is a second.
    pub fn rate(self, mut step: impl FnMut() -> usize) -> f64 {
        self.mean(|period| {
            let (start, mut count) = (Instant::now(), 0);
            while start.elapsed() < period {
                count += (0..100).map(|_| step()).sum::<usize>();
            }
            count as f64 / start.elapsed().as_secs_f64()
        })
    }
}

/// The mean of each figure over the turns.
pub fn means<'a>(turns: impl Iterator<Item = &'a Vec<f64>> + Clone) -> Vec<f64> {
    let mean = |at: usize| turns.clone().map(|turn| turn[at]).sum::<f64>() / TURNS as f64;
    (0..turns.clone().next().map_or(0, Vec::len)).map(mean).collect()
}

/// The processes that this thread has started.
fn children() -> Vec<Pid> {
    let list = fs::read_to_string("/proc/thread-self/children").expect("the kernel lists children");
    list.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
}

fn signal(processes: &[Pid], signal: Signal) {
    processes.iter().for_each(|&pid| kill_process(pid, signal).expect("it is our child"));
}
