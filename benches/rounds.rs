//! Alternating rounds.

use std::cell::RefCell;
use std::path::Path;
use std::time::Instant;

use crate::Bench;
use crate::bench::BINARY;
use crate::relay::{Relay, Starter};
use crate::report::Table;

type Measure<'a> = dyn Fn(Relay<'_>) -> Vec<f64> + 'a;

pub struct Contender<'a> {
    name: String,
    measure: Box<Measure<'a>>,
}

impl<'a> Contender<'a> {
    /// `measure` gives a figure for each unit. It starts a backend afresh, and has it ended before the next.
    pub fn new<F: Into<Vec<f64>>>(name: impl Into<String>, measure: impl Fn() -> F + 'a) -> Self {
        Self::relayed(name, move |_| measure())
    }

    /// Likewise, but the backend stays up beside the others'.
    pub fn relayed<F: Into<Vec<f64>>>(
        name: impl Into<String>,
        measure: impl Fn(Relay<'_>) -> F + 'a,
    ) -> Self {
        Self { name: name.into(), measure: Box::new(move |relay| measure(relay).into()) }
    }
}

impl Bench {
    /// Returns a table for each unit, with the ratios of the first contender to each other one.
    pub fn compare(&self, units: &[&str], contenders: &[Contender<'_>]) -> Vec<Table> {
        let ours = contenders.iter().map(|it| (it.name.as_str(), Path::new(BINARY), &it.measure));
        let other_build = self.options.other_build.as_deref();
        let other = other_build.map(|program| ("the other build", program, &contenders[0].measure));
        let contenders: Vec<_> = ours.chain(other).collect();
        let ((fewest, most), start) = (self.options.rounds().into_inner(), Instant::now());
        let figures = RefCell::new(vec![Vec::new(); contenders.len()]);
        let has_time = || start.elapsed() < self.options.budget();
        for round in (0..most).take_while(|&round| round < fewest || has_time()) {
            // Each goes first in its round.
            let order = (0..contenders.len()).map(|place| (round + place) % contenders.len());
            let order = RefCell::new(order);
            let start_next: &Starter<'_> = &|relay| {
                let Some(index) = order.borrow_mut().next() else { return Some(relay) };
                let (name, daemon, measure) = contenders[index];
                let measured = self.with_daemon(daemon, || measure(relay));
                println!("  round {}: {:>9.2} {}  {name}", round + 1, measured[0], units[0]);
                figures.borrow_mut()[index].push(measured);
                None
            };
            while start_next(Relay::new(start_next)).is_none() {}
        }
        let figures = figures.into_inner();
        let table = |(column, unit): (usize, &&str)| {
            let rows = contenders.iter().zip(&figures).map(|((name, ..), rounds)| {
                (*name, rounds.iter().map(|round| round[column]).collect())
            });
            let mut table = Table::new(unit, rows);
            table.divide((1..contenders.len()).map(|other| (0, other)));
            table
        };
        units.iter().enumerate().map(table).collect()
    }
}
