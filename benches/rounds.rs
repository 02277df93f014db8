//! Alternating rounds.

use std::time::{Duration, Instant};

use crate::Bench;
use crate::report::Table;

/// A case that has had its fewest rounds begins no more after this long.
const BUDGET: Duration = Duration::from_secs(30);

pub struct Contender<'a> {
    name: String,
    measure: Box<dyn Fn() -> Vec<f64> + 'a>,
}

impl<'a> Contender<'a> {
    /// `measure` gives a figure for each unit. It starts a backend afresh, so that none spins or
    /// sits in memory during another's turn.
    pub fn new<F: Into<Vec<f64>>>(name: impl Into<String>, measure: impl Fn() -> F + 'a) -> Self {
        Self { name: name.into(), measure: Box::new(move || measure().into()) }
    }
}

impl Bench {
    /// Returns a table for each unit, with the ratios of the first contender to each other one.
    pub fn compare(&self, units: &[&str], contenders: &[Contender<'_>]) -> Vec<Table> {
        let other_build = self.options.other_build.as_ref().map(|program| {
            Contender::new("the other build", || self.with_daemon(program, &contenders[0].measure))
        });
        let contenders: Vec<_> = contenders.iter().chain(&other_build).collect();
        let ((fewest, most), start) = (self.options.rounds().into_inner(), Instant::now());
        let mut figures = vec![Vec::new(); contenders.len()];
        for round in (0..most).take_while(|&round| round < fewest || start.elapsed() < BUDGET) {
            // Each takes its turn at going first.
            for index in (0..contenders.len()).map(|turn| (round + turn) % contenders.len()) {
                let Contender { name, measure } = contenders[index];
                let measured = measure();
                println!("  round {}: {:>9.2} {}  {name}", round + 1, measured[0], units[0]);
                figures[index].push(measured);
            }
        }
        let table = |(column, unit): (usize, &&str)| {
            let rows = contenders.iter().zip(&figures).map(|(contender, rounds)| {
                (contender.name.as_str(), rounds.iter().map(|round| round[column]).collect())
            });
            let mut table = Table::new(unit, rows);
            table.divide((1..contenders.len()).map(|other| (0, other)));
            table
        };
        units.iter().enumerate().map(table).collect()
    }
}
